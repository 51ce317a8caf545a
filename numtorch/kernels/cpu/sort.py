"""Stable sorting and selection on rows of integer keys, and binary search. Ops map their values to keys first."""

from __future__ import annotations

from typing import NamedTuple

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.cpu import walk
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.jit.arguments import BLOCK, Fixed, Scratch, pointer
from numtorch.kernels.jit.lang import (
    FOUR,
    Pointer,
    Static,
    Vector,
    at_most,
    lane_numbers,
    lanes,
    lesser,
    load,
    load_first,
    lowest_bit,
    mask_bits,
    outlined,
    routine,
    splat,
    stack_words,
    store,
    where,
)
from numtorch.kernels.space import Launch, ceil_div

SHORT = 256  # the most that is sorted by ranks
DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS
_COUNTS = Static(DIGITS)
_PADDING = 16  # lets a vector be read from any element of a buffer


class Buffer(NamedTuple):
    """Keys, and where in its row each came from."""

    keys: Pointer
    places: Pointer


@routine
def _ranks(keys: Pointer, start: int, count: int) -> Vector:
    """Of a vector of keys. Each goes after all that are less, and all earlier ones that are equal."""
    own, rank, stop = load(keys + start), splat(0, keys), lesser(start + lanes(keys), count)
    earlier = later = rank
    for j in range(start):
        earlier = where(own >= keys[j], earlier + 1, earlier)
    for j in range(start, stop):
        rank = where((own > keys[j]) | ((own == keys[j]) & (lane_numbers(keys) > j - start)), rank + 1, rank)
    for j in range(stop, count):
        later = where(own > keys[j], later + 1, later)
    return earlier + rank + later


@routine
def _rank_sort(source: Buffer, target: Buffer, count: int, ranks: Pointer) -> None:
    for start in range(0, count, lanes(ranks)):
        store(ranks + start, _ranks(source.keys, start, count))
    for i in range(count):
        target.keys[ranks[i]], target.places[ranks[i]] = source.keys[i], source.places[i]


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
def _sort(held: Buffer, spare: Buffer, count: int, key_bits: int, ranks: Pointer) -> tuple[Buffer, Buffer]:
    """The buffer that now holds the sorted keys, and the other."""
    if count <= lesser(SHORT, key_bits // 2 * lanes(ranks)):  # beyond this, radix passes cost less
        _rank_sort(held, spare, count, ranks)
        return spare, held
    varying = 0
    for i in range(count):
        varying |= held.keys[i] ^ held.keys[0]
    for shift in range(0, key_bits, DIGIT_BITS):
        if (varying >> shift) & (DIGITS - 1):
            _radix_pass(held, spare, count, shift, DIGITS // 2 if shift + DIGIT_BITS == key_bits else 0)  # the sign
            held, spare = spare, held
    return held, spare


@routine
def _first_bar(row: Pointer, length: int, wanted: int, greatest: int, minima: Pointer) -> int:
    """A key that enough others do not exceed: each lane's least is a different element of the row."""
    if wanted > lanes(row):
        return greatest
    least = splat(greatest, row)
    for i in range(0, length, lanes(row)):
        least = at_most(least, load_first(row + i, length - i, greatest))
    store(minima, least)
    return minima[lowest_bit(mask_bits(_ranks(minima, 0, lanes(row)) == wanted - 1))]


def select_rows(
    block: int, order: Pointer, keys: Pointer, held: Buffer, spare: Buffer, ranks: Pointer, capacity: int,
    key_bits: int, length: int, wanted: int, rows: int, group: int,
) -> None:  # fmt: skip
    """Collect the keys that do not exceed a bar. Whenever the buffer is full, keep the best, and lower the bar."""
    greatest = ~(-1 << (key_bits - 1))
    for number in range(block * group, lesser((block + 1) * group, rows)):
        row, count = keys + number * length, 0
        if length <= 3 * wanted:
            for i in range(length):
                held.keys[i], held.places[i] = row[i], i
            count = length
        else:
            bar = _first_bar(row, length, wanted, greatest, ranks)
            for start in range(0, length, lanes(row, FOUR)):
                left = lesser(length - start, lanes(row, FOUR))
                found = mask_bits((load_first(row + start, left, 0, FOUR) <= bar) & (lane_numbers(row, FOUR) < left))
                while found:
                    i, found = start + lowest_bit(found), found & (found - 1)
                    held.keys[count], held.places[count] = row[i], i
                    count += 1
                if count + lanes(row, FOUR) > capacity:
                    held, spare = _sort(held, spare, count, key_bits, ranks)
                    if held.keys[wanted - 1] == ~greatest:
                        break
                    count, bar = wanted, held.keys[wanted - 1] - 1
        held, spare = _sort(held, spare, count, key_bits, ranks)
        for i in range(wanted):
            order[number * wanted + i] = held.places[i]


def plan_sort(key: DType, rows: int, length: int, wanted: int) -> Launch:
    """Launched with (order, keys): the places of the `wanted` least of each row of int32 or int64 keys, least first.

    Equal keys stay in order. Both arrays are contiguous, and 0 < wanted <= length.
    """
    capacity = length if length <= 3 * wanted else 2 * wanted + 8 * _PADDING
    buffer = Buffer(Scratch(key, capacity + _PADDING), Scratch(dtypes.int64, capacity))
    work = length + 32 * min(length, 2 * wanted)
    group = ceil_div(2 * walk.BLOCK_WORK, work)
    return prepare(
        select_rows, BLOCK, pointer(dtypes.int64), pointer(key), buffer, buffer, Scratch(key, SHORT + _PADDING),
        capacity, Fixed(8 * key.itemsize), length, wanted, rows, group,
        blocks=ceil_div(rows, group), work=rows * work,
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
