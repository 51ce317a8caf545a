"""The map loop. With a displaced input it is a gather, and with a displaced output a scatter.

A thread takes a few vectors, a block apart, so that each access of a warp is one run of memory. It loads them all
before it stores any, to keep enough loads in flight. Past the end it reads the last element again, and stores nothing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from numtorch import dtypes
from numtorch.kernels import scalar, switches
from numtorch.kernels.cuda import walk
from numtorch.kernels.cuda.failures import Report, report, report_argument
from numtorch.kernels.cuda.launch import THREADS, Known, Target, array, by_alignment, prepare
from numtorch.kernels.cuda.sort import plan_sort
from numtorch.kernels.cuda.walk import Access, Cursor, Dimension, grid_position, lesser, like, locate
from numtorch.kernels.jit.staging import (
    Array,
    atomic_add,
    block_number,
    compare_and_swap,
    device_routine,
    load,
    staged,
    store,
    store_lanes,
    thread_number,
)
from numtorch.kernels.scalar import Program, Scalar
from numtorch.kernels.space import Failure, Launch, Space, ceil_div

LONG_PROGRAM = 32  # instructions; from here on, arithmetic hides the wait for memory


@dataclass(frozen=True)
class Loop:
    program: Program
    accesses: tuple[Access, ...]
    lanes: int
    unroll: int


def _cursor(loop: Loop, origins: tuple[Any, ...], dims: tuple[Dimension, ...], index: Scalar) -> Cursor:
    return Cursor(loop.accesses, origins, locate(index, dims, (0,) * len(origins)))


def _read(loop: Loop, cursor: Cursor) -> list[tuple[Scalar, ...]]:
    return [cursor.read(operand, loop.lanes) for operand in range(len(loop.program.outputs), len(loop.accesses))]


def _compute(loop: Loop, inputs: list[tuple[Scalar, ...]], is_inside: Scalar, to: Report | None) -> Any:
    """For each output, its lanes."""

    def check(condition: Scalar, value: Scalar) -> None:
        report(to, value, is_inside & ~condition)

    by_lane = (loop.program.apply(*(each[lane] for each in inputs), on_require=check) for lane in range(loop.lanes))
    return zip(*by_lane, strict=True)


def _run(loop: Loop, cursors: list[tuple[Cursor, Scalar]], to: Report | None) -> None:
    inputs = [_read(loop, cursor) for cursor, _ in cursors]
    for (cursor, is_inside), values in zip(cursors, inputs, strict=True):
        for output, lanes in enumerate(_compute(loop, values, is_inside, to)):
            array, is_real = cursor.array(output)
            store_lanes(array, lanes, is_inside & is_real)


@staged
def _run_vectors(loop: Loop, origins: tuple, dims: tuple[Dimension, ...], count: Scalar, to: Report | None) -> None:
    first = like(block_number(), count) * (THREADS * loop.unroll) + like(thread_number(), count)
    indices = [first + turn * THREADS for turn in range(loop.unroll)]
    _run(loop, [(_cursor(loop, origins, dims, lesser(index, count - 1)), index < count) for index in indices], to)


@staged
def _run_element(loop: Loop, origins: tuple, vectors: Scalar, number: Scalar, to: Report | None) -> None:
    offsets = tuple((vectors * loop.lanes + number) * access.step for access in loop.accesses)
    _run(replace(loop, lanes=1), [(Cursor(loop.accesses, origins, offsets), scalar.constant(True, dtypes.bool))], to)


def map_loop(origins: tuple, loop: Loop, dims: tuple[Dimension, ...], count: Scalar, to: Report | None) -> None:
    _run_vectors(loop, origins, dims, count, to)


def flat_map_loop(
    origins: tuple, loop: Loop, dims: tuple[Dimension, ...], count: Scalar, to: Report | None, rest: Scalar
) -> None:
    """One dimension: `count` vectors, and then `rest` elements."""
    if count > 0:
        _run_vectors(loop, origins, dims, count, to)
    if grid_position(count) < rest:
        _run_element(loop, origins, count, grid_position(count), to)


@staged
def _addend(loop: Loop, origins: tuple, dims: tuple[Dimension, ...], index: Scalar) -> tuple[Array, Scalar, Scalar]:
    cursor = _cursor(loop, origins, dims, index)
    return *cursor.array(0), loop.program.apply(*(lanes[0] for lanes in _read(loop, cursor)))[0]


@staged
def _add_parts(array: Array, value: Scalar) -> None:
    for number, part in enumerate(value.parts):
        atomic_add(array.address + number * part.dtype.itemsize, part)


def scatter_add_loop(origins: tuple, loop: Loop, dims: tuple[Dimension, ...], count: Scalar, to: None) -> None:
    if grid_position(count) < count:
        array, is_real, value = _addend(loop, origins, dims, grid_position(count))
        if is_real:
            _add_parts(array, value)


@staged
def _enclosing_word(array: Array) -> Scalar:
    return load(Array(array.address & -4, dtypes.int32), 0)


@staged
def _swap_in_sum(array: Array, value: Scalar, word: Scalar) -> Scalar:
    dtype, shift = array.dtype, (array.address.to(dtypes.int32) & 3) * 8
    bits, mask = dtypes.int16 if dtype.itemsize == 2 else dtypes.uint8, like(2 ** (8 * dtype.itemsize) - 1, word)
    old = (word >> shift).to(bits)
    total = scalar.add_stored(old.view(dtype) if dtype.is_floating_point else old.to(dtype), value)
    new = (total.view(bits) if dtype.is_floating_point else total).to(dtypes.int32)
    return compare_and_swap(array.address & -4, word, (word & ~(mask << shift)) | ((new & mask) << shift))


@device_routine
def _add_within_word(array: Array, value: Scalar) -> None:
    """Atomic additions take whole words, so replace the word, until no other thread has changed it in between."""
    expected = _enclosing_word(array)
    found = _swap_in_sum(array, value, expected)
    while found != expected:
        expected, found = found, _swap_in_sum(array, value, found)


def narrow_scatter_add_loop(origins: tuple, loop: Loop, dims: tuple[Dimension, ...], count: Scalar, to: None) -> None:
    if grid_position(count) < count:
        array, is_real, value = _addend(loop, origins, dims, grid_position(count))
        if is_real:
            _add_within_word(array, value)


@staged
def _note_destination(keys: Array, loop: Loop, origins: tuple, dims: tuple[Dimension, ...], index: Scalar) -> None:
    array, is_real = _cursor(loop, origins, dims, index).array(0)
    store(keys, index, scalar.where(is_real, array.address, 0))


def destinations_loop(keys: Array, origins: tuple, loop: Loop, dims: tuple[Dimension, ...], count: Scalar) -> None:
    if grid_position(count) < count:
        _note_destination(keys, loop, origins, dims, grid_position(count))


@staged
def _in_order(keys: Array, order: Array, rank: Scalar, count: Scalar) -> tuple[Scalar, Scalar]:
    """The element of this rank, and its destination: 0 past either end, and for one that is skipped."""
    index = load(order, lesser(abs(rank), count - 1))
    return like(index, count), scalar.where((rank >= 0) & (rank < count), load(keys, index), 0)


@staged
def _write_alone(loop: Loop, origins: tuple, dims: tuple[Dimension, ...], index: Scalar) -> None:
    array, _, value = _addend(loop, origins, dims, index)
    if loop.accesses[0].accumulates:
        value = scalar.add_stored(load(array, 0), value)
    store(array, 0, value)


def ordered_scatter_loop(
    keys: Array, order: Array, origins: tuple, loop: Loop, dims: tuple[Dimension, ...], count: Scalar
) -> None:
    """The thread of each destination's first element writes all of them."""
    rank = grid_position(count)
    index, destination = _in_order(keys, order, rank, count)
    if destination != 0 and destination != _in_order(keys, order, rank - 1, count)[1]:
        following = destination
        while following == destination:
            _write_alone(loop, origins, dims, index)
            rank += 1
            index, following = _in_order(keys, order, rank, count)


