"""Along the middle dimension of a contiguous [outer, size, inner], each new element is a weighted sum of old ones.

The taps of new element j are numbers starts[j] to starts[j + 1] of `sources` and `weights`. Vectors run along `inner`,
or where that is short, across `outer`, in blocked scratch.
"""

from __future__ import annotations

from typing import NamedTuple

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.cpu.blocked import Frame, blocked_scratch, frame_of, pack_blocked, plane_at, unpack_blocked
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.walk import BLOCK_WORK
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import BLOCK, pointer
from numtorch.kernels.jit.lang import (
    ONE,
    TWO,
    Pointer,
    Static,
    Vector,
    fma,
    lanes,
    lesser,
    load_first,
    routine,
    splat,
    store,
    store_first,
)
from numtorch.kernels.space import Launch, Planes, ceil_div

MAX_BLOCKED_PIXELS = 1 << 14


class Taps(NamedTuple):
    starts: Pointer
    sources: Pointer
    weights: Pointer


@routine
def _sum(taps: Taps, element: int, line: Pointer, stride: int, count: int, width: Static) -> Vector:
    start, stop = taps.starts[element], taps.starts[element + 1]
    total = splat(-0.0 if stop > start else 0.0, line, width)
    for tap in range(start, stop):
        total = fma(taps.weights[tap], load_first(line + taps.sources[tap] * stride, count, 0, width), total)
    return total


def along_rows(
    block: int, result: Pointer, input: Pointer, taps: Taps, size: int, count: int, inner: int, each: int, rows: int
) -> None:
    outer, element = divmod(block * each, count)
    for row in range(block * each, lesser((block + 1) * each, rows)):
        for i in range(0, inner, lanes(input, TWO)):
            value = _sum(taps, element, input + (outer * size * inner + i), inner, inner - i, TWO)
            store_first(result + (row * inner + i), inner - i, value)
        outer, element = (outer, element + 1) if element + 1 < count else (outer + 1, 0)


def across_rows(
    block: int, result: Pointer, input: Pointer, taps: Taps, made: Pointer, blocked: Pointer, new: Frame, old: Frame,
    count: int, inner: int, each: int,
) -> None:  # fmt: skip
    side, outer = lanes(blocked), old.planes.channels
    for first in range(block * each, lesser((block + 1) * each, outer), side):
        pack_blocked(blocked, old, plane_at(input, old, 0, first), outer - first, 0, 0, 0.0)
        for i in range(0, inner * side, side):
            for element in range(count):
                store(made + (element * inner * side + i), _sum(taps, element, blocked + i, inner * side, side, ONE))
        unpack_blocked(made, new, plane_at(result, new, 0, first), outer - first, 0, 0)


def plan_resample(dtype: DType, outer: int, size: int, count: int, inner: int, tap_count: int) -> Launch:
    """Launched with (result, input, starts, sources, weights), for `count` new elements with so many taps in all."""
    side, real, words = target.host().lanes(dtype), pointer(dtype), pointer(dtypes.int64)
    operands, per_line = (BLOCK, real, real, Taps(words, words, real)), inner * (tap_count + size + count)
    if 2 * inner > side or 4 * outer < side or max(size, count) * inner > MAX_BLOCKED_PIXELS:
        each = ceil_div(4 * BLOCK_WORK * count, per_line + 8 * tap_count)
        blocks = ceil_div(outer * count, each)
        return prepare(
            along_rows, *operands, size, count, inner, each, outer * count, blocks=blocks, work=outer * per_line
        )
    lengths, each = (count * inner, size * inner), side * ceil_div(2 * BLOCK_WORK, side * per_line)
    frames = [frame_of(dtype, Planes(1, outer, 1, n, 0, n, n, 1), 1, n, True) for n in lengths]
    blockedes = (blocked_scratch(dtype, frame) for frame in frames)
    return prepare(
        across_rows,
        *operands,
        *blockedes,
        *frames,
        count,
        inner,
        each,
        blocks=ceil_div(outer, each),
        work=outer * per_line,
    )
