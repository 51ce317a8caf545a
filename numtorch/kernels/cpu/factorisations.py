"""Triangular systems, and the Cholesky and LU factorisations, of real matrices.

Each works on a copy in scratch, whose rows are padded to whole registers. All but a thin band of the arithmetic is on
the register tile, which can only add, so one factor of each product is kept negated. A thread takes some matrices of a
batch, or some columns of a right-hand side.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.cpu import pool, walk
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.register_transpose import transpose
from numtorch.kernels.cpu.tile import ROWS, multiply_rows, panel_registers
from numtorch.kernels.cpu.walk import Dimensions, locate
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import BLOCK, Scratch, pointer
from numtorch.kernels.jit.lang import (
    SINGLE,
    Pointer,
    Static,
    first,
    fma,
    lane_numbers,
    lanes,
    lesser,
    load,
    load_first,
    outlined,
    routine,
    splat,
    sqrt,
    store,
    store_first,
    where,
)
from numtorch.kernels.space import Launch, ceil_div, round_up

PANEL = 16  # columns that LU eliminates one by one: whole registers of any width
TINY = 8  # matrices up to this size are not worth a tile, or a transposition in registers


class Matrix(NamedTuple):
    """Strides count elements."""

    rows: int
    columns: int
    row_stride: int
    column_stride: int


@outlined
def _copy_in(to: Pointer, pitch: int, source: Pointer, shape: Matrix) -> None:
    """Into padded rows."""
    side = lanes(to)
    for column in range(0, shape.columns, side):
        left = shape.columns - column
        if shape.row_stride == 1 and shape.column_stride != 1 and lesser(shape.rows, left) > TINY:
            for row in range(0, shape.rows, side):
                given = source + (column * shape.column_stride + row)
                transpose(to + (row * pitch + column), pitch, given, shape.column_stride, left, shape.rows - row)
            for row in range(shape.rows if left < side else 0):
                store(to + (row * pitch + column), load_first(to + (row * pitch + column), left, 0))
        else:
            for row in range(shape.rows):
                given = source + (row * shape.row_stride + column * shape.column_stride)
                store(to + (row * pitch + column), load_first(given, left if shape.column_stride == 1 else 0, 0))
                for i in range(0 if shape.column_stride == 1 else lesser(left, side)):
                    to[row * pitch + column + i] = given[i * shape.column_stride]


@outlined
def _copy_out(to: Pointer, shape: Matrix, source: Pointer, pitch: int) -> None:
    side = lanes(to)
    for column in range(0, shape.columns, side):
        left = shape.columns - column
        if shape.row_stride == 1 and shape.column_stride != 1 and lesser(shape.rows, left) > TINY:
            for row in range(0, shape.rows, side):
                place = to + (column * shape.column_stride + row)
                transpose(place, shape.column_stride, source + (row * pitch + column), pitch, shape.rows - row, left)
        else:
            for row in range(shape.rows):
                place = to + (row * shape.row_stride + column * shape.column_stride)
                if shape.column_stride == 1:
                    store_first(place, left, load(source + (row * pitch + column)))
                for i in range(0 if shape.column_stride == 1 else lesser(left, side)):
                    place[i * shape.column_stride] = source[row * pitch + column + i]


@outlined
def _add_product(
    c: Pointer, pitch: int, rows: int, columns: int, a: Pointer, a_row: int, a_step: int, b: Pointer, depth: int,
    width: Static,
) -> None:  # fmt: skip
    """C += A @ B, for at most ROWS rows. B has C's pitch."""
    panel = lanes(c, width)
    multiply_rows(
        c, pitch, rows, columns, a, a_row, a_step, b, pitch, panel, depth, c, pitch, pitch != 0, 0 * rows, width
    )


