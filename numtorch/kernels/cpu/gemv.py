"""Products of a matrix and a vector. They are bound by memory, so the matrix is read once, as it lies."""

from __future__ import annotations

from typing import NamedTuple

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.cpu import pool
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.tile import zeros
from numtorch.kernels.cpu.walk import Dimensions, locate
from numtorch.kernels.jit.arguments import BLOCK, Scratch, pointer
from numtorch.kernels.jit.lang import (
    FOUR,
    SINGLE,
    TWO,
    Pointer,
    Static,
    Vector,
    add,
    first,
    fma,
    fold,
    lanes,
    lesser,
    load,
    load_first,
    numbers,
    routine,
    splat,
    store,
    store_first,
    unrolled,
)
from numtorch.kernels.space import Launch, Product, ceil_div, round_up

BLOCK_ELEMENTS = 32_768
STREAMED_ELEMENTS = 131_072  # of a block of rows, where the matrix is large
MAX_STRIP = 4096  # results that stay in the L1 cache while columns are added to them
RUN = 4096  # terms that are summed apart from the rest, so that a long sum stays accurate
COLUMNS = 8
_COLUMNS = Static(COLUMNS)


class MatrixWalk(NamedTuple):
    outputs: int
    output_step: int  # the matrix's strides
    depth_step: int
    vector_step: int
    vector_is_a: int
    addend_step: int
    has_addend: int
    strip: int
    strips: int


@routine
def _row(number: int, matrix: Pointer, last: int, step: int) -> Pointer:
    return matrix + lesser(number, last) * step


@routine
def _add_terms(sums: Vector, row: Pointer, k: int, left: int, x: Vector) -> Vector:
    return fma(load_first(row + k, left, 0, TWO), x, sums)


@routine
def _add_sum(number: int, sums: Vector, y: Pointer, apart: int) -> None:
    y[number * apart] += first(fold(add, sums))


@routine
def _dot_rows(y: Pointer, matrix: Pointer, x: Pointer, count: int, depth: int, shape: MatrixWalk) -> None:
    """Four rows at a time, so that each load of the vector serves four. They lie far apart, to be four long streams."""
    apart = (count + 3) // 4
    for row in range(apart):
        last = (count - 1 - row) // apart
        rows = unrolled(_row, numbers(FOUR), matrix + row * shape.output_step, last, apart * shape.output_step)
        for start in range(0, depth, RUN):
            totals = unrolled(zeros, numbers(FOUR), y, TWO)
            for k in range(start, lesser(start + RUN, depth), lanes(y, TWO)):
                totals = unrolled(_add_terms, totals, rows, k, depth - k, load_first(x + k, depth - k, 0, TWO))
            unrolled(_add_sum, numbers(FOUR), totals, y + row, apart)


@routine
def _element(number: int, x: Pointer, step: int) -> Vector:
    return load(x + number * step, SINGLE)


@routine
def _scaled_column(column: Pointer, factor: Vector, i: int, left: int) -> Vector:
    return load_first(column + i, left, 0) * factor


@routine
def _add_columns(y: Pointer, matrix: Pointer, x: Pointer, count: int, depth: int, shape: MatrixWalk) -> None:
    """Several columns at a time, which share each load and store of the result."""
    step, whole = shape.depth_step, depth - depth % COLUMNS
    for k in range(0, whole, COLUMNS):
        columns = unrolled(_row, numbers(_COLUMNS), matrix + k * step, COLUMNS, step)
        factors = unrolled(_element, numbers(_COLUMNS), x + k * shape.vector_step, shape.vector_step)
        for i in range(0, count, lanes(y)):
            terms = unrolled(_scaled_column, columns, factors, i, count - i)
            store(y + i, load(y + i) + fold(add, terms))
    for k in range(whole, depth):
        factor = _element(k, x, shape.vector_step)
        for i in range(0, count, lanes(y)):
            store(y + i, load(y + i) + _scaled_column(matrix + k * step, factor, i, count - i))


def gemv(
    block: int, c: Pointer, a: Pointer, b: Pointer, addend: Pointer, y: Pointer,
    shape: MatrixWalk, batches: Dimensions, depths: tuple,
) -> None:  # fmt: skip
    batch, strip = divmod(block, shape.strips)
    at, start = locate((0, 0), batches, batch)[0], strip * shape.strip
    x, matrix = (a + at[0], b + at[1]) if shape.vector_is_a else (b + at[1], a + at[0])
    count, depth = lesser(shape.strip, shape.outputs - start), depths[1] if batch == depths[2] else depths[0]
    for i in range(0, count, lanes(y)):
        store(y + i, splat(0, y))
    if shape.depth_step == 1 and shape.vector_step == 1:
        _dot_rows(y, matrix + start * shape.output_step, x, count, depth, shape)
    else:
        _add_columns(y, matrix + start, x, count, depth, shape)
    if shape.has_addend and shape.addend_step != 1:
        for i in range(count):
            y[i] += first(_element(start + i, addend, shape.addend_step))
    for i in range(0, count, lanes(y)):
        value = load(y + i)
        if shape.has_addend and shape.addend_step == 1:
            value += load_first(addend + (start + i), count - i, 0)
        store_first(c + (batch * shape.outputs + start + i), count - i, value)


def shape_of(product: Product) -> MatrixWalk | None:
    """None if neither side is a vector, or the matrix has no contiguous direction to read it in."""
    if product.rows == 1:
        outputs, steps, addend_step = product.columns, (product.b_column, product.b_row, product.a_column), 1
    elif product.columns == 1:
        outputs, steps, addend_step = product.rows, (product.a_row, product.a_column, product.b_row), product.addend_row
    else:
        return None
    if steps[1:] == (1, 1):
        elements = min(max(outputs * product.depth // (2 * pool.get_num_threads()), BLOCK_ELEMENTS), STREAMED_ELEMENTS)
        strip = round_up(ceil_div(elements, product.depth + 1), 4)
    elif steps[0] == 1:
        strip = round_up(ceil_div(outputs, ceil_div(outputs, MAX_STRIP)), 64)
    else:
        return None
    return MatrixWalk(
        outputs, *steps, product.rows == 1, addend_step, product.has_addend, strip, ceil_div(outputs, strip)
    )


def part_depth(shape: MatrixWalk, depth: int) -> int:
    """Columns are divided among threads whole, because a core streams a long run much faster than many short ones."""
    is_by_rows = shape.depth_step == shape.vector_step == 1
    fewest = BLOCK_ELEMENTS * 2 // shape.outputs if is_by_rows else max(BLOCK_ELEMENTS * 2 // shape.outputs, 128)
    return (
        depth
        if is_by_rows and shape.outputs > 4 and shape.outputs * depth > BLOCK_ELEMENTS
        else round_up(max(fewest, min(depth // 64, 8 * RUN), 1), 64)
    )


def plan(
    dtype: DType, result: DType, shape: MatrixWalk, batches: Dimensions, count: int, depths: tuple[int, int, int]
) -> Launch:
    sums = Scratch(dtypes.compute_dtype(dtype), min(shape.strip, shape.outputs) + 64)
    return prepare(
        gemv, BLOCK, pointer(result), *[pointer(dtype)] * 3, sums, shape, batches, depths,
        blocks=count * shape.strips, work=count * shape.outputs * depths[0] // 4, writes=(0,),
    )  # fmt: skip
