"""The reduction loop. A team of threads folds each output, and then combines its members' totals.

- Inner: the fastest dimension is reduced. A team's members are neighbours, and combine by warp shuffles.
- Outer: the fastest dimension is kept. A warp spans 32 outputs, and a team is one lane of each of the block's warps.

A long reduction with few outputs is cut into parts, which a second pass combines. All cuts depend on the shape alone,
and there are no atomics, so the same input gives the same bits.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from numtorch.kernels import scalar
from numtorch.kernels.cuda import walk
from numtorch.kernels.cuda.launch import THREADS, Known, Target, by_alignment, prepare
from numtorch.kernels.cuda.walk import Access, Cursor, Dimension, Divisor, Lanes, divide, lesser, like, locate
from numtorch.kernels.jit.staging import WARP, block_number, staged, store_lanes, thread_number
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Fold, Launch, Space, ceil_div, chained, in_two_passes, round_up

UNROLL = 4
ENOUGH_BLOCKS = 2048  # two rounds on the largest GPUs
FEWEST_TERMS, MOST_TERMS = 16, 256  # per thread: enough to pay for the combining, few enough to stay accurate
FEWEST_COLUMNS = 16  # fewer would leave most of a warp idle in an outer reduction


@dataclass(frozen=True)
class Loop:
    fold: Fold
    accesses: tuple[Access, ...]
    lanes: int
    team: int
    is_inner: bool


class Split(NamedTuple):
    """A block is one part of the reduced elements, for a group of neighbouring outputs. Both count vectors."""

    outputs: Any
    groups: Divisor
    reduced: Any
    part: Any
    part_stride: Any


@staged
def _place(loop: Loop, split: Split) -> tuple[Scalar, Scalar, Scalar]:
    """This thread's part, its output, and its number in the team."""
    part, group = divide(like(block_number(), split.outputs), split.groups)
    teams, thread = THREADS // loop.team, like(thread_number(), split.outputs)
    slot, member = scalar.small_divmod(thread, loop.team) if loop.is_inner else scalar.small_divmod(thread, teams)[::-1]
    return part, group * teams + slot, member


@staged
def _start(loop: Loop, kept: tuple[Dimension, ...], output: Scalar) -> tuple[Lanes, tuple[Scalar, ...], Scalar]:
    offsets = locate(output, kept, (like(0, output),) * len(loop.accesses))
    return loop.fold.start.apply() * loop.lanes, offsets, like(loop.team * UNROLL, output)


@staged
def _step(loop: Loop, totals: Lanes, origins: tuple, base: tuple, reduced: tuple, first: Scalar, end: Scalar) -> Lanes:
    terms = [number for number, access in enumerate(loop.accesses) if number and access.source != "number"]
    indices = [first + turn * loop.team for turn in range(UNROLL)]
    cursors = [Cursor(loop.accesses, origins, locate(lesser(index, end - 1), reduced, base)) for index in indices]
    loaded = [[cursor.read(operand, loop.lanes) for operand in terms] for cursor in cursors]
    recent = loop.fold.start.apply() * loop.lanes  # summed apart, so that the large total is rounded less often
    for index, inputs in zip(indices, loaded, strict=True):
        recent = tuple(
            scalar.where(index < end, loop.fold.step.apply(total, *values)[0], total)
            for total, *values in zip(recent, *inputs, strict=True)
        )
    return tuple(map(walk.combiner(loop.fold.combine), totals, recent))


@staged
def _combine(loop: Loop, totals: Lanes) -> Lanes:
    combine = walk.combiner(loop.fold.combine)
    if loop.is_inner:
        return (walk.fold_team(combine, functools.reduce(combine, totals), loop.team),)
    if loop.team == 1:
        return totals
    members = [(thread_number() & (WARP - 1)) + member * WARP for member in range(loop.team)]
    return tuple(functools.reduce(combine, walk.exchange(each, thread_number(), THREADS, members)) for each in totals)


@staged
def _finish(loop: Loop, totals: Lanes, origins: tuple, base: tuple, moved_by: Scalar) -> None:
    cursor = Cursor(loop.accesses, origins, (base[0] + moved_by, *base[1:]))
    numbers = [cursor.read(n, 1)[0] for n, access in enumerate(loop.accesses) if access.source == "number"]
    store_lanes(cursor.array(0)[0], tuple(loop.fold.finish.apply(total, *numbers)[0] for total in totals))


