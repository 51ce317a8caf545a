"""Softmax and log-softmax along the middle dimension of a contiguous [outer, length, inner], and their gradients.

A task is a strip of neighbouring columns, a lane each, which stays in the cache for all its passes.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from numtorch.dtypes import DType
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.rows import BLOCK_ELEMENTS, exp_of_nonpositive, gradual_exp_of_nonpositive
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import BLOCK, Fixed, pointer
from numtorch.kernels.jit.lang import (
    TWO,
    Pointer,
    Vector,
    at_least,
    lanes,
    lesser,
    load_first,
    log,
    prefetch,
    routine,
    splat,
    store_first,
)
from numtorch.kernels.space import Launch, ceil_div

RUN = 128  # rows that are summed apart from the rest, so that a long sum stays accurate
AHEAD = 12  # rows


class Columns(NamedTuple):
    length: int
    inner: int
    strips: int
    each: int
    tasks: int


@routine
def _strip(task: int, shape: Columns, like: Pointer) -> tuple[int, int, int]:
    """The offsets of its first row and of the one past its last, and how many columns are left from its first."""
    outer, strip = divmod(task, shape.strips)
    start = outer * shape.length * shape.inner + strip * lanes(like, TWO)
    return start, start + shape.length * shape.inner, shape.inner - strip * lanes(like, TWO)


@routine
def _fetch(row: Pointer, shape: Columns) -> None:
    prefetch(row + AHEAD * shape.inner)
    prefetch(row + (AHEAD * shape.inner + lanes(row)))
    prefetch(row + (AHEAD * shape.inner + lanes(row, TWO) - 1))


@routine
def _first_read(row: Pointer, count: int, shape: Columns) -> Vector:
    _fetch(row, shape)
    return load_first(row, count, 0, TWO)


def column_softmax(block: int, result: Pointer, input: Pointer, shape: Columns, is_log: int) -> None:
    for task in range(block * shape.each, lesser((block + 1) * shape.each, shape.tasks)):
        start, stop, count = _strip(task, shape, input)
        peak, total = splat(-math.inf, input, TWO), splat(0, input, TWO)
        for at in range(start, stop, shape.inner):
            peak = at_least(peak, _first_read(input + at, count, shape))
        for run in range(start, stop, RUN * shape.inner):
            part = splat(0, input, TWO)
            for at in range(run, lesser(run + RUN * shape.inner, stop), shape.inner):
                shifted = load_first(input + at, count, 0, TWO) - peak
                weight = gradual_exp_of_nonpositive(shifted)
                _fetch(result + at, shape)
                store_first(result + at, count, shifted if is_log else weight)
                part += weight
            total += part
        by = log(total) if is_log else 1 / total
        for at in range(start, stop, shape.inner):
            value = load_first(result + at, count, 0, TWO)
            store_first(result + at, count, value - by if is_log else value * by)


def column_softmax_gradient(
    block: int, input_grad: Pointer, grad: Pointer, result: Pointer, shape: Columns, is_log: int
) -> None:
    for task in range(block * shape.each, lesser((block + 1) * shape.each, shape.tasks)):
        start, stop, count = _strip(task, shape, grad)
        total = splat(0, grad, TWO)
        for run in range(start, stop, RUN * shape.inner):
            part = splat(0, grad, TWO)
            for at in range(run, lesser(run + RUN * shape.inner, stop), shape.inner):
                g, y = _first_read(grad + at, count, shape), _first_read(result + at, count, shape)
                part += g if is_log else g * y
            total += part
        for at in range(start, stop, shape.inner):
            g, y = load_first(grad + at, count, 0, TWO), load_first(result + at, count, 0, TWO)
            _fetch(input_grad + at, shape)
            store_first(input_grad + at, count, g - exp_of_nonpositive(y) * total if is_log else (g - total) * y)


def plan_column_softmax(dtype: DType, outer: int, length: int, inner: int, is_log: bool, gradient: bool) -> Launch:
    """The launch takes the kernel's pointers."""
    width = 2 * target.host().lanes(dtype)
    strips, each = ceil_div(inner, width), max(ceil_div(BLOCK_ELEMENTS, length * width), 2 * (inner >= 16 * width))
    return prepare(
        column_softmax_gradient if gradient else column_softmax, BLOCK, *[pointer(dtype)] * (2 + gradient),
        Columns(length, inner, strips, each, outer * strips), Fixed(is_log),
        blocks=ceil_div(outer * strips, each), work=4 * outer * length * inner,
    )  # fmt: skip
