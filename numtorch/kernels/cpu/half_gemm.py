"""Matrix products of halves. Both operands are widened as they are packed, and the sums are rounded once, at the end.

Where the processor multiplies pairs of bfloat16s, the packed rows are then joined two by two, which halves the steps.
"""

from __future__ import annotations

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.cpu import gemm
from numtorch.kernels.cpu.gemm import Blocking, rectangle, runs_of_b, want_share
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.prefetch import CAPACITY, want
from numtorch.kernels.cpu.tile import ROWS, multiply_rows, pack_panel, panel_registers
from numtorch.kernels.cpu.walk import Dimensions, locate
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import BLOCK, Fixed, Scratch, pointer
from numtorch.kernels.jit.lang import (
    Pointer,
    Static,
    address_of,
    as_pointer,
    elementwise,
    greater,
    lanes,
    lesser,
    load,
    load_first,
    routine,
    splat,
    store,
    store_first,
)
from numtorch.kernels.scalar import Scalar, shift_right_logical
from numtorch.kernels.space import Launch, Product

MAX_ROWS, MAX_COLUMNS = 528, 256  # of a block, whose sums stay in the L2 cache
PIECE = 32  # rows that are joined while they are in the L1 cache
BAND = 48  # rows of A that are packed together: whole tiles, and whole registers


@elementwise
def _paired(low: Scalar, high: Scalar) -> Scalar:
    return (shift_right_logical(low.view(dtypes.int32), 16) | high.view(dtypes.int32)).view(dtypes.float32)


@routine
def _pack(
    packed: Pointer, pitch: int, source: Pointer, step: int, column_step: int, depth: int, columns: int, joins: int,
    width: Static,
) -> None:  # fmt: skip
    """Into panels that are `pitch` apart. The source is read along the direction in which it is contiguous."""
    wide, pieces = lanes(packed, width), (depth + PIECE - 1) // PIECE
    panels = (columns + wide - 1) // wide
    for number in range(pieces * panels):
        piece, panel = divmod(number, panels) if column_step == 1 else (number % pieces, number // pieces)
        count, to = lesser(PIECE, depth - piece * PIECE), packed + (panel * pitch + (piece * PIECE >> joins) * wide)
        start = source + (piece * PIECE * step + panel * wide * column_step)
        pack_panel(to, start, step, column_step, count, columns - panel * wide, width)
        for k in range(0, count * joins, 2):
            for i in range(k * wide, (k + 1) * wide, lanes(to)):
                second = load(to + (i + wide)) if k + 1 < count else splat(0, to)
                store(to + (i - k // 2 * wide), _paired(load(to + i), second))


def half_gemm(
    block: int, c: Pointer, a: Pointer, b: Pointer, addend: Pointer,
    sums: Pointer, packed_a: Pointer, packed_b: Pointer, wanted: Pointer, shape: Product, batches: Dimensions,
    blocking: Blocking, joins: int, factor: Static, band: Static, width: Static,
) -> None:  # fmt: skip
    batch, top, left, rows, columns = rectangle(block, blocking, shape)
    at, panel, pitch = locate((0, 0), batches, batch)[0], lanes(sums, width), blocking.columns
    a, b = a + (at[0] + top * shape.a_row), b + (at[1] + left * shape.b_column)
    b_panel = panel * ((blocking.depth >> joins) + PIECE)
    for k in range(0, greater(shape.depth, 1), blocking.depth):
        depth = lesser(blocking.depth, shape.depth - k)
        steps = (depth + joins) >> joins
        _pack(packed_b, b_panel, b + k * shape.b_row, shape.b_row, shape.b_column, depth, columns, joins, width)
        coming = runs_of_b(b + (k + depth) * shape.b_row, lesser(depth, shape.depth - k - depth), columns, shape)
        for row in range(0, rows, ROWS):
            want_share(wanted, coming, row, rows)
            if shape.a_column == 1:
                want(wanted, a + ((row + BAND) * shape.a_row + k), shape.a_row, lesser(ROWS, rows - row - BAND), depth)
            if row % BAND == 0:
                source = a + (row * shape.a_row + k * shape.a_column)
                _pack(packed_a, 0, source, shape.a_column, shape.a_row, depth, lesser(BAND, rows - row), joins, band)
            tile, strip = sums + row * pitch, as_pointer(address_of(packed_a + row % BAND), factor)
            multiply_rows(
                tile, pitch, lesser(ROWS, rows - row), columns, strip, 1, BAND,
                as_pointer(address_of(packed_b), factor), panel, b_panel, steps, tile, pitch, k > 0,
                address_of(wanted), width,
            )  # fmt: skip
    for row in range(rows):
        results = c + ((batch * shape.rows + top + row) * shape.columns + left)
        added = addend + ((top + row) * shape.addend_row + left)
        for i in range(0, columns, lanes(sums)):
            total = load(sums + (row * pitch + i))
            store_first(
                results + i, columns - i, total + load_first(added + i, columns - i, 0) if shape.has_addend else total
            )


def plan(dtype: DType, product: Product, batches: Dimensions, count: int) -> Launch:
    host, wide = target.host(), dtypes.float32
    registers, joins = (
        panel_registers(wide, product.columns),
        dtype is dtypes.bfloat16 and host.multiplies_bfloat16_pairs,
    )
    panel = registers * host.lanes(wide)
    blocking = gemm.divided(product, count, dtype if joins else wide, panel, MAX_ROWS, MAX_COLUMNS)
    sizes = blocking.rows * blocking.columns, BAND * (blocking.depth + 1), blocking.columns * (blocking.depth + PIECE)
    return prepare(
        half_gemm, BLOCK, *[pointer(dtype)] * 4, *(Scratch(wide, size) for size in sizes),
        Scratch(dtypes.int64, CAPACITY), product, batches, blocking, Fixed(joins),
        Static(dtypes.int32 if joins else wide), Static(BAND // host.lanes(wide)), Static(registers),
        blocks=count * blocking.row_blocks * blocking.column_blocks, work=gemm.work_of(product, count), writes=(0,),
    )  # fmt: skip