def reduction(
    origins: tuple, loop: Loop, kept: tuple[Dimension, ...], reduced: tuple[Dimension, ...], split: Split
) -> None:
    part, output, member = _place(loop, split)
    totals, base, stride = _start(loop, kept, lesser(output, split.outputs - 1))
    index, end = part * split.part + member, part * split.part + lesser(split.part, split.reduced - part * split.part)
    while index < end:
        totals = _step(loop, totals, origins, base, reduced, index, end)
        index += stride
    results = _combine(loop, totals)
    if member == 0 and output < split.outputs:
        _finish(loop, results, origins, base, part * split.part_stride)


class _Shape(NamedTuple):
    outputs: int
    reduced: int
    team: int
    is_inner: bool

    @property
    def groups(self) -> int:
        return ceil_div(self.outputs, THREADS // self.team)


def _shape(sizes: tuple[int, ...], reduced: frozenset[int], lanes: int) -> _Shape:
    counts = (sizes[0] // lanes, *sizes[1:])
    outputs = math.prod(count for dim, count in enumerate(counts) if dim not in reduced)
    length = math.prod(counts[dim] for dim in reduced)
    if 0 in reduced or sizes[0] < FEWEST_COLUMNS:
        is_long = length >= UNROLL * THREADS or (length > UNROLL * WARP and outputs < ENOUGH_BLOCKS)
        return _Shape(outputs, length, THREADS if is_long else WARP if length >= WARP else 4, True)
    return _Shape(outputs, length, THREADS // WARP if length >= WARP else 1, False)


def _lanes(space: Space, reduced: frozenset[int]) -> int:
    lanes = walk.widest_lanes(space.operands)
    is_narrow = 0 not in reduced and space.sizes[0] < FEWEST_COLUMNS
    return 1 if space.sizes[0] % lanes or is_narrow else lanes


def _prepare(
    target: Target, fold: Fold, space: Space, reduced: frozenset[int], parts: int, part_stride: int, lanes: int
) -> Launch:
    sizes, operands, _ = space
    shape = _shape(sizes, reduced, lanes)
    part = round_up(ceil_div(shape.reduced, parts), shape.team)
    extents = shape.outputs, part * parts, walk.reach(sizes, operands) + parts * part_stride
    index = walk.index_type(*extents)
    numbers = [number for number, operand in enumerate(operands) if operand.source == "number"]
    kept = [dim for dim in range(len(sizes)) if dim not in reduced]
    counts = (Known(index, count) for count in (shape.reduced, part, part_stride))
    return prepare(
        target,
        reduction,
        walk.origins(operands, lambda operand: fold.finish.only_rounds(1 + numbers.index(operand))),
        Loop(fold, walk.accesses(operands, lanes), lanes, shape.team, shape.is_inner),
        walk.dimensions(sizes, operands, kept, index, lanes),
        walk.dimensions(sizes, operands, sorted(reduced), index, lanes),
        Split(Known(index, shape.outputs), walk.divisor(shape.groups, index), *counts),
        blocks=shape.groups * parts,
    )


def _plan_pass(
    target: Target, fold: Fold, space: Space, reduced: frozenset[int], parts: int = 1, part_stride: int = 0
) -> Launch:
    with_lanes = functools.partial(_prepare, target, fold, space, reduced, parts, part_stride)
    return by_alignment(with_lanes, _lanes(space, reduced), walk.vector_places(space.operands))


def plan_reduce(target: Target, fold: Fold, space: Space, reduced: frozenset[int]) -> Launch:
    """Fold the inputs over the `reduced` dimensions, along which the one output has stride 0."""
    shape = _shape(space.sizes, reduced, _lanes(space, reduced))
    terms = shape.reduced // shape.team
    parts = max(min(ENOUGH_BLOCKS // shape.groups, terms // FEWEST_TERMS), ceil_div(terms, MOST_TERMS))
    if parts <= 1:
        return _plan_pass(target, fold, space, reduced)
    first, second, part_stride = in_two_passes(fold, space, reduced, parts)
    allocate = functools.partial(target.allocate, parts * part_stride)
    return chained(_plan_pass(target, *first, parts, part_stride), plan_reduce(target, *second), space, allocate)
