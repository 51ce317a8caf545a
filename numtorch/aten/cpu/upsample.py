"""Resizing on the CPU: a kernel for any filter along one dimension, and a stencil for repeating elements."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from numtorch import dtypes
from numtorch.aten.cpu.pooling import sums
from numtorch.aten.define import run_plan
from numtorch.aten.define.tuned import Runner, address, can_fuse, contiguous_like, laid_out, tuned
from numtorch.aten.factories.ranges import arange
from numtorch.aten.indexing.searchsorted import searchsorted
from numtorch.aten.indexing.weighted_rows import plan_row_sums
from numtorch.aten.memory.buffers import from_bytes, memory_of
from numtorch.aten.nn.upsample import by_filters, nearest, plan_resizing
from numtorch.aten.nn.upsample_filters import Filter, plan_filter
from numtorch.aten.nn.windows import Window
from numtorch.core import CPU, DispatchKey, DType, Spec, Tensor, planned
from numtorch.core.formats import in_format, suggested_format
from numtorch.kernels import recording
from numtorch.kernels.cpu.resample import plan_resample
from numtorch.kernels.space import Launch


def _serves(spec: Spec) -> bool:
    return can_fuse(spec) and spec.dtype not in dtypes.HALVES


@planned
def _listed_taps(filter: Filter, dtype: DType, is_adjoint: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Where each new element's taps start, and their sources and weights."""
    sources, weights = (table.T for table in filter.tables(dtype, CPU))
    targets, is_used = arange(filter.new_size, device=CPU).unsqueeze(1).expand(sources.shape), weights != 0
    sources, targets, weights = sources[is_used], targets[is_used], weights[is_used]
    if is_adjoint:
        order = sources.argsort()
        sources, targets, weights = targets[order], sources[order], weights[order]
    return (
        searchsorted(targets, arange((filter.size if is_adjoint else filter.new_size) + 1, device=CPU)),
        sources,
        weights,
    )


def _taps(filter: Filter, dtype: DType, is_adjoint: bool) -> Sequence[Tensor]:
    """They depend on sizes alone, so a recording gets them as constants."""
    if recording.local.recorder is None:
        return _listed_taps(filter, dtype, is_adjoint)
    with recording.paused():
        tables = [(each._spec, bytes(memory_of(each))) for each in _listed_taps(filter, dtype, is_adjoint)]
    return list(itertools.starmap(from_bytes, tables))


@tuned(plan_filter, DispatchKey.CPU)
def along_one(input: Spec, dim: int, filter: Filter, rank: int, is_adjoint: bool) -> Runner | None:
    if not (_serves(input) and (count := filter.size if is_adjoint else filter.new_size)):
        return None
    given = in_format(input, suggested_format(input)) if input.ndim == rank + 2 else contiguous_like(input)
    shape, size = list(input.shape), input.shape[dim]
    shape[dim], inner = count, math.prod(input.shape[input.ndim + dim + 1 :]) * (1 if given.is_contiguous else shape[1])
    result = input.reshaped(shape) if given.is_contiguous else in_format(input.reshaped(shape), suggested_format(given))
    plan = functools.cache(
        functools.partial(plan_resample, input.dtype, input.numel // size // inner, size, count, inner)
    )

    def run(input: Tensor) -> Tensor:
        input, taps = laid_out(input, given), _taps(filter, given.dtype, is_adjoint)
        return run_plan((result, plan(taps[1]._spec.numel)), input._ptr, *map(address, taps))

    return run


def _repeats(filters: tuple[Filter, ...]) -> Window | None:
    """The window that each element fills, if they are all repeated by powers of two, whose places are exact."""
    factors = tuple(each.new_size // each.size for each in filters)
    for each, factor in zip(filters, factors, strict=True):
        if (
            each.make is not nearest
            or each.new_size % each.size
            or factor.bit_count() != 1
            or each.settings[0] != 1 / factor
        ):
            return None
    return Window(factors, factors, (0,) * len(factors), (1,) * len(factors), tuple(each.size for each in filters))


@tuned(plan_resizing, DispatchKey.CPU)
def resizing(input: Spec, filters: tuple[Filter, ...], keeps_same: bool, is_adjoint: bool) -> Runner | None:
    """Repeating elements is the adjoint of summing windows."""
    sizes = None if is_adjoint else tuple(each.new_size for each in filters)
    if (window := _repeats(filters)) and (run := sums(input, window, sizes)):
        return lambda input: run(input, 1)
    return functools.partial(by_filters, filters, keeps_same, is_adjoint) if _serves(input) else None


@planned
def _plan_row_sums(rows: Spec, count: int, taps: int) -> Launch:
    return plan_resample(rows.dtype, 1, rows.shape[0], count, rows.shape[1], taps)


@tuned(plan_row_sums, DispatchKey.CPU)
def row_sums(rows: Spec) -> Runner | None:
    def run(rows: Tensor, *taps: Tensor) -> Tensor:
        operands, count = [each.contiguous() for each in (rows, *taps)], len(taps[0]) - 1
        launch = _plan_row_sums(rows._spec, count, len(taps[1]))
        return run_plan((rows._spec.reshaped((count, rows.shape[1])), launch), *map(address, operands))

    return run if _serves(rows) else None
