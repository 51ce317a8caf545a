import numpy as np
import pytest
import torch
from oracle import DTYPES, compare, compare_errors, sample

import numtorch

pytestmark = pytest.mark.usefixtures("device")

both = pytest.mark.parametrize("op", ["cumsum", "cumprod"])


@both
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(op, dtype):
    for dim in (0, -1):
        compare(lambda lib, x, dim: getattr(lib, op)(x, dim), sample(6, 21, dtype=dtype), dim)


@pytest.mark.parametrize(
    "shape", [(), (0,), (3, 0), (1,), (5, 1, 3), (3, 4, 2500), (70_000,), (300, 200), (9000, 2, 2)]
)
def test_shapes(shape, device):
    for dim in range(max(len(shape), 1)):  # a GPU sums in float32, where the oracle does in float64
        compare(lambda lib, x, dim: x.cumsum(dim), sample(*shape), dim, slack=1 if device == "cpu" else 10)


@both
def test_forms(op):
    x = sample(4, 5)
    compare(lambda lib, x: getattr(x.t(), op)(1), x)
    compare(lambda lib, x: getattr(x[:1, ::2].expand(3, 3), op)(0), x)
    compare(lambda lib, x: getattr(x, op)(1, dtype=lib.int32), x * 3)
    compare(lambda lib, x: getattr(lib, op)(x, 1, out=x), x)
    compare(lambda lib, x: getattr(x, op + "_")(1), x.int())
    compare(lambda lib, x: getattr(x * 2, op + "_")(1), sample(4, 5, grad=True))
    compare(lambda lib, x: getattr(x, op)(1, dtype=lib.float64), sample(4, 5, grad=True))
    assert getattr(numtorch.ones(2, 3, device="meta", dtype=numtorch.bool), op)(1).dtype is numtorch.int64


@both
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize(("shape", "dim"), [((), 0), ((0, 2), 0), ((4, 5), 0), ((4, 5), -1)])
def test_derivatives(op, dtype, shape, dim):
    compare(lambda lib, x: getattr(x, op)(dim), sample(*shape, dtype=dtype, grad=True), order=2)


def test_cumprod_derivatives_at_every_pattern_of_zeros():
    zeros = torch.tensor([[(row >> column) & 1 for column in range(5)] for row in range(32)])
    compare(lambda lib, x: x.cumprod(1), (sample(32, 5, dtype="float64") * zeros).requires_grad_(), order=2)


def test_long_sums_stay_accurate(device):
    want = pytest.approx(np.float32(3_000_000 * float(np.float32(0.1))), rel=0 if device == "cpu" else 4e-6)
    assert numtorch.full((3_000_000,), 0.1).cumsum(0)[-1].item() == want


@pytest.mark.parametrize(
    "call",
    [
        lambda lib, x: x.cumsum(2),
        lambda lib, x: x.cumprod(-3),
        lambda lib, x: x.cumsum(),
        lambda lib, x: x.cumsum(0, dtype=lib.bool),
        lambda lib, x: x.cumsum_(0, dtype=lib.float64),
    ],
)
def test_errors(call):
    compare_errors(call, sample(2, 3))
