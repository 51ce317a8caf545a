"""Loops that carry something along a dimension: running totals, and the places of true elements."""

from __future__ import annotations

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.cpu import walk
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.reduce import ENOUGH_BLOCKS, STRIP
from numtorch.kernels.cpu.walk import run_row
from numtorch.kernels.jit.arguments import BLOCK, INT, Fixed, Scratch, pointer
from numtorch.kernels.jit.body import Body, Statement, Stream
from numtorch.kernels.jit.lang import (
    Pointer,
    Static,
    add,
    address_of,
    advance,
    first,
    fold,
    lanes,
    lesser,
    load,
    routine,
    run,
    splat,
    stack_words,
    where,
)
from numtorch.kernels.scalar import Scalar, trace
from numtorch.kernels.space import Fold, Launch, ceil_div, round_up

ABREAST = 4  # rows, so that each addition need not wait for the one before
_ACCUMULATOR_WORDS = Static(2 * ABREAST)


@routine
def _scan_rows(start: Body, step: Body, at: tuple, steps: tuple, row_steps: tuple, length: int) -> None:
    run(start, at, row_steps, 0)
    for i in range(length):
        run(step, advance(at, steps, i), row_steps, 0)


def inner_scan(
    block: int, origin: tuple, start: Body, abreast: Body, alone: Body, steps: tuple, row_steps: tuple,
    length: int, rows: int, group: int,
) -> None:  # fmt: skip
    accumulators = (address_of(stack_words(_ACCUMULATOR_WORDS)),)
    row, stop = block * group, lesser((block + 1) * group, rows)
    while row + ABREAST <= stop:
        _scan_rows(start, abreast, advance(origin + accumulators, row_steps, row), steps, row_steps, length)
        row += ABREAST
    for rest in range(row, stop):
        _scan_rows(start, alone, advance(origin + accumulators, row_steps, rest), steps, row_steps, length)


def outer_scan(
    block: int, origin: tuple, strip: Pointer, start: tuple, step: tuple, steps: tuple,
    length: int, width: int, strips: int, tasks: int, group: int,
) -> None:  # fmt: skip
    accumulators = (address_of(strip),)
    for task in range(block * group, lesser((block + 1) * group, tasks)):
        column = task % strips * STRIP
        count = lesser(STRIP, width - column)
        at = advance(origin, steps, task // strips * length * width + column)
        run_row(start[0], start[1], at + accumulators, steps, 0, count)
        for _ in range(length):
            run_row(step[0], step[1], at + accumulators, steps, 0, count)
            at = advance(at, steps, width)


def plan_scan(fold: Fold, input: DType, outer: int, length: int, inner: int) -> Launch:
    """Along the middle dimension of a contiguous (outer, length, inner) input and output, launched output first.

    Each run of `length` elements is taken in order by one thread, so nothing depends on the number of threads.
    """

    def output_and_total(total: Scalar, value: Scalar) -> tuple[Scalar, ...]:
        (total,) = fold.step.apply(total, value)
        return *fold.finish.apply(total), total

    start, step = fold.start, trace(output_and_total, [*fold.start.output_dtypes, input])
    output, accumulator = step.output_dtypes
    pattern = "strided" if inner == 1 else "contiguous"
    written, read = Stream(0, output, pattern), Stream(1, input, pattern)
    held = Stream(2, accumulator, "fixed" if inner == 1 else "contiguous")
    # The accumulator is stored last, so LLVM sees that nothing overwrites it and keeps it in a register.
    stepping = walk.statement((written, held), step, (held, read), registers=1)
    starting, work = Statement((held,), start, (), stepping.lanes), 4 * outer * length * inner
    if inner == 1:
        group, sizes = round_up(ceil_div(walk.BLOCK_WORK // 2, length), ABREAST), (output.itemsize, input.itemsize)
        forms = (starting, ABREAST), (stepping, ABREAST), (stepping, 1)
        return prepare(
            inner_scan, BLOCK, (INT, INT), *(Body(3, (each._replace(lanes=count),)) for each, count in forms),
            (*sizes, Fixed(0)), (*(size * length for size in sizes), Fixed(0)), length, outer, group,
            blocks=ceil_div(outer, group), work=work,
        )  # fmt: skip
    starts, steps, strips = walk.row_bodies(3, starting), walk.row_bodies(3, stepping), ceil_div(inner, STRIP)
    tasks, group = outer * strips, ceil_div(walk.BLOCK_WORK, length * min(inner, STRIP))
    return prepare(
        outer_scan, BLOCK, (INT, INT), Scratch(dtypes.uint8, STRIP * accumulator.itemsize), starts, steps,
        (output.itemsize, input.itemsize, accumulator.itemsize), length, inner, strips, tasks, group,
        blocks=ceil_div(tasks, group), work=work,
    )  # fmt: skip


def count_true(block: int, counts: Pointer, mask: Pointer, part: int, total: int) -> None:
    count, place, stop = 0, block * part, lesser((block + 1) * part, total)
    while place + lanes(mask) <= stop:  # a vector has at most 64 lanes, so their sum fits in a byte
        count += first(fold(add, where(load(mask + place) != 0, splat(1, mask), 0)))
        place += lanes(mask)
    for rest in range(place, stop):
        count += mask[rest] != 0
    counts[block] = count


def compress(block: int, places: Pointer, mask: Pointer, ends: Pointer, part: int, total: int) -> None:
    found, end = ends[block - 1] if block else 0, ends[block]
    place, stop = block * part, lesser((block + 1) * part, total)
    while found < end and place < stop:  # always writing, and only sometimes moving on, needs no branch
        places[found] = place
        found += mask[place] != 0
        place += 1


def plan_compress(total: int) -> tuple[int, Launch, Launch]:
    """Find the non-zero bytes of a mask. Returns the number of parts that it is cut into, and two launches.

    The first, with (counts, mask), counts them in each part. The second, with (places, mask, running sums of the
    counts), writes where they stand; never more than were counted, even if the mask has changed. All are int64s.
    """
    part = max(2 * walk.BLOCK_WORK, ceil_div(total, ENOUGH_BLOCKS))
    parts, words, mask = ceil_div(total, part), pointer(dtypes.int64), pointer(dtypes.uint8)
    return (
        parts,
        prepare(count_true, BLOCK, words, mask, part, total, blocks=parts, work=total),
        prepare(compress, BLOCK, words, mask, words, part, total, blocks=parts, work=total),
    )
