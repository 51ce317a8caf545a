"""The arithmetic of sampling by rejection, for both devices. `u`, `v` and `normal` are float64 draws.

Parameters keep their own dtype where PyTorch's do, so that a seeded program gets its counts.
"""

from __future__ import annotations

from numtorch.dtypes import float64
from numtorch.kernels.scalar.expression import Scalar, where
from numtorch.kernels.scalar.functions import floating_function, floor, log, log1p, sqrt

SMALL_MEAN = 10  # below it, Hörmann's methods do not hold
_THIRD = round(2**25 / 3) / 2**25  # rounded to float32, as PyTorch's is
_log_gamma = floating_function("lgamma")

# Marsaglia and Tsang's gamma draws (2000). For a shape below 1 they are of shape + 1, and must then shrink.


def gamma_offset(shape: Scalar) -> Scalar:
    return (where(shape < 1, shape + 1, shape) - _THIRD).to(float64)


def gamma_step(normal: Scalar, offset: Scalar) -> Scalar:
    """The candidate is offset * (1 + step)**3, for a step above -1."""
    return normal / (3 * sqrt(offset))


def gamma_growth(step: Scalar) -> Scalar:
    """(1 + step)**3 - 1"""
    return step * (3 + step * (3 + step))


def gamma_log_chance(normal: Scalar, step: Scalar, offset: Scalar) -> Scalar:
    """The logarithm of the probability with which the candidate is accepted."""
    return 0.5 * normal * normal + offset * (3 * log1p(step) - gamma_growth(step))


# Hörmann's transformed rejection (1993). A count is accepted if (u, v) is inside a box, or else under the mass.


def _edge(u: Scalar) -> Scalar:
    return 0.5 - abs(u - 0.5)


def _poisson_hat(rate: Scalar) -> tuple[Scalar, Scalar]:
    b = 0.931 + 2.53 * sqrt(rate)
    return 0.02483 * b - 0.059, b


def poisson_count(u: Scalar, rate: Scalar) -> Scalar:
    a, b = _poisson_hat(rate)
    return floor((2 * a / _edge(u) + b) * (u - 0.5) + rate + 0.43)


def poisson_is_inside(u: Scalar, v: Scalar, rate: Scalar) -> Scalar:
    return (_edge(u) >= 0.07) & (v <= 0.9277 - 3.6224 / (_poisson_hat(rate)[1] - 2))


def poisson_is_under(u: Scalar, v: Scalar, k: Scalar, rate: Scalar) -> Scalar:
    (a, b), edge = _poisson_hat(rate), _edge(u)
    height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b)
    return (k >= 0) & (edge > 0) & (log(height) <= k * log(rate) - rate - _log_gamma(k + 1))


def _binomial_hat(n: Scalar, p: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    deviation = sqrt(n * p * (1 - p)).to(float64)
    b = 1.15 + 2.53 * deviation
    return 0.0248 * b + 0.01 * p.to(float64) - 0.0873, b, deviation


def binomial_count(u: Scalar, n: Scalar, p: Scalar) -> Scalar:
    """Of `n` trials, with `p` at most a half."""
    a, b, _ = _binomial_hat(n, p)
    return floor((2 * a / _edge(u) + b) * (u - 0.5) + ((n * p).to(float64) + 0.5))


def binomial_is_inside(u: Scalar, v: Scalar, k: Scalar, n: Scalar, p: Scalar) -> Scalar:
    return (k >= 0) & (k <= n.to(float64)) & (_edge(u) >= 0.07) & (v <= 0.92 - 4.2 / _binomial_hat(n, p)[1])


def binomial_is_under(u: Scalar, v: Scalar, k: Scalar, n: Scalar, p: Scalar) -> Scalar:
    (a, b, deviation), edge = _binomial_hat(n, p), _edge(u)
    mode, n, odds = (each.to(float64) for each in (floor((n + 1) * p), n, p / (1 - p)))
    height = v * (2.83 + 5.1 / b) * deviation / (a / (edge * edge) + b)
    bound = _log_gamma(mode + 1) + _log_gamma(n - mode + 1) - _log_gamma(k + 1) - _log_gamma(n - k + 1)
    return (k >= 0) & (k <= n) & (log(height) <= bound + (k - mode) * log(odds))
