"""Distributions whose elements take an unforeseeable number of draws, and so are sampled one after another.

Each takes from the stream what PyTorch's does. Values are vectors of one lane.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numtorch.dtypes import DType, float64, int32
from numtorch.kernels import scalar
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.mt19937 import next_fraction
from numtorch.kernels.jit.arguments import pointer
from numtorch.kernels.jit.lang import (
    SINGLE,
    Pointer,
    Vector,
    elementwise,
    first,
    load,
    log,
    routine,
    splat,
    sqrt,
    store,
)
from numtorch.kernels.scalar import rejection
from numtorch.kernels.scalar.rejection import SMALL_MEAN
from numtorch.kernels.space import Launch

DRAW_WORK = 100  # simple operations

_wide = elementwise(lambda x: x.to(float64))
_exp, _log1p, _ceil, _sin, _cos = map(elementwise, (scalar.exp, scalar.log1p, scalar.ceil, scalar.sin, scalar.cos))
_gamma_offset = elementwise(rejection.gamma_offset)
_gamma_step = elementwise(rejection.gamma_step)
_gamma_log_chance = elementwise(rejection.gamma_log_chance)
_poisson_count = elementwise(rejection.poisson_count)
_poisson_is_inside = elementwise(rejection.poisson_is_inside)
_poisson_is_under = elementwise(rejection.poisson_is_under)
_binomial_count = elementwise(rejection.binomial_count)
_binomial_is_inside = elementwise(rejection.binomial_is_inside)
_binomial_is_under = elementwise(rejection.binomial_is_under)


@routine
def _next_normal(state: Pointer, spare: Pointer) -> Vector:
    """Box and Muller's come in pairs. The second waits in `spare`, which is otherwise NaN."""
    waiting = load(spare, SINGLE)
    if first(waiting == waiting):
        spare[0] = math.nan
        return waiting
    angle = next_fraction(state) * math.tau
    radius = sqrt(-2 * log(1 - next_fraction(state)))
    store(spare, radius * _sin(angle))
    return radius * _cos(angle)


@routine
def _gamma_from_one_on(offset: Vector, state: Pointer, spare: Pointer) -> Vector:
    while True:
        normal = _next_normal(state, spare)
        step = _gamma_step(normal, offset)
        if first(step <= -1):
            continue
        u, square = 1 - next_fraction(state), normal * normal
        is_inside = first(u < 1 - 0.0331 * square * square)  # which spares most candidates two logarithms
        if is_inside or first(log(u) < _gamma_log_chance(normal, step, offset)):
            return offset * ((1 + step) * (1 + step) * (1 + step))


def gammas(result: Pointer, log_scales: Pointer, shapes: Pointer, spare: Pointer, state: Pointer, count: int) -> None:
    """A draw is result * exp(log_scale), which may underflow."""
    for i in range(count):
        shape = load(shapes + i, SINGLE)
        result[i], log_scales[i] = 0, 0
        if first(shape != 0):
            if first(shape < 1):
                store(log_scales + i, log(1 - next_fraction(state)) * _wide(1 / shape))
            store(result + i, _gamma_from_one_on(_gamma_offset(shape), state, spare))
            if first(shape < 0):
                result[i] = math.nan


@routine
def _poisson(rate: Vector, state: Pointer) -> float:
    if first(rate < SMALL_MEAN):  # the arrivals that fit, at exponential intervals
        least, product, arrivals = _exp(-rate), next_fraction(state), 0.0
        while first(product > least):
            product, arrivals = product * next_fraction(state), arrivals + 1
        return arrivals
    while True:
        u = next_fraction(state)
        v, k = next_fraction(state), _poisson_count(u, rate)
        if first(_poisson_is_inside(u, v, rate)) or first(_poisson_is_under(u, v, k, rate)):
            return first(k)


def poissons(result: Pointer, rates: Pointer, state: Pointer, count: int) -> None:
    for i in range(count):
        rate = _wide(load(rates + i, SINGLE))
        result[i] = _poisson(rate, state) if 0 < first(rate) < math.inf else first(rate)


@routine
def _binomial(n: Vector, p: Vector, state: Pointer) -> float:
    if first(n * p < SMALL_MEAN):  # the successes that fit, at geometric intervals
        log_of_failure, trials, successes = _wide(_log1p(-p)), 0.0, -1.0
        while trials <= first(n):
            trials, successes = trials + first(_ceil(log(next_fraction(state)) / log_of_failure)), successes + 1
        return successes
    while True:
        u = next_fraction(state)
        v, k = next_fraction(state), _binomial_count(u, n, p)
        if first(_binomial_is_inside(u, v, k, n, p)) or first(_binomial_is_under(u, v, k, n, p)):
            return first(k)


def binomials(result: Pointer, trials: Pointer, chances: Pointer, state: Pointer, count: int) -> None:
    for i in range(count):
        n, p = load(trials + i, SINGLE), load(chances + i, SINGLE)
        if first(n <= 0) or first(p <= 0):
            result[i] = 0
        elif first(p >= 1):
            result[i] = first(n)
        elif not first(n * p < math.inf):
            result[i] = math.nan
        else:
            rarer = _binomial(n, 1 - p if first(p > 0.5) else p, state)
            result[i] = first(n) - rarer if first(p > 0.5) else rarer


def fractions_where_not_positive(result: Pointer, values: Pointer, state: Pointer, count: int) -> None:
    """For `rrelu`. The others are NaN."""
    for i in range(count):
        is_drawn = first(load(values + i, SINGLE) <= 0)
        store(result + i, next_fraction(state) if is_drawn else splat(math.nan, result, SINGLE))


def plan_sampler(sampler: Callable[..., Any], count: int, *operands: DType) -> Launch:
    """Launched with the addresses of contiguous operands, then that of the generator's state."""
    return prepare(sampler, *map(pointer, operands), pointer(int32), count, blocks=1, work=DRAW_WORK * count)
