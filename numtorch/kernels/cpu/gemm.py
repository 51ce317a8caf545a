"""Matrix products in float32 and float64: any strides, batched, with an optional addend.

A block of work is a rectangle of the result. For each slice of the inner dimension, it packs its part of B into panels
that stay in the L2 cache, and sweeps rows of A across them. Row-major A is read where it lies. Column-major A would
alias in the cache, so a band of its rows is copied side by side first.

While a strip is multiplied, the next one and a share of the next slice of B are fetched.

Each element is summed in the same order however the result is divided, so the division may follow the thread count.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.cpu import epilogue, pool
from numtorch.kernels.cpu.launch import ARGUMENT_COUNT, CONVERSIONS, KERNEL, Prepared, prepare
from numtorch.kernels.cpu.prefetch import CAPACITY, want
from numtorch.kernels.cpu.tile import ROWS, multiply_rows, pack_panel, panel_registers
from numtorch.kernels.cpu.walk import Dimensions, locate
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import BLOCK, Addresses, Scratch, pointer
from numtorch.kernels.jit.lang import (
    FOUR,
    Pointer,
    Static,
    address_of,
    call_address,
    greater,
    lanes,
    lesser,
    load_first,
    prefetch,
    routine,
    stack_words,
    store,
)
from numtorch.kernels.space import Launch, Product, ceil_div, round_up
from numtorch.kernels.traced import cheapest

MAX_DEPTH_BYTES = 1024  # of one row of A, so that a tile's rows stay in the L1 cache
MAX_COLUMNS = 1024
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


@routine
def rectangle(number: int, blocking: Blocking, shape: Product) -> tuple[int, int, int, int, int]:
    """Its batch, first row, first column, and its numbers of rows and columns."""
    batch, rest = divmod(number, blocking.row_blocks * blocking.column_blocks)
    down, across = divmod(rest, blocking.column_blocks)
    top, left = down * blocking.rows, across * blocking.columns
    return batch, top, left, lesser(blocking.rows, shape.rows - top), lesser(blocking.columns, shape.columns - left)


class Runs(NamedTuple):
    """A slice of B, as it lies in memory."""

    first: Pointer
    stride: int
    total: int
    length: int


@routine
def runs_of_b(b: Pointer, depth: int, columns: int, shape: Product) -> Runs:
    if shape.b_column == 1:
        return Runs(b, shape.b_row, depth, columns)
    return Runs(b, shape.b_column, columns if shape.b_row == 1 else 0, depth)


@routine
def want_share(wanted: Pointer, runs: Runs, row: int, rows: int) -> None:
    """Starts a list with this strip's share of the runs."""
    each = (runs.total * ROWS + rows - 1) // rows
    done, wanted[0] = row // ROWS * each, 0
    want(wanted, runs.first + done * runs.stride, runs.stride, lesser(each, runs.total - done), runs.length)


