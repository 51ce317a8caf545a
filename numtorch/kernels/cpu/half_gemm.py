"""Matrix products of halves. Both operands are widened as they are packed, and the sums are rounded once, at the end.

Where the processor multiplies pairs of bfloat16s (`pairs.py`), they are packed as such; and rows of A that already hold
them side by side are read where they lie. Float32 operands come here to be rounded, if the program has allowed that.
"""

from __future__ import annotations

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.cpu import gemm
from numtorch.kernels.cpu.gemm import Blocking, rectangle, runs_of_b, want_share
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.pairs import exact_pair, factor_type, join_rows, takes_pairs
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
    greater,
    lanes,
    lesser,
    load,
    load_first,
    routine,
    store,
    store_first,
)
from numtorch.kernels.space import Launch, Product

MAX_ROWS, MAX_COLUMNS = 528, 256  # of a block, whose sums stay in the L2 cache
PIECE = 32  # rows that are joined while they are in the L1 cache
_PAIRS = Static(dtypes.float32)
BAND = 48  # rows of A that are packed together: whole tiles, and whole registers


@routine
def _holds_pairs(source: Pointer, step: int, column_step: int, depth: int, joins: int) -> bool:
    is_half = address_of(source + 1) - address_of(source) == 2
    return joins != 0 and is_half and step == 1 and (column_step | depth) & 1 == 0


@routine
def _pack(
    packed: Pointer, pitch: int, source: Pointer, step: int, column_step: int, depth: int, columns: int, joins: int,
    width: Static,
) -> None:  # fmt: skip
    """Into panels that are `pitch` apart. The source is read along the direction in which it is contiguous."""
    wide, pieces = lanes(packed, width), (depth + PIECE - 1) // PIECE
    panels = (columns + wide - 1) // wide
    if _holds_pairs(source, step, column_step, depth, joins):
        for panel in range(panels):
            pairs = as_pointer(address_of(source + panel * wide * column_step), _PAIRS)
            pack_panel(packed + panel * pitch, pairs, 1, column_step // 2, depth // 2, columns - panel * wide, width)
    elif joins and column_step == 1 and address_of(source + 1) - address_of(source) == 2:
        for k in range(0, depth, 2):
            for panel in range(panels):
                for i in range(0, wide, lanes(packed)):
                    at, left = source + (k * step + panel * wide + i), columns - panel * wide - i
                    joined = exact_pair(load_first(at, left, 0), load_first(at + step, left if k + 1 < depth else 0, 0))
                    store(packed + (panel * pitch + k // 2 * wide + i), joined)
    else:
        for number in range(pieces * panels):
            piece, panel = divmod(number, panels) if column_step == 1 else (number % pieces, number // pieces)
            count, to = lesser(PIECE, depth - piece * PIECE), packed + (panel * pitch + (piece * PIECE >> joins) * wide)
            start = source + (piece * PIECE * step + panel * wide * column_step)
            pack_panel(to, start, step, column_step, count, columns - panel * wide, width)
            join_rows(to, wide, to, wide, count * joins, wide)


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
            source, tile = a + (row * shape.a_row + k * shape.a_column), sums + row * pitch
            strip, a_row, a_step = address_of(packed_a + row % BAND), 1, BAND
            if _holds_pairs(source, shape.a_column, shape.a_row, depth, joins):
                strip, a_row, a_step = address_of(source), shape.a_row // 2, 1
            elif row % BAND == 0:
                _pack(packed_a, 0, source, shape.a_column, shape.a_row, depth, lesser(BAND, rows - row), joins, band)
            multiply_rows(
                tile, pitch, lesser(ROWS, rows - row), columns, as_pointer(strip, factor), a_row, a_step,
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
    registers, joins = panel_registers(wide, product.columns), takes_pairs(dtypes.bfloat16 if dtype is wide else dtype)
    panel = registers * host.lanes(wide)
    blocking = gemm.divided(product, count, dtypes.bfloat16 if joins else wide, panel, MAX_ROWS, MAX_COLUMNS)
    sizes = blocking.rows * blocking.columns, BAND * (blocking.depth + 1), blocking.columns * (blocking.depth + PIECE)
    return prepare(
        half_gemm, BLOCK, *[pointer(dtype)] * 4, *(Scratch(wide, size) for size in sizes),
        Scratch(dtypes.int64, CAPACITY), product, batches, blocking, Fixed(joins),
        factor_type(dtype, joins), Static(BAND // host.lanes(wide)), Static(registers),
        blocks=count * blocking.row_blocks * blocking.column_blocks, work=gemm.work_of(product, count), writes=(0,),
    )  # fmt: skip
