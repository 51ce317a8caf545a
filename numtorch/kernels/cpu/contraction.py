"""Matrix products whose rows and depth each run over several dimensions: convolution and both of its gradients.

A block of work is a rectangle of the result. It lists the offsets of its rows, and of one slice of the depth at a time.
A is then read where it lies, so windows that overlap are never copied. B is packed into panels, and the rectangle is
summed in scratch memory, so that a vector always runs along the columns, whatever the layouts of B and C are.

Each element is summed in the same order however the result is divided, so the division may follow the thread count.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.cpu import pool, walk
from numtorch.kernels.cpu.gemm import MAX_DEPTH_BYTES, PARALLEL_WORK
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.pairs import factor_type
from numtorch.kernels.cpu.register_transpose import store_row, transpose, turned_square
from numtorch.kernels.cpu.tile import FULL_HEIGHT, ROWS, add_product, panel_registers, registers_for, row_of_b, zero_row
from numtorch.kernels.cpu.walk import Dimensions, locate, step
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import BLOCK, Scratch, pointer
from numtorch.kernels.jit.lang import (
    Pointer,
    Static,
    Vector,
    address_of,
    as_pointer,
    fitted,
    lane_indices,
    lanes,
    lesser,
    load,
    load_first,
    numbers,
    outlined,
    routine,
    store,
    store_first,
    unrolled,
)
from numtorch.kernels.space import Axis, Contraction, Launch, Operand, ceil_div, coalesced, round_up
from numtorch.kernels.traced import cheapest

TOTALS_BYTES = 256 << 10
MAX_PANELS = 4
SHORT_RUN = 3  # results that lie side by side, and are still too few to be worth a transposition


class Geometry(NamedTuple):
    rows: int
    depth: int
    columns: Axis
    b_length: int  # how many elements may be read from B's address on


class Blocking(NamedTuple):
    rows: int
    columns: int
    depth: int
    row_blocks: int
    column_blocks: int


class Tables(NamedTuple):
    c_rows: Pointer
    a_rows: Pointer
    a_depth: Pointer
    b_depth: Pointer


@outlined
def _list_offsets(firsts: Pointer, seconds: Pointer, dims: Dimensions, start: int, count: int) -> None:
    at, straight = locate((0, 0), dims, start)
    for i in range(count):
        firsts[i], seconds[i] = at
        at, straight = step((0, 0), dims, start + i + 1, at, straight)


@routine
def _run_length(offsets: Pointer, most: int) -> int:
    """How many of some rising offsets follow each other with no gap."""
    if offsets[most - 1] - offsets[0] == most - 1:
        return most
    length = 1
    while offsets[length] - offsets[0] == length:
        length += 1
    return length


@outlined
def _pack(
    panel: Pointer, b: Pointer, offsets: Pointer, depth: int, columns: int, column_step: int, room: int,
    square: Pointer, width: Static,
) -> None:  # fmt: skip
    """Transposes a square from each offset on, and keeps those of its rows that are wanted."""
    wide, side = lanes(b, width), lanes(b)
    if column_step == 1:
        for k in range(depth):
            store(panel + k * wide, load_first(b + offsets[k], columns, 0, width))
        return
    for column in range(0, lesser(columns, wide), side):
        count, k = lesser(side, columns - column), 0
        while k < depth:
            first, left = offsets[k], room - (column + count - 1) * column_step
            turned = turned_square(b + (first + column * column_step), column_step, count, left - first, 0)
            if k + side <= depth and _is_run(offsets + k, side):
                unrolled(store_row, lane_indices(b), turned, panel + (k * wide + column), wide, side)
                k += side
            else:
                unrolled(store_row, lane_indices(b), turned, square, side, side)
                while k < depth and 0 <= offsets[k] - first < side:
                    store(panel + (k * wide + column), load(square + (offsets[k] - first) * side))
                    k += 1


@routine
def _is_run(offsets: Pointer, count: int) -> bool:
    misses = 0
    for i in range(count):
        misses |= offsets[i] - offsets[0] - i
    return misses == 0


@outlined
def _unpack(
    c: Pointer, offsets: Pointer, rows: int, columns: int, column_step: int, totals: Pointer, width: Static
) -> None:
    wide, side, columns = lanes(c, width), lanes(c), lesser(columns, lanes(c, width))
    if column_step == 1:
        for row in range(rows):
            store_first(c + offsets[row], columns, load(totals + row * wide, width))
        return
    for column in range(0, columns, side):
        row, target, count = 0, c + column * column_step, lesser(side, columns - column)
        while row < rows:
            source, height = totals + (row * wide + column), _run_length(offsets + row, lesser(side, rows - row))
            if height > SHORT_RUN:
                transpose(target + offsets[row], column_step, source, wide, height, count)
            else:
                height = lesser(SHORT_RUN, rows - row)
                for n in range(count):
                    for i in range(height):
                        target[offsets[row + i] + n * column_step] = source[i * wide + n]
            row += height


@routine
def _row_of_a(row: int, a: Pointer, rows: Pointer) -> Pointer:
    return a + rows[row]


@routine
def _finish(number: int, total: Vector, target: Pointer, addend: Pointer) -> None:
    store(target + number * lanes(target), total + load(addend + number * lanes(target)))


@routine
def _finish_row(row: int, sums: tuple, totals: Pointer, wide: int, addend: Pointer, addend_row: int) -> None:
    unrolled(_finish, numbers(sums), sums, totals + row * wide, addend + row * addend_row)


@routine
def _tile(
    width: Static, totals: Pointer, wide: int, addend: Pointer, addend_row: int, a: Pointer, rows: Pointer,
    offsets: Pointer, depth: int, b: Pointer,
) -> None:  # fmt: skip
    each = numbers(FULL_HEIGHT)
    starts, sums = unrolled(_row_of_a, each, a, rows), unrolled(zero_row, each, totals, width)
    for k in range(depth):
        sums = unrolled(add_product, sums, starts, offsets[k], row_of_b(b + k * wide, width))
    unrolled(_finish_row, each, sums, totals, wide, addend, addend_row)


def contract(
    block: int, c: Pointer, a: Pointer, b: Pointer, bias: Pointer,
    totals: Pointer, packed: Pointer, starts: Pointer, square: Pointer, tables: Tables,
    shape: Geometry, batches: Dimensions, row_dims: Dimensions, depth_dims: Dimensions, blocking: Blocking,
    factor: Static, width: Static,
) -> None:  # fmt: skip
    batch, rest = divmod(block, blocking.row_blocks * blocking.column_blocks)
    top, left = rest // blocking.column_blocks * blocking.rows, rest % blocking.column_blocks * blocking.columns
    rows, columns = lesser(blocking.rows, shape.rows - top), lesser(blocking.columns, shape.columns.size - left)
    at, wide = locate((0, 0, 0), batches, batch)[0], lanes(c, width)
    c, a, b_start = c + (at[0] + left * shape.columns.c), a + at[1], at[2] + left * shape.columns.b
    _list_offsets(tables.c_rows, tables.a_rows, row_dims, top, rows)
    for row in range(rows, rows + ROWS):  # rows past the edge repeat the first, and are not unpacked
        tables.a_rows[row] = tables.a_rows[0]
    for column in range(0, columns, wide):
        given = columns - column if address_of(bias) else 0
        store(starts + column, load_first(bias + (batch * shape.columns.size + left + column), given, 0, width))
    for k in range(0, shape.depth, blocking.depth):
        depth = lesser(blocking.depth, shape.depth - k)
        _list_offsets(tables.a_depth, tables.b_depth, depth_dims, k, depth)
        for column in range(0, columns, wide):
            first = b_start + column * shape.columns.b
            _pack(
                packed + column * depth, b + first, tables.b_depth, depth, columns - column, shape.columns.b,
                shape.b_length - first, square, width,
            )  # fmt: skip
        for row in range(0, rows, ROWS):
            for column in range(0, columns, wide):
                tile = totals + (column * blocking.rows + row * wide)
                fitted(
                    _tile, width, registers_for(columns - column, a), tile, wide, tile if k else starts + column,
                    wide if k else 0, as_pointer(address_of(a), factor), tables.a_rows + row, tables.a_depth, depth,
                    as_pointer(address_of(packed + column * depth), factor),
                )  # fmt: skip
    for column in range(0, columns, wide):
        target, source = c + column * shape.columns.c, totals + column * blocking.rows
        _unpack(target, tables.c_rows, rows, columns - column, shape.columns.c, source, width)


def _blocking(shape: Geometry, batches: int, dtype: DType, panel: int) -> Blocking:
    """The division that finishes soonest, counting each block's packing as well as its arithmetic."""
    rows, columns = shape.rows, shape.columns.size
    depth = round_up(ceil_div(shape.depth, ceil_div(shape.depth * dtype.itemsize, MAX_DEPTH_BYTES)), 16)
    threads = int(max(1, min(pool.get_num_threads(), batches * rows * columns * shape.depth // PARALLEL_WORK)))

    def divide(panels: int, more_blocks: int) -> Blocking:
        breadth = min(panels * panel, round_up(columns, panel))
        row_blocks = ceil_div(rows * breadth * dtype.itemsize, TOTALS_BYTES) + more_blocks
        height = round_up(ceil_div(rows, row_blocks), 8 * ROWS if rows > 32 * ROWS * row_blocks else ROWS)
        return Blocking(height, breadth, depth, ceil_div(rows, height), ceil_div(columns, breadth))

    def time(blocking: Blocking) -> float:
        rounds = ceil_div(batches * blocking.row_blocks * blocking.column_blocks, threads)
        unevenness = 0.2 * (threads > 1)
        return (rounds + unevenness) * (blocking.rows + 16) * (blocking.columns + 4)

    extra = {0, 1, 2, 3, *(count * threads - 1 for count in (1, 2, 4))}
    return cheapest([divide(panels, more) for panels in range(1, MAX_PANELS + 1) for more in sorted(extra)], time)


def _dimensions(axes: Sequence[Axis], *operands: str, order_by: str = "") -> Dimensions:
    """Ordered by the strides of one operand, so that its offsets rise; or else with the last axis the fastest."""
    fastest_first = sorted(range(len(axes)), key=lambda n: (abs(getattr(axes[n], order_by, 0)), -n))
    strides = [Operand(dtypes.uint8, tuple(getattr(axis, name) for axis in axes)) for name in operands]
    sizes, merged, _ = coalesced([axis.size for axis in axes], strides, fastest_first, 0)
    return walk.dimensions(sizes, merged, range(len(sizes)))


def plan_contraction(dtype: DType, work: Contraction, b_length: int, of_pairs: DType | None = None) -> Launch:
    """Launched with the addresses of C, A, B, and a contiguous bias of [*batches, columns] or null. No size is 0.

    With `of_pairs`, the elements of A and B are pairs of bfloat16s, and C and the bias are of that dtype.
    """
    batches, rows, depth = (math.prod(axis.size for axis in each) for each in (work.batches, work.rows, work.depth))
    shape, side = Geometry(rows, depth, work.columns, b_length), target.host().lanes(dtype)
    registers = panel_registers(dtype, work.columns.size)
    blocking = _blocking(shape, batches, dtype, registers * side)
    counts = blocking.rows * blocking.columns, blocking.depth * blocking.columns, blocking.columns, side * side
    tables = Tables(*(Scratch(dtypes.int64, n) for n in [blocking.rows + ROWS] * 2 + [blocking.depth] * 2))
    return prepare(
        contract,
        BLOCK,
        *map(pointer, (of_pairs or dtype, dtype, dtype, of_pairs or dtype)),
        *(Scratch(dtype, count) for count in counts),
        tables,
        shape,
        _dimensions(work.batches, "c", "a", "b"),
        _dimensions(work.rows, "c", "a", order_by="c"),
        _dimensions(work.depth, "a", "b", order_by="b"),
        blocking,
        factor_type(dtype, bool(of_pairs)),
        Static(registers),
        blocks=batches * blocking.row_blocks * blocking.column_blocks,
        work=batches * rows * work.columns.size * depth // 4,
        writes=(0,),
    )
