"""`repr` must be PyTorch's, character for character."""

import pytest
import torch
from cases import check, lines
from oracle import DTYPES, carry, sample

import numtorch

SHAPES = [(), (1,), (0,), (2, 0), (17,), (3, 30), (2, 2, 3), (1001,), (7, 200), (11, 2, 3, 20)]
OPTIONS = [
    {"precision": 1},
    {"precision": 0},
    {"threshold": 5},
    {"threshold": 5, "edgeitems": 1},
    {"threshold": 5, "edgeitems": 0},
    {"linewidth": 31},
    {"profile": "short"},
    {"profile": "full", "linewidth": 200},
    {"sci_mode": True},
    {"sci_mode": False},
]


def assert_prints_alike(tensor):
    assert repr(carry(tensor, numtorch)) == repr(tensor)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_and_shapes(dtype):
    for shape in SHAPES:
        assert_prints_alike(sample(*shape, dtype=dtype))


@pytest.mark.parametrize("scale", [0, 1e-9, 1e-4, 1e-3, 30, 1e4, 1e8, 1e20])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_magnitudes(dtype, scale):
    assert_prints_alike(sample(3, 9, dtype=dtype) * scale)
    assert_prints_alike((sample(3, 9) * scale).round())


def test_suffixes_wrap_at_the_same_column():
    for length in range(1, 45):
        assert_prints_alike(torch.ones(length, dtype=torch.float64, requires_grad=True))
        assert_prints_alike(torch.ones(2, length, dtype=torch.int8))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_options(options):
    try:
        for lib in (torch, numtorch):
            lib.set_printoptions(**options)
        for shape in SHAPES:
            for scale in (0, 1, 1e9):
                assert_prints_alike(sample(*shape) * scale)
        assert_prints_alike(sample(9, dtype="complex64"))
        assert_prints_alike(torch.arange(9.0))
    finally:
        for lib in (torch, numtorch):
            lib.set_printoptions(profile="default")


@lines("""
    special  |  special[:7]  |  special[-3:]  |  special[[0, 2, 10, 12]]  |  special[4:7] * 1j  |  special[-3:] * 1j
    xt  |  x * 2  |  x + y  |  x.t()  |  x[0]  |  x[1:]  |  x.view(-1)  |  x.sum()  |  x.std()  |  x.mean()
    x.logsumexp(0)  |  x.max()  |  x[index]  |  x.float()  |  x ** 2  |  x / 2  |  x.exp()  |  torch.cat([x, y])
    torch.stack([x, y])  |  hollow * 2  |  x.to('meta')  |  a.to('meta')  |  ints.to('meta')  |  a[:0, 0].to('meta')
    torch.nn.Parameter(a)  |  x.shape  |  type('Sub', (torch.Tensor,), {})([[1, 2], [3, 4]])
""")
def test_special_values_and_suffixes(line):
    check(f"str({line})", meta=False, order=0)
