"""Stable sorting and selection on rows of integer keys, and binary search. Ops map their values to keys first."""

from __future__ import annotations

from typing import NamedTuple

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels import scalar
from numtorch.kernels.cpu import walk
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.jit.arguments import BLOCK, Fixed, Scratch, pointer
from numtorch.kernels.jit.lang import (
    Pointer,
    Static,
    add,
    elementwise,
    first,
    fold,
    lane_numbers,
    lanes,
    lesser,
    load,
    outlined,
    routine,
    splat,
    stack_words,
    where,
)
from numtorch.kernels.space import Launch, ceil_div

SHORT = 96  # up to here, counting ranks in vectors beats the fixed cost of radix passes
DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS
_COUNTS = Static(DIGITS)
_PADDING = 16  # lets a vector be read from any element of a buffer
_least = elementwise(scalar.minimum)


class Buffer(NamedTuple):
    """Keys, and where in its row each came from."""

    keys: Pointer
    places: Pointer


@routine
def _rank_sort(source: Buffer, target: Buffer, count: int) -> None:
    """Each key goes after all that are less, and all earlier ones that are equal."""
    keys = source.keys
    for i in range(count):
        rank = splat(0, keys)
        for j in range(0, count, lanes(keys)):
            others, at = load(keys + j), lane_numbers(keys) + j
            rank = where(((others < keys[i]) & (at < count)) | ((others == keys[i]) & (at < i)), rank + 1, rank)
        to = first(fold(add, rank))
        target.keys[to], target.places[to] = keys[i], source.places[i]


@routine
def _radix_pass(source: Buffer, target: Buffer, count: int, shift: int, flip: int) -> None:
    starts = stack_words(_COUNTS)
    for digit in range(DIGITS):
        starts[digit] = 0
    for i in range(count):
        starts[(source.keys[i] >> shift) & (DIGITS - 1)] += 1
    total = 0
    for digit in range(DIGITS):
        starts[digit ^ flip], total = total, total + starts[digit ^ flip]
    for i in range(count):
        key = source.keys[i]
        digit = (key >> shift) & (DIGITS - 1)
        to = starts[digit]
        starts[digit], target.keys[to], target.places[to] = to + 1, key, source.places[i]


@outlined
def _sort(held: Buffer, spare: Buffer, count: int, key_bits: int) -> tuple[Buffer, Buffer]:
    """The buffer that now holds the sorted keys, and the other."""
    if count <= SHORT:
        _rank_sort(held, spare, count)
        return spare, held
    varying = 0
    for i in range(count):
        varying |= held.keys[i] ^ held.keys[0]
    for shift in range(0, key_bits, DIGIT_BITS):
        if (varying >> shift) & (DIGITS - 1):
            _radix_pass(held, spare, count, shift, DIGITS // 2 if shift + DIGIT_BITS == key_bits else 0)  # the sign
            held, spare = spare, held
    return held, spare


def select_rows(
    block: int, order: Pointer, keys: Pointer, held: Buffer, spare: Buffer, capacity: int, key_bits: int,
    length: int, wanted: int, rows: int, group: int,
) -> None:  # fmt: skip
    """Sort as much of a row as the buffer holds, and keep the best. From the rest, take only what beats those."""
    for number in range(block * group, lesser((block + 1) * group, rows)):
        row = keys + number * length
        for i in range(capacity):
            held.keys[i], held.places[i] = row[i], i
        held, spare = _sort(held, spare, capacity, key_bits)
        i = capacity
        while i < length:
            count, bar = wanted, held.keys[wanted - 1]
            while i < length and count < capacity:
                stop = lesser(i + lanes(row), length)
                if stop - i == lanes(row) and first(fold(_least, load(row + i))) >= bar:
                    i = stop
                while i < stop and count < capacity:
                    held.keys[count], held.places[count] = row[i], i
                    count, i = count + (row[i] < bar), i + 1
            held, spare = _sort(held, spare, count, key_bits)
        for i in range(wanted):
            order[number * wanted + i] = held.places[i]


def plan_sort(key: DType, rows: int, length: int, wanted: int) -> Launch:
    """Launched with (order, keys): the places of the `wanted` least of each row of int32 or int64 keys, least first.

    Equal keys stay in order. Both arrays are contiguous, and 0 < wanted <= length.
    """
    capacity = min(length, max(2 * wanted, 32))
    buffer = Buffer(Scratch(key, capacity + _PADDING), Scratch(dtypes.int64, capacity))
    work = length + 32 * capacity
    group = ceil_div(2 * walk.BLOCK_WORK, work)
    return prepare(
        select_rows, BLOCK, pointer(dtypes.int64), pointer(key), buffer, buffer, capacity, Fixed(8 * key.itemsize),
        length, wanted, rows, group, blocks=ceil_div(rows, group), work=rows * work,
    )  # fmt: skip


def search_rows(
    block: int, places: Pointer, bounds: Pointer, values: Pointer,
    length: int, searched: int, right: int, each: int, total: int, group: int,
) -> None:  # fmt: skip
    for i in range(block * group, lesser((block + 1) * group, total)):
        row, value, low, size = bounds + i // each * length, values[i], 0, searched
        while size:
            half = size >> 1
            bound = row[low + half]
            low, size = low + (size - half) * ((bound < value) | ((right != 0) & (bound == value))), half
        places[i] = low if value == value else searched


def plan_search(dtype: DType, rows: int, length: int, searched: int, each: int, right: bool) -> Launch:
    """Launched with (places, bounds, values): how many of a row's first `searched` ascending bounds are below a value.

    With `right`, equal ones count too. For NaN all count. A row has `length` bounds and `each` values, and all arrays
    are contiguous.
    """
    total, work = rows * each, 8 * length.bit_length() + 1
    group = ceil_div(walk.BLOCK_WORK, work)
    pointers = pointer(dtypes.int64), pointer(dtype), pointer(dtype)
    return prepare(
        search_rows, BLOCK, *pointers, length, searched, int(right), each, total, group,
        blocks=ceil_div(total, group), work=total * work,
    )  # fmt: skip
