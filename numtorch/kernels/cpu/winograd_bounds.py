"""The check that keeps a result of Winograd's algorithm only if its error is bounded by its own products.

A direct sum's rounding error scales with S, the sum of the magnitudes of its products. Winograd's scales with U, the
sum over the depth of (the largest magnitude in A's tile) * (the largest in B's), which can be far greater: beside a
huge value, or where the window holds only zeros. So tiles are packed with more elements, whose products sum to U, and
to lower bounds L of S. A result is kept if U is zero, or else

    U <= MOST_SPREAD * L,  and  (the largest magnitude in A's tiles) * (the largest in B's) <= MOST_PEAK * L.

Tiles of B that hold only whole numbers, or few significant bits, add nothing to L. A direct sum of those is exact.
"""

from __future__ import annotations

import math

from numtorch.dtypes import float32, int32
from numtorch.kernels import scalar
from numtorch.kernels.jit.lang import (
    Pointer,
    Static,
    Vector,
    at_least,
    at_most,
    combinations,
    elementwise,
    fold,
    load,
    numbers,
    routine,
    splat,
    store,
    unrolled,
    zipped,
)
from numtorch.kernels.scalar import Scalar

MOST_SPREAD, MOST_PEAK = 256, 32
SAMPLED = 1  # the row and the column of a tile of the output, whose products bound the weight's gradient from below
_TINY = 2.0**-60  # no factor of a bound lies between this and zero, so that no product underflows
_LOW_BITS = 2**17 - 1  # all but the first 7 of a significand

_magnitude = elementwise(abs)
_upper = elementwise(lambda x: scalar.where(x > 0, scalar.at_least(x, _TINY), x))
_lower = elementwise(lambda x: scalar.where(x < _TINY, 0, x))
_union = elementwise(lambda a, b: (a.view(int32) | b.view(int32)).view(float32))


@elementwise
def _unless_exact(bound: Scalar, largest: Scalar, union: Scalar) -> Scalar:
    return scalar.where(((union.view(int32) & _LOW_BITS) == 0) | (scalar.trunc(largest) == largest), 0, bound)


@routine
def _magnitudes(row: tuple) -> tuple:
    return unrolled(_magnitude, row)


@routine
def _over_tile(combine: object, tile: tuple) -> Vector:
    return fold(combine, unrolled(fold, combine, tile))


@routine
def _if_inside(number: int, value: Vector, count: int, like: Pointer) -> Vector:
    return value if number < count else splat(math.inf, like)


@routine
def _least_of_first(values: tuple, count: int, like: Pointer) -> Vector:
    return fold(at_most, unrolled(_if_inside, numbers(values), values, count, like))


@routine
def _store_row(row: int, values: tuple, to: Pointer, by: int, taps: int) -> None:
    if SAMPLED <= row < SAMPLED + taps:
        unrolled(_store_sample, numbers(values), values, to + (row - SAMPLED) * taps * by, by, taps)


@routine
def _store_sample(column: int, value: Vector, to: Pointer, by: int, taps: int) -> None:
    if SAMPLED <= column < SAMPLED + taps:
        store(to + (column - SAMPLED) * by, _lower(value))


# Each of these stores a tile's factor of U at `to`, and its factors of L after that, `by` apart. A row of `windows`
# has ones where a window lies along a side of the input's tile. So many `rows` and `columns` of the results are real.


@routine
def bound_windows(to: Pointer, by: int, tile: tuple, windows: Static, rows: int, columns: int) -> None:
    """The bound for the input. With the least weight, the least sum over a window bounds every result."""
    sizes = unrolled(_magnitudes, tile)
    sums = unrolled(combinations, windows, zipped(unrolled(combinations, windows, sizes)))
    store(to, _upper(_over_tile(at_least, sizes)))
    store(to + by, _lower(_least_of_first(unrolled(_least_of_first, sums, columns, to), rows, to)))


@routine
def bound_weights(to: Pointer, by: int, tile: tuple, windows: Static, rows: int, columns: int) -> None:
    sizes = unrolled(_magnitudes, tile)
    largest = _over_tile(at_least, sizes)
    store(to, _upper(largest))
    store(to + by, _unless_exact(_lower(_over_tile(at_most, sizes)), largest, _over_tile(_union, tile)))


@routine
def sample_images(to: Pointer, by: int, tile: tuple, windows: Static, rows: int, columns: int) -> None:
    """For the weight's gradient. Each tap has its own L: one of its products from each tile."""
    sizes = unrolled(_magnitudes, tile)
    store(to, _upper(_over_tile(at_least, sizes)))
    taps = len(sizes) - len(combinations(windows, sizes[0])) + 1
    unrolled(_store_row, numbers(sizes), zipped(sizes), to + by, by, taps)


@routine
def sample_maps(to: Pointer, by: int, tile: tuple, windows: Static, rows: int, columns: int) -> None:
    sizes = unrolled(_magnitudes, tile)
    largest = _over_tile(at_least, sizes)
    store(to, _upper(largest))
    store(to + by, _unless_exact(_lower(sizes[SAMPLED][SAMPLED]), largest, _over_tile(_union, tile)))


@elementwise
def _doubt(upper: Scalar, lower: Scalar, peak: Scalar, total: Scalar) -> Scalar:
    is_bounded = (upper == 0) | ((upper * (1 / MOST_SPREAD) <= lower) & (peak * (1 / MOST_PEAK) <= lower))
    return (~(is_bounded & (abs(total) < math.inf) & (upper < math.inf))).to(float32)


@routine
def doubt(sums: Pointer, by: int, count: int, peak: Vector, total: Vector) -> Vector:
    """1 where a tile's results, which add up to `total`, must be summed directly. `sums` has U, then `count` Ls."""
    lower = load(sums + by)
    for number in range(2, count + 1):
        lower = at_most(lower, load(sums + number * by))
    return _doubt(load(sums), lower, peak, total)