def substitution(
    block: int, results: Pointer, triangles: Pointer, givens: Pointer, work: Pointer, result: Matrix, triangle: Matrix,
    given: Matrix, is_upper: int, is_unit: int, pitch: int, batches: Dimensions, each: int, total: int, width: Static,
) -> None:  # fmt: skip
    """A unit of work is a strip of `pitch` columns. An upper triangle is a lower one, read from its far corner."""
    size, strips, side = triangle.rows, (result.columns + pitch - 1) // pitch, lanes(work)
    sign = 1 - 2 * is_upper
    down, across, step = sign * triangle.row_stride, sign * triangle.column_stride, sign * pitch
    x, band = work + is_upper * (size - 1) * pitch, size if size <= TINY else ROWS
    for number in range(block * each, lesser((block + 1) * each, total)):
        at, left = locate((0, 0, 0), batches, number // strips)[0], number % strips * pitch
        a, columns = triangles + (at[1] - is_upper * (size - 1) * (down + across)), lesser(pitch, result.columns - left)
        source = givens + (at[2] + left * given.column_stride)
        _copy_in(work, pitch, source, Matrix(size, columns, given.row_stride, given.column_stride))
        for top in range(0, size, band):
            if top:
                _add_product(
                    x + top * step, step, lesser(band, size - top), columns, a + top * down, down, across, x, top, width
                )
            for row in range(top, lesser(top + band, size)):
                for i in range(0, columns, side):
                    value = load(x + (row * step + i))
                    for k in range(top, row):
                        value = fma(load(x + (k * step + i)), a[row * down + k * across], value)
                    store(x + (row * step + i), -value if is_unit else -value / a[row * (down + across)])
        for row in range(size):
            for i in range(row * pitch, row * pitch + columns, side):
                store(work + i, 0 - load(work + i))
        to = results + (at[0] + left * result.column_stride)
        _copy_out(to, Matrix(size, columns, result.row_stride, result.column_stride), work, pitch)


@routine
def _cholesky(u: Pointer, size: int, pitch: int, width: Static) -> int:
    """From minus the upper triangle to the factor. Returns the order of a minor that is not positive definite, or 0."""
    side, band = lanes(u), size if size <= TINY else ROWS
    for top in range(0, size, band):
        if top:
            left = top // side * side
            _add_product(
                u + (top * pitch + left),
                pitch,
                lesser(band, size - top),
                size - left,
                u + top,
                1,
                pitch,
                u + left,
                top,
                width,
            )
        for row in range(top, lesser(top + band, size)):
            square = -u[row * pitch + row]
            for k in range(top, row):
                square -= u[k * pitch + row] * u[k * pitch + row]
            if not square > 0:
                return row + 1
            root = first(sqrt(splat(square, u, SINGLE)))
            scale = first(-1 / splat(root, u, SINGLE))
            for i in range(0, row // side * side, side):
                store(u + (row * pitch + i), splat(0, u))
            for i in range(row // side * side, size, side):
                value, places = load(u + (row * pitch + i)), lane_numbers(u) + i
                for k in range(top, row):
                    value = fma(load(u + (k * pitch + i)), u[k * pitch + row], value)
                store(
                    u + (row * pitch + i), where(places > row, value * scale, where(places == row, splat(root, u), 0))
                )
    return 0


def cholesky(
    block: int, results: Pointer, infos: Pointer, givens: Pointer, work: Pointer, result: Matrix, given: Matrix,
    pitch: int, batches: Dimensions, each: int, total: int, width: Static,
) -> None:  # fmt: skip
    for number in range(block * each, lesser((block + 1) * each, total)):
        at = locate((0, 0), batches, number)[0]
        _copy_in(work, pitch, givens + at[1], given)
        for row in range(given.rows):
            for i in range(row * pitch, row * pitch + given.rows, lanes(work)):
                store(work + i, -load(work + i))
        infos[number] = _cholesky(work, given.rows, pitch, width)
        _copy_out(results + at[0], result, work, pitch)


@routine
def _eliminate(column: Pointer, factors: Pointer, step: int, stop: int) -> None:
    """Add its element `step` times `factors`, to the elements from there to `stop`."""
    side, multiple = lanes(column), column[step]
    start = step // side * side
    old = load(column + start)
    store(column + start, where(lane_numbers(column) > step - start, fma(load(factors + start), multiple, old), old))
    for i in range(start + side, stop, side):
        store(column + i, fma(load(factors + i), multiple, load(column + i)))


@routine
def _pivot(a: Pointer, step: int, rows: int, columns: int, pitch: int) -> int:
    """Swap the largest element's row up, and turn the column below it into minus L's. Returns that row."""
    column, best, side = a + step * pitch, step, lanes(a)
    most = abs(column[step])
    for row in range(step + 1, rows):
        best, most = (row, abs(column[row])) if abs(column[row]) > most else (best, most)
    for i in range(0, columns * pitch if best != step else 0, pitch):
        a[i + step], a[i + best] = a[i + best], a[i + step]
    divisor = -column[step] if most != 0 else first(splat(-1, a, SINGLE))
    for i in range(step // side * side, rows, side):
        store(column + i, where(lane_numbers(a) > step - i, load(column + i) / divisor, load(column + i)))
    return best


def lu(
    block: int, results: Pointer, pivots: Pointer, infos: Pointer, givens: Pointer, work: Pointer, result: Matrix,
    given: Matrix, pitch: int, batches: Dimensions, each: int, total: int, width: Static,
) -> None:  # fmt: skip
    """The matrices come transposed, so that a row of `work` is a column."""
    rows, columns, rank = given.columns, given.rows, lesser(given.rows, given.columns)
    for number in range(block * each, lesser((block + 1) * each, total)):
        at, info = locate((0, 0), batches, number)[0], 0
        _copy_in(work, pitch, givens + at[1], given)
        for start in range(0, rank, PANEL):
            stop = lesser(start + PANEL, rank)
            for step in range(start, stop):
                pivots[number * rank + step] = _pivot(work, step, rows, columns, pitch) + 1
                info = step + 1 if not info and work[step * pitch + step] == 0 else info
                for column in range(step + 1, stop):
                    _eliminate(work + column * pitch, work + step * pitch, step, rows)
            for left in range(stop, columns, ROWS):
                count, some = lesser(ROWS, columns - left), work + left * pitch
                for step in range(start, stop):
                    for column in range(count):
                        _eliminate(some + column * pitch, work + step * pitch, step, stop)
                if stop < rows:
                    _add_product(
                        some + stop,
                        pitch,
                        count,
                        rows - stop,
                        some + start,
                        pitch,
                        1,
                        work + (start * pitch + stop),
                        PANEL,
                        width,
                    )
        for column in range(rank):
            for i in range(column // lanes(work) * lanes(work), rows, lanes(work)):
                value = load(work + (column * pitch + i))
                store(work + (column * pitch + i), where(lane_numbers(work) > column - i, 0 - value, value))
        infos[number] = info
        _copy_out(results + at[0], result, work, pitch)


def row_order(block: int, orders: Pointer, pivots: Pointer, rows: int, steps: int, each: int, total: int) -> int:
    for number in range(block * each, lesser((block + 1) * each, total)):
        order = orders + number * rows
        for row in range(rows):
            order[row] = row
        for step in range(steps):
            other = pivots[number * steps + step] - 1
            if other < 0 or other >= rows:
                return 1
            order[step], order[other] = order[other], order[step]
    return 0


def _shares(total: int, work: int) -> tuple[int, dict[str, int]]:
    each = ceil_div(total, walk.even_blocks(min(total * work // walk.BLOCK_WORK, 16 * pool.get_num_threads())))
    return each, {"blocks": ceil_div(total, each), "work": total * work}


def _pitch(dtype: DType, columns: int) -> int:
    """An odd number of cache lines, lest a column's elements share a few sets."""
    line = 64 // dtype.itemsize
    return (ceil_div(columns, line) | 1) * line


Strided = tuple[tuple[int, ...], tuple[int, ...]]  # the shape of a batch of matrices, and its strides


def _layouts(*operands: Strided) -> tuple[list[Matrix], Dimensions, int]:
    batch = operands[0][0][:-2]
    matrices = [Matrix(*shape[-2:], *strides[-2:]) for shape, strides in operands]
    return matrices, walk.batch_dimensions(batch, *(strides[:-2] for _, strides in operands)), math.prod(batch)


def plan_substitution(dtype: DType, X: Strided, A: Strided, B: Strided, is_upper: bool, is_unit: bool) -> Launch:
    """X in A @ X = B. Launched with the three addresses, in that order."""
    (matrices, batches, count), (size, columns), side = _layouts(X, A, B), X[0][-2:], target.host().lanes(dtype)
    registers = panel_registers(dtype, 1 << 20)
    pitch = min(round_up(ceil_div(columns, ceil_div(pool.get_num_threads(), count)), side), registers * side)
    total = count * ceil_div(columns, pitch)
    each, launching = _shares(total, size * (size + 64) * pitch // 32)
    return prepare(
        substitution, BLOCK, *[pointer(dtype)] * 3, Scratch(dtype, (size + side) * pitch), *matrices, is_upper, is_unit,
        pitch, batches, each, total, Static(registers), writes=(0,), **launching,
    )  # fmt: skip


def _plan_factor(kernel: object, dtype: DType, result: Strided, given: Strided, numbers: int) -> Launch:
    (matrices, batches, count), (rows, columns) = _layouts(result, given), given[0][-2:]
    pitch, (each, launching) = _pitch(dtype, columns), _shares(count, rows * columns * (min(rows, columns) + 256) // 32)
    return prepare(
        kernel, BLOCK, pointer(dtype), *[pointer(dtypes.int32)] * numbers, pointer(dtype),  # type: ignore[arg-type]
        Scratch(dtype, (rows + target.host().lanes(dtype)) * pitch), *matrices, pitch, batches, each, count,
        Static(panel_registers(dtype, 1 << 20)), writes=tuple(range(1 + numbers)), **launching,
    )  # fmt: skip


def plan_cholesky(dtype: DType, U: Strided, A: Strided) -> Launch:
    """The upper factor, from the upper triangle. Launched with its address, that of the statuses, and A's."""
    return _plan_factor(cholesky, dtype, U, A, 1)


def plan_lu(dtype: DType, LU: Strided, A: Strided) -> Launch:
    """Both are given transposed. Launched with the addresses of LU, the pivots, the statuses and A."""
    return _plan_factor(lu, dtype, LU, A, 2)


def plan_row_order(count: int, rows: int, steps: int) -> Launch:
    """Launched with the addresses of the int64 result and of the int32 pivots. It fails at one that is no row."""
    each, launching = _shares(count, 4 * rows)
    arguments = pointer(dtypes.int64), pointer(dtypes.int32), rows, steps, each, count
    return prepare(row_order, BLOCK, *arguments, writes=(0,), **launching)
