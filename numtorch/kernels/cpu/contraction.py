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
from numtorch.kernels.cpu.tile import ROWS, panel_registers
from numtorch.kernels.cpu.walk import Dimensions, locate, step
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import BLOCK, Scratch, pointer
from numtorch.kernels.jit.lang import (
    Pointer,
    Static,
    address_of,
    fma,
    lanes,
    lesser,
    load,
    load_first,
    outlined,
    routine,
    splat,
    store,
    store_first,
    transpose_square,
)
from numtorch.kernels.space import Axis, Contraction, Launch, Operand, ceil_div, coalesced, round_up

TOTALS_BYTES = 256 << 10
MAX_PANELS = 4


class Shape(NamedTuple):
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
def _pack_square_columns(
    panel: Pointer, wide: int, b: Pointer, offsets: Pointer, depth: int, column_step: int, room: int, square: Pointer
) -> None:
    """Transposes a square from each offset on, and keeps those of its rows that are wanted."""
    side, k = lanes(b), 0
    while k < depth:
        first = offsets[k]
        if first + side > room:
            for column in range(side):
                panel[k * wide + column] = b[first + column * column_step]
            k += 1
        elif k + side <= depth and _is_run(offsets + k, side):
            transpose_square(panel + k * wide, wide, b + first, column_step)
            k += side
        else:
            transpose_square(square, side, b + first, column_step)
            while k < depth and 0 <= offsets[k] - first < side:
                store(panel + k * wide, load(square + (offsets[k] - first) * side))
                k += 1


@routine
def _is_run(offsets: Pointer, count: int) -> bool:
    misses = 0
    for i in range(count):
        misses |= offsets[i] - offsets[0] - i
    return misses == 0


@outlined
def _pack(
    panel: Pointer, b: Pointer, offsets: Pointer, depth: int, columns: int, column_step: int, room: int,
    square: Pointer, width: Static,
) -> None:  # fmt: skip
    wide, side = lanes(b, width), lanes(b)
    if column_step == 1 or columns < wide:
        for k in range(depth):
            store(panel + k * wide, load_first(b + offsets[k], columns if column_step == 1 else 0, 0, width))
    if column_step != 1:
        squared = lesser(columns, wide) & -side
        for column in range(0, squared, side):
            left = room - (column + side - 1) * column_step
            _pack_square_columns(
                panel + column, wide, b + column * column_step, offsets, depth, column_step, left, square
            )
        for column in range(squared, lesser(columns, wide)):
            for k in range(depth):
                panel[k * wide + column] = b[offsets[k] + column * column_step]


@outlined
def _unpack(
    c: Pointer, offsets: Pointer, rows: int, columns: int, column_step: int, totals: Pointer, width: Static
) -> None:
    wide, side, row = lanes(c, width), lanes(c), 0
    columns = lesser(columns, wide)
    while row < rows:
        target, source = c + offsets[row], totals + row * wide
        if column_step == 1:
            store_first(target, columns, load(source, width))
            row += 1
            continue
        height, squared = 1, 0
        if _starts_run(offsets + row, rows - row, side):
            height, squared = side, columns & -side
            for column in range(0, squared, side):
                transpose_square(target + column * column_step, column_step, source + column, wide)
        else:
            while (
                height < side
                and row + height < rows
                and not _starts_run(offsets + row + height, rows - row - height, side)
            ):
                height += 1
        for column in range(squared, columns):
            for i in range(height):
                c[offsets[row + i] + column * column_step] = source[i * wide + column]
        row += height


@routine
def _starts_run(offsets: Pointer, left: int, side: int) -> bool:
    """For offsets that rise."""
    return left >= side and offsets[side - 1] - offsets[0] == side - 1


