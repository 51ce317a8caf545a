"""The register tiles of products with a packed weight.

A weight lies in *panels* of 16 columns, whatever the processor. A line of a panel has a 32-bit word for each column:
one float32, two bfloat16s, four int8s or eight int4s that are neighbours along the depth. Where the depth has groups
with scales of their own, those come first in the panel, as bfloat16s. See docs/inference.md.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.kernels.cpu.tile import ROWS, RowOfB, row_of_b
from numtorch.kernels.jit.lang import (
    BYTES,
    Pointer,
    Static,
    Vector,
    address_of,
    as_pointer,
    dot_bytes,
    dot_nibbles,
    elementwise,
    fma,
    lanes,
    lesser,
    load,
    multiply_add,
    numbers,
    prefetch,
    routine,
    store,
    unrolled,
)

PANEL = 16
HEIGHTS = Static((1, 4, ROWS))
FLOATS, HALVES, WORDS32 = Static(dtypes.float32), Static(dtypes.bfloat16), Static(dtypes.int32)
_zero = elementwise(lambda scale: scale.view(dtypes.int32) & 0)
_zero_point = elementwise(lambda scale: ((scale.view(dtypes.int32) >> 16) & 3) + 4)  # of int4, in its scale's low bits
_as_float = elementwise(lambda total: total.to(dtypes.float32))


class Tile(NamedTuple):
    sums: Pointer
    sums_row: int
    starts: Pointer  # what each row's sums start from
    table: Pointer  # for each segment, the addresses of its ROWS rows
    panels: Pointer
    panel_words: int
    column: int
    last_column: int  # registers past it repeat the last panel, and are not stored
    segments: int  # of the depth: a convolution's taps, or groups
    run: int  # lines of a segment
    first_line: int
    ahead: int  # the address of weights that will be needed next
    pace: int


def fetches(rows: int, segments: int, run: int, first_line: int) -> int:
    """How often a tile of so many rows prefetches."""
    return segments * (run * (2 if rows > 4 else 4) + (2 if first_line else 0))


fetches_of_tile = routine(fetches)


@routine
def _fetch_two(ahead: int, pace: int) -> int:
    prefetch(as_pointer(ahead, BYTES))
    prefetch(as_pointer(ahead + pace, BYTES))
    return ahead + 2 * pace


@routine
def _fetch(ahead: int, pace: int, totals: tuple) -> int:
    ahead = _fetch_two(ahead, pace)
    return ahead if len(totals) > 4 else _fetch_two(ahead, pace)


@routine
def _panel(register: int, tile: Tile) -> Pointer:
    return tile.panels + lesser(tile.column + register * lanes(tile.sums), tile.last_column) // PANEL * tile.panel_words


@routine
def _column(register: int, tile: Tile) -> Pointer:
    return _panel(register, tile) + (tile.first_line * PANEL + (tile.column + register * lanes(tile.sums)) % PANEL)


@routine
def _scales(register: int, tile: Tile) -> Pointer:
    return as_pointer(address_of(_panel(register, tile)), HALVES) + (tile.column + register * lanes(tile.sums)) % PANEL


@routine
def _row(number: int, table: Pointer, factor: Static) -> Pointer:
    return as_pointer(table[number], factor)


@routine
def _line(column: Pointer, line: int) -> Vector:
    return load(column + line * PANEL)


@routine
def _same(_: int, row: RowOfB) -> tuple:
    return row.registers


@routine
def _add_row(totals: tuple, row: Pointer, at: int, b: RowOfB, product: Any) -> tuple:
    return unrolled(product, row[at], b.registers, totals)


@routine
def _store_register(number: int, value: Vector, row: Pointer) -> None:
    store(row + number * lanes(row), value)


@routine
def _store_row(number: int, totals: tuple, tile: Tile) -> None:
    unrolled(_store_register, numbers(totals), totals, tile.sums + number * tile.sums_row)


@routine
def _plain_tile(height: Static, width: Static, tile: Tile, factor: Static, product: Any) -> None:
    totals = unrolled(_same, numbers(height), row_of_b(tile.starts, width))
    columns, line, ahead = unrolled(_column, numbers(width), tile), 0, tile.ahead
    for segment in range(tile.segments):
        rows = unrolled(_row, numbers(height), tile.table + segment * ROWS, factor)
        for k in range(tile.run):
            totals = unrolled(_add_row, totals, rows, k, RowOfB(unrolled(_line, columns, line)), product)
            line, ahead = line + 1, _fetch(ahead, tile.pace, totals)
    unrolled(_store_row, numbers(height), totals, tile)


@routine
def float32_tile(height: Static, width: Static, tile: Tile) -> None:
    _plain_tile(height, width, tile, FLOATS, multiply_add)


@routine
def bfloat16_tile(height: Static, width: Static, tile: Tile) -> None:
    _plain_tile(height, width, tile, WORDS32, multiply_add)


@routine
def bytes_tile(height: Static, width: Static, tile: Tile) -> None:
    """Unsigned rows and signed weights, summed in int32."""
    _plain_tile(height, width, tile, WORDS32, dot_bytes)


# Grouped tiles have signed rows and unsigned weights. Before a row's bytes stand two words for each group, the last
# group's first: its scale, and what its sum must start from, to take back the offset that made the weights unsigned.
# For int4 that is for an offset of one, since each column has its own.


@routine
def _signed_by_bytes(a: Any, b: Vector, total: Vector) -> Vector:
    return dot_bytes(b, a, total)


@routine
def _signed_by_nibbles(a: Any, b: Vector, total: Vector) -> Vector:
    return dot_nibbles(b, a, total)


@routine
def _nibbles(column: Pointer, line: int, shift: int) -> Vector:
    return (load(column + line * PANEL) >> shift) & 0x0F0F0F0F


@routine
def _add_bytes(totals: tuple, rows: tuple, columns: tuple, line: int) -> tuple:
    return unrolled(_add_row, totals, rows, line, RowOfB(unrolled(_line, columns, line)), _signed_by_bytes)


@routine
def _add_nibbles(totals: tuple, rows: tuple, columns: tuple, line: int) -> tuple:
    totals = unrolled(
        _add_row, totals, rows, 2 * line, RowOfB(unrolled(_nibbles, columns, line, 0)), _signed_by_nibbles
    )
    high = RowOfB(unrolled(_nibbles, columns, line, 4))
    return unrolled(_add_row, totals, rows, 2 * line + 1, high, _signed_by_nibbles)


@routine
def _byte_offset(scale: Vector, start: Any) -> Vector:
    return _zero(scale) + start


@routine
def _nibble_offset(scale: Vector, start: Any) -> Vector:
    return _zero_point(scale) * start


@routine
def _offsets(row: Pointer, group: int, scales: RowOfB, offset: Any) -> tuple:
    return unrolled(offset, scales.registers, row[-2 * group - 1])


@routine
def _add_scaled(number: int, total: Vector, scale: Vector, factor: Any, to: Pointer, prior: Pointer) -> None:
    at = number * lanes(to)
    store(to + at, fma(_as_float(total), scale * factor, load(prior + at)))


@routine
def _add_group(number: int, totals: tuple, row: Pointer, group: int, scales: RowOfB, tile: Tile) -> None:
    to, factor = tile.sums + number * tile.sums_row, as_pointer(address_of(row), FLOATS)[-2 * group - 2]
    unrolled(_add_scaled, numbers(totals), totals, scales.registers, factor, to, to if group else tile.starts)


@routine
def _grouped_tile(height: Static, width: Static, tile: Tile, add_line: Any, offset: Any) -> None:
    rows, ahead = unrolled(_row, numbers(height), tile.table, WORDS32), tile.ahead
    columns, scales = unrolled(_column, numbers(width), tile), unrolled(_scales, numbers(width), tile)
    for group in range(tile.segments):
        totals, ahead = (
            unrolled(_offsets, rows, group, RowOfB(unrolled(_line, scales, group)), offset),
            _fetch_two(ahead, tile.pace),
        )  # for the scales
        for line in range(group * tile.run, (group + 1) * tile.run):
            totals = add_line(totals, rows, columns, line)
            ahead = _fetch(ahead, tile.pace, totals)
        unrolled(_add_group, numbers(height), totals, rows, group, RowOfB(unrolled(_line, scales, group)), tile)


@routine
def int8_tile(height: Static, width: Static, tile: Tile) -> None:
    _grouped_tile(height, width, tile, _add_bytes, _byte_offset)


@routine
def int4_tile(height: Static, width: Static, tile: Tile) -> None:
    _grouped_tile(height, width, tile, _add_nibbles, _nibble_offset)
