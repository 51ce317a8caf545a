"""Distributions that are sampled by rejection.

The elements that fail a round go on to the next one together. The CPU has PyTorch's order of draws: see `cpu.samplers`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from numtorch.aten.define import RANDOM, mapped, primitive, require_floating
from numtorch.aten.define.tuned import tunable
from numtorch.aten.memory.checks import expect
from numtorch.aten.pointwise.arithmetic import zero_gradient
from numtorch.aten.random.distributions import uniform_
from numtorch.core import Generator, Tensor, shapes
from numtorch.core.spec import Spec, check_same_device
from numtorch.kernels.scalar import Scalar, constant, exp, isinf, log1p, rejection, where
from numtorch.kernels.scalar.rejection import SMALL_MEAN

# From two uniform draws and the parameters, all float64, to a candidate and whether it is accepted.
Attempt = Callable[..., tuple[Scalar, Scalar]]
_MOST_COUNTED = 48  # below SMALL_MEAN, a greater count has a probability under 2**-53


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
    """One try at a binomial draw, which counts whichever outcome is the rarer."""
    p = where(chance > 0.5, 1 - chance, chance)
    odds, k = p / (1 - p), rejection.binomial_count(u, n, p)
    is_accepted = rejection.binomial_is_inside(u, v, k, n, p) | rejection.binomial_is_under(u, v, k, n, p)
    is_small, is_undefined = n * p < SMALL_MEAN, ~(n * p < math.inf)
    rare = where(is_small, _counted(u, exp(n * log1p(-p)), lambda k: odds * (n - (k - 1)) * (1 / k)), k)
    value = where((n <= 0) | (chance <= 0), 0, where(chance >= 1, n, where(chance > 0.5, n - rare, rare)))
    return where(is_undefined, math.nan, value), is_small | is_undefined | is_accepted


_ATTEMPTS: dict[str, Attempt] = {"poisson": _poisson, "binomial": _binomial}


@tunable
def plan_counts(input: Spec, op: str) -> Callable[..., Tensor]:
    """The sampler of `poisson` or `binomial`, which takes a generator and the parameters."""
    return functools.partial(in_rounds, op, _ATTEMPTS[op])


@primitive(zero_gradient, method=False, **RANDOM)
def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Poisson-distributed counts, whose means are the elements of `input`."""
    require_floating("poisson", input._spec)
    expect(input >= 0, "poisson(): expected rates of at least 0", input)
    return plan_counts(input._spec, "poisson")(generator, input).to(input.dtype)


@primitive(method=False, **RANDOM)
def binomial(count: Tensor, prob: Tensor, generator: Generator | None = None) -> Tensor:
    """The numbers of successes in `count` trials, each of probability `prob`."""
    if not count.is_floating_point() or count.dtype is not prob.dtype:
        raise ValueError(f"binomial(): expected one floating-point dtype, got {count.dtype} and {prob.dtype}")
    check_same_device("binomial", count._spec, prob._spec)
    return plan_counts(count._spec, "binomial")(generator, count, prob).to(count.dtype)