@routine
def _tile(
    totals: Pointer, addend: Pointer, addend_row: int, a: Pointer, rows: Pointer, offsets: Pointer, depth: int,
    b: Pointer, width: Static,
) -> None:  # fmt: skip
    a0, a1, a2, a3, a4, a5 = a + rows[0], a + rows[1], a + rows[2], a + rows[3], a + rows[4], a + rows[5]
    c0 = c1 = c2 = c3 = c4 = c5 = splat(0, a, width)
    wide = lanes(a, width)
    for k in range(depth):
        at, row = offsets[k], load(b + k * wide, width)
        c0, c1, c2 = fma(a0[at], row, c0), fma(a1[at], row, c1), fma(a2[at], row, c2)
        c3, c4, c5 = fma(a3[at], row, c3), fma(a4[at], row, c4), fma(a5[at], row, c5)
    store(totals, c0 + load(addend, width))
    store(totals + wide, c1 + load(addend + addend_row, width))
    store(totals + 2 * wide, c2 + load(addend + 2 * addend_row, width))
    store(totals + 3 * wide, c3 + load(addend + 3 * addend_row, width))
    store(totals + 4 * wide, c4 + load(addend + 4 * addend_row, width))
    store(totals + 5 * wide, c5 + load(addend + 5 * addend_row, width))


def contract(
    block: int, c: Pointer, a: Pointer, b: Pointer, bias: Pointer,
    totals: Pointer, packed: Pointer, starts: Pointer, square: Pointer, tables: Tables,
    shape: Shape, batches: Dimensions, row_dims: Dimensions, depth_dims: Dimensions, blocking: Blocking, width: Static,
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
                _tile(
                    tile, tile if k else starts + column, wide if k else 0,
                    a, tables.a_rows + row, tables.a_depth, depth, packed + column * depth, width,
                )  # fmt: skip
    for column in range(0, columns, wide):
        target, source = c + column * shape.columns.c, totals + column * blocking.rows
        _unpack(target, tables.c_rows, rows, columns - column, shape.columns.c, source, width)


def _blocking(shape: Shape, batches: int, dtype: DType, panel: int) -> Blocking:
    """The division that finishes soonest, counting each block's packing as well as its arithmetic."""
    rows, columns = shape.rows, shape.columns.size
    depth = round_up(ceil_div(shape.depth, ceil_div(shape.depth * dtype.itemsize, MAX_DEPTH_BYTES)), 16)
    threads = max(1, min(pool.get_num_threads(), batches * rows * columns * shape.depth // PARALLEL_WORK))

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
    return min((divide(panels, more) for panels in range(1, MAX_PANELS + 1) for more in sorted(extra)), key=time)


def _dimensions(axes: Sequence[Axis], *operands: str, order_by: str = "") -> Dimensions:
    """Ordered by the strides of one operand, so that its offsets rise; or else with the last axis the fastest."""
    fastest_first = sorted(range(len(axes)), key=lambda n: (abs(getattr(axes[n], order_by, 0)), -n))
    strides = [Operand(dtypes.uint8, tuple(getattr(axis, name) for axis in axes)) for name in operands]
    sizes, merged, _ = coalesced([axis.size for axis in axes], strides, fastest_first, 0)
    return walk.dimensions(sizes, merged, range(len(sizes)))


def plan_contraction(dtype: DType, work: Contraction, b_length: int) -> Launch:
    """Launched with the addresses of C, A, B, and a contiguous bias of [*batches, columns] or null. No size is 0."""
    batches, rows, depth = (math.prod(axis.size for axis in each) for each in (work.batches, work.rows, work.depth))
    shape, side = Shape(rows, depth, work.columns, b_length), target.host().lanes(dtype)
    registers = panel_registers(dtype, work.columns.size)
    blocking = _blocking(shape, batches, dtype, registers * side)
    counts = blocking.rows * blocking.columns, blocking.depth * blocking.columns, blocking.columns, side * side
    tables = Tables(*(Scratch(dtypes.int64, n) for n in [blocking.rows + ROWS] * 2 + [blocking.depth] * 2))
    return prepare(
        contract, BLOCK, *[pointer(dtype)] * 4, *(Scratch(dtype, count) for count in counts), tables, shape,
        _dimensions(work.batches, "c", "a", "b"), _dimensions(work.rows, "c", "a", order_by="c"),
        _dimensions(work.depth, "a", "b", order_by="b"), blocking, Static(registers),
        blocks=batches * blocking.row_blocks * blocking.column_blocks,
        work=batches * rows * work.columns.size * depth // 4,
    )  # fmt: skip
