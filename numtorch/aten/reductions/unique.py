"""The distinct elements or slices of a tensor."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import FUNCTIONAL, composite, primitive
from numtorch.aten.pointwise.arithmetic import no_derivative
from numtorch.aten.shape.cat import cat
from numtorch.core import Tag, Tensor, allocate, wrap_dim
from numtorch.core.spec import contiguous_spec


def _with_first(changes: Tensor, length: int) -> Tensor:
    """Whether each element starts a run, from whether each but the first differs from the one before."""
    return cat([changes.new_ones((*changes.shape[:-1], min(length, 1))), changes], -1)


@composite()
def _run_starts(items: Tensor) -> Tensor:
    """An op, so that it has replays."""
    return _with_first(items[1:] != items[:-1], len(items))


def _run_numbers(starts: Tensor, order: Tensor | None) -> Tensor:
    """The number of each element's run, in its place before sorting."""
    numbers = starts.cumsum(-1).sub_(1)
    return numbers if order is None else numbers.new_empty(numbers.shape).scatter_(-1, order, numbers)


def _lexicographic_order(rows: Tensor) -> Tensor:
    """The order of the rows. Columns become ranks, and neighbours merge into one key until one is left."""
    keys, count = rows.t(), rows.shape[0]
    while keys.shape[0] > 1:
        values, order = keys.sort()
        ranks = _run_numbers(_with_first(values[:, 1:] != values[:, :-1], count), order)
        paired = ranks.shape[0] // 2 * 2
        keys = cat([ranks[1:paired:2].add(ranks[:paired:2], alpha=count), ranks[paired:]])
    return keys[0].argsort()


def _runs(input: Tensor, dim: int | None, sorts: bool, wants_inverse: bool, wants_counts: bool) -> Any:
    """One item of each run, the run of each item, and the runs' lengths. What is not wanted is empty."""
    op = "unique" if sorts else "unique_consecutive"
    if input.is_complex():
        raise NotImplementedError(f"{op}() is not implemented for {input.dtype}")
    if dim is None:
        items, order = input.reshape(-1).sort() if sorts else (input.reshape(-1), None)
        starts = _run_starts(items)
    else:
        if not input.ndim:
            raise IndexError(f"{op}(): a 0-dim tensor has no dimension {dim}")
        items = input.movedim(wrap_dim(op, dim, input.ndim), 0)
        if 0 in items.shape[1:]:
            raise RuntimeError(f"{op}(): slices along dimension {dim} of shape {list(input.shape)} have no elements")
        order = _lexicographic_order(items.unsqueeze(-1).flatten(1)) if sorts else None
        items = items if order is None else items.index_select(0, order)
        starts = _with_first((items[1:] != items[:-1]).unsqueeze(-1).flatten(1).any(1), len(items))
    places = starts.nonzero().view(-1)
    nothing = contiguous_spec((0,), dtypes.int64, places.device)
    inverse, counts = allocate(nothing), allocate(nothing)
    if wants_inverse:
        inverse = _run_numbers(starts, order).reshape(input.shape if dim is None else starts.shape)
    if wants_counts:
        counts = places.diff(append=places.new_full((1,), len(items), dtype=dtypes.int64))
    values = items.index_select(0, places)
    return values.movedim(0, dim) if dim else values, inverse, counts


_unique_op = functools.partial(primitive, no_derivative("unique"), tags={Tag.dynamic_output_shape}, **FUNCTIONAL)


@_unique_op()
def _unique2(
    input: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    return _runs(input, None, True, return_inverse, return_counts)


@_unique_op()
def unique_dim(
    input: Tensor, dim: int, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    return _runs(input, dim, True, return_inverse, return_counts)


@_unique_op(name="unique_consecutive.default")
def _unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    return _runs(input, dim, False, return_inverse, return_counts)


def _wanted(results: tuple[Tensor, ...], *flags: bool) -> Any:
    return tuple(itertools.compress(results, (True, *flags))) if any(flags) else results[0]


@composite()
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements, or slices along `dim`. They always come sorted, and each NaN is distinct.

    On request, also the place of each input among them, and how often each occurs.
    """
    flags = return_inverse, return_counts
    return _wanted(_unique2(input, sorted, *flags) if dim is None else unique_dim(input, dim, sorted, *flags), *flags)


@composite()
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """`unique` without sorting: one of each run of equal elements or slices."""
    return _wanted(_unique_consecutive(input, return_inverse, return_counts, dim), return_inverse, return_counts)
