"""Test cases as lines of Python, in which `torch` is either library and the names of `INPUTS` are fresh tensors.

A line may start with statements, separated by "; ". Its value is that of the last part.
"""

import math
import re

import numpy as np
import pytest
import torch
from oracle import carry, compare, compare_errors, dtype_name, sample, to_array

import numtorch

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-40, 1e30, -1e30, math.inf, -math.inf, math.nan]


def _real(*shape, **options):
    return sample(*shape, dtype="float64", grad=True, **options)


INPUTS = {
    # These require grad.
    "x": _real(3, 4),
    "y": _real(3, 4, seed=1),
    "xt": _real(4, 3).detach().t().requires_grad_(),
    "positive": _real(3, 4, low=0.5, high=3.0),
    "row": _real(4),
    "column": _real(3, 1),
    "cube": _real(2, 3, 4),
    "image": _real(2, 3, 4, 5).detach().contiguous(memory_format=torch.channels_last).requires_grad_(),
    "point": _real(),
    "hollow": _real(0, 4),
    "ties": torch.tensor([[1.0, 3, 3, 0], [0, 0, 2, -1], [2, 2, 2, 2]], dtype=torch.float64, requires_grad=True),
    "z": sample(3, 4, dtype="complex128", grad=True),
    "w": sample(3, 4, dtype="complex128", seed=1, grad=True),
    # These do not.
    "a": sample(3, 4, seed=2),
    "b": sample(3, 4, seed=3),
    "ints": sample(3, 4, dtype="int64"),
    "mask": sample(3, 4, dtype="bool"),
    "index": torch.tensor([2, 0, 2]),
    "grid": torch.tensor([[0, 1, 2, 0], [2, 0, 0, 1]]),
    "special": torch.tensor(SPECIAL),
}


def program(line, **extra):
    """The arguments of `compare` for one line."""
    inputs = INPUTS | extra
    names = [name for name in inputs if re.search(rf"(?<![\w.]){name}\b", line)]
    *statements, last = line.split("; ")

    def function(lib, *values):
        scope = {"__name__": "case", "torch": lib, "np": np, "inf": math.inf, "nan": math.nan}
        scope.update(zip(names, values, strict=True))
        exec("\n".join(statements), scope)
        return eval(last, scope)

    return function, *(inputs[name] for name in names)


def describe(value):
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    return (value.dtype, value.shape, value.stride()) if isinstance(value, numtorch.Tensor) else value


def on_meta(tensor):
    copy = numtorch.empty_strided(tensor.shape, tensor.stride(), dtype=carry(tensor.dtype, numtorch), device="meta")
    return copy.requires_grad_(tensor.requires_grad)


def check(line, *, meta=True, order=2, strides=True, slack=1, **extra):
    """Values, dtypes, strides and two derivatives against PyTorch; then meta against the CPU."""
    function, *inputs = program(line, **extra)
    compare(function, *inputs, order=order, strides=strides, slack=slack)
    if meta:
        on_cpu = function(numtorch, *carry(inputs, numtorch))
        assert describe(function(numtorch, *map(on_meta, inputs))) == describe(on_cpu)


def check_error(line, **extra):
    compare_errors(*program(line, **extra))


def check_outcome(line, **extra):
    """The same result as PyTorch, or the same class of error."""
    function, *inputs = program(line, **extra)
    try:
        function(torch, *carry(inputs, torch))
    except Exception:
        compare_errors(function, *inputs)
    else:
        compare(function, *inputs, order=0)


def check_signed_zeros(line):
    function, *inputs = program(line)
    want, got = (function(lib, *carry(inputs, lib)) for lib in (torch, numtorch))
    if dtype_name(want) != "bool":
        zeros = to_array(want) == 0
        np.testing.assert_array_equal(np.signbit(to_array(got)[zeros]), np.signbit(to_array(want)[zeros]))


def lines(text):
    """Parametrize a test's `line` over a block of text. A bar between double spaces separates cases too."""
    return pytest.mark.parametrize(
        "line", [case.strip() for row in text.strip().splitlines() for case in row.split("  |  ")]
    )
