"""The register tile that all matrix products are built on, and the copies that feed it.

A tile is ROWS rows of a few registers each. For each step of the inner dimension it loads one row of B and adds it,
times one element of A, to every row of its own. A row is 2 registers where there are 16, and 4 where there are 32, so
the tile is 6x16 floats on AVX2, 6x64 on AVX-512 and 6x16 on NEON. At a result's edges it is lower, or narrower.
"""

from __future__ import annotations

from typing import NamedTuple

from numtorch.dtypes import DType
from numtorch.kernels.cpu.prefetch import fetch_one
from numtorch.kernels.cpu.register_transpose import store_row, turned_square
from numtorch.kernels.jit import target
from numtorch.kernels.jit.lang import (
    ONE,
    SINGLE,
    WORDS,
    Pointer,
    Static,
    Vector,
    add,
    as_pointer,
    fitted,
    lane_indices,
    lanes,
    lesser,
    load,
    load_first,
    multiply_add,
    numbers,
    outlined,
    prefetch,
    routine,
    splat,
    store,
    store_first,
    unrolled,
)

ROWS = 6
STEPS_PER_FETCH = 6
FULL_HEIGHT, _HEIGHTS = Static(ROWS), Static((2, 4, ROWS))


class Tile(NamedTuple):
    c: Pointer
    c_row: int
    rows: int
    columns: int
    a: Pointer
    a_row: int
    a_step: int
    b: Pointer
    b_step: int
    depth: int
    addend: Pointer
    addend_row: int
    has_addend: bool
    wanted: Pointer


class RowOfB(NamedTuple):
    """Under a name, so that `unrolled` gives it whole to each row of the tile."""

    registers: tuple


def panel_registers(dtype: DType, columns: int) -> int:
    """The tile's width for a result with so many columns: the widest that they do not leave half empty."""
    registers = target.host().simd.registers // 8
    while registers > 1 and 2 * columns <= registers * target.host().lanes(dtype):
        registers //= 2
    return registers


@routine
def registers_for(columns: int, like: Pointer) -> int:
    return (columns + lanes(like) - 1) // lanes(like)


@routine
def zeros(_: int, like: Pointer, width: Static) -> Vector:
    return splat(0, like, width)


@routine
def zero_row(_: int, like: Pointer, width: Static) -> tuple:
    return unrolled(zeros, numbers(width), like, ONE)


@routine
def _register(number: int, start: Pointer) -> Vector:
    return load(start + number * lanes(start))


@routine
def row_of_b(b: Pointer, width: Static) -> RowOfB:
    return RowOfB(unrolled(_register, numbers(width), b))


@routine
def add_product(totals: tuple, a: Pointer, at: int, b: RowOfB) -> tuple:
    return unrolled(multiply_add, a[at], b.registers, totals)


@routine
def _row_of_a(row: int, tile: Tile) -> Pointer:
    """Rows past the edge repeat the last one, and are not stored."""
    return tile.a + lesser(row, tile.rows - 1) * tile.a_row


@routine
def _first_of(number: int, start: Pointer, last: int, count: int) -> Vector:
    """Only the last register of a tile can be ragged."""
    at = start + number * lanes(start)
    return load_first(at, count, 0) if number == last else load(at)


@routine
def _store_first_of(number: int, value: Vector, start: Pointer, last: int, count: int) -> None:
    at = start + number * lanes(start)
    store_first(at, count, value) if number == last else store(at, value)


@routine
def _finish_row(row: int, totals: tuple, tile: Tile) -> None:
    if row < tile.rows:
        each, last = numbers(totals), len(totals) - 1
        count = lesser(tile.columns - last * lanes(tile.c), lanes(tile.c))
        if tile.has_addend:
            totals = unrolled(add, totals, unrolled(_first_of, each, tile.addend + row * tile.addend_row, last, count))
        unrolled(_store_first_of, each, totals, tile.c + row * tile.c_row, last, count)


@routine
def _multiply(height: Static, width: Static, tile: Tile) -> None:
    rows, totals = unrolled(_row_of_a, numbers(height), tile), unrolled(zero_row, numbers(height), tile.c, width)
    at, b, left = 0, tile.b, tile.depth
    while left > 0:
        steps = lesser(left, STEPS_PER_FETCH) if fetch_one(tile.wanted) else left
        for _ in range(steps):
            totals = unrolled(add_product, totals, rows, at, row_of_b(b, width))
            at, b = at + tile.a_step, b + tile.b_step
        left -= steps
    unrolled(_finish_row, numbers(height), totals, tile)


@routine
def _multiply_narrow(width: Static, tile: Tile) -> None:
    _multiply(FULL_HEIGHT, width, tile)


@outlined
def multiply_rows(
    c: Pointer, c_row: int, rows: int, columns: int,
    a: Pointer, a_row: int, a_step: int, b: Pointer, b_step: int, b_panel: int, depth: int,
    addend: Pointer, addend_row: int, has_addend: bool, wanted: int, width: Static,
) -> None:  # fmt: skip
    """c = a @ b (+ addend), for at most ROWS rows.

    A may have any strides. B must be readable in whole registers: `b_panel` is the distance from one panel to the next.
    `wanted` is the address of a list for `prefetch`, or 0.
    """
    panel, column = lanes(c, width), 0
    while column < columns:
        for row in range(rows):
            prefetch(c + (row * c_row + column + panel - 1))
        left = columns - column
        tile = Tile(
            c + column,
            c_row,
            rows,
            left,
            a,
            a_row,
            a_step,
            b,
            b_step,
            depth,
            addend + column,
            addend_row,
            has_addend,
            as_pointer(wanted, WORDS),
        )
        if left > panel - lanes(c):
            fitted(_multiply, _HEIGHTS, rows, width, tile)
        else:
            fitted(_multiply_narrow, width, registers_for(left, c), tile)
        column, b = column + panel, b + b_panel


@outlined
def pack_panel(
    panel: Pointer, source: Pointer, step: int, column_step: int, depth: int, columns: int, width: Static
) -> None:
    """Copy `depth` rows of up to one panel's columns to where they lie side by side, padded with zeros."""
    wide, side = lanes(panel, width), lanes(panel)
    if column_step == 1:
        for k in range(depth):
            for column in range(0, wide, side):
                store(panel + (k * wide + column), load_first(source + (k * step + column), columns - column, 0))
    elif step == 1:
        for column in range(0, wide, side):
            for k in range(0, depth, side):
                square = turned_square(source + (column * column_step + k), column_step, columns - column, depth - k, 0)
                unrolled(store_row, lane_indices(panel), square, panel + (k * wide + column), wide, depth - k)
    else:
        for k in range(depth):
            for column in range(0, wide, side):
                store(panel + (k * wide + column), splat(0, panel))
            for column in range(lesser(columns, wide)):
                store(panel + (k * wide + column), load(source + (k * step + column * column_step), SINGLE))
