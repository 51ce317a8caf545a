"""What the fused kernels over contiguous rows share."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.rescaling import is_sound, rescaled_moments
from numtorch.kernels.jit.arguments import BLOCK, pointer
from numtorch.kernels.jit.lang import (
    SINGLE,
    TWO,
    Pointer,
    Vector,
    add,
    at_least,
    elementwise,
    first,
    fold,
    lane_numbers,
    lanes,
    lesser,
    load,
    load_first,
    routine,
    splat,
    sqrt,
    where,
)
from numtorch.kernels.scalar import maths
from numtorch.kernels.space import Launch, ceil_div

BLOCK_ELEMENTS = 8192
MAX_BLOCKS = 64
RUN = 2048  # elements that are summed apart from the rest, so that a long sum stays accurate

exp_of_nonpositive = elementwise(maths.exp_of_nonpositive)
gradual_exp_of_nonpositive = elementwise(maths.gradual_exp_of_nonpositive)


class Rows(NamedTuple):
    total: int
    length: int
    per_block: int


def divide_rows(count: int, length: int) -> Rows:
    return Rows(count, length, max(ceil_div(BLOCK_ELEMENTS, length), ceil_div(count, MAX_BLOCKS)))


def block_count(rows: Rows) -> int:
    return ceil_div(rows.total, rows.per_block)


def plan_rows(kernel: Callable[..., Any], rows: Rows, *arguments: Any, outputs: int) -> Launch:
    """The outputs are the first arguments."""
    work, writes = 4 * rows.total * rows.length, tuple(range(outputs))
    return prepare(kernel, BLOCK, rows, *arguments, blocks=block_count(rows), work=work, writes=writes)


@routine
def rows_of(block: int, rows: Rows) -> range:
    return range(block * rows.per_block, lesser((block + 1) * rows.per_block, rows.total))


@routine
def row_max(x: Pointer, length: int) -> Vector:
    """The greatest element that is not NaN."""
    best = splat(-math.inf, x, TWO)
    for i in range(0, length, lanes(x, TWO)):
        best = at_least(best, load_first(x + i, length - i, -math.inf, TWO))
    return fold(at_least, best)


@routine
def row_sum(term: Any, x: Pointer, y: Pointer, length: int, shift: Vector) -> Vector:
    """The sum of `term(x[i], y[i], shift)`."""
    total, width = splat(0, x, TWO), lanes(x, TWO)
    whole = length & -width
    for start in range(0, whole, RUN):
        run = splat(0, x, TWO)
        for i in range(start, lesser(start + RUN, whole), width):
            run += term(load(x + i, TWO), load(y + i, TWO), shift)
        total += run
    left = length - whole
    if left:
        rest = term(load_first(x + whole, left, 0, TWO), load_first(y + whole, left, 0, TWO), shift)
        total += where(lane_numbers(x, TWO) < left, rest, 0)
    return fold(add, total)


itself = elementwise(lambda x, _, __: x)
product = elementwise(lambda x, y, _: x * y)
distance = elementwise(lambda x, _, centre: x - centre)
squared_distance = elementwise(lambda x, _, centre: (x - centre) * (x - centre))
moment = elementwise(lambda x, other, centre: (x - centre) * other)


@routine
def row_moments(x: Pointer, length: int, eps: float, centres: int) -> tuple[Vector, Vector]:
    """The mean, or zero unless it `centres`; and the reciprocal standard deviation."""
    mean = splat(0, x, SINGLE)
    if centres:
        origin = load(x, SINGLE)  # summing distances from it keeps the digits that a large mean would take
        mean = origin + row_sum(distance, x, x, length, origin) / length
    scale = 1 / sqrt(row_sum(squared_distance, x, x, length, mean) / length + eps)
    if is_sound(first(scale)):
        return mean, scale
    true_mean, _, true_scale = rescaled_moments(x, 1, 0, length, eps, centres)
    return splat(true_mean, x, SINGLE), splat(true_scale, x, SINGLE)


def pointers(pattern: str, dtype: DType, parameter: DType | None = None) -> list[Any]:
    """For each letter, a pointer: "x" to `dtype`, "w" to what that is computed in, and "p" to a parameter."""
    wide = dtypes.compute_dtype(dtype)
    return [pointer({"x": dtype, "w": wide, "p": parameter or wide}[letter]) for letter in pattern]
