import numpy as np
import pytest
import torch
from oracle import DTYPES, assert_same, carry, compare, compare_errors, sample

import numtorch
from numtorch.kernels.cpu.sort import SHORT

pytestmark = pytest.mark.usefixtures("device")

REAL = [dtype for dtype in DTYPES if "complex" not in dtype]


def with_extremes(rows, length, dtype):
    x, kind = sample(rows, length, dtype=dtype), getattr(torch, dtype)
    if x.is_floating_point():
        limits = torch.finfo(kind)
        special = [torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, limits.max, limits.min, limits.tiny / 2]
    else:
        special = [0, 1] if dtype == "bool" else [torch.iinfo(kind).min, torch.iinfo(kind).max]
    places = np.random.default_rng(0).permutation(rows * length)[: 3 * len(special)]
    x.view(-1)[places] = torch.tensor(special * 3, dtype=kind)
    return x


def check_topk(x, k, dim=-1):
    """PyTorch orders ties as it likes, so the indices are checked against its stable sort."""
    for largest in (True, False):
        values, indices = carry(x, numtorch).topk(k, dim, largest)
        assert_same(values, x.topk(k, dim, largest).values)
        assert_same(indices, x.argsort(dim=dim, descending=largest, stable=True).narrow(dim, 0, k).contiguous())


@pytest.mark.parametrize("dtype", REAL)
@pytest.mark.parametrize("length", [19, 700])
def test_dtypes(dtype, length):
    x = with_extremes(3, length, dtype)
    compare(lambda lib, x: [x.sort(descending=descending, stable=True) for descending in (False, True)], x)
    if dtype != "bool":
        check_topk(x, 7)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("length", [1, 2, 15, 16, 17, 32, 33, SHORT, SHORT + 1, 5000])
def test_lengths(dtype, length):
    x = sample(40, length, dtype=dtype)
    compare(lambda lib, x: (x.sort(stable=True), x.argsort(descending=True, stable=True)), x)
    for k in {0, 1, length // 7, length // 2, length}:
        check_topk(x, k)


@pytest.mark.parametrize("x", [torch.arange(3000.0), -torch.arange(3000.0), torch.ones(3000), torch.arange(3000.0) % 7])
def test_ordered_and_equal_values(x):
    compare(lambda lib, x: x.sort(stable=True), x)
    for k in (1, 20, 200):
        check_topk(x, k)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_dimensions_and_strides(dim):
    x = sample(4, 5, 6)
    for view in (x, x.permute(2, 0, 1), x[:, 1:, ::2], x[:1].expand(3, 5, 6)):
        compare(lambda lib, x: (lib.sort(x, dim=dim, stable=True), lib.argsort(x, dim=dim, stable=True)), view)
        check_topk(view, 2, dim)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3)])
def test_degenerate_shapes(shape):
    compare(lambda lib, x: (x.sort(), x.argsort(), x.topk(min((*shape[-1:], 1)))), sample(*shape, grad=True))


def test_derivatives():
    x = sample(4, 9, dtype="float64", grad=True)
    compare(lambda lib, x: (x.sort(0, True).values ** 3, x.topk(3).values ** 3, x.topk(2, 0, False)[0]), x, order=2)


def test_named_results_out_and_meta():
    x = sample(2, 5)
    compare(lambda lib, x: (x.sort().indices, x.topk(2).values, repr(lib.arange(3).cpu().topk(1))), x)
    compare(lambda lib, x: lib.topk(x, 2, out=(lib.empty(0), lib.empty(0, dtype=lib.int64))), x)
    meta = numtorch.empty(10**6, 10**6, device="meta")
    assert [(t.shape, t.is_meta) for t in meta.topk(3, 0)] == [((3, 10**6), True)] * 2
    assert meta.sort().indices.dtype is numtorch.int64


@pytest.mark.parametrize(
    "call",
    [
        lambda lib, x: x.sort(2),
        lambda lib, x: x.argsort(-3),
        lambda lib, x: x.cfloat().sort(),
        lambda lib, x: x.bool().topk(1),
        lambda lib, x: x.topk(4),
        lambda lib, x: x.topk(-1),
        lambda lib, x: x.topk(1.0),
        lambda lib, x: x.topk(1, 2),
    ],
)
def test_errors(call):
    compare_errors(call, sample(2, 3))
