"""Joining contiguous tensors of one dtype in a single launch: each row of the result is a row of each in turn."""

from __future__ import annotations

import itertools

from numtorch import dtypes
from numtorch.kernels.cpu import walk
from numtorch.kernels.cpu.launch import MAX_ARGUMENTS, prepare
from numtorch.kernels.jit.arguments import BLOCK, CELL_WORDS, Addresses, pointer
from numtorch.kernels.jit.lang import BYTES, TWO, WORDS, Pointer, as_pointer, lanes, lesser, load_first, store_first
from numtorch.kernels.space import Launch, ceil_div, round_up

MAX_INPUTS = MAX_ARGUMENTS - 1


def join(block: int, result: Pointer, ends: Pointer, count: int, part: int, total: int, cells: int) -> None:
    """A block is a run of the result's bytes. `ends` has 0, then where each input's share of a row ends."""
    at, stop, inputs = block * part, lesser((block + 1) * part, total), as_pointer(cells, WORDS)
    (row, column), number = divmod(at, ends[count]), 0
    while at < stop:
        while ends[number + 1] <= column:
            number += 1
        width, length = ends[number + 1] - ends[number], lesser(ends[number + 1] - column, stop - at)
        source = as_pointer(inputs[number * CELL_WORDS], BYTES) + (row * width + column - ends[number])
        for i in range(0, length, lanes(result, TWO)):
            store_first(result + (at + i), length - i, load_first(source + i, length - i, 0, TWO))
        at, column = at + length, column + length
        if column == ends[count]:
            row, column, number = row + 1, 0, 0


def plan_join(rows: int, widths: list[int]) -> Launch:
    """Launched with the addresses of the result and of each input. The widths count bytes."""
    total, ends = rows * sum(widths), list(itertools.accumulate(widths, initial=0))
    work = total // 4 + 16 * rows * len(widths)
    part = round_up(ceil_div(total, walk.even_blocks(min(work // walk.BLOCK_WORK, 64))), 64)
    return prepare(
        join, BLOCK, pointer(dtypes.uint8), ends, len(widths), part, total, Addresses(len(widths)),
        blocks=ceil_div(total, part), work=work, writes=(0,),
    )  # fmt: skip
