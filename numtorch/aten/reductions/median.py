"""Values picked by their rank: medians, modes and quantiles. All of them sort."""

from __future__ import annotations

import math
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import REDUCTION, composite, primitive
from numtorch.aten.factories.ranges import arange
from numtorch.aten.memory.checks import expect
from numtorch.aten.pointwise.arithmetic import where
from numtorch.aten.reductions.basic import define_pick, to_chosen
from numtorch.aten.reductions.scans import scan
from numtorch.core import Number, Out, Tensor, wrap_dim

_ROUNDINGS = {"lower": "floor", "higher": "ceil", "nearest": "round"}


def _rows(op: str, input: Tensor, dim: int) -> Tensor:
    """A view with `dim` last."""
    if input.is_complex() or (input.dtype is dtypes.bool and op != "mode"):
        raise NotImplementedError(f"{op}() is not implemented for {input.dtype}")
    dim = wrap_dim(op, dim, input.ndim)
    rows = input.movedim(dim, -1) if input.ndim else input.reshape(1)
    if not rows.shape[-1]:
        raise IndexError(f"{op}(): cannot reduce over no elements, in dimension {dim} of shape {list(input.shape)}")
    return rows


def _picked(op: str, input: Tensor, dim: int, keepdim: bool, rows: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """The values at `places`, one for each row, and those places, in the result's shape."""
    dim = wrap_dim(op, dim, input.ndim)
    shape = [1 if d == dim else size for d, size in enumerate(input.shape) if keepdim or d != dim]
    return rows.gather(-1, places).reshape(shape), places.reshape(shape)


@primitive(to_chosen, out=Out.EXACT | Out.APART, fields="values indices", **REDUCTION)
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The k-th least value along `dim`, counting from 1, and where it stands. NaN counts as greatest."""
    rows = _rows("kthvalue", input, dim)
    if not 1 <= k <= rows.shape[-1]:
        raise RuntimeError(f"kthvalue(): k={k} is out of range for dimension {dim} of shape {list(input.shape)}")
    from_end = rows.shape[-1] - k + 1
    order = rows.topk(min(k, from_end), largest=from_end < k)[1]
    return _picked("kthvalue", input, dim, keepdim, rows, order[..., -1:].clone())


def _median(op: str, input: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    rows = _rows(op, input, dim)
    numbers = (rows == rows).sum(-1, True)  # they sort before all NaNs
    rank = (numbers - 1).clamp_(0) >> 1
    if op == "median":
        rank = where(numbers < rows.shape[-1], numbers, rank)
    return _picked(op, input, dim, keepdim, rows, rows.argsort().gather(-1, rank))


def _median_of_all(op: str, input: Tensor) -> Tensor:
    if not input.numel():
        return input.new_full((), math.nan if input.is_floating_point() else dtypes.integer_range(input.dtype)[0])
    return _median(op, input.reshape(-1), 0, False)[0]


_pick_median, _pick_nanmedian = (define_pick(x, _median, _median_of_all, "10", False) for x in ("median", "nanmedian"))


@composite(out=True)
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The middle value, or the lower of two; NaN if there is one. Along `dim`, (values, indices)."""
    return _pick_median(input, dim, keepdim)


@composite(out=True)
def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """`median` of the elements that are not NaN."""
    return _pick_nanmedian(input, dim, keepdim)


@primitive(to_chosen, out=Out.EXACT, fields="values indices", **REDUCTION)
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The commonest value along `dim`, or the least of several, and where it last stands."""
    rows = _rows("mode", input, dim)
    values, order = rows.sort()
    places = arange(rows.shape[-1], device=input.device)
    run_starts = scan("cummax", where(values != values.roll(1, -1), places, 0), -1, None)
    return _picked("mode", input, dim, keepdim, rows, order.gather(-1, (places - run_starts).argmax(-1, True)))


def _fractions(op: str, input: Tensor, q: Tensor | Number) -> Tensor:
    if not isinstance(q, Tensor):
        if isinstance(q, complex) or not 0 <= q <= 1:
            raise RuntimeError(f"{op}(): q must be in [0, 1], got {q}")
        return input.new_full((), q)
    if q.ndim > 1 or q.dtype is not input.dtype or q.device != input.device:
        raise RuntimeError(f"{op}(): q must be a number or a vector with the input's dtype and device, got {q._spec}")
    expect((q >= 0) & (q <= 1), f"{op}(): q must be in [0, 1]", q)
    return q


def _quantile(op: str, input: Tensor, q: Tensor | Number, dim: int | None, keepdim: bool, interpolation: str) -> Tensor:
    if input.dtype not in (dtypes.float32, dtypes.float64) or not input.numel():
        raise RuntimeError(f"{op}(): expected a float32 or float64 tensor with elements, got {input._spec}")
    if interpolation not in ("linear", "midpoint", *_ROUNDINGS):
        raise RuntimeError(
            f"{op}(): interpolation must be linear, lower, higher, midpoint or nearest, got {interpolation!r}"
        )
    q, values = _fractions(op, input, q), (input.reshape(-1) if dim is None else _rows(op, input, dim)).sort()[0]
    last, numbers = values.shape[-1] - 1, (values == values).sum(-1, True)
    fractions = q.reshape(-1) if last < 2**24 else q.reshape(-1).double()  # float32 would skip ranks
    ranks = fractions * (numbers - 1).clamp_(0)
    if op == "quantile":  # NaN sorts last
        ranks = where(numbers <= last, last, ranks)
    below = getattr(ranks, _ROUNDINGS.get(interpolation, "floor"))().long()
    result = values.gather(-1, below)
    if interpolation not in _ROUNDINGS:
        weights = 0.5 if interpolation == "midpoint" else (ranks - below).to(input.dtype)
        result = result.lerp(values.gather(-1, ranks.ceil().long()), weights)
    reduced = range(input.ndim) if dim is None else [wrap_dim(op, dim, input.ndim)]
    shape = [1 if d in reduced else size for d, size in enumerate(input.shape) if keepdim or d not in reduced]
    return result.reshape(*shape, len(q)).movedim(-1, 0) if q.ndim else result.reshape(shape)


@composite(out=Out.EXACT, overloads="default; scalar")
def quantile(
    input: Tensor, q: Tensor | Number, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """The value at the fraction `q` of the sorted elements; NaN if there is one. A vector `q` adds a dimension 0."""
    return _quantile("quantile", input, q, dim, keepdim, interpolation)


@composite(out=Out.EXACT, overloads="default; scalar")
def nanquantile(
    input: Tensor, q: Tensor | Number, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """`quantile` of the elements that are not NaN."""
    return _quantile("nanquantile", input, q, dim, keepdim, interpolation)
