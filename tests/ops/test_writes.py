"""Writes to memory that the caller chose: `out=`, and targets that overlap their source or themselves."""

import pytest
from oracle import compare, compare_errors, sample

import numtorch

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    "line",
    [
        "lib.arange(4, out=x[:, :2])",
        "lib.range(1, 4, out=x.t()[1:])",
        "lib.linspace(0, 1, 4, out=x[:, 1:])",
        "lib.logspace(0, 1, 6, out=x.t())",
        "lib.nn.functional.linear(x[:, :2].clone(), x[:, 1:].clone(), out=x[:, :2])",
        "lib.bernoulli(x.new_ones(3), out=lib.zeros(3, dtype=lib.int64))",
        "x.__setitem__(1, x[1, 0])",
        "x.masked_fill_(x < 0, x[0, 1])",
        "x.__setitem__(slice(None), x[1])",
        "x.__setitem__(..., x[:, :1])",
        "x[0].expand(4, 3).masked_fill_(lib.eye(4, 3, dtype=lib.bool)[:, [0, 1, 1]] & (x[0] != x[0, 2]), 7)",
        "x[:, :1].expand(2, 5).__setitem__(x[:, :1].expand(2, 5) == x[0, 0], 7)",
        "x[0].expand(4, 3).index_fill_(1, lib.tensor([2]), 7)",
        "x[0].expand(4, 3).index_put_((lib.tensor([3]), lib.tensor([1])), lib.tensor(7.0))",
    ],
)
def test_writes(line):
    compare(lambda lib, x: eval(line), sample(2, 3))


@pytest.mark.parametrize(
    "call",
    [
        "zeros(2", "full((2,), 1", "eye(2", "arange(2", "linspace(0, 1, 2", "randn(2", "randperm(2",
        "cumsum(x, 0", "cumprod(x, 0", "sum(x, 0", "mean(x, 0", "nansum(x, 0", "prod(x, 0",
    ],
)  # fmt: skip
def test_a_dtype_that_contradicts_out_is_refused(call):
    compare_errors(lambda lib, x: eval(f"lib.{call}, dtype=lib.float64, out=lib.empty(0))"), sample(2))


def test_ints_that_only_uint64_holds():
    big, x = 2**64 - 3, numtorch.tensor([1, 2**63 + 1], dtype=numtorch.uint64)
    assert (x + big).tolist() == [2**64 - 2, 2**63 - 2]
    assert ((x == 2**63 + 1).tolist(), (x < big).tolist()) == ([False, True], [True, True])
    assert (x & big).tolist() == [1, 2**63 + 1]
    assert x.clone().masked_fill_(x == 1, big).tolist() == [big, 2**63 + 1]
    assert numtorch.full_like(x, big).tolist() == x.clone().fill_(big).tolist() == [big, big]
    compare(lambda lib, y: (y * 2**63, y.clone().add_(big), lib.full((1,), big, dtype=lib.float32)), sample(2))
    with pytest.raises(OverflowError):
        x + 2**64


def test_a_size_holds_only_ints():
    compare(lambda lib: (lib.Size(lib.tensor([2, 3])), 2 * lib.Size([3]), lib.Size([1]) + (lib.tensor(2),)))  # noqa: RUF005
    for line in ("lib.Size([1.5])", "lib.Size([1]) + (None,)", "('a',) + lib.Size([1])"):
        compare_errors(lambda lib, line=line: eval(line))
