from __future__ import annotations

import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from processes import run_python

import numtorch
from numtorch import Tensor
from numtorch.core import dispatcher, entry_points, schema
from numtorch.core.dispatch_keys import DispatchKey, DispatchKeySet, local_keys
from numtorch.core.dispatcher import OPERATORS, OperatorEntry, fallthrough, register_fallback


@pytest.fixture
def op():
    def probe(input: Tensor, other: Tensor | None = None, *, times: int = 1) -> list: ...

    entry = OperatorEntry("probe", lambda: schema.parse("probe", probe))
    entry.register(DispatchKey.CPU, lambda input, other, times: ["CPU"] * times)
    before = dict(dispatcher._fallbacks)
    yield entry
    del OPERATORS["probe"]
    for key in DispatchKey:
        register_fallback(key, before.get(key))


def labelling(label):
    return lambda below: lambda *arguments: [label, *below(*arguments)]


def test_key_sets():
    keys = DispatchKeySet.of(DispatchKey.CPU, DispatchKey.Tracer, DispatchKey.Autograd)
    assert repr(keys) == "DispatchKeySet(Tracer, Autograd, CPU)"
    assert list(keys.below(DispatchKey.Autograd)) == [DispatchKey.CPU]
    assert DispatchKey.Tracer not in keys - DispatchKey.Tracer
    assert DispatchKey.Meta in keys | DispatchKey.Meta


def test_schemas_read_as_they_are_defined():
    assert (
        str(OPERATORS["add"].schema)
        == "add(input: Tensor | Number, other: Tensor | Number, *, alpha: Number = 1) -> Tensor"
    )
    assert list(inspect.signature(numtorch.sum).parameters) == ["input", "dim", "keepdim", "dtype", "out"]
    assert all(op.schema.name == op.base_name for op in OPERATORS.values())


def test_keys_come_from_tensors_and_wrappers_run_by_priority(op):
    call, plain, leaf = entry_points.general_entry(op), numtorch.ones(1), numtorch.ones(1, requires_grad=True)
    assert call(plain, leaf, times=2) == ["CPU", "CPU"]  # no Autograd kernel, so it falls through
    op.register_wrapper(DispatchKey.Autograd, labelling("Autograd"))
    op.register_wrapper(DispatchKey.Tracer, labelling("Tracer"))
    assert call(plain) == ["CPU"]
    assert call(plain, leaf) == ["Autograd", "CPU"]
    with local_keys(include=DispatchKey.Tracer):
        assert call(leaf) == ["Tracer", "Autograd", "CPU"]
        with numtorch.no_grad():
            assert call(leaf) == ["Tracer", "CPU"]
        with local_keys(exclude=DispatchKey.Tracer):
            assert call(leaf) == ["Autograd", "CPU"]
        with ThreadPoolExecutor() as executor:
            assert executor.submit(call, plain).result() == ["CPU"]
    assert op.redispatch(DispatchKeySet.of(DispatchKey.Tracer, DispatchKey.CPU), leaf, None, 1) == ["Tracer", "CPU"]


def test_a_backend_needs_a_kernel_or_a_fallback(op):
    call, meta = entry_points.general_entry(op), numtorch.ones(1, device="meta")
    with pytest.raises(NotImplementedError, match=r"probe\(\) has no kernel for the Meta backend"):
        call(meta)
    register_fallback(DispatchKey.Meta, lambda op, keys, *arguments: [op.name, *op.redispatch(keys, *arguments)])
    assert call(meta) == ["probe", "CPU"]
    assert (meta + 1).is_meta  # a default kernel comes before the fallback


def test_a_boxed_fallback_sees_every_op_that_does_not_fall_through(op):
    seen = []

    def record(op, keys, *arguments):
        seen.append((op.name, len(arguments), list(keys)))
        return op.redispatch(keys, *arguments)

    register_fallback(DispatchKey.Profiler, record)
    op.register_wrapper(DispatchKey.Profiler, fallthrough)
    x = numtorch.ones(2, requires_grad=True)
    with local_keys(include=DispatchKey.Profiler):
        y = (x + 1).exp()
        assert entry_points.general_entry(op)(x) == ["CPU"]
    x * 2
    assert seen == [
        ("add", 3, [DispatchKey.Autograd, DispatchKey.CPU]),
        ("exp", 1, [DispatchKey.Autograd, DispatchKey.CPU]),
    ]
    assert y.grad_fn.name() == "ExpBackward0"


def test_an_op_is_defined_once():
    with pytest.raises(RuntimeError, match="already defined"):
        OperatorEntry("add", lambda: None)


def test_arguments_are_converted():
    x = numtorch.ones(2, 3)
    assert x.sum(axis=np.int64(0), keepdims=True).shape == (1, 3)
    assert x.view(numtorch.tensor(3), -1).shape == x.reshape([3, 2]).shape == x.reshape(shape=(3, 2)).shape
    assert (np.float32(2) * x + np.int8(1)).tolist() == [[3.0] * 3] * 2
    assert x.__add__("text") is NotImplemented
    assert (x == None) is False  # noqa: E711


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: numtorch.exp(1.0), r"exp\(\): argument 'input' must be a Tensor, not float"),
        (lambda x: numtorch.add(x, [1]), r"add\(\): argument 'other' must be a Tensor or a number, not list"),
        (lambda x: x.transpose(0, 1.0), r"transpose\(\): argument 'dim1' must be an int, not float"),
        (lambda x: x.reshape(2.0, 3), r"reshape\(\): argument 'shape' must be a tuple of ints"),
        (lambda x: x.sum(dtype="float32"), r"sum\(\): argument 'dtype' must be a dtype, not str"),
        (lambda x: numtorch.cat([x, 1]), r"cat\(\): argument 'tensors' must be a list or tuple of Tensors"),
        (lambda x: x.exp(colour="red"), r"exp\(\) got an unexpected keyword argument 'colour'"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(TypeError, match=message):
        call(numtorch.ones(2, 3))


def test_importing_loads_nothing_heavy():
    loaded = run_python("import sys, numtorch; print(*sys.modules)").split()
    assert "numtorch" in loaded
    assert not {"numba", "llvmlite", "numpy", "torch", "numtorch.nn"} & set(loaded)
