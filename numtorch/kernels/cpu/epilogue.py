"""A map over the result of a matrix product, which the product calls for each strip while that is in the cache."""

from __future__ import annotations

from typing import NamedTuple

from numtorch.kernels.cpu import walk
from numtorch.kernels.cpu.launch import Prepared, prepare
from numtorch.kernels.cpu.prefetch import want
from numtorch.kernels.cpu.walk import run_row
from numtorch.kernels.jit.arguments import BLOCK, SLOT_WORDS
from numtorch.kernels.jit.body import Body
from numtorch.kernels.jit.lang import BYTES, WORDS, Pointer, advance, as_pointer, routine
from numtorch.kernels.scalar import Program
from numtorch.kernels.space import Space

TOP, ROWS, LEFT, COLUMNS = range(4)  # the words of a strip, whose address is passed in the place of a block's number


class Stream(NamedTuple):
    """An operand that has an element for each of the result's, apart from the result itself."""

    place: int  # among the epilogue's arguments
    itemsize: int
    row_bytes: int


@routine
def want_operands(wanted: Pointer, streams: Pointer, slots: int, area: Pointer) -> None:
    """`streams` has their number, and then their fields."""
    for i in range(1, 1 + 3 * streams[0], 3):
        itemsize, row_bytes = streams[i + 1], streams[i + 2]
        first = as_pointer(slots, WORDS)[streams[i] * SLOT_WORDS] + area[TOP] * row_bytes + area[LEFT] * itemsize
        want(wanted, as_pointer(first, BYTES), row_bytes, area[ROWS], area[COLUMNS] * itemsize)


def epilogue(strip: int, origin: tuple, wide: Body, rest: Body, steps: tuple, row_steps: tuple) -> None:
    area = as_pointer(strip, WORDS)
    for row in range(area[TOP], area[TOP] + area[ROWS]):
        run_row(wide, rest, advance(origin, row_steps, row), steps, area[LEFT], area[LEFT] + area[COLUMNS])


def plan_epilogue(program: Program, space: Space) -> Prepared:
    """The space has the result's columns, then its rows. The program cannot fail."""
    _, operands, outputs = space
    streams = walk.streams_along(operands, 0)
    statement = walk.statement(streams[:outputs], program, streams[outputs:], registers=2)
    steps, row_steps = zip(*(operand.strides for operand in operands), strict=True)
    bodies = walk.row_bodies(len(operands), statement)
    return prepare(epilogue, BLOCK, walk.origins(operands), *bodies, steps, row_steps, blocks=0, work=0).__self__  # type: ignore[attr-defined]
