"""The greatest element of each of a volume's boxes, whose edges along each dimension come from a table."""

from __future__ import annotations

from typing import NamedTuple

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.walk import BLOCK_WORK
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import BLOCK, pointer
from numtorch.kernels.jit.lang import (
    ONE,
    SINGLE,
    Pointer,
    Static,
    greater,
    lanes,
    lesser,
    load_first,
    routine,
    splat,
    store_first,
    where,
)
from numtorch.kernels.space import Launch, ceil_div


class Volumes(NamedTuple):
    """Channels lie last. Contiguous planes are samples of one channel."""

    sizes: tuple[int, int, int]
    counts: tuple[int, int, int]
    channels: int
    table_stride: int  # from one sample's edges to the next one's


@routine
def _span(edges: Pointer, number: int, size: int) -> tuple[int, int]:
    return greater(edges[2 * number], 0), lesser(edges[2 * number + 1], size)


def box_maxima(
    block: int, places: Pointer, input: Pointer, table: Pointer, shape: Volumes, each: int, total: int, width: Static
) -> None:
    (depth, height, length), (layers, rows, columns), channels = shape.sizes, shape.counts, shape.channels
    for line in range(block * each, lesser((block + 1) * each, total)):
        sample, rest = divmod(line, layers * rows)
        edges, volume = table + sample * shape.table_stride, input + sample * depth * height * length * channels
        front, back = _span(edges, rest // rows, depth)
        top, bottom = _span(edges, layers + rest % rows, height)
        for column in range(columns):
            left, right = _span(edges, layers + rows + column, length)
            for c in range(0, channels, lanes(places, width)):
                best = splat(-1e999, places, width)
                chosen = splat((front * height + top) * length + left, places, width)
                for z in range(front, back):
                    for y in range(top, bottom):
                        start = (z * height + y) * length
                        for place in range(start + left, start + right):
                            value = load_first(volume + (place * channels + c), channels - c, 0, width)
                            wins = (value > best) | (value != value)
                            best, chosen = where(wins, value, best), where(wins, splat(place, places, width), chosen)
                store_first(places + ((line * columns + column) * channels + c), channels - c, chosen)


def plan_box_maxima(dtype: DType, samples: int, shape: Volumes) -> Launch:
    """Launched with the maxima's places, as floats; the volumes; and each box's start and end, by dimension."""
    wide, (layers, rows, columns) = dtypes.compute_dtype(dtype), shape.counts
    taps = ceil_div(shape.sizes[0], layers) * ceil_div(shape.sizes[1], rows) * (shape.sizes[2] + 4 * columns)
    work, total = 16 * taps * ceil_div(shape.channels, target.host().lanes(wide)), samples * layers * rows
    each = ceil_div(BLOCK_WORK, work)
    return prepare(
        box_maxima, BLOCK, pointer(wide), pointer(dtype), pointer(dtypes.int64), shape, each, total,
        SINGLE if shape.channels == 1 else ONE, blocks=ceil_div(total, each), work=total * work, writes=(0,),
    )  # fmt: skip
