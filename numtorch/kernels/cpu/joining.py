"""Joining contiguous tensors of one dtype in a single launch: each row of the result is a row of each in turn."""

from __future__ import annotations

import itertools

from numtorch import dtypes
from numtorch.kernels.cpu import walk
from numtorch.kernels.cpu.copying import copy_run
from numtorch.kernels.cpu.launch import MAX_ARGUMENTS, prepare
from numtorch.kernels.jit.arguments import BLOCK, SLOT_WORDS, Addresses, pointer
from numtorch.kernels.jit.lang import BYTES, WORDS, Pointer, as_pointer, greater, lesser
from numtorch.kernels.space import Launch, ceil_div, round_up

MAX_INPUTS = MAX_ARGUMENTS - 1
BAND = 8192  # bytes of the result's rows that each input fills before the next, so that they stay in L1


def join(block: int, result: Pointer, ends: Pointer, count: int, part: int, total: int, slots: int) -> None:
    """A block is a run of the result's bytes. `ends` has 0, then where each input's share of a row ends."""
    start, stop, inputs, pitch = block * part, lesser((block + 1) * part, total), as_pointer(slots, WORDS), ends[count]
    end_row, band = (stop - 1) // pitch + 1, BAND // pitch + 1
    for top in range(start // pitch, end_row, band):
        for number in range(count):
            source, left = as_pointer(inputs[number * SLOT_WORDS], BYTES), ends[number]
            width = ends[number + 1] - left
            for row in range(top, lesser(top + band, end_row)):
                at = row * pitch + left
                skip = greater(start - at, 0)
                copy_run(result + (at + skip), source + (row * width + skip), lesser(width, stop - at) - skip)


def plan_join(rows: int, widths: list[int]) -> Launch:
    """Launched with the addresses of the result and of each input. The widths count bytes."""
    total, ends = rows * sum(widths), list(itertools.accumulate(widths, initial=0))
    work = total // 4 + 16 * rows * len(widths)
    part = round_up(ceil_div(total, walk.even_blocks(min(work // walk.BLOCK_WORK, 64))), 64)
    return prepare(
        join, BLOCK, pointer(dtypes.uint8), ends, len(widths), part, total, Addresses(len(widths)),
        blocks=ceil_div(total, part), work=work, writes=(0,),
    )  # fmt: skip
