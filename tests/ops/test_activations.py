import math

import pytest
import torch
from oracle import compare, compare_errors, sample

pytestmark = pytest.mark.usefixtures("device")

CASES = {
    "tanh": {},
    "sigmoid": {},
    "relu": {},
    "relu6": {},
    "leaky_relu": {"negative_slope": 0.2},
    "hardtanh": {"min_val": -0.5, "max_val": 2.0},
    "elu": {"alpha": 0.7},
    "softplus": {"beta": 2.0, "threshold": 5.0},
    "mish": {},
    "silu": {},
    "gelu": {},
    "gelu tanh": {"approximate": "tanh"},
}


def activation(name):
    return lambda lib, x: getattr(lib.nn.functional, name.split()[0])(x, **CASES[name])


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "order"), [("float32", 1), ("float64", 3), ("bfloat16", 0)])
def test_values_and_derivatives(name, dtype, order):
    compare(activation(name), sample(5, 37, dtype=dtype, low=-8, high=8, grad=True), order=order)


@pytest.mark.parametrize("name", CASES)
def test_large_inputs_and_nan(name):
    compare(activation(name), torch.tensor([-1e4, -95.0, -20.0, -0.0, 20.0, 95.0, 1e4] * 5, requires_grad=True))
    compare(activation(name), torch.tensor([math.nan, 1.0] * 17))


@pytest.mark.parametrize("name", ["tanh", "sigmoid"])
def test_complex(name):
    compare(activation(name), sample(20, dtype="complex128", grad=True), order=2)


@pytest.mark.parametrize("name", ["relu", "relu6", "leaky_relu", "elu", "silu", "hardtanh"])
def test_in_place(name):
    compare(lambda lib, x: getattr(lib.nn.functional, name)(x * 4, inplace=True), sample(40, grad=True))


def test_errors():
    compare_errors(lambda lib, x: lib.nn.functional.gelu(x, approximate="cubic"), sample(3), match="cubic")
    compare_errors(lambda lib, x: lib.nn.functional.gelu(x), sample(3, dtype="int64"), match="gelu")
