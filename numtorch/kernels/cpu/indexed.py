"""Gather and scatter at one tensor of int64 indices, which are checked as they are read.

The space's operands are the plain tensor, the indexed one with stride 0 where the index decides, and the indices.
Its strides count elements.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.cpu import pool, walk
from numtorch.kernels.cpu.copying import copy_run
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.walk import BLOCK_WORK, Dimensions, locate, step
from numtorch.kernels.jit.arguments import BLOCK, Fixed, Scratch, pointer
from numtorch.kernels.jit.lang import (
    TWO,
    Pointer,
    at_least,
    at_most,
    first,
    fold,
    lane_numbers,
    lanes,
    lesser,
    load_first,
    mask_bits,
    routine,
    splat,
    store,
    store_first,
    where,
)
from numtorch.kernels.space import Launch, Space, ceil_div, round_up

BATCH = 512  # indices that are checked and turned into offsets together
COPIED, FILLED = 1, 2  # what may happen to a contiguous row that has one index
LONG_STRIP = 256  # elements of a row that are worth a thread


class Bounds(NamedTuple):
    size: int
    stride: int
    wrap: int  # what a negative index gains: the size, or 0


class Share(NamedTuple):
    """A block is a strip of the fastest dimension, at some places of the `owned` ones and all of the `shared` ones."""

    width: int
    strip: int
    strips: int
    owned: int
    group: int
    shared: int


@routine
def _list_offsets(offsets: Pointer, indices: Pointer, steps: tuple, count: int, bounds: Bounds) -> bool:
    """Whether an index is bad."""
    if steps[2] != 1:
        for i in range(count):
            offsets[i] = indices[i * steps[2]]
        indices = offsets
    bad, along = 0, lane_numbers(indices) * steps[1]
    for i in range(0, count, lanes(indices)):
        values = load_first(indices + i, count - i, 0)
        values = where(values < 0, values + bounds.wrap, values)
        bad |= mask_bits((values < 0) | (values >= bounds.size))
        store(offsets + i, values * bounds.stride + along)
        along += lanes(indices) * steps[1]
    return bad != 0


@routine
def _move_row(
    offsets: Pointer,
    plain: Pointer,
    indexed: Pointer,
    indices: Pointer,
    steps: tuple,
    count: int,
    bounds: Bounds,
    writes: int,
    adds: int,
    is_run: int,
) -> int:
    if is_run:
        index = indices[0]
        position = index + bounds.wrap if index < 0 else index
        if position < 0 or position >= bounds.size:
            return 1
        row = indexed + position * bounds.stride
        to, source = (row, plain) if writes else (plain, row)
        if adds:
            for i in range(0, count, lanes(row, TWO)):
                value = load_first(source + i, count - i, 0, TWO)
                store_first(to + i, count - i, load_first(to + i, count - i, 0, TWO) + value)
        elif is_run == FILLED:
            for i in range(0, count, lanes(row)):
                store_first(to + i, count - i, splat(source[0], row))
        else:
            copy_run(to, source, count)
        return 0
    for start in range(0, count, BATCH):
        some = lesser(BATCH, count - start)
        if _list_offsets(offsets, indices + start * steps[2], steps, some, bounds):
            return 1
        own, others = plain + start * steps[0], indexed + start * steps[1]
        for i in range(some):
            if adds:
                others[offsets[i]] += own[i * steps[0]]
            elif writes:
                others[offsets[i]] = own[i * steps[0]]
            else:
                own[i * steps[0]] = others[offsets[i]]
    return 0


def move(
    block: int, plain: Pointer, indexed: Pointer, indices: Pointer, offsets: Pointer, steps: tuple,
    owned: Dimensions, shared: Dimensions, share: Share, bounds: Bounds, writes: int, adds: int, is_run: int,
) -> int:  # fmt: skip
    group, strip = divmod(block, share.strips)
    start, column = group * share.group, strip * share.strip
    origin, count = (column * steps[0], column * steps[1], column * steps[2]), lesser(share.strip, share.width - column)
    base, straight = locate(origin, owned, start)
    for place in range(start, lesser(start + share.group, share.owned)):
        at, run = base, shared.size
        for row in range(share.shared):
            own, others, picks = plain + at[0], indexed + at[1], indices + at[2]
            if _move_row(offsets, own, others, picks, steps, count, bounds, writes, adds, is_run):
                return 1
            if row + 1 < share.shared:
                at, run = step(base, shared, row + 1, at, run)
        base, straight = step(origin, owned, place + 1, base, straight)
    return 0


def plan_move(dtype: DType, space: Space, bounds: Bounds, writes: bool, adds: bool) -> Launch:
    """Launched with the three addresses; fails at a bad index. Writes that may meet go in order, on one thread."""
    sizes, operands, _ = space
    meeting = [dim for dim in range(len(sizes)) if writes and not operands[1].strides[dim]]
    shared, owned = [dim for dim in meeting if dim], [dim for dim in range(1, len(sizes)) if dim not in meeting]
    width, (places, rows) = sizes[0], (math.prod(sizes[dim] for dim in dims) for dims in (owned, shared))
    work = math.prod(sizes) * (3 if operands[2].strides[0] else 1) + 16 * places * rows
    threads = pool.get_num_threads()
    blocks = walk.even_blocks(min(work // BLOCK_WORK, 16 * threads))
    strips = 1 if 0 in meeting else max(1, min(ceil_div(min(blocks, threads), places), width // LONG_STRIP))
    strip, group = round_up(ceil_div(width, strips), 16), ceil_div(places, ceil_div(blocks, strips))
    share = Share(width, strip, ceil_div(width, strip), places, group, rows)
    steps = tuple(each.strides[0] for each in operands)
    # A kernel that had the loops for whole rows too would gather a tenth slower.
    is_run = COPIED if steps == (1, 1, 0) else FILLED * (steps == (0, 1, 0) and writes and not adds)
    return prepare(
        move, BLOCK, pointer(dtype), pointer(dtype), pointer(dtypes.int64), Scratch(dtypes.int64, BATCH),
        steps, walk.dimensions(sizes, operands, owned), walk.dimensions(sizes, operands, shared),
        share, bounds, Fixed(writes), Fixed(adds), Fixed(is_run),
        blocks=share.strips * ceil_div(places, group), work=work, writes=(int(writes),),
    )  # fmt: skip


def check(block: int, indices: Pointer, bounds: Bounds, part: int, total: int) -> int:
    low = high = splat(0, indices, TWO)
    for i in range(block * part, lesser((block + 1) * part, total), lanes(indices, TWO)):
        values = load_first(indices + i, total - i, 0, TWO)
        low, high = at_most(low, values), at_least(high, values)
    return first(fold(at_most, low)) < -bounds.wrap or first(fold(at_least, high)) >= bounds.size


def plan_check(total: int, bounds: Bounds) -> Launch:
    """Launched with the address of so many contiguous indices; fails if one is bad."""
    part = round_up(ceil_div(total, min(ceil_div(total, 2 * BLOCK_WORK), 64)), 64)
    return prepare(
        check, BLOCK, pointer(dtypes.int64), bounds, part, total,
        blocks=ceil_div(total, part), work=total // 2, writes=(),
    )  # fmt: skip
