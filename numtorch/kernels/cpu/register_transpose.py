"""Transposing through registers, in squares whose side is one register's lanes."""

from __future__ import annotations

from numtorch.kernels.jit.lang import (
    Pointer,
    Vector,
    lane_indices,
    lanes,
    lesser,
    load,
    load_masked,
    prefetch,
    routine,
    store,
    store_masked,
    transposed,
    unrolled,
)


@routine
def _load_row(row: int, source: Pointer, stride: int) -> Vector:
    return load(source + row * stride)


@routine
def _load_part(row: int, source: Pointer, stride: int, rows: int, columns: int, fill: float) -> Vector:
    return load_masked(source + lesser(row, rows - 1) * stride, columns if row < rows else 0, fill)


@routine
def store_row(row: int, values: Vector, target: Pointer, stride: int, rows: int) -> None:
    if row < rows:
        store(target + row * stride, values)


@routine
def _store_part(row: int, values: Vector, target: Pointer, stride: int, rows: int, columns: int) -> None:
    if row < rows:
        store_masked(target + row * stride, columns, values)


@routine
def _fetch_row(row: int, start: Pointer, stride: int) -> None:
    prefetch(start + row * stride)


@routine
def fetch_square(start: Pointer, stride: int) -> None:
    """A processor does not follow as many streams as a square has rows."""
    unrolled(_fetch_row, lane_indices(start), start, stride)


@routine
def turned_square(source: Pointer, stride: int, rows: int, columns: int, fill: float) -> tuple:
    """The columns of the square that starts at `source`, with `fill` past so many rows and columns."""
    side = lanes(source)
    if rows >= side and columns >= side:
        square = unrolled(_load_row, lane_indices(source), source, stride)
    else:
        square = unrolled(_load_part, lane_indices(source), source, stride, rows, lesser(columns, side), fill)
    return transposed(square)


@routine
def store_turned(target: Pointer, stride: int, rows: int, columns: int, square: tuple) -> None:
    """The vectors become columns. Nothing is written past so many rows and columns."""
    side, turned = lanes(target), transposed(square)
    if rows >= side and columns >= side:
        unrolled(store_row, lane_indices(target), turned, target, stride, side)
    else:
        unrolled(_store_part, lane_indices(target), turned, target, stride, rows, lesser(columns, side))


@routine
def transpose(
    target: Pointer, target_stride: int, source: Pointer, source_stride: int, rows: int, columns: int
) -> None:
    """Up to one square of the source's rows and columns."""
    square, side = turned_square(source, source_stride, rows, columns, 0), lanes(source)
    if rows >= side:
        unrolled(store_row, lane_indices(target), square, target, target_stride, columns)
    else:
        unrolled(_store_part, lane_indices(target), square, target, target_stride, columns, rows)
