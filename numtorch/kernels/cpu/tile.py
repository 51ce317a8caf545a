"""The register tile that all matrix products are built on, and the copies that feed it.

A tile is ROWS rows of one wide vector each. For each step of the inner dimension it loads one vector of B and adds it,
times one element of A, to every row. The vector is 2 registers wide where there are 16, and 4 where there are 32, so
the tile is 6x16 floats on AVX2, 6x64 on AVX-512 and 6x16 on NEON.
"""

from __future__ import annotations

from numtorch.dtypes import DType
from numtorch.kernels.jit import target
from numtorch.kernels.jit.lang import (
    Pointer,
    Static,
    Vector,
    fma,
    lanes,
    lesser,
    load,
    load_first,
    outlined,
    prefetch,
    routine,
    splat,
    store,
    store_first,
    transpose_square,
)

ROWS = 6


def panel_registers(dtype: DType, columns: int) -> int:
    """The tile's width for a result with so many columns: the widest that they do not leave half empty."""
    registers = target.host().simd.registers // 8
    while registers > 1 and 2 * columns <= registers * target.host().lanes(dtype):
        registers //= 2
    return registers


@routine
def _finish_row(c: Pointer, columns: int, total: Vector, addend: Pointer, has_addend: bool, width: Static) -> None:
    if has_addend:
        total += load_first(addend, columns, 0, width)
    store_first(c, columns, total)


@routine
def _tile(
    c: Pointer, c_row: int, rows: int, columns: int,
    a: Pointer, a_row: int, a_step: int, b: Pointer, b_step: int, depth: int,
    addend: Pointer, addend_row: int, has_addend: bool, width: Static,
) -> None:  # fmt: skip
    # Rows past the edge repeat the last one, and are not stored.
    last = rows - 1
    a1, a2, a3 = a + lesser(1, last) * a_row, a + lesser(2, last) * a_row, a + lesser(3, last) * a_row
    c0 = c1 = c2 = c3 = c4 = c5 = splat(0, c, width)
    at = 0
    if rows > 4:
        a4, a5 = a + 4 * a_row, a + lesser(5, last) * a_row
        for _ in range(depth):
            row = load(b, width)
            c0, c1, c2 = fma(a[at], row, c0), fma(a1[at], row, c1), fma(a2[at], row, c2)
            c3, c4, c5 = fma(a3[at], row, c3), fma(a4[at], row, c4), fma(a5[at], row, c5)
            at, b = at + a_step, b + b_step
    else:
        for _ in range(depth):
            row = load(b, width)
            c0, c1, c2, c3 = fma(a[at], row, c0), fma(a1[at], row, c1), fma(a2[at], row, c2), fma(a3[at], row, c3)
            at, b = at + a_step, b + b_step
    _finish_row(c, columns, c0, addend, has_addend, width)
    if rows > 1:
        _finish_row(c + c_row, columns, c1, addend + addend_row, has_addend, width)
    if rows > 2:
        _finish_row(c + 2 * c_row, columns, c2, addend + 2 * addend_row, has_addend, width)
    if rows > 3:
        _finish_row(c + 3 * c_row, columns, c3, addend + 3 * addend_row, has_addend, width)
    if rows > 4:
        _finish_row(c + 4 * c_row, columns, c4, addend + 4 * addend_row, has_addend, width)
    if rows > 5:
        _finish_row(c + 5 * c_row, columns, c5, addend + 5 * addend_row, has_addend, width)


@outlined
def multiply_rows(
    c: Pointer, c_row: int, rows: int, columns: int,
    a: Pointer, a_row: int, a_step: int, b: Pointer, b_step: int, b_panel: int, depth: int,
    addend: Pointer, addend_row: int, has_addend: bool, width: Static,
) -> None:  # fmt: skip
    """c = a @ b (+ addend), for at most ROWS rows.

    A may have any strides. B must be readable in whole panels: `b_panel` is the distance from one to the next.
    """
    panel = lanes(c, width)
    column = 0
    while column < columns:
        for row in range(rows):
            prefetch(c + (row * c_row + column + panel - 1))
        _tile(
            c + column,
            c_row,
            rows,
            columns - column,
            a,
            a_row,
            a_step,
            b,
            b_step,
            depth,
            addend + column,
            addend_row,
            has_addend,
            width,
        )
        column, b = column + panel, b + b_panel


@outlined
def pack_panel(
    panel: Pointer, source: Pointer, step: int, column_step: int, depth: int, columns: int, width: Static
) -> None:
    """Copy `depth` rows of up to one panel's columns to where they lie side by side, padded with zeros."""
    wide, square = lanes(panel, width), lanes(panel)
    if column_step == 1:
        for k in range(depth):
            store(panel + k * wide, load_first(source + k * step, columns, 0, width))
        return
    if columns < wide:
        for k in range(depth):
            store(panel + k * wide, splat(0, panel, width))
    columns = lesser(columns, wide)
    squared_depth, squared_columns = (depth & -square, columns & -square) if step == 1 else (0, 0)
    for column in range(0, squared_columns, square):
        for k in range(0, squared_depth, square):
            transpose_square(panel + k * wide + column, wide, source + column * column_step + k, column_step)
    for column in range(columns):
        for k in range(squared_depth if column < squared_columns else 0, depth):
            panel[k * wide + column] = source[k * step + column * column_step]