@routine
def _want_next_rows(wanted: Pointer, a: Pointer, row: int, rows: int, depth: int, shape: Product) -> None:
    if shape.a_column == 1:
        want(wanted, a + (row + ROWS) * shape.a_row, shape.a_row, lesser(ROWS, rows - row - ROWS), depth)
    elif shape.a_row == 1:
        band, each = row - row % PACKED_A_ROWS + PACKED_A_ROWS, depth * ROWS // PACKED_A_ROWS
        first = a + (band + row % PACKED_A_ROWS // ROWS * each * shape.a_column)
        want(wanted, first, shape.a_column, each, lesser(PACKED_A_ROWS, rows - band))


def gemm(
    block: int, results: Pointer, lefts: Pointer, rights: Pointer, addends: Pointer,
    packed_a: Pointer, packed_b: Pointer, wanted: Pointer, shape: Product, batches: Dimensions, depths: tuple,
    blocking: Blocking, each: int, total: int, fetches: int, width: Static, finish: tuple, streams: Pointer,
    finish_slots: int,
) -> None:  # fmt: skip
    """`depths` has the depth of most batches, then that of one, and which that is.

    `finish` has the addresses of an epilogue's code and words, or zeros, and `streams` lists its other operands.
    """
    strip_area = stack_words(FOUR)
    c_row, panel, wanted[0] = shape.columns, lanes(results, width), 0
    packs_a = shape.a_row == 1 and shape.a_column > PACKED_A_ROWS // 2
    for number in range(block * each, lesser((block + 1) * each, total)):
        batch, top, left, rows, columns = rectangle(number, blocking, shape)
        at, full_depth = locate((0, 0), batches, batch)[0], depths[1] if batch == depths[2] else depths[0]
        c = results + ((batch * shape.rows + top) * c_row + left)
        a, b = lefts + (at[0] + top * shape.a_row), rights + (at[1] + left * shape.b_column)
        addend, addend_row = addends + (top * shape.addend_row + left), shape.addend_row
        has_addend = shape.has_addend != 0
        for k in range(0, greater(full_depth, 1), blocking.depth):
            depth = lesser(blocking.depth, full_depth - k)
            _pack_b(packed_b, b, shape.b_row, shape.b_column, depth, columns, width)
            b += depth * shape.b_row
            coming = runs_of_b(b, lesser(depth, full_depth - k - depth), columns, shape)
            if fetches and k + depth == full_depth and number + 1 < total:
                following = rectangle(number + 1, blocking, shape)
                first = rights + (locate((0, 0), batches, following[0])[0][1] + following[2] * shape.b_column)
                coming = runs_of_b(first, lesser(blocking.depth, full_depth), following[4], shape)
            for row in range(0, rows, ROWS):
                is_finishing = finish[0] != 0 and k + depth >= full_depth
                strip_area[epilogue.TOP] = batch * shape.rows + top + row
                strip_area[epilogue.ROWS] = lesser(ROWS, rows - row)
                strip_area[epilogue.LEFT], strip_area[epilogue.COLUMNS] = left, columns
                if fetches:
                    want_share(wanted, coming, row, rows)
                    _want_next_rows(wanted, a, row, rows, depth, shape)
                    want(wanted, c + (row + ROWS) * c_row, c_row, lesser(ROWS, rows - row - ROWS), columns)
                    if is_finishing:
                        epilogue.want_operands(wanted, streams, finish_slots, strip_area)
                strip, a_row, a_step = a + row * shape.a_row, shape.a_row, shape.a_column
                if packs_a:
                    if row % PACKED_A_ROWS == 0:
                        _pack_columns_of_a(packed_a, strip, a_step, depth, lesser(PACKED_A_ROWS, rows - row))
                    strip, a_step = packed_a + row % PACKED_A_ROWS, PACKED_A_ROWS
                multiply_rows(
                    c + row * c_row, c_row, lesser(ROWS, rows - row), columns, strip, a_row, a_step, packed_b, panel,
                    panel * depth, depth, addend + row * addend_row, addend_row, has_addend, address_of(wanted), width,
                )  # fmt: skip
                if is_finishing:
                    call_address(finish[0], finish_slots, finish[1], address_of(strip_area), 0)
            a, addend, addend_row, has_addend = a + depth * shape.a_column, c, c_row, True


def divided(product: Product, batches: int, dtype: DType, panel: int, max_rows: int, max_columns: int) -> Blocking:
    """The division that finishes soonest, counting each block's packing as well as its arithmetic."""
    rows, columns, full_depth = product.rows, product.columns, max(product.depth, 1)
    depth = round_up(ceil_div(full_depth, ceil_div(full_depth * dtype.itemsize, MAX_DEPTH_BYTES)), 8)
    threads = int(max(1, min(pool.get_num_threads(), batches * rows * columns * full_depth // PARALLEL_WORK)))
    widest = max(panel, min(target.cache_bytes() // 2 // (depth * dtype.itemsize), max_columns) // panel * panel)
    fewest_down, fewest_across = ceil_div(rows, max_rows), ceil_div(columns, widest)
    cost_of_a_row = 12 if product.a_row == 1 or dtype in dtypes.HALVES else 3  # in columns of arithmetic

    def divide(row_blocks: int, column_blocks: int) -> Blocking:
        height, breadth = round_up(ceil_div(rows, row_blocks), ROWS), round_up(ceil_div(columns, column_blocks), panel)
        return Blocking(height, breadth, depth, ceil_div(rows, height), ceil_div(columns, breadth))

    def time(blocking: Blocking) -> float:
        rounds = ceil_div(batches * blocking.row_blocks * blocking.column_blocks, threads)
        unevenness = 0.1 * (threads > 1)  # threads never keep exact pace, and smaller blocks let them even out
        return (rounds + unevenness) * (blocking.rows + 8) * (blocking.columns + cost_of_a_row)

    counts = sorted({1, 2, 4, max(1, math.isqrt(threads)), threads, 2 * threads})
    candidates = [
        divide(round_up(fewest_down, down), round_up(fewest_across, across)) for down in counts for across in counts
    ]
    return cheapest(candidates, time) if threads > 1 else candidates[0]


def work_of(product: Product, count: int) -> int:
    return count * product.rows * product.columns * (product.depth + 1) // 8


class PlannedProduct(NamedTuple):
    """What the compiler needs to plan a product again, with an epilogue."""

    dtype: DType
    product: Product
    batches: Dimensions
    batch_count: int
    depths: tuple[int, int, int]

    @property
    def sizes(self) -> tuple[int, int]:
        return self.product.columns, self.batch_count * self.product.rows


def plan(
    dtype: DType, product: Product, batches: Dimensions, count: int, depths: tuple[int, int, int],
    finish: Prepared | None = None, streams: Sequence[epilogue.Stream] = (),
) -> Launch:  # fmt: skip
    """With an epilogue, the launch takes the first word of each of its arguments too. `streams` are fetched for it."""
    more = 0 if finish is None else finish.word(ARGUMENT_COUNT)
    words = 0 if finish is None else finish.address() + 8 * (CONVERSIONS + more)
    registers = panel_registers(dtype, product.columns)
    blocking = divided(product, count, dtype, registers * target.host().lanes(dtype), product.rows, MAX_COLUMNS)
    total = count * blocking.row_blocks * blocking.column_blocks
    each = max(1, PARALLEL_WORK // 4 // ((blocking.rows + 8) * blocking.columns * (product.depth + 8)))
    footprint = count * (product.depth * (product.rows + product.columns) + product.rows * product.columns)
    footprint += count * product.rows * product.columns * len(streams)
    fetches = footprint * dtype.itemsize > target.cache_bytes() and each == 1
    launch: Any = prepare(
        gemm, BLOCK, *[pointer(dtype)] * 4,
        Scratch(dtype, PACKED_A_ROWS * blocking.depth), Scratch(dtype, blocking.columns * blocking.depth),
        Scratch(dtypes.int64, CAPACITY), product, batches, depths, blocking, each, total, fetches, Static(registers),
        (0 if finish is None else finish.word(KERNEL), words), [len(streams), *itertools.chain(*streams)],
        Addresses(more), blocks=ceil_div(total, each), work=work_of(product, count),
        writes=(0,) if finish is None else None,
    )  # fmt: skip
    launch.__self__.meaning, launch.__self__.kept = PlannedProduct(dtype, product, batches, count, depths), finish
    return launch
