"""The CPU's kernels for moving elements: lookups at one tensor of indices, `nonzero` and `cat`."""

from __future__ import annotations

import itertools
import math
from array import array
from collections.abc import Sequence
from typing import Any

from numtorch import dtypes
from numtorch.aten.define.tuned import Runner, tuned
from numtorch.aten.indexing.accumulation import Combine, wider_dtype
from numtorch.aten.indexing.nonzero import plan_places
from numtorch.aten.indexing.offsets import plan_direct_read, plan_direct_write
from numtorch.aten.memory.copying import as_bits
from numtorch.aten.shape.cat import plan_pieces
from numtorch.core import CPU, DispatchKey, Shape, Spec, Tensor, allocate, shapes
from numtorch.kernels.cpu import indexed
from numtorch.kernels.cpu.joining import MAX_INPUTS, plan_join
from numtorch.kernels.recording import needs_values
from numtorch.kernels.space import Launch, Operand, coalesced

SHORT_ROW, SMALL = (
    32,
    2048,
)  # bytes. Strided copies beat `cat`'s kernel on shorter rows, unless there is little to copy.
_SUMMED_DTYPES = dtypes.float32, dtypes.float64, dtypes.int64


def _limits(picked: Spec, bounds: Shape, counts_from_end: bool) -> indexed.Bounds:
    size, stride = bounds
    return indexed.Bounds(size, stride // picked.dtype.itemsize, size * counts_from_end)


def _plan_move(picked: Spec, index: Spec, limits: indexed.Bounds, plain: Spec, writes: bool, adds: bool) -> Launch:
    strides = [shapes.broadcast_strides(spec.shape, spec.strides, picked.shape) for spec in (plain, picked, index)]
    order = shapes.memory_order(picked.shape, [strides[1], strides[2], strides[0]] if writes else strides)
    meeting = [dim for dim in order if writes and not strides[1][dim]]
    in_turn = iter(sorted(meeting, reverse=True))  # of repeated indices the last in row-major order wins
    order = [next(in_turn) if dim in meeting else dim for dim in order]
    space = coalesced(picked.shape, [Operand(dtypes.uint8, each) for each in strides], order, 1)
    return indexed.plan_move(picked.dtype if adds else as_bits(picked).dtype, space, limits, writes, adds)


@tuned(plan_direct_read, DispatchKey.CPU)
def gather(picked: Spec, index: Spec, bounds: Shape, counts_from_end: bool, result: Spec) -> Launch | None:
    limits = _limits(picked, bounds, counts_from_end)
    return _plan_move(picked, index, limits, result, False, False) if picked.dtype.itemsize <= 8 else None


@tuned(plan_direct_write, DispatchKey.CPU)
def scatter(
    picked: Spec, index: Spec, bounds: Shape, counts_from_end: bool, values: Spec, accumulate: bool | Combine
) -> Any:
    """The launches that check and write. Values that do not fit are declined, so that the map loop says why."""
    limits = _limits(picked, bounds, counts_from_end)
    is_plain = accumulate is False or (accumulate is True and picked.dtype in _SUMMED_DTYPES)
    fits = (values.device, values.dtype) == (CPU, picked.dtype) and shapes.expands_to(values.shape, picked.shape)
    if not (is_plain and fits) or picked.dtype.itemsize > 8 or wider_dtype(picked, accumulate):
        return None
    return indexed.plan_check(index.numel, limits), _plan_move(picked, index, limits, values, True, bool(accumulate))


@tuned(plan_places, DispatchKey.CPU)
def compress(mask: Spec) -> Runner:
    """Count the true elements of each part, so that the parts can then write their places side by side."""
    parts, count, write = mask.templates.plan_compress(mask.numel)

    def run(mask: Tensor) -> Tensor:
        needs_values("counting what a mask selects")
        ends = array("q", bytes(8 * parts))
        count(ends.buffer_info()[0], mask._ptr)
        ends = array("q", itertools.accumulate(ends))
        places = allocate(mask._spec.reshaped((ends[-1],), dtypes.int64))
        write(places._ptr, mask._ptr, ends.buffer_info()[0])
        return places

    return run


@tuned(plan_pieces, DispatchKey.CPU)
def join(result: Spec, inputs: Sequence[Spec], dim: int) -> Launch | None:
    if not result.numel or len(inputs) > MAX_INPUTS:
        return None
    if not all(spec.is_contiguous and spec.dtype is result.dtype for spec in (result, *inputs)):
        return None
    rows = math.prod(result.shape[:dim])
    widths = [spec.nbytes // rows for spec in inputs]
    return plan_join(rows, widths) if sum(widths) >= SHORT_ROW * len(widths) or result.nbytes <= SMALL else None
