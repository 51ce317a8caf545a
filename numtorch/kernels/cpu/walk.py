"""Walking a strided space: what the map and reduction loops share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.kernels.cpu import pool
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import INT, Fixed, reference
from numtorch.kernels.jit.body import Body, Statement, Stream
from numtorch.kernels.jit.lang import advance, lane_count, routine, run
from numtorch.kernels.scalar import Program
from numtorch.kernels.scalar.expansions import EXPANSIONS
from numtorch.kernels.space import Operand, round_up

BLOCK_WORK = 16_384  # the least that is worth handing to another thread
MAX_SCATTERED_LANES = 8  # where lanes are loaded or stored one by one, more only make the code longer
_NUMBER_TYPES = {dtypes.bool: int, dtypes.int64: int, dtypes.float64: float, dtypes.complex128: complex}


class Dimensions(NamedTuple):
    """Some dimensions of a loop, numbered as one. The fastest is kept apart, so that most steps need no division."""

    size: int
    strides: tuple[int, ...]
    slower: int
    table: Any  # for each slower dimension: its size, then a stride per operand


def dimensions(sizes: Sequence[int], operands: Sequence[Operand], dims: Sequence[int]) -> Dimensions:
    if not dims:
        return Dimensions(1, (0,) * len(operands), 0, [])
    table = [word for dim in dims[1:] for word in (sizes[dim], *(operand.strides[dim] for operand in operands))]
    return Dimensions(sizes[dims[0]], tuple(operand.strides[dims[0]] for operand in operands), len(dims) - 1, table)


@routine
def locate(at: tuple, dims: Dimensions, index: int) -> tuple[tuple, int]:
    """The addresses at `index`, and how many indices, this one included, lie along the fastest dimension from there."""
    if index < dims.size:
        return advance(at, dims.strides, index), dims.size - index
    rest, row = index // dims.size, dims.table
    index -= rest * dims.size
    for _ in range(dims.slower):
        carry = rest // row[0]
        at = advance(at, row + 1, rest - carry * row[0])
        rest, row = carry, row + 1 + len(at)
    return advance(at, dims.strides, index), dims.size - index


@routine
def step(origin: tuple, dims: Dimensions, index: int, at: tuple, straight: int) -> tuple[tuple, int]:
    """What `locate` gives for `index`, from what it gave for the index before."""
    if straight > 1:
        return advance(at, dims.strides, 1), straight - 1
    return locate(origin, dims, index)


@routine
def run_row(wide: Body, rest: Body, at: tuple, steps: tuple, start: int, stop: int) -> int:
    """Elements `start` to `stop` of one row: whole vectors, then the rest."""
    status, i = 0, start
    while i + lane_count(wide) <= stop:
        status |= run(wide, at, steps, i)
        i += lane_count(wide)
    while i < stop:
        status |= run(rest, at, steps, i, stop)
        i += lane_count(rest)
    return status


def _stream(operands: Sequence[Operand], number: int, dim: int) -> Stream:
    dtype, strides, source, displaced_by, _ = operands[number]
    unit = 1 if source == "position" else dtype.itemsize
    pattern = "contiguous" if strides[dim] == unit else "broadcast" if strides[dim] == 0 else "strided"
    displacement = None if displaced_by is None else _stream(operands, displaced_by, dim)
    return Stream(number, dtype, pattern, source == "position", displacement)


def streams_along(operands: Sequence[Operand], dim: int) -> tuple[Stream, ...]:
    return tuple(_stream(operands, number, dim) for number in range(len(operands)))


def is_scattered(stream: Stream) -> bool:
    """Whether each lane needs a load or store of its own."""
    displaced = stream.displaced_by is not None and stream.displaced_by.pattern != "broadcast"
    return displaced or (stream.pattern == "strided" and not stream.is_position)


def row_bodies(operand_count: int, statement: Statement) -> tuple[Body, Body]:
    """The two bodies that `run_row` takes. The second is a masked vector if that is cheap and safe, or one lane."""
    streams, host = (*statement.outputs, *statement.inputs), target.host()
    is_masked = _is_plain_arithmetic(statement.program) and all(
        not is_scattered(stream) and (stream.pattern != "contiguous" or host.has_masks_for(stream.dtype))
        for stream in streams
    )
    is_masked = is_masked and statement.lanes > 1
    lanes = min(statement.lanes, host.lanes(dtypes.float32)) if is_masked else 1
    return Body(operand_count, (statement,)), Body(
        operand_count, (statement._replace(lanes=lanes, is_masked=is_masked),)
    )


def _is_plain_arithmetic(program: Program) -> bool:
    """Whether it may run on lanes that hold no element: they must not fail a check, or trap in a division."""
    return not program.can_fail and all(
        op != "div" or dtype.is_floating_point for op, dtype, *_ in program.instructions
    )


def origins(operands: Sequence[Operand]) -> tuple[Any, ...]:
    """The kernel argument that holds each operand's first address."""
    return tuple(
        INT
        if operand.source == "memory"
        else Fixed(0)
        if operand.source == "position"
        else reference(_NUMBER_TYPES[operand.dtype])
        for operand in operands
    )


def statement(outputs: tuple[Stream, ...], program: Program, inputs: tuple[Stream, ...], registers: int) -> Statement:
    """A statement whose lanes fill so many registers with the widest type that varies along the loop."""
    varying: list[bool] = []
    for op, _, operands, detail in program.instructions:
        varying.append(inputs[detail[0]].pattern != "broadcast" if op == "input" else any(varying[i] for i in operands))
    computed = [instruction.dtype for instruction, varies in zip(program.instructions, varying, strict=True) if varies]
    lanes = registers * min(map(target.host().lanes, (*computed, *program.output_dtypes)))
    if any(map(is_scattered, (*outputs, *inputs))):
        lanes = min(lanes, MAX_SCATTERED_LANES)
    return Statement(outputs, program, inputs, lanes)


def cost(program: Program) -> int:
    """Roughly, the time of one element in units of a copy."""
    return 1 + sum(8 if instruction.op in EXPANSIONS else 1 for instruction in program.instructions) // 6


def batch_dimensions(shape: Sequence[int], *strides: Sequence[int]) -> Dimensions:
    """The leading dimensions of some operands, numbered in row-major order."""
    operands = [Operand(dtypes.uint8, tuple(each)) for each in strides]
    return dimensions(shape, operands, range(len(shape))[::-1])


def even_blocks(wanted: int) -> int:
    """A number of blocks that the threads share evenly. An odd one out would go now to one core, and now to another."""
    return round_up(max(wanted, 1), max(min(pool.get_num_threads(), wanted), 1))
