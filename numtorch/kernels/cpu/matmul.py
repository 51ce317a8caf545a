"""Which kernel a matrix product gets.

A deep product with a small result is cut into parts of its depth, which a second pass adds up in order. The cuts
depend on the shape alone, so the result does not depend on the number of threads.
"""

from __future__ import annotations

import math

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels import precision
from numtorch.kernels.cpu import gemm, gemv, half_gemm, heap, pairs, walk
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.jit.arguments import BLOCK, pointer
from numtorch.kernels.jit.lang import TWO, Pointer, lanes, lesser, load_first, store_first
from numtorch.kernels.space import Launch, Product, ceil_div, round_up

SMALL_RESULT = 128 * 128
PART_DEPTH = 1024
MAX_PARTS = 64
FEWEST_ROUNDED = 32  # rows, columns and steps, below which rounding to bfloat16 wins nothing


def add_parts(block: int, c: Pointer, parts: Pointer, addend: Pointer, shape: Product, count: int, each: int) -> None:
    size = shape.rows * shape.columns
    for row in range(block * each, lesser((block + 1) * each, shape.rows)):
        for i in range(0, shape.columns, lanes(parts, TWO)):
            at, left = row * shape.columns + i, shape.columns - i
            total = load_first(parts + at, left, 0, TWO)
            for part in range(1, count):
                total += load_first(parts + (part * size + at), left, 0, TWO)
            if shape.has_addend:
                total += load_first(addend + (row * shape.addend_row + i), left, 0, TWO)
            store_first(c + at, left, total)


def _in_parts(dtype: DType, product: Product, depth: int) -> Launch:
    count, wide, size = ceil_div(product.depth, depth), dtypes.compute_dtype(dtype), product.rows * product.columns
    part = product._replace(depth=depth, has_addend=False)
    parts = walk.batch_dimensions([count], [depth * product.a_column], [depth * product.b_row])
    depths = depth, product.depth - (count - 1) * depth, count - 1
    shape = gemv.shape_of(part)
    multiply = (
        gemv.plan(dtype, wide, shape, parts, count, depths) if shape else gemm.plan(dtype, part, parts, count, depths)
    )
    if product.columns == 1 and (product.addend_row == 1 or not product.has_addend):
        product = product._replace(rows=1, columns=size)
    each = ceil_div(4 * walk.BLOCK_WORK, count * product.columns)
    add = prepare(
        add_parts, BLOCK, pointer(dtype), pointer(wide), pointer(dtype), product, count, each,
        blocks=ceil_div(product.rows, each), work=count * size // 4, writes=(0,),
    )  # fmt: skip
    allocate, nbytes = heap.allocator(), count * size * wide.itemsize

    def launch(c: int, a: int, b: int, addend: int) -> int:
        _owner, buffer = allocate(nbytes)
        return multiply(buffer, a, b, 0) | add(c, buffer, addend)

    return launch


def plan_matmul(
    dtype: DType, product: Product, batch_shape: tuple[int, ...], a_strides: tuple[int, ...], b_strides: tuple[int, ...]
) -> Launch:
    """Launched with the addresses of the contiguous result, A, B and the addend. Strides count elements."""
    count, depth, shape = math.prod(batch_shape), product.depth, gemv.shape_of(product)
    if shape and count == 1:
        depth = gemv.part_depth(shape, depth)
    elif count == 1 and product.rows * product.columns <= SMALL_RESULT and dtype not in dtypes.HALVES:
        depth = round_up(max(PART_DEPTH, depth // MAX_PARTS), 256)
    if 2 * depth <= product.depth > 0:
        return _in_parts(dtype, product, depth)
    batches, depths = walk.batch_dimensions(batch_shape, a_strides, b_strides), (product.depth, product.depth, 0)
    if shape and (shape.depth_step == shape.vector_step == 1 or product.depth <= 8 * gemv.RUN):
        return gemv.plan(dtype, dtype, shape, batches, count, depths)
    may_round = dtype is dtypes.float32 and precision.cpu_rounds_to_bfloat16 and pairs.takes_pairs(dtypes.bfloat16)
    if dtype in dtypes.HALVES or (may_round and min(product[:3]) >= FEWEST_ROUNDED):
        return half_gemm.plan(dtype, product, batches, count)
    return gemm.plan(dtype, product, batches, count, depths)
