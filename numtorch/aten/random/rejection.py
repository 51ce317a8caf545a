"""Distributions that are sampled by rejection.

The CPU takes one element at a time, as PyTorch does. On a GPU, those that fail a round go on to the next one together.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numtorch.aten.define.decorators import primitive
from numtorch.aten.define.mapping import mapped
from numtorch.aten.define.tuned import require_floating, widened
from numtorch.aten.memory.checks import expect
from numtorch.aten.pointwise.arithmetic import zero_gradient
from numtorch.aten.random.distributions import uniform_
from numtorch.core import shapes
from numtorch.core.device import CPU
from numtorch.core.generator import Generator, generator_or_default
from numtorch.core.spec import check_same_device, contiguous_spec, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.dtypes import float64
from numtorch.kernels.cpu import samplers
from numtorch.kernels.scalar import Scalar, constant, exp, isinf, log1p, rejection, where
from numtorch.kernels.scalar.rejection import SMALL_MEAN

# From two uniform draws and the parameters, all float64, to a candidate and whether it is accepted.
Attempt = Callable[..., tuple[Scalar, Scalar]]
_MOST_COUNTED = 48  # below SMALL_MEAN, a greater count has a probability under 2**-53
plan_sampler = planned(samplers.plan_sampler)


def in_turn(op: str, sampler: Callable[..., Any], generator: Generator | None, *parameters: Tensor) -> Tensor:
    """On the CPU: a float64 for each element of the parameters, in row-major order."""
    generator = generator_or_default(op, generator, CPU)
    shape = shapes.broadcast(op, *(each._spec.shape for each in parameters))
    given = [widened(each).expand(shape).contiguous() for each in parameters]
    result = allocate(contiguous_spec(shape, float64, CPU))
    launch = plan_sampler(sampler, result._spec.numel, float64, *(each.dtype for each in given))
    with generator._lock:
        launch(result._ptr, *(each._ptr for each in given), generator._address)
    return result


def in_rounds(op: str, attempt: Attempt, generator: Generator | None, *parameters: Tensor) -> Tensor:
    first, shape = parameters[0], shapes.broadcast(op, *(each._spec.shape for each in parameters))
    pending = [each.double().expand(shape).reshape(-1) for each in parameters]
    result, places = pending[0].new_empty(pending[0].shape), None
    while pending[0].numel() and not first.is_meta:
        u, v = uniform_(result.new_empty(2, len(pending[0])), generator=generator)
        values, is_accepted = mapped(op, attempt, u, v, *pending)
        result = values if places is None else result.index_copy_(0, places, values)
        failed = (~is_accepted).nonzero()[:, 0]
        places, pending = failed if places is None else places[failed], [each[failed] for each in pending]
    return result.view(shape).to(first.dtype)


def _counted(u: Scalar, mass_at_zero: Scalar, ratio: Callable[[int], Scalar]) -> Scalar:
    """Inverts a distribution function on 0, 1, ... `ratio(k)` is the mass at k over the mass at k - 1."""
    count, mass = constant(0, u.dtype), mass_at_zero
    for k in range(1, _MOST_COUNTED + 1):
        u, mass = u - mass, mass * ratio(k)
        count = count + ((u >= 0) & (mass > 0)).to(u.dtype)
    return count


def _poisson(u: Scalar, v: Scalar, rate: Scalar) -> tuple[Scalar, Scalar]:
    k = rejection.poisson_count(u, rate)
    is_accepted = rejection.poisson_is_inside(u, v, rate) | rejection.poisson_is_under(u, v, k, rate)
    is_small, small = ~(rate >= SMALL_MEAN), _counted(u, exp(-rate), lambda k: rate * (1 / k))
    return where(is_small, small, where(isinf(rate), rate, k)), is_small | is_accepted


def _binomial(u: Scalar, v: Scalar, n: Scalar, chance: Scalar) -> tuple[Scalar, Scalar]:
    """It counts whichever outcome is the rarer."""
    p = where(chance > 0.5, 1 - chance, chance)
    odds, k = p / (1 - p), rejection.binomial_count(u, n, p)
    is_accepted = rejection.binomial_is_inside(u, v, k, n, p) | rejection.binomial_is_under(u, v, k, n, p)
    is_small, is_undefined = n * p < SMALL_MEAN, ~(n * p < math.inf)
    rare = where(is_small, _counted(u, exp(n * log1p(-p)), lambda k: odds * (n - (k - 1)) * (1 / k)), k)
    value = where((n <= 0) | (chance <= 0), 0, where(chance >= 1, n, where(chance > 0.5, n - rare, rare)))
    return where(is_undefined, math.nan, value), is_small | is_undefined | is_accepted


@primitive(zero_gradient, method=False)
def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Poisson-distributed counts, whose means are the elements of `input`."""
    require_floating("poisson", input._spec)
    expect(input >= 0, "poisson(): expected rates of at least 0", input)
    if input.is_cpu:
        return in_turn("poisson", samplers.poissons, generator, input).to(input.dtype)
    return in_rounds("poisson", _poisson, generator, input)


@primitive(method=False)
def binomial(count: Tensor, prob: Tensor, generator: Generator | None = None) -> Tensor:
    """The numbers of successes in `count` trials, each of probability `prob`."""
    if not count.is_floating_point() or count.dtype is not prob.dtype:
        raise ValueError(f"binomial(): expected one floating-point dtype, got {count.dtype} and {prob.dtype}")
    check_same_device("binomial", count._spec, prob._spec)
    if count.is_cpu:
        return in_turn("binomial", samplers.binomials, generator, count, prob).to(count.dtype)
    return in_rounds("binomial", _binomial, generator, count, prob)
