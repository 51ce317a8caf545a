"""No op has a kernel for each value of an option. Ops are only recorded here, so nothing is compiled."""

import contextlib
import inspect
import math
import warnings

import pytest
import torch
from opinfo import ENTRIES, Side, leaves, tensors_in, with_gradients

import numtorch
from numtorch.aten.define.mapping import mapped
from numtorch.compiler._aot.recorder import StepRecorder
from numtorch.kernels.cpu import launch

# Values are tried in three runs. A loop may be unrolled for a few small sizes, so the first two may meet new kernels.
RUNS = range(1, 10), range(10, 19), range(19, 25)


def varied(value, step):
    if type(value) is float and math.isfinite(value):
        return value * (1 - 0.013 * step) + 0.0007 * step
    if type(value) in (tuple, list) and value and all(type(each) in (int, float) for each in value):
        return type(value)(varied(each, step) for each in value)
    return value + step if type(value) is int else None


def record(function, args, kwargs):
    recorder = StepRecorder()

    def fake(value):
        if type(value) in (list, tuple):
            return type(value)(map(fake, value))
        return recorder.fake_tensor(value) if isinstance(value, numtorch.Tensor) else value

    # A value may be out of range, and some ops cannot be recorded.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), recorder.recording():
        args, kwargs = fake(args), {name: fake(value) for name, value in kwargs.items()}
        roots = [each for each in tensors_in(leaves(function(*args, **kwargs))) if each.requires_grad]
        wanted = [each for each in tensors_in((args, kwargs)) if each.requires_grad]
        numtorch.autograd.grad(roots, wanted, [recorder.empty(each._spec) for each in roots], allow_unused=True)


def numeric_defaults(function, given):
    with contextlib.suppress(TypeError, ValueError):
        rest = list(inspect.signature(function).parameters.values())[given:]
        return {each.name: each.default for each in rest if type(each.default) in (int, float)}
    return {}


def options_that_compile(function, args, kwargs, kernels):
    for key, value in [*enumerate(args), *(numeric_defaults(function, len(args)) | kwargs).items()]:
        for run in RUNS if varied(value, 1) is not None else ():
            before = len(kernels)
            for step in run:
                changed = [varied(value, step) if place == key else each for place, each in enumerate(args)]
                record(function, changed, kwargs | ({key: varied(value, step)} if isinstance(key, str) else {}))
            if len(kernels) - before < len(RUNS[-1]):
                break
            if run is RUNS[-1]:
                yield key


@pytest.fixture
def kernels(monkeypatch):
    seen, flatten = set(), launch.flatten

    def spy(arguments):
        seen.add((flattened := flatten(arguments)).signature)
        return flattened

    monkeypatch.setattr(launch, "flatten", spy)
    return seen


def test_a_setting_in_a_scalar_body_is_noticed(kernels):
    def scaled(x, factor=2.0):
        return mapped("scaled", lambda by, x: x * by, x, settings=(factor,))

    assert list(options_that_compile(scaled, [numtorch.ones(3)], {}, kernels)) == ["factor"]


@pytest.mark.parametrize("share", range(8))
def test_no_option_compiles_a_kernel_for_each_value(share, kernels, request):
    found = []
    for name, info in list(ENTRIES.items())[share::8]:
        if torch.float32 in info.supported_dtypes("cpu"):
            for sample in with_gradients(info, "float32", 25 if request.config.getoption("--all") else 1):
                side = Side(numtorch)
                keys = options_that_compile(side.function(info), *side.arguments(sample), kernels)
                found += [(name, key) for key in keys]
    assert not found
