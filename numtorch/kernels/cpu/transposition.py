"""Copies in which the source's fastest dimension is not the target's. They go through registers, a square at a time."""

from __future__ import annotations

import math
from typing import NamedTuple

from numtorch.kernels.cpu import pool, walk
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.register_transpose import fetch_square, transpose
from numtorch.kernels.cpu.walk import Dimensions, locate
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import BLOCK, pointer
from numtorch.kernels.jit.lang import Pointer, lanes, lesser
from numtorch.kernels.scalar import Program
from numtorch.kernels.space import Launch, Operand, Space, ceil_div, identity

TILE = 128  # elements on a side. Its runs are long enough for memory, and it fits in the L2 cache.


class Matrix(NamedTuple):
    """The source's rows and columns."""

    rows: int
    columns: int
    source_stride: int
    target_stride: int
    tiles_down: int
    tiles_across: int


def transposition(
    block: int, to: Pointer, source: Pointer, shape: Matrix, batches: Dimensions, each: int, tiles: int
) -> None:
    side = lanes(source)
    for tile in range(block * each, lesser((block + 1) * each, tiles)):
        rest, down = divmod(tile, shape.tiles_down)
        batch, across = divmod(rest, shape.tiles_across)
        at = locate((0, 0), batches, batch)[0]
        for column in range(across * TILE, lesser((across + 1) * TILE, shape.columns), side):
            for row in range(down * TILE, lesser((down + 1) * TILE, shape.rows), side):
                written = to + (at[0] + column * shape.target_stride + row)
                read = source + (at[1] + row * shape.source_stride + column)
                fetch_square(written + 2 * side, shape.target_stride)
                fetch_square(read + side, shape.source_stride)
                transpose(
                    written, shape.target_stride, read, shape.source_stride, shape.rows - row, shape.columns - column
                )


def plan(program: Program, space: Space) -> Launch | None:
    """None unless the map is such a copy, of four or eight bytes, that fills most of its squares."""
    sizes, operands, _ = space
    dtype, size = operands[0].dtype, operands[0].dtype.itemsize
    is_plain = all(each.source == "memory" and each.displaced_by is None for each in operands)
    if len(operands) != 2 or not is_plain or size not in (4, 8) or dtype.is_complex or program != identity(dtype):
        return None
    (written, read), side = (each.strides for each in operands), target.host().lanes(dtype)
    if written[0] != size or size not in read[1:] or operands[1].dtype is not dtype:
        return None
    across = read.index(size, 1)
    if 2 * min(sizes[0], sizes[across]) < side:
        return None
    shape = Matrix(
        sizes[0],
        sizes[across],
        read[0] // size,
        written[across] // size,
        ceil_div(sizes[0], TILE),
        ceil_div(sizes[across], TILE),
    )
    others, work = [dim for dim in range(1, len(sizes)) if dim != across], math.prod(sizes)
    in_elements = [Operand(dtype, tuple(stride // size for stride in strides)) for strides in (written, read)]
    tiles = math.prod(sizes[dim] for dim in others) * shape.tiles_down * shape.tiles_across
    each = ceil_div(tiles, walk.even_blocks(min(work // walk.BLOCK_WORK, 16 * pool.get_num_threads())))
    return prepare(
        transposition, BLOCK, pointer(dtype), pointer(dtype), shape, walk.dimensions(sizes, in_elements, others),
        each, tiles, blocks=ceil_div(tiles, each), work=work,
    )  # fmt: skip
