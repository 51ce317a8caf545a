"""Stable sorting and selection on rows of integer keys, and binary search.

A row is padded with the greatest key to a power of two, and cut into runs. A block sorts the runs of one tile in shared
memory, by a bitonic network over (key, place). Then pairs of runs are merged, each element finding its own rank by
binary search. A run never keeps more elements than are wanted in the end, so top-k shrinks as it goes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.cuda.launch import THREADS, Known, Target, array, prepare
from numtorch.kernels.cuda.walk import grid_position, lesser, like
from numtorch.kernels.jit.staging import (
    Array,
    barrier,
    block_number,
    device_routine,
    load,
    moved,
    shared_array,
    staged,
    store,
    thread_number,
)
from numtorch.kernels.scalar import Scalar, small_divmod, where
from numtorch.kernels.space import Launch, ceil_div

TILE = 4 * THREADS


class Items(NamedTuple):
    """Keys, and where in its row each came from."""

    keys: Array
    places: Array


class Runs(NamedTuple):
    count: Any
    per_row: Any
    size: Any
    kept: Any  # of each run, or of each pair when they are merged
    length: Any  # of a row


def _tile_items(runs: Runs) -> Any:
    """For each of this thread's items: its slot in the tile, its run, and its number in the run."""
    for turn in range(TILE // THREADS):
        slot = thread_number() + turn * THREADS
        yield slot, *small_divmod(like(block_number(), runs.size) * TILE + like(slot, runs.size), runs.size)


@staged
def _read_tile(keys: Array, runs: Runs) -> Items:
    tile = Items(shared_array(keys.dtype, TILE), shared_array(dtypes.int64, TILE))
    for slot, run, number in _tile_items(runs):
        row, run_in_row = small_divmod(lesser(run, runs.count - 1), runs.per_row)
        place = run_in_row * runs.size + number
        key = load(keys, row * runs.length + lesser(place, runs.length - 1))
        store(tile.keys, slot, where(place < runs.length, key, dtypes.integer_range(keys.dtype)[1]))
        store(tile.places, slot, place)
    barrier()
    return tile


@staged
def _order_pairs(tile: Items, distance: Scalar, partner_bits: Scalar) -> None:
    """Put in order each slot that lacks the bit `distance`, and the slot that differs from it in `partner_bits`."""
    for turn in range(TILE // THREADS // 2):
        pair = thread_number() + turn * THREADS
        low = pair + (pair & -distance)
        high = low ^ partner_bits
        (key, place), (other_key, other_place) = ([load(each, slot) for each in tile] for slot in (low, high))
        swaps = (other_key < key) | ((other_key == key) & (other_place < place))
        for each, first, second in zip(tile, (key, place), (other_key, other_place), strict=True):
            store(each, low, second, swaps)
            store(each, high, first, swaps)
    barrier()


@staged
def _write_tile(output: Items, tile: Items, runs: Runs) -> None:
    for slot, run, number in _tile_items(runs):
        for to, source in zip(output, tile, strict=True):
            store(to, run * runs.kept + number, load(source, slot), (run < runs.count) & (number < runs.kept))


def sort_runs(output: Items, keys: Array, runs: Runs) -> None:
    tile, half = _read_tile(keys, runs), like(1, thread_number())
    while half < like(runs.size, half):
        _order_pairs(tile, half, 2 * half - 1)  # against the mirror image, so that all comparisons go one way
        distance = half >> 1
        while distance > 0:
            _order_pairs(tile, distance, distance)
            distance >>= 1
        half <<= 1
    _write_tile(output, tile, runs)


@staged
def _divide(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    return small_divmod(a, b)


@device_routine
def _count_below(ascending: Array, size: Scalar, value: Scalar, counts_equal: Scalar | bool) -> Scalar:
    low, high = like(0, size), size
    while low < high:
        middle = (low + high) >> 1
        found = load(ascending, middle)
        if found < value or (counts_equal and found == value):
            low = middle + 1
        else:
            high = middle
    return low


def merge_runs(output: Items, input: Items, runs: Runs) -> None:
    item = grid_position(runs.size)
    run, number = _divide(item, runs.size)
    if run < runs.count:
        key = load(input.keys, item)
        rank = number + _count_below(moved(input.keys, (run ^ 1) * runs.size), runs.size, key, run & 1 == 1)
        if rank < runs.kept:
            store(output.keys, (run >> 1) * runs.kept + rank, key)
            store(output.places, (run >> 1) * runs.kept + rank, load(input.places, item))


def plan_sort(target: Target, key: DType, rows: int, length: int, wanted: int) -> Launch:
    """Launched with (order, keys): the places of the `wanted` least of each row of int32 or int64 keys, least first.

    Equal keys stay in order. Both arrays are contiguous, and 0 < wanted <= length.
    """
    padded = 1 << (length - 1).bit_length()
    items, size = Items(array(key), array(dtypes.int64)), min(padded, TILE)
    per_row, kept = padded // size, min(size, wanted)

    def runs() -> Runs:
        return Runs(*(Known(dtypes.int64, count) for count in (rows * per_row, per_row, size, kept, length)))

    first = prepare(target, sort_runs, items, array(key), runs(), blocks=ceil_div(rows * padded, TILE))
    capacity, merges = rows * per_row * kept, []
    while per_row > 1:
        size, kept = kept, min(2 * kept, wanted)
        merges.append(
            prepare(target, merge_runs, items, items, runs(), blocks=ceil_div(rows * per_row * size, THREADS))
        )
        per_row //= 2

    def launch(order: int, keys: int) -> int:
        buffers = [
            target.allocate(capacity * dtype.itemsize) for dtype in (key, dtypes.int64) * min(2, 1 + len(merges))
        ]
        addresses = [address for _, address in buffers]
        source: Any = (keys,)
        for number, step in enumerate((first, *merges)):
            sorted_keys, places = addresses[number % 2 * 2 :][:2]
            step(sorted_keys, order if number == len(merges) else places, *source)
            source = sorted_keys, places
        return 0

    return launch


@staged
def _unless_nan(value: Scalar, usual: Scalar, otherwise: Scalar) -> Scalar:
    return where(value == value, usual, otherwise)


def search_rows(
    places: Array, bounds: Array, values: Array, length: Scalar, searched: Scalar, right: Scalar, each: Scalar,
    total: Scalar,
) -> None:  # fmt: skip
    item = grid_position(total)
    if item < total:
        row, value = moved(bounds, _divide(item, each)[0] * length), load(values, item)
        store(places, item, _unless_nan(value, _count_below(row, searched, value, right != 0), searched))


def plan_search(target: Target, dtype: DType, rows: int, length: int, searched: int, each: int, right: bool) -> Launch:
    """Launched with (places, bounds, values): how many of a row's first `searched` ascending bounds are below a value.

    With `right`, equal ones count too. For NaN all count. A row has `length` bounds and `each` values, and all arrays
    are contiguous.
    """
    counts = (Known(dtypes.int64, count) for count in (length, searched, int(right), each, rows * each))
    arrays = array(dtypes.int64), array(dtype), array(dtype)
    return prepare(target, search_rows, *arrays, *counts, blocks=ceil_div(rows * each, THREADS))
