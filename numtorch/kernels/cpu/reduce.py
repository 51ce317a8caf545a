"""The reduction loops.

- Inner: the fastest dimension is reduced. Each output is folded in vector registers, then across their lanes.
- Outer: the fastest dimension is kept. A strip of accumulators stays in the cache while rows stream past it.

A long reduction with few outputs is cut into parts, which a second pass combines in order. The cuts depend on the
shape alone, so the result does not depend on the number of threads.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from numtorch import dtypes
from numtorch.kernels.cpu import heap, pool, walk
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.walk import Dimensions, locate, run_row, step
from numtorch.kernels.jit.arguments import BLOCK, Scratch
from numtorch.kernels.jit.body import Body, Statement, Stream
from numtorch.kernels.jit.lang import Pointer, Static, address_of, advance, lane_count, lesser, run, stack_words
from numtorch.kernels.scalar import Program, Scalar, trace
from numtorch.kernels.space import Fold, Launch, Space, ceil_div, chained, in_two_passes, round_up

ENOUGH_BLOCKS, MAX_BLOCKS = 64, 1024
SHORT_ROW, LONG_ROW = 8, 128
STRIP = 1024  # accumulators of an outer reduction: at most 16 KiB
ACCUMULATOR_REGISTERS = 4  # hides the latency of an addition
_ACCUMULATOR_WORDS = Static(2 * ACCUMULATOR_REGISTERS * 8)  # complex, in 512-bit registers


class Split(NamedTuple):
    """A block is one part of the reduced elements, for a group of neighbouring outputs."""

    outputs: int
    group: int
    groups: int
    reduced: int
    part: int
    part_stride: int  # from one part's results to the next's


def inner_reduction(
    block: int, origin: tuple, start: Body, wide: Body, across: Body, rest: Body, finish: Body,
    steps: tuple, width: int, rows: Dimensions, kept: Dimensions, split: Split,
) -> None:  # fmt: skip
    accumulators = (address_of(stack_words(_ACCUMULATOR_WORDS)),)
    part = block // split.groups
    first_output, first = (block - part * split.groups) * split.group, part * split.part
    first_row = first // width
    base, straight = locate((origin[0] + part * split.part_stride,) + origin[1:], kept, first_output)
    for output in range(first_output, lesser(first_output + split.group, split.outputs)):
        row, column, left = first_row, first - first_row * width, lesser(split.part, split.reduced - first)
        run(start, base + accumulators, steps, 0)
        while left:
            at, stop = locate(base, rows, row)[0] + accumulators, lesser(width, column + left)
            left -= stop - column
            run_row(wide, rest, at, steps, column, stop)
            row, column = row + 1, 0
        run(across, base + accumulators, steps, 0)
        run(finish, base + accumulators, steps, 0)
        base, straight = step((origin[0] + part * split.part_stride,) + origin[1:], kept, output + 1, base, straight)


def outer_reduction(
    block: int, origin: tuple, strip: Pointer, start: tuple, fold: tuple, fold_four: Body, finish: tuple,
    steps: tuple, rows: Dimensions, kept: Dimensions, strips: int, split: Split,
) -> None:  # fmt: skip
    part = block // split.groups
    group, first = block - part * split.groups, part * split.part
    begin = group % strips * split.group
    end = lesser(begin + split.group, split.outputs)
    base = locate((origin[0] + part * split.part_stride,) + origin[1:], kept, group // strips)[0]
    accumulators = (address_of(strip) - begin * steps[-1],)
    run_row(start[0], start[1], base + accumulators, steps, begin, end)
    at, straight = locate(base, rows, first)
    row, stop = first, lesser(first + split.part, split.reduced)
    while row < stop:
        count, column = 4 if straight >= 4 and row + 4 <= stop else 1, begin
        if count == 4:  # they share each load and store of the accumulators, and keep four streams going
            four = at + advance(at, rows.strides, 1) + advance(at, rows.strides, 2) + advance(at, rows.strides, 3)
            while column + lane_count(fold_four) <= end:
                run(fold_four, four + accumulators, steps[:-1] + steps[:-1] + steps[:-1] + steps, column)
                column += lane_count(fold_four)
        for n in range(count if column < end else 0):
            run_row(fold[0], fold[1], advance(at, rows.strides, n) + accumulators, steps, column, end)
        row += count
        at, straight = step(base, rows, row, advance(at, rows.strides, count - 1), straight - count + 1)
    run_row(finish[0], finish[1], base + accumulators, steps, begin, end)


def plan_reduce(fold: Fold, space: Space, reduced: frozenset[int]) -> Launch:
    """Fold the inputs over the `reduced` dimensions, along which the one output has stride 0."""
    space, reduced = _with_long_rows(space, reduced)
    sizes = space.sizes
    length = math.prod(sizes[dim] for dim in reduced)
    kept = [dim for dim in range(len(sizes)) if dim not in reduced]
    outputs = math.prod(sizes[dim] for dim in kept)
    groups = outputs if 0 in reduced else ceil_div(sizes[0], STRIP) * (outputs // sizes[0])
    # A part is long enough for its own result to cost little beside it.
    parts = min(ENOUGH_BLOCKS // groups, outputs * length // (2 * walk.BLOCK_WORK), length // 64)
    if parts <= 1:
        return _plan_pass(fold, space, reduced, length, 0)

    part = round_up(ceil_div(length, parts), 64)
    parts = ceil_div(length, part)
    first, second, part_stride = in_two_passes(fold, space, reduced, parts)
    allocate = functools.partial(heap.allocator(), parts * part_stride)
    return chained(_plan_pass(*first, part, part_stride), _plan_pass(*second, parts, 0), space, allocate)


def _with_long_rows(space: Space, reduced: frozenset[int]) -> tuple[Space, frozenset[int]]:
    """Strided vectors along the second dimension beat rows too short for any vector."""
    sizes = space.sizes
    if len(sizes) < 2 or sizes[0] >= SHORT_ROW or sizes[1] < 4 * SHORT_ROW:
        return space, reduced
    order = [1, 0, *range(2, len(sizes))]
    operands = tuple(operand._replace(strides=tuple(operand.strides[d] for d in order)) for operand in space.operands)
    return Space(tuple(sizes[d] for d in order), operands, 1), frozenset(order[d] for d in reduced)


def _of_four_rows(folding: Statement, count: int) -> Body:
    """Over the `count` operands of each row, and then the accumulators."""
    held, *inputs = folding.inputs
    streams = [held._replace(operand=4 * count)]
    streams += [stream._replace(operand=stream.operand + row * count) for row in range(4) for stream in inputs]

    def fold(total: Scalar, *values: Scalar) -> Scalar:
        for start in range(0, len(values), len(inputs)):
            (total,) = folding.program.apply(total, *values[start : start + len(inputs)])
        return total

    program = trace(fold, [stream.dtype for stream in streams])
    return Body(4 * count + 1, (Statement((streams[0],), program, tuple(streams), folding.lanes),))


def _plan_pass(fold: Fold, space: Space, reduced: frozenset[int], part: int, part_stride: int) -> Launch:
    sizes, operands, _ = space
    accumulator = fold.start.output_dtypes[0]
    length = math.prod(sizes[dim] for dim in reduced)
    parts = ceil_div(length, part) if length else 1
    kept = [dim for dim in range(1, len(sizes)) if dim not in reduced]
    rows = walk.dimensions(sizes, operands, sorted(reduced - {0}))
    slower_outputs = math.prod(sizes[dim] for dim in kept)
    output, *inputs = walk.streams_along(operands, 0)
    numbers = [stream for stream in inputs if operands[stream.operand].source == "number"]
    steps = (*(operand.strides[0] for operand in operands), accumulator.itemsize)
    count = len(operands) + 1  # the accumulators are the last operand
    held = Stream(len(operands), accumulator, "fixed" if 0 in reduced else "contiguous")
    registers = ACCUMULATOR_REGISTERS if 0 in reduced and sizes[0] >= LONG_ROW else 2
    folding = walk.statement((held,), fold.step, (held, *inputs), registers)
    lanes, work = folding.lanes, math.prod(sizes) * walk.cost(fold.step) + slower_outputs

    def body(outputs: Stream, program: Program, inputs: tuple[Stream, ...], lanes: int) -> Body:
        return Body(count, (Statement((outputs,), program, inputs, lanes),))

    if 0 in reduced:
        halves = [lanes >> level for level in range(1, lanes.bit_length())]
        across = Body(
            count, tuple(Statement((held,), fold.combine, (held, held._replace(offset=n)), n) for n in halves)
        )
        wide, rest = walk.row_bodies(count, folding)
        group = ceil_div(
            slower_outputs, walk.even_blocks(min(slower_outputs * (part + 64) // (2 * walk.BLOCK_WORK), MAX_BLOCKS))
        )
        split = Split(slower_outputs, group, ceil_div(slower_outputs, group), length, part, part_stride)
        return prepare(
            inner_reduction, BLOCK, walk.origins(operands),
            body(held, fold.start, (), lanes), wide, across, rest, body(output, fold.finish, (held, *numbers), 1),
            steps, max(sizes[0], 1), rows, walk.dimensions(sizes, operands, kept), split,
            blocks=split.groups * parts, work=work,
        )  # fmt: skip
    sharing = min(pool.get_num_threads(), work // walk.BLOCK_WORK) // (
        slower_outputs * parts
    )  # no column's order changes
    strip = round_up(ceil_div(sizes[0], max(ceil_div(sizes[0], STRIP), sharing)), 64 if sharing < 2 else 16)
    strips = ceil_div(sizes[0], strip)
    split = Split(sizes[0], strip, strips * slower_outputs, length, part, part_stride)
    return prepare(
        outer_reduction, BLOCK, walk.origins(operands), Scratch(dtypes.uint8, STRIP * accumulator.itemsize),
        walk.row_bodies(count, Statement((held,), fold.start, (), lanes)),
        walk.row_bodies(count, folding), _of_four_rows(folding, len(operands)),
        walk.row_bodies(count, walk.statement((output,), fold.finish, (held, *numbers), registers=1)),
        steps, rows, walk.dimensions(sizes, operands, kept), strips, split,
        blocks=split.groups * parts, work=work,
    )  # fmt: skip
