"""Products of a matrix and a vector. They are bound by memory, so the matrix is read once, as it lies."""

from __future__ import annotations

from typing import NamedTuple

from numtorch.dtypes import DType
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.walk import Dimensions, locate
from numtorch.kernels.jit.arguments import BLOCK, pointer
from numtorch.kernels.jit.lang import (
    TWO,
    Pointer,
    add,
    first,
    fma,
    fold,
    lanes,
    lesser,
    load_first,
    routine,
    splat,
    store_first,
)
from numtorch.kernels.space import Launch, Product, ceil_div, round_up

BLOCK_ELEMENTS = 32_768
MAX_STRIP = 2048  # results that stay in the L1 cache while columns are added to them
RUN = 4096  # terms that are summed apart from the rest, so that a long sum stays accurate


class Shape(NamedTuple):
    outputs: int
    depth: int
    output_step: int  # the matrix's strides
    depth_step: int
    vector_step: int
    vector_is_a: int
    addend_step: int
    has_addend: int
    strip: int
    strips: int


@routine
def _dot_rows(y: Pointer, matrix: Pointer, x: Pointer, count: int, shape: Shape) -> None:
    """Four rows at a time, so that each load of the vector serves four."""
    for row in range(0, count, 4):
        last, step = count - 1 - row, shape.output_step
        m0 = matrix + row * step
        m1, m2, m3 = m0 + lesser(1, last) * step, m0 + lesser(2, last) * step, m0 + lesser(3, last) * step
        for start in range(0, shape.depth, RUN):
            s0 = s1 = s2 = s3 = splat(0, x, TWO)
            for k in range(start, lesser(start + RUN, shape.depth), lanes(x, TWO)):
                left = shape.depth - k
                v = load_first(x + k, left, 0, TWO)
                s0, s1 = fma(load_first(m0 + k, left, 0, TWO), v, s0), fma(load_first(m1 + k, left, 0, TWO), v, s1)
                s2, s3 = fma(load_first(m2 + k, left, 0, TWO), v, s2), fma(load_first(m3 + k, left, 0, TWO), v, s3)
            sums = first(fold(add, s0)), first(fold(add, s1)), first(fold(add, s2)), first(fold(add, s3))
            for i in range(lesser(4, last + 1)):
                y[row + i] += sums[i]


@routine
def _add_columns(y: Pointer, matrix: Pointer, x: Pointer, count: int, shape: Shape) -> None:
    """Four columns at a time, so that each load and store of the result serves four."""
    step, by, whole = shape.depth_step, shape.vector_step, shape.depth & -4
    for k in range(0, whole, 4):
        m = matrix + k * step
        x0, x1, x2, x3 = x[k * by], x[(k + 1) * by], x[(k + 2) * by], x[(k + 3) * by]
        for i in range(0, count, lanes(y, TWO)):
            left = count - i
            total = fma(x1, load_first(m + step + i, left, 0, TWO), x0 * load_first(m + i, left, 0, TWO))
            total = fma(
                x3,
                load_first(m + 3 * step + i, left, 0, TWO),
                fma(x2, load_first(m + 2 * step + i, left, 0, TWO), total),
            )
            store_first(y + i, left, load_first(y + i, left, 0, TWO) + total)
    for k in range(whole, shape.depth):
        for i in range(count):
            y[i] += x[k * by] * matrix[k * step + i]


def gemv(block: int, c: Pointer, a: Pointer, b: Pointer, addend: Pointer, shape: Shape, batches: Dimensions) -> None:
    batch, strip = divmod(block, shape.strips)
    at, start = locate((0, 0), batches, batch)[0], strip * shape.strip
    x, matrix = (a + at[0], b + at[1]) if shape.vector_is_a else (b + at[1], a + at[0])
    y, count = c + batch * shape.outputs + start, lesser(shape.strip, shape.outputs - start)
    for i in range(count):
        y[i] = addend[(start + i) * shape.addend_step] if shape.has_addend else 0
    if shape.depth_step == 1 and shape.vector_step == 1:
        _dot_rows(y, matrix + start * shape.output_step, x, count, shape)
    else:
        _add_columns(y, matrix + start, x, count, shape)


def plan(dtype: DType, product: Product, batches: Dimensions, count: int) -> Launch | None:
    """None if neither side is a vector, or the matrix has no contiguous direction to read it in."""
    if product.rows == 1:
        outputs, steps, addend_step = product.columns, (product.b_column, product.b_row, product.a_column), 1
    elif product.columns == 1:
        outputs, steps, addend_step = product.rows, (product.a_row, product.a_column, product.b_row), product.addend_row
    else:
        return None
    strip = round_up(ceil_div(BLOCK_ELEMENTS, product.depth + 1), 4)
    if steps[1:] != (1, 1):
        if steps[0] != 1 or product.depth > RUN:
            return None
        strip = min(MAX_STRIP, round_up(max(strip, outputs // 4, 256), 64))
    strips = ceil_div(outputs, strip)
    shape = Shape(outputs, product.depth, *steps, product.rows == 1, addend_step, product.has_addend, strip, strips)
    return prepare(
        gemv, BLOCK, *[pointer(dtype)] * 4, shape, batches, blocks=count * strips, work=outputs * product.depth
    )
