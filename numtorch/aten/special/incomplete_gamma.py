"""The regularised incomplete gamma functions P(a, x) and Q(a, x) = 1 - P(a, x), in float64.

Whichever is the smaller is computed, in a fixed number of steps: by a series for small x, and else by quadrature.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from numtorch import dtypes
from numtorch.aten.define.pointwise import FLOATS, pointwise, tensors_only
from numtorch.aten.special.coefficients import NODES, WEIGHTS
from numtorch.aten.special.gamma import BERNOULLI, lgamma, log_gamma, psi, series
from numtorch.core import Tensor
from numtorch.kernels.scalar import Scalar, constant, exp, expm1, fma, isinf, log, log1p, sqrt, where

_NEGLIGIBLE = 37  # exp(-37) is half a unit in the last place of 1


def _density(a: Scalar, x: Scalar, log_factorial: Scalar) -> Scalar:
    """x**a exp(-x) / gamma(a). For a large `a`, Stirling's series lets the large terms cancel before rounding."""
    excess = (x - a) / a
    stirling = series(1 / (a * a), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI, 1)]) / a
    large = a * (where(excess < -0.5, log(x / a), log1p(excess)) - excess) - stirling
    return exp(where(a < 10, fma(a, log(x), -x) - log_factorial, large)) * where(a < 10, a, sqrt(a / math.tau))


def _lower_series(a: Scalar, x: Scalar) -> Scalar:
    """P over the density, for x below 1, or below both 6 and `a`."""
    total = constant(1, x.dtype)
    for k in range(32, 0, -1):
        total = fma(total, x / (a + k), 1)
    return total / a


def _upper_series(a: Scalar, x: Scalar, log_factorial: Scalar) -> Scalar:
    """Q, for x below 1."""
    total = constant(0, x.dtype)
    for k in range(18, 0, -1):
        total = (total + 1 / (math.factorial(k) * (a + k))) * -x
    leading = expm1(a * log(x) - log_factorial)
    return -leading - (leading + 1) * a * total


def _quadrature(a: Scalar, x: Scalar, factor: Callable[[Scalar], Scalar | int] = lambda v: 1) -> Scalar:
    """The tail that x cuts off, over the density: an integral over v, where t = x exp(v), up to where it dies out."""

    def exponent(v: Scalar) -> Scalar:
        return (a - x) * v - x * (expm1(v) - v)

    gap = abs(x - a)
    width = 2 * _NEGLIGIBLE / (gap + sqrt(gap * gap + 2 * _NEGLIGIBLE * x))
    end = where(x < a, -width, log1p(width * (1 + 0.5 * width)))
    for _ in range(3):  # Newton's method
        end = end - (exponent(end) + _NEGLIGIBLE) / (a - x - x * expm1(end))
    total = constant(0, x.dtype)
    for node, weight in zip(NODES["float64"], WEIGHTS["float64"], strict=True):
        total = fma(exp(exponent(node * end)) * factor(node * end), weight, total)
    return total * abs(end)


def _suits_series(a: Scalar, x: Scalar) -> Scalar:
    return (x < 1) | ((x < a) & (x < 6))


def quantile_slope(a: Scalar, x: Scalar) -> Scalar:
    """dx/da where P(a, x) is held constant: the series and the integral, each differentiated by `a`."""
    total, slope = constant(1, x.dtype), constant(0, x.dtype)
    for k in range(32, 0, -1):
        ratio = x / (a + k)
        total, slope = fma(total, ratio, 1), ratio * (slope - total / (a + k))
    score = log(x) - psi(a + 1)
    integral = _quadrature(a, x, lambda v: score + 1 / a + v)
    return x * where(_suits_series(a, x), fma(total, score, slope) / -a, where(x < a, -integral, integral))


def regularised(a: Scalar, x: Scalar, is_upper: bool) -> Scalar:
    log_factorial = log_gamma(a + 1)
    by_series = _suits_series(a, x)
    density = _density(a, x, log_factorial)
    tail = where(density == 0, 0, density * where(by_series, _lower_series(a, x), _quadrature(a, x)))
    is_lower_tail = by_series | (x < a)
    if is_upper:
        value = where((x < 1) & (a < 1), _upper_series(a, x, log_factorial), where(is_lower_tail, 1 - tail, tail))
    else:
        value = where(is_lower_tail, tail, 1 - tail)
    is_none, is_all = (x == 0) | isinf(a), (a == 0) | isinf(x)
    value = where(is_none, float(is_upper), where(is_all, float(not is_upper), value))
    return where((a >= 0) & (x >= 0) & ~((a == x) & is_none), value, math.nan)


def _no_gradient_by_shape(grad: Tensor) -> Tensor:
    raise NotImplementedError("igamma() and igammac() have no derivative with respect to their first argument")


def _slope(input: Tensor, other: Tensor) -> Tensor:
    return ((input - 1) * other.log() - other - lgamma(input)).exp()


@pointwise(
    {"input": _no_gradient_by_shape, "other": lambda grad, input, other: grad * _slope(input, other)},
    accepts=FLOATS,
    check=tensors_only,
)
def igamma(input: Scalar, other: Scalar) -> Scalar:
    """The share of gamma(input) that comes from the integral up to `other`."""
    return regularised(input.to(dtypes.float64), other.to(dtypes.float64), False).to(input.dtype)


@pointwise(
    {"input": _no_gradient_by_shape, "other": lambda grad, input, other: -grad * _slope(input, other)},
    accepts=FLOATS,
    check=tensors_only,
)
def igammac(input: Scalar, other: Scalar) -> Scalar:
    """1 - igamma(input, other), accurate in the tail."""
    return regularised(input.to(dtypes.float64), other.to(dtypes.float64), True).to(input.dtype)
