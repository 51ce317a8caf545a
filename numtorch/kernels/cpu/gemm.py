"""Matrix products in float32 and float64: any strides, batched, with an optional addend.

A block of work is a rectangle of the result. For each slice of the inner dimension, it packs its part of B into panels
that stay in the L2 cache, and sweeps rows of A across them. Row-major A is read where it lies. Column-major A would
alias in the cache, so a band of its rows is copied side by side first.

Each element is summed in the same order however the result is divided, so the division may follow the thread count.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from numtorch.dtypes import DType
from numtorch.kernels.cpu import gemv, pool, walk
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.tile import ROWS, multiply_rows, pack_panel, panel_registers
from numtorch.kernels.cpu.walk import Dimensions, locate
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import BLOCK, Scratch, pointer
from numtorch.kernels.jit.lang import Pointer, Static, lanes, lesser, load_first, prefetch, routine, store
from numtorch.kernels.space import Launch, Product, ceil_div, round_up

MAX_DEPTH_BYTES = 1024  # of one row of A, so that a tile's rows stay in the L1 cache
PACKED_B_BYTES = 256 << 10
PACKED_A_ROWS = 8 * ROWS
PARALLEL_WORK = 400_000  # multiply-adds that are worth a thread
FETCH_AHEAD = 8  # rows


class Blocking(NamedTuple):
    rows: int
    columns: int
    depth: int
    row_blocks: int
    column_blocks: int


@routine
def _fetch_row(row: Pointer, length: int) -> None:
    """Rows that lie far apart are each too short for the processor to see a stream in them."""
    for i in range(0, length, lanes(row)):
        prefetch(row + i)
    prefetch(row + (length - 1))


@routine
def _pack_columns_of_a(packed: Pointer, a: Pointer, step: int, depth: int, rows: int) -> None:
    for k in range(depth):
        _fetch_row(a + (k + FETCH_AHEAD) * step, rows)
        for row in range(0, rows, lanes(a)):
            store(packed + k * PACKED_A_ROWS + row, load_first(a + k * step + row, rows - row, 0))


@routine
def _pack_b(packed: Pointer, b: Pointer, step: int, column_step: int, depth: int, columns: int, width: Static) -> None:
    panel = lanes(b, width)
    if column_step == 1:  # along the rows of B, which the processor prefetches
        for k in range(depth):
            _fetch_row(b + (k + FETCH_AHEAD) * step, columns)
            for column in range(0, columns, panel):
                store(
                    packed + column * depth + k * panel, load_first(b + k * step + column, columns - column, 0, width)
                )
    else:
        for column in range(0, columns, panel):
            pack_panel(
                packed + column * depth, b + column * column_step, step, column_step, depth, columns - column, width
            )


def gemm(
    block: int, c: Pointer, a: Pointer, b: Pointer, addend: Pointer, packed_a: Pointer, packed_b: Pointer,
    shape: Product, batches: Dimensions, blocking: Blocking, width: Static,
) -> None:  # fmt: skip
    batch, rest = divmod(block, blocking.row_blocks * blocking.column_blocks)
    top, left = rest // blocking.column_blocks * blocking.rows, rest % blocking.column_blocks * blocking.columns
    rows, columns = lesser(blocking.rows, shape.rows - top), lesser(blocking.columns, shape.columns - left)
    at = locate((0, 0), batches, batch)[0]
    c_row, panel = shape.columns, lanes(c, width)
    c += (batch * shape.rows + top) * c_row + left
    a += at[0] + top * shape.a_row
    b += at[1] + left * shape.b_column
    addend += top * shape.addend_row + left
    addend_row, has_addend = shape.addend_row, shape.has_addend != 0
    packs_a = shape.a_row == 1 and shape.a_column > PACKED_A_ROWS // 2
    k = 0
    while True:
        depth = lesser(blocking.depth, shape.depth - k)
        _pack_b(packed_b, b + k * shape.b_row, shape.b_row, shape.b_column, depth, columns, width)
        for row in range(0, rows, ROWS):
            strip, a_row, a_step = a + row * shape.a_row + k * shape.a_column, shape.a_row, shape.a_column
            if packs_a:
                if row % PACKED_A_ROWS == 0:
                    _pack_columns_of_a(packed_a, strip, a_step, depth, lesser(PACKED_A_ROWS, rows - row))
                strip, a_step = packed_a + row % PACKED_A_ROWS, PACKED_A_ROWS
            multiply_rows(
                c + row * c_row, c_row, lesser(ROWS, rows - row), columns, strip, a_row, a_step,
                packed_b, panel, panel * depth, depth, addend + row * addend_row, addend_row, has_addend, width,
            )  # fmt: skip
        k += depth
        if k >= shape.depth:
            return
        addend, addend_row, has_addend = c, c_row, True


def _blocking(product: Product, batches: int, dtype: DType, panel: int) -> Blocking:
    """The division that finishes soonest, counting each block's packing as well as its arithmetic."""
    rows, columns, full_depth = product.rows, product.columns, max(product.depth, 1)
    depth = round_up(ceil_div(full_depth, ceil_div(full_depth * dtype.itemsize, MAX_DEPTH_BYTES)), 8)
    threads = max(1, min(pool.get_num_threads(), batches * rows * columns * full_depth // PARALLEL_WORK))
    fewest = ceil_div(columns, max(panel, PACKED_B_BYTES // (depth * dtype.itemsize) // panel * panel))
    cost_of_a_row = 12 if product.a_row == 1 else 3  # in columns of arithmetic

    def divide(row_blocks: int, column_blocks: int) -> Blocking:
        height, breadth = round_up(ceil_div(rows, row_blocks), ROWS), round_up(ceil_div(columns, column_blocks), panel)
        return Blocking(height, breadth, depth, ceil_div(rows, height), ceil_div(columns, breadth))

    def time(blocking: Blocking) -> float:
        rounds = ceil_div(batches * blocking.row_blocks * blocking.column_blocks, threads)
        unevenness = 0.1 * (threads > 1)  # threads never keep exact pace, and smaller blocks let them even out
        return (rounds + unevenness) * (blocking.rows + 8) * (blocking.columns + cost_of_a_row)

    counts = sorted({1, 2, 4, max(1, math.isqrt(threads)), threads, 2 * threads})
    candidates = [divide(down, across) for down in counts for across in {round_up(fewest, count) for count in counts}]
    return min(candidates, key=time) if threads > 1 else divide(1, fewest)


def plan_matmul(
    dtype: DType, product: Product, batch_shape: tuple[int, ...], a_strides: tuple[int, ...], b_strides: tuple[int, ...]
) -> Launch:
    """Launched with the addresses of the contiguous result, A, B and the addend. Strides count elements."""
    count = math.prod(batch_shape)
    batches = walk.batch_dimensions(batch_shape, a_strides, b_strides)
    if (launch := gemv.plan(dtype, product, batches, count)) is not None:
        return launch
    registers = panel_registers(dtype, product.columns)
    blocking = _blocking(product, count, dtype, registers * target.host().lanes(dtype))
    return prepare(
        gemm, BLOCK, *[pointer(dtype)] * 4,
        Scratch(dtype, PACKED_A_ROWS * blocking.depth), Scratch(dtype, blocking.columns * blocking.depth),
        product, batches, blocking, Static(registers),
        blocks=count * blocking.row_blocks * blocking.column_blocks,
        work=count * product.rows * product.columns * (product.depth + 1) // 8,
    )  # fmt: skip
