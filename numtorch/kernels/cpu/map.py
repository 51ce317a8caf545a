"""The map loop: a scalar program applied to every element of a strided space.

With a displaced input it is a gather, and with a displaced output a scatter.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from numtorch.kernels.cpu import transposition, walk
from numtorch.kernels.cpu.launch import prepare, with_last_word_passed
from numtorch.kernels.cpu.walk import Dimensions, locate, run_row, step
from numtorch.kernels.jit.arguments import BLOCK
from numtorch.kernels.jit.body import Body, Stream
from numtorch.kernels.jit.lang import lesser
from numtorch.kernels.scalar import Program, add_stored, trace
from numtorch.kernels.space import Failure, Launch, Space, ceil_div, round_up

MAX_BLOCKS = 32  # per million elements; more would only add contention
FAR = 512  # bytes between neighbours
TILE = 16


def map_loop(
    block: int,
    origin: tuple,
    wide: Body,
    rest: Body,
    steps: tuple,
    width: int,
    rows: Dimensions,
    block_size: int,
    total: int,
) -> int:
    start = block * block_size
    row = start // width if start >= width else 0
    column, left = start - row * width, lesser(block_size, total - start)
    at, straight = locate(origin, rows, row)
    status = 0
    while True:
        stop = lesser(width, column + left)
        status |= run_row(wide, rest, at, steps, column, stop)
        left -= stop - column
        if left == 0:
            return status
        row, column = row + 1, 0
        at, straight = step(origin, rows, row, at, straight)


def _in_tiles(space: Space) -> Space:
    """Where an operand is transposed, keep to a tile until the cache lines that it touches are used up.

    Otherwise those of a whole row must stay in the cache, and at a stride that is a power of two they share a few sets.
    """
    sizes, operands, outputs = space
    transposed = [operand for operand in operands if operand.source == "memory" and operand.strides[0] >= FAR]
    if not transposed or any(operand.displaced_by is not None for operand in operands):
        return space
    strides = transposed[0].strides
    across = min(range(len(sizes)), key=lambda dim: abs(strides[dim]) or math.inf)
    if not across or sizes[0] % TILE or sizes[across] % TILE:
        return space

    def tiled(along: tuple[int, ...], inside: tuple[int, int], scale: Callable[[int], int]) -> tuple[int, ...]:
        return (*inside, *(scale(each) if dim in (0, across) else each for dim, each in enumerate(along)))

    operands = tuple(
        each._replace(strides=tiled(each.strides, (each.strides[0], each.strides[across]), lambda step: step * TILE))
        for each in operands
    )
    return Space(tiled(sizes, (TILE, TILE), lambda size: size // TILE), operands, outputs)


def _adding(program: Program, streams: tuple[Stream, ...]) -> Program:
    """With one more input: what the one output held."""
    return trace(lambda *given: add_stored(given[-1], *program.apply(*given[:-1])), [s.dtype for s in streams[1:]])


def plan_map(program: Program, space: Space, failure: Failure | None = None) -> Launch:
    """The caller sees a failure in the launch's status, and raises it."""
    if (launch := transposition.plan(program, space)) is not None:
        return launch
    sizes, operands, outputs = _in_tiles(space)
    streams = walk.streams_along(operands, 0)
    if operands[0].accumulates:
        streams += streams[:1]
        program = _adding(program, streams)
    statement = walk.statement(streams[:outputs], program, streams[outputs:], registers=2)
    total = math.prod(sizes)
    work = total * walk.cost(program)
    blocks = walk.even_blocks(min(work // walk.BLOCK_WORK, MAX_BLOCKS * ceil_div(total, 1 << 20)))
    unit = 64
    if scattered := [stream for stream in statement.outputs if stream.displaced_by is not None]:
        # Elements that differ only along the indexed dimensions may have one destination, so they go in order.
        indexed = [dim for each in operands[:outputs] for dim, stride in enumerate(each.strides) if not stride]
        unit = math.prod(sizes[: max(indexed, default=0) + 1])
        if any(walk.is_scattered(stream) or stream.pattern == "broadcast" for stream in scattered):
            statement = statement._replace(lanes=1)
    block_size = round_up(ceil_div(total, blocks), unit)
    return prepare(
        map_loop,
        BLOCK,
        walk.origins(operands),
        *walk.row_bodies(len(operands), statement),
        tuple(operand.strides[0] for operand in operands),
        sizes[0],
        walk.dimensions(sizes, operands, range(1, len(sizes))),
        block_size,
        total,
        blocks=ceil_div(total, block_size),
        work=work,
    )


def for_shorter_rows(launch: Launch) -> Launch | None:
    """From a brief launch over one row, one that takes a length up to that row's as its last argument."""
    return with_last_word_passed(launch)  # which is `total`
