"""Fused softmax, log-softmax and cross entropy over contiguous rows, and their gradients."""

from __future__ import annotations

import math

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.cpu.rows import (
    Rows,
    divide_rows,
    exp_of_nonpositive,
    gradual_exp_of_nonpositive,
    itself,
    plan_rows,
    pointers,
    product,
    row_max,
    row_sum,
    rows_of,
)
from numtorch.kernels.jit.arguments import INT, pointer
from numtorch.kernels.jit.lang import (
    SINGLE,
    TWO,
    Pointer,
    Vector,
    address_of,
    at_least,
    elementwise,
    first,
    lanes,
    load,
    load_first,
    log,
    routine,
    splat,
    store_first,
    where,
)
from numtorch.kernels.scalar import maths
from numtorch.kernels.space import Launch

_shifted_exp = elementwise(lambda x, _, peak: maths.exp_of_nonpositive(x - peak))


@routine
def _store_softmax(y: Pointer, x: Pointer, n: int, peak: Vector) -> None:
    if address_of(y + 1) - address_of(y) == 2:  # halves would be rounded twice
        total = row_sum(_shifted_exp, x, x, n, peak)
        scale = where(total == 0, total, 1 / total)
        for i in range(0, n, lanes(x, TWO)):
            store_first(y + i, n - i, gradual_exp_of_nonpositive(load_first(x + i, n - i, 0, TWO) - peak) * scale)
        return
    for i in range(0, n, lanes(x, TWO)):
        store_first(y + i, n - i, gradual_exp_of_nonpositive(load_first(x + i, n - i, 0, TWO) - peak))
    total = row_sum(itself, y, y, n, peak)
    scale = where(total == 0, total, 1 / total)
    for i in range(0, n, lanes(x, TWO)):
        store_first(y + i, n - i, load_first(y + i, n - i, 0, TWO) * scale)


def softmax(block: int, rows: Rows, result: Pointer, input: Pointer, least_peak: float) -> None:
    """A row of -inf gives NaN, or zeros if `least_peak` is finite."""
    n = rows.length
    for row in rows_of(block, rows):
        _store_softmax(result + row * n, input + row * n, n, at_least(row_max(input + row * n, n), least_peak))


@routine
def _store_shifted(y: Pointer, x: Pointer, n: int, peak: Vector, log_total: Vector) -> None:
    for i in range(0, n, lanes(x, TWO)):
        store_first(y + i, n - i, (load_first(x + i, n - i, 0, TWO) - peak) - log_total)


@routine
def _store_zeros(y: Pointer, n: int) -> None:
    for i in range(0, n, lanes(y, TWO)):
        store_first(y + i, n - i, splat(0, y, TWO))


def log_softmax(block: int, rows: Rows, result: Pointer, input: Pointer) -> None:
    n = rows.length
    for row in rows_of(block, rows):
        x = input + row * n
        peak = row_max(x, n)
        _store_shifted(result + row * n, x, n, peak, log(row_sum(_shifted_exp, x, x, n, peak)))


def softmax_gradient(block: int, rows: Rows, input_grad: Pointer, grad: Pointer, result: Pointer) -> None:
    n = rows.length
    for row in rows_of(block, rows):
        g, y, dx = grad + row * n, result + row * n, input_grad + row * n
        mean = row_sum(product, g, y, n, splat(0, g, TWO))
        for i in range(0, n, lanes(g, TWO)):
            store_first(dx + i, n - i, (load_first(g + i, n - i, 0, TWO) - mean) * load_first(y + i, n - i, 0, TWO))


def log_softmax_gradient(block: int, rows: Rows, input_grad: Pointer, grad: Pointer, result: Pointer) -> None:
    n = rows.length
    for row in rows_of(block, rows):
        g, y, dx = grad + row * n, result + row * n, input_grad + row * n
        total = row_sum(itself, g, g, n, splat(0, g, TWO))
        for i in range(0, n, lanes(g, TWO)):
            probability = exp_of_nonpositive(load_first(y + i, n - i, 0, TWO))
            store_first(dx + i, n - i, load_first(g + i, n - i, 0, TWO) - probability * total)


def cross_entropy(
    block: int, rows: Rows, losses: Pointer, log_p: Pointer, input: Pointer, targets: Pointer, ignored: int
) -> int:
    """`log_p`, unless null, gets the log-softmax of the rows that count. Fails on a target that is no class."""
    n = rows.length
    for row in rows_of(block, rows):
        x, target = input + row * n, targets[row]
        if target == ignored:
            losses[row] = 0
            _store_zeros(log_p + row * n, n if address_of(log_p) else 0)
            continue
        if target < 0 or target >= n:
            return 1
        peak = row_max(x, n)
        log_total = log(row_sum(_shifted_exp, x, x, n, peak))
        losses[row] = first(log_total - (load(x + target, SINGLE) - peak))
        _store_shifted(log_p + row * n, x, n if address_of(log_p) else 0, peak, log_total)
    return 0


def cross_entropy_gradient(
    block: int, rows: Rows, input_grad: Pointer, grad: Pointer, grad_step: int, log_p: Pointer, targets: Pointer,
    ignored: int,
) -> int:  # fmt: skip
    n = rows.length
    for row in rows_of(block, rows):
        y, dx, target, g = log_p + row * n, input_grad + row * n, targets[row], grad[row * grad_step]
        if target == ignored:
            _store_zeros(dx, n)
            continue
        if target < 0 or target >= n:
            return 1
        for i in range(0, n, lanes(y, TWO)):
            store_first(dx + i, n - i, exp_of_nonpositive(load_first(y + i, n - i, 0, TWO)) * g)
        dx[target] = first(exp_of_nonpositive(load(y + target, SINGLE)) * g) - g
    return 0


def plan_softmax(dtype: DType, count: int, length: int, is_log: bool, gradient: bool) -> Launch:
    """For `count` rows of `length`. Here and below, a launch takes the kernel's arguments from after `rows`."""
    kernel = ((softmax, log_softmax), (softmax_gradient, log_softmax_gradient))[gradient][is_log]
    rest = [pointer(dtype)] if gradient else [] if is_log else [-math.inf]
    return plan_rows(kernel, divide_rows(count, length), pointer(dtype), pointer(dtype), *rest, outputs=1)


def plan_safe_softmax(dtype: DType, count: int, length: int) -> Launch:
    lowest = dtypes.finfo(dtype).min
    return plan_rows(softmax, divide_rows(count, length), pointer(dtype), pointer(dtype), lowest, outputs=1)


def plan_cross_entropy(dtype: DType, count: int, length: int, gradient: bool) -> Launch:
    """The losses and their gradient are of the dtype that `dtype` is computed in."""
    (real, wide), rows = pointers("xw", dtype), divide_rows(count, length)
    rest = real, pointer(dtypes.int64), INT
    if gradient:
        return plan_rows(cross_entropy_gradient, rows, real, wide, INT, *rest, outputs=1)
    return plan_rows(cross_entropy, rows, wide, real, *rest, outputs=2)