def _plan_ordered_scatter(target: Target, program: Program, space: Space) -> Launch:
    """Sort the elements by their destinations, so that those that meet are written one after another."""
    sizes, operands, outputs = space
    count, integers = math.prod(sizes), array(dtypes.int64)
    index, blocks = walk.index_type(count, walk.reach(sizes, operands)), ceil_div(count, THREADS)
    walked = (
        walk.origins(operands, lambda operand: program.only_rounds(operand - outputs)),
        Loop(program, walk.accesses(operands, 1), 1, 1),
        walk.dimensions(sizes, operands, range(len(sizes)), index, 1),
        Known(index, count),
    )
    find = prepare(target, destinations_loop, integers, *walked, blocks=blocks)
    sort = plan_sort(target, dtypes.int64, 1, count, count)
    write = prepare(target, ordered_scatter_loop, integers, integers, *walked, blocks=blocks)

    def launch(*given: Any) -> int:
        (_keys_owner, keys), (_order_owner, order) = target.allocate(8 * count), target.allocate(8 * count)
        find(keys, *given)
        sort(order, keys)
        return write(keys, order, *given)

    return launch


def _prepare(target: Target, program: Program, space: Space, failure: Any, lanes: int) -> Launch:
    sizes, operands, outputs = space
    count, rest = divmod(math.prod(sizes), lanes)
    index = walk.index_type(math.prod(sizes), walk.reach(sizes, operands))
    unroll = 1 if len(program.instructions) >= LONG_PROGRAM else 4 if lanes == 1 else 2 if lanes <= 8 else 1
    kernel: Callable[..., None]
    kernel, more = (flat_map_loop, [Known(index, rest)]) if lanes > 1 and len(sizes) == 1 else (map_loop, [])
    if operands[0].accumulates:
        kernel, unroll = scatter_add_loop if operands[0].dtype.itemsize >= 4 else narrow_scatter_add_loop, 1
    return prepare(
        target,
        kernel,
        walk.origins(operands, lambda operand: program.only_rounds(operand - outputs)),
        Loop(program, walk.accesses(operands, lanes), lanes, unroll),
        walk.dimensions(sizes, operands, range(len(sizes)), index, lanes),
        Known(index, count),
        report_argument(target, failure) if program.can_fail else None,
        *more,
        blocks=max(1, ceil_div(count, THREADS * unroll)),
    )


def plan_map(target: Target, program: Program, space: Space, failure: Failure | None = None) -> Launch:
    """Of several elements with one destination, any may be the one that stays, and sums are taken in any order.

    Where results must be deterministic, the last stays, and sums are taken in the order of the loop.
    """
    lanes = walk.widest_lanes(space.operands)
    if len(space.sizes) > 1 and space.sizes[0] % lanes:
        lanes = 1
    with_lanes = functools.partial(_prepare, target, program, space, failure)
    launch = by_alignment(with_lanes, lanes, walk.vector_places(space.operands))
    written = space.operands[0]
    if written.displaced_by is None or (
        written.accumulates and not (written.dtype.is_floating_point or written.dtype.is_complex)
    ):
        return launch  # integers add up to the same in any order
    ordered = functools.cache(functools.partial(_plan_ordered_scatter, target, program, space))
    return lambda *given: (ordered() if switches.deterministic else launch)(*given)
