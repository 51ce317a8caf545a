"""The error function's complement and inverse, and the normal distribution. `erf` itself is among the unary ops."""

from __future__ import annotations

import math

from numtorch import dtypes
from numtorch.aten.special import coefficients
from numtorch.aten.special.common import real_function, special_function
from numtorch.core import Tensor
from numtorch.kernels.scalar import Scalar, at_most, copysign, exp, fma, log, log1p, sqrt, where
from numtorch.kernels.scalar.expression import apply
from numtorch.kernels.scalar.maths import polynomial

_ROOT_PI, _ROOT_HALF = math.sqrt(math.pi), math.sqrt(0.5)


def _exp_of_square(x: Scalar, factor: float) -> Scalar:
    """exp(factor x**2), for a factor that is a power of two. The square's rounding error is put back."""
    x = at_most(abs(x), 64)
    return exp(factor * (x * x)) * fma(apply("fma", x, x, -(x * x)), factor, 1)


def _scaled_tail(x: Scalar) -> Scalar:
    """erfcx(x), for x >= 0."""
    return polynomial(1 - 6 / (x + 3), coefficients.ERFCX) * 0.5 / (x + 0.5)


def _normal_tail(x: Scalar) -> Scalar:
    """The normal distribution's mass beyond |x|."""
    return 0.5 * _scaled_tail(abs(x) * _ROOT_HALF) * _exp_of_square(x, -0.5)


def _inverse_erf(y: Scalar, tail: Scalar) -> Scalar:
    """erfinv(y). `tail` is 1 - |y|, which the caller may know more exactly than `y`."""
    w = -log(tail * (2 - tail))
    far = sqrt(w) * polynomial(log(w) - 4, coefficients.ERFINV_TAIL)
    if y.dtype is dtypes.float64:  # a step of Newton's method, on log(erfc)
        scaled = _scaled_tail(far)
        far = fma(log(scaled) - fma(far, far, log(tail)), scaled * (_ROOT_PI / 2), far)
    near = y * polynomial(fma(w, 0.5, -1), coefficients.ERFINV)
    return where(w < 4, near, copysign(where(tail == 0, math.inf, far), y))


def normal_quantile(p: Scalar) -> Scalar:
    return math.sqrt(2) * _inverse_erf(fma(p, 2, -1), 2 * where(p < 0.5, p, 1 - p))


@real_function(lambda grad, input: grad * (-input * input).exp() * (-2 / _ROOT_PI))
def erfc(input: Scalar) -> Scalar:
    """1 - erf(input), accurate in the tail."""
    tail = _scaled_tail(abs(input)) * _exp_of_square(input, -1)
    return where(input == 0, 1, where(input < 0, 2 - tail, tail))


@special_function(lambda grad, input, result: grad * (2 * input * result - 2 / _ROOT_PI))
def special_erfcx(input: Scalar) -> Scalar:
    """exp(input**2) erfc(input), which does not underflow."""
    tail = _scaled_tail(abs(input))
    return where(input < 0, 2 * _exp_of_square(input, 1) - tail, tail)


@real_function(lambda grad, input: grad * input.erfinv().square().exp() * (_ROOT_PI / 2), in_place="method")
def erfinv(input: Scalar) -> Scalar:
    """The inverse of `erf`."""
    return _inverse_erf(input, 1 - abs(input))


@special_function(
    lambda grad, input: grad * (-0.5 * input * input).exp() / math.sqrt(math.tau), saves_copies=("input",)
)
def special_ndtr(input: Scalar) -> Scalar:
    """The standard normal distribution function."""
    return where(input < 0, _normal_tail(input), 1 - _normal_tail(input))


def _log_ndtr_gradient(grad: Tensor, input: Tensor, result: Tensor) -> Tensor:
    return grad * (-0.5 * input * input - result).exp() / math.sqrt(math.tau)


@special_function(_log_ndtr_gradient)
def special_log_ndtr(input: Scalar) -> Scalar:
    """log(ndtr(input)), accurate in both tails."""
    left = log(0.5 * _scaled_tail(abs(input) * _ROOT_HALF)) - 0.5 * input * input
    return where(input < 0, left, log1p(-_normal_tail(input)))


@special_function(lambda grad, result: grad * (0.5 * result * result).exp() * math.sqrt(math.tau))
def special_ndtri(input: Scalar) -> Scalar:
    """The inverse of `ndtr`."""
    return normal_quantile(input)
