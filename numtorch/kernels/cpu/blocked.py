"""The channel-blocked layout: planes with a vector lane for each channel.

Blocked scratch holds a window of several planes, one vector for each pixel. Any stencil over it fills its vectors,
however small the planes are, and needs no test at their borders. `pack_blocked` copies a window in, with padding where
it sticks out, and `unpack_blocked` copies one out. Either the planes' rows or their channels must be contiguous.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numtorch.dtypes import DType, compute_dtype
from numtorch.kernels.cpu.register_transpose import fetch_square, store_turned, turned_square
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import Scratch
from numtorch.kernels.jit.lang import (
    Pointer,
    Vector,
    greater,
    lane_indices,
    lanes,
    lesser,
    load,
    load_first,
    outlined,
    routine,
    splat,
    store,
    store_first,
    unrolled,
)
from numtorch.kernels.space import Planes, ceil_div

AHEAD = 8  # squares


class Frame(NamedTuple):
    """The size of some blocked scratch, and the planes that it is a window of."""

    planes: Planes
    height: int
    width: int
    is_flat: int  # whether it spans their width, and their rows follow each other with no gap
    places: Any  # for each element of a run of the planes, its offset in the scratch from that of the first


def frame_of(dtype: DType, planes: Planes, height: int, width: int, spans_width: bool) -> Frame:
    side, is_flat = (
        target.host().lanes(compute_dtype(dtype)),
        spans_width and planes.row_stride == planes.width * planes.column_stride,
    )
    period, run = (planes.width, planes.width * min(height, planes.height)) if is_flat else (width + side, width)
    return Frame(planes, height, width, is_flat, [(n // period * width + n % period) * side for n in range(run + side)])


def blocked_scratch(dtype: DType, *frames: Frame) -> Scratch:
    """For any of them. A ragged square is copied whole, and each of its pixels may stand in a row of its own."""
    side = target.host().lanes(compute_dtype(dtype))
    spare_rows = [ceil_div(side, frame.planes.width if frame.is_flat else frame.width) + 1 for frame in frames]
    return Scratch(
        compute_dtype(dtype),
        side * max((frame.height + rows) * frame.width for frame, rows in zip(frames, spare_rows, strict=True)),
    )


@routine
def _overlap(frame: Frame, top: int, left: int) -> tuple[int, int, int, int]:
    """The scratch's first row and column that lie in the planes, and how many of each do."""
    row, column = lesser(greater(-top, 0), frame.height), lesser(greater(-left, 0), frame.width)
    rows = greater(lesser(frame.height, frame.planes.height - top) - row, 0)
    columns = greater(lesser(frame.width, frame.planes.width - left) - column, 0)
    return row, column, rows if columns else 0, columns


@routine
def _store_pixel(number: int, pixel: Vector, blocked: Pointer, places: Pointer) -> None:
    store(blocked + places[number], pixel)


@routine
def _load_pixel(number: int, blocked: Pointer, places: Pointer) -> Vector:
    return load(blocked + places[number])


@outlined
def pack_blocked(
    blocked: Pointer, frame: Frame, first: Pointer, channels: int, top: int, left: int, fill: float
) -> None:
    """From the planes that start at `first`. Lanes from `channels` on get `fill` too."""
    planes, side = frame.planes, lanes(blocked)
    row, column, rows, columns = _overlap(frame, top, left)
    runs, length = (1, rows * columns) if frame.is_flat else (rows, columns)
    for run in range(row, row + runs):
        source = first + ((top + run) * planes.row_stride + (left + column) * planes.column_stride)
        start = blocked + (run * frame.width + column) * side
        if planes.column_stride == 1:
            for i in range(0, length, side):
                fetch_square(source + (i + AHEAD * side), planes.channel_stride)
                square = turned_square(source + i, planes.channel_stride, channels, length - i, fill)
                unrolled(_store_pixel, lane_indices(blocked), square, start, frame.places + i)
        else:
            for i in range(length):
                store(start + frame.places[i], load_first(source + i * planes.column_stride, channels, fill))
    # The margins: up to the first pixel, from the end of each row to the start of the next, and after the last.
    at = 0
    for inside in range(row, row + rows + 1):
        stop = inside * frame.width + column if inside < row + rows else frame.height * frame.width
        for pixel in range(at, stop):
            store(blocked + pixel * side, splat(fill, blocked))
        at = stop + columns


@outlined
def unpack_blocked(blocked: Pointer, frame: Frame, first: Pointer, channels: int, top: int, left: int) -> None:
    planes, side = frame.planes, lanes(blocked)
    row, column, rows, columns = _overlap(frame, top, left)
    runs, length = (1, rows * columns) if frame.is_flat else (rows, columns)
    for run in range(row, row + runs):
        results = first + ((top + run) * planes.row_stride + (left + column) * planes.column_stride)
        start = blocked + (run * frame.width + column) * side
        if planes.column_stride == 1:
            for i in range(0, length, side):
                fetch_square(results + (i + AHEAD * side), planes.channel_stride)
                square = unrolled(_load_pixel, lane_indices(blocked), start, frame.places + i)
                store_turned(results + i, planes.channel_stride, channels, length - i, square)
        else:
            for i in range(length):
                store_first(results + i * planes.column_stride, channels, load(start + frame.places[i]))


@routine
def plane_at(tensor: Pointer, frame: Frame, sample: int, channel: int) -> Pointer:
    return tensor + (sample * frame.planes.sample_stride + channel * frame.planes.channel_stride)
