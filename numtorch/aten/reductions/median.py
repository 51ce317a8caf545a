"""Values picked by their rank: medians, modes and quantiles. All of them sort."""

from __future__ import annotations

import math
from typing import Any

from numtorch import dtypes
from numtorch.aten.define.decorators import composite, primitive
from numtorch.aten.define.return_types import named_results
from numtorch.aten.factories.ranges import arange
from numtorch.aten.memory.checks import expect
from numtorch.aten.pointwise.arithmetic import where
from numtorch.aten.reductions.basic import check_keepdim, shared_among_ties, to_chosen
from numtorch.aten.reductions.scans import scan
from numtorch.core.shapes import wrap_dim
from numtorch.core.tensor import Tensor
from numtorch.dtypes import Number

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
    """`places` has one index for each row."""
    dim = wrap_dim(op, dim, input.ndim)
    shape = [1 if d == dim else size for d, size in enumerate(input.shape) if keepdim or d != dim]
    return named_results(op)(rows.gather(-1, places).reshape(shape), places.reshape(shape))


@primitive(to_chosen, out=True)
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


@primitive(to_chosen, node="MedianBackward1")
def _median_along(input: Tensor, dim: int, keepdim: bool, op_name: str) -> tuple[Tensor, Tensor]:
    return _median(op_name, input, dim, keepdim)


@primitive(lambda grad, input, result: shared_among_ties(grad, input, result, None), node="MedianBackward0")
def _median_of_all(input: Tensor, op_name: str) -> Tensor:
    if not input.numel():
        return input.new_full((), math.nan if input.is_floating_point() else dtypes.integer_range(input.dtype)[0])
    return _median(op_name, input.reshape(-1), 0, False)[0]


@composite(out=True)
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The middle value, or the lower of two; NaN if there is one. Along `dim`, (values, indices)."""
    check_keepdim("median", dim, keepdim)
    return _median_of_all(input, "median") if dim is None else _median_along(input, dim, keepdim, "median")


@composite(out=True)
def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """`median` of the elements that are not NaN."""
    check_keepdim("nanmedian", dim, keepdim)
    return _median_of_all(input, "nanmedian") if dim is None else _median_along(input, dim, keepdim, "nanmedian")


@primitive(to_chosen, out=True)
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


@composite(out=True)
def quantile(
    input: Tensor, q: Tensor | Number, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """The value at the fraction `q` of the sorted elements; NaN if there is one. A vector `q` adds a dimension 0."""
    return _quantile("quantile", input, q, dim, keepdim, interpolation)


@composite(out=True)
def nanquantile(
    input: Tensor, q: Tensor | Number, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """`quantile` of the elements that are not NaN."""
    return _quantile("nanquantile", input, q, dim, keepdim, interpolation)
