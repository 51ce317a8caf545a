"""Distributions that are sampled by rejection. The elements that fail a round go on to the next one together.

PyTorch retries one element at a time, so with the same seed these draw other numbers than it does.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from numtorch.core import shapes
from numtorch.core.generator import Generator
from numtorch.core.spec import check_same_device
from numtorch.core.tensor import Tensor
from numtorch.kernels.scalar import Scalar, constant, exp, floor, isinf, log, log1p, sqrt, where
from numtorch.ops.arithmetic import zero_gradient
from numtorch.ops.define import primitive
from numtorch.ops.distributions import uniform_
from numtorch.ops.fused import require_floating
from numtorch.ops.mapping import mapped
from numtorch.ops.special.gamma import log_gamma
from numtorch.ops.value_checks import expect

# From two uniform draws and the parameters, all float64, to a candidate and whether it is accepted.
Attempt = Callable[..., tuple[Scalar, Scalar]]
_SMALL_MEAN, _MOST_COUNTED = 10, 48  # below that mean, a greater count has a probability under 2**-53


def by_rejection(op: str, attempt: Attempt, generator: Generator | None, *parameters: Tensor) -> Tensor:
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
    """Hörmann's transformed rejection (1993), for all but small rates."""
    b = 0.931 + 2.53 * sqrt(rate)
    a, edge = 0.02483 * b - 0.059, 0.5 - abs(u - 0.5)
    k = floor((2 * a / edge + b) * (u - 0.5) + rate + 0.43)
    height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b)
    is_inside = (edge >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
    is_under = (k >= 0) & (edge > 0) & (log(height) <= k * log(rate) - rate - log_gamma(k + 1))
    is_small, small = ~(rate >= _SMALL_MEAN), _counted(u, exp(-rate), lambda k: rate * (1 / k))
    return where(is_small, small, where(isinf(rate), rate, k)), is_small | is_inside | is_under


def _binomial(u: Scalar, v: Scalar, n: Scalar, chance: Scalar) -> tuple[Scalar, Scalar]:
    """The same method. It counts whichever outcome is the rarer."""
    p = where(chance > 0.5, 1 - chance, chance)
    odds, deviation, mode = p / (1 - p), sqrt(n * p * (1 - p)), floor((n + 1) * p)
    b = 1.15 + 2.53 * deviation
    a, edge = 0.0248 * b + 0.01 * p - 0.0873, 0.5 - abs(u - 0.5)
    k = floor((2 * a / edge + b) * (u - 0.5) + n * p + 0.5)
    height = v * (2.83 + 5.1 / b) * deviation / (a / (edge * edge) + b)
    bound = log_gamma(mode + 1) + log_gamma(n - mode + 1) - log_gamma(k + 1) - log_gamma(n - k + 1)
    is_under = ((edge >= 0.07) & (v <= 0.92 - 4.2 / b)) | (log(height) <= bound + (k - mode) * log(odds))
    is_small, is_undefined = n * p < _SMALL_MEAN, ~(n * p < math.inf)
    rare = where(is_small, _counted(u, exp(n * log1p(-p)), lambda k: odds * (n - (k - 1)) * (1 / k)), k)
    value = where((n <= 0) | (chance <= 0), 0, where(chance >= 1, n, where(chance > 0.5, n - rare, rare)))
    return where(is_undefined, math.nan, value), is_small | is_undefined | ((k >= 0) & (k <= n) & is_under)


@primitive(zero_gradient, method=False)
def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Poisson-distributed counts, whose means are the elements of `input`."""
    require_floating("poisson", input._spec)
    expect(input >= 0, "poisson(): expected rates of at least 0", input)
    return by_rejection("poisson", _poisson, generator, input)


@primitive(method=False)
def binomial(count: Tensor, prob: Tensor, generator: Generator | None = None) -> Tensor:
    """The numbers of successes in `count` trials, each of probability `prob`."""
    if not count.is_floating_point() or count.dtype is not prob.dtype:
        raise ValueError(f"binomial(): expected one floating-point dtype, got {count.dtype} and {prob.dtype}")
    check_same_device("binomial", count._spec, prob._spec)
    return by_rejection("binomial", _binomial, generator, count, prob)
