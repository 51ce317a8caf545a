"""Order statistics, searching, unique values, histograms, calculus and scans, where the database's samples end."""

import pytest
import torch
from cases import check, check_error, lines

import numtorch

pytestmark = pytest.mark.usefixtures("device")


@lines("""
    torch.tensor([1, nan, 3, nan]).median(0)  |  torch.tensor([[nan, nan], [1, nan]]).nanmedian(1)
    special.kthvalue(13)  |  special.mode()[0].isnan()  |  torch.tensor([1.0, 2, 2, 1, 3]).mode()  |  a[:0].median(1)
    a.quantile(torch.tensor([0.1, 0.5]), 1, True, interpolation='nearest')  |  special[[0, 2, 12]].nanquantile(0.3)
    torch.searchsorted(a[0], b, sorter=a[0].argsort(), side='right')  |  torch.searchsorted(index.sort()[0], 1.5)
    torch.bucketize(special, a[0].sort()[0], out_int32=True)  |  torch.isin(special, special[5:], invert=True)
    special[[12, 2, 12, 2]].unique(return_counts=True)  |  grid.t().unique(True, True, True, 0)
    a[:0].unique(True, True, True, 0)  |  grid.unique_consecutive(True, True)
    special.histc(3, -1, 2)  |  a.histc(3, 2, 2)  |  a[:0].histc(2)  |  index.bincount(a[:, 0], 5)
    a.histogram(4, range=(-1.0, 1.0), weight=b.abs(), density=True)  |  special.histogram(torch.tensor([0.0, 1, 2]))
    torch.histogramdd(a.view(6, 2), [2, 3], range=[-1.0, 1.0, -2.0, 2.0])
    a.diff(2, 0, b[:1], b)  |  a.diff(9)  |  torch.gradient(a, spacing=[b[0].sort()[0]], dim=1, edge_order=2)
    torch.trapezoid(a, b, dim=0)  |  torch.cumulative_trapezoid(a, b[0])  |  torch.vander(index, 4, True)
    a.t().cov(correction=0, fweights=index, aweights=b[:, 0].abs())  |  a[:1].corrcoef()
    special.roll(4).cummax(0)  |  index.cummin(0)  |  torch.tensor([-inf, -inf, 1, inf, inf]).logcumsumexp(0)
""")
def test_values(line):
    check(line, meta=False, order=0, strides=False)


@lines("""
    torch.tensor([0, 0, 1e30, 1e30])  |  torch.tensor([0, 1e30, 1e30, 3])
""")
def test_a_zero_wins_over_an_overflow_in_the_gradients_of_products(line):
    gradients = "[torch.autograd.grad(each, v)[0][1:] for each in (v.prod(), v.cumprod(0).sum())]"
    check(f"v = {line}.requires_grad_(); {gradients}", meta=False, order=0)


@pytest.mark.parametrize("op", ["sum", "nansum", "mean", "nanmean", "prod", "cumsum", "cumprod"])
def test_totals_are_computed_in_the_dtype_of_out(op):
    check(f"torch.{op}(torch.tensor([6e4, 5e4]).half(), 0, out=torch.empty(0))", meta=False)


@lines("""
    a.max(keepdim=True)  |  torch.min(a, b, keepdim=True)  |  a.median(keepdim=True)  |  a.nanmedian(keepdim=True)
    a.kthvalue(5)  |  a.quantile(1.5)  |  special.histc()  |  (-index).bincount()  |  torch.bucketize(a, b)
""")
def test_errors(line):
    check_error(line)


@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "max", "min"])
@pytest.mark.parametrize("initial", [None, 0.5])
def test_segments_are_reduced(reduce, initial):
    def results(lib):
        data = lib.arange(1.0, 43).sin().view(2, 7, 3).requires_grad_()
        lengths = lib.tensor([[2, 0, 5], [3, 3, 1]])
        by_length = lib.segment_reduce(data, reduce, lengths=lengths, axis=1, initial=initial)
        by_offset = lib.segment_reduce(data[0], reduce, offsets=lib.tensor([1, 3, 3, 6]), initial=initial)
        with pytest.raises(RuntimeError):
            lib.segment_reduce(data, reduce, lengths=lengths + 1, axis=1)
        return by_length, by_offset, *lib.autograd.grad(by_length, data, data.detach()[:, :3])

    for ours, theirs in zip(results(numtorch), results(torch), strict=True):
        torch.testing.assert_close(torch.tensor(ours.tolist()), theirs.detach(), equal_nan=True)
