"""The logarithm of the gamma function, its derivatives, and the zeta function. Series are summed in float64."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import FUNCTIONAL, composite
from numtorch.aten.define.pointwise import SPECIAL_OVERLOADS, Coefficient, some_tensor
from numtorch.aten.special.common import real_function, special_function
from numtorch.core import Tag
from numtorch.core.tensor import Tensor, tensor_method_named
from numtorch.kernels.scalar import Scalar, constant, copysign, exp, floating_function, floor, fma, log, rint, where

log_gamma, _tan = map(floating_function, ("lgamma", "tan"))
# B(2), B(4), ...: enough for an argument of `_SHIFT` or more.
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798)
_SHIFT = 10


def series(x: Scalar, terms: list[float]) -> Scalar:
    """terms[0] + terms[1] x + ..."""
    *lower, leading = terms
    return functools.reduce(lambda total, term: fma(total, x, term), reversed(lower), leading)  # type: ignore[arg-type, return-value]


@real_function(lambda grad, input: grad * input.digamma(), in_place="method")
def lgamma(input: Scalar) -> Scalar:
    """The logarithm of the gamma function's magnitude."""
    return log_gamma(input)


def psi(x: Scalar) -> Scalar:
    """`digamma` of a positive float64."""
    far = x + _SHIFT
    square = 1 / (far * far)
    asymptote = log(far) - 0.5 / far - square * series(square, [b / (2 * k) for k, b in enumerate(BERNOULLI, 1)])
    return asymptote - functools.reduce(operator.add, (1 / (x + k) for k in reversed(range(_SHIFT))))


@real_function(lambda grad, input: grad * input.polygamma(1), in_place="method")
def digamma(input: Scalar) -> Scalar:
    """The derivative of `lgamma`."""
    x = input.to(dtypes.float64)
    value = psi(where(x < 0, 1 - x, x))
    reflected = where(x == floor(x), math.nan, value - math.pi / _tan(math.pi * (x - rint(x))))
    return where(x == 0, copysign(math.inf, -x), where(x < 0, reflected, value)).to(input.dtype)


def _hurwitz(s: Scalar | int, q: Scalar, power: Callable[[Scalar], Scalar]) -> Scalar:
    """The sum of (q + k)**-s, for q > 0, by Euler and Maclaurin's formula. `power` raises to -s."""
    far = q + _SHIFT
    correction: Any = 0.0
    for k, b in reversed(list(enumerate(BERNOULLI, 1))):
        correction = b / math.factorial(2 * k) + correction * ((s + 2 * k - 1) * (s + 2 * k)) / (far * far)
    last = power(far)
    rest = where(last == 0, 0, last * (far / (s - 1) + 0.5 + correction * s / far))
    return functools.reduce(operator.add, (power(q + k) for k in reversed(range(_SHIFT))), rest)


def _zeta(s: Scalar | int, q: Scalar, sign: Scalar | int, power: Callable[[Scalar], Scalar]) -> Scalar:
    """The terms of a negative q, each `sign` times a positive one, are the difference of two more sums."""
    negative = sign * (_hurwitz(s, floor(q) + 1 - q, power) - _hurwitz(s, 1 - q, power))
    positive = _hurwitz(s, where(q < 0, q - floor(q), q), power)
    return where((q <= 0) & (q == floor(q)), math.inf, where(q < 0, positive + negative, positive))


def _whole_power(x: Scalar, n: Scalar) -> Scalar:
    """x ** n, for an `n` below 256."""
    result, bits = constant(1, x.dtype), n.to(dtypes.int64)
    for bit in range(8):
        result, x = where((bits & (1 << bit)) != 0, result * x, result), x * x
    return result


_UNDER_POLYGAMMA: Any = {"node": "PolygammaBackward0", **FUNCTIONAL}


@real_function(lambda grad, input: grad * input.polygamma(2), **_UNDER_POLYGAMMA)
def _trigamma(input: Scalar) -> Scalar:
    return _zeta(2, input.to(dtypes.float64), 1, lambda x: (1 / x) * (1 / x)).to(input.dtype)


@real_function(lambda grad, input, n: grad * input.polygamma(n + 1), **_UNDER_POLYGAMMA)
def _polygamma(input: Scalar, n: Coefficient) -> Scalar:
    s = n.to(dtypes.float64) + 1
    sign, factorial = 1 - 4 * (0.5 * s - floor(0.5 * s)), rint(exp(log_gamma(s)))
    total = _zeta(s, input.to(dtypes.float64), sign, lambda x: _whole_power(1 / x, s))
    return (total * sign * where(s > 171, math.inf, factorial)).to(input.dtype)


def _checked_order(n: int) -> int:
    if n < 0:
        raise RuntimeError(f"polygamma(): expected n >= 0, got {n}")
    return n


@composite(out=True, tags={Tag.pointwise}, method=False)
def polygamma(n: int, input: Tensor) -> Tensor:
    """The n-th derivative of `digamma`."""
    return _polygamma(input, n) if _checked_order(n) > 1 else (digamma, _trigamma)[n](input)


@tensor_method_named("polygamma")
def _polygamma_method(self: Tensor, n: int) -> Tensor:
    """The n-th derivative of `digamma`."""
    return polygamma(n, self)


@composite(tags={Tag.pointwise})
def polygamma_(input: Tensor, n: int) -> Tensor:
    """`polygamma`, in place."""
    op: Any = (digamma, _trigamma, _polygamma)[min(_checked_order(n), 2)]
    return op.in_place(input, n) if n > 1 else op.in_place(input)


def _no_gradient_by_exponent(grad: Tensor) -> Tensor:
    raise NotImplementedError("zeta() has no derivative with respect to its first argument")


def _zeta_gradient(grad: Tensor, input: Tensor, other: Tensor) -> Tensor:
    return grad * -input * special_zeta(input + 1, other)


@special_function(
    {"input": _no_gradient_by_exponent, "other": _zeta_gradient}, check=some_tensor, overloads=SPECIAL_OVERLOADS
)
def special_zeta(input: Scalar, other: Scalar) -> Scalar:
    """Hurwitz's zeta function: the sum of (other + k)**-input over k = 0, 1, ..."""
    s, q = input.to(dtypes.float64), other.to(dtypes.float64)
    sign = where(s == floor(s), 1 - 4 * (0.5 * s - floor(0.5 * s)), math.nan)
    total = _zeta(s, q, sign, lambda x: where(x == 1, x, exp(-s * log(x))))
    return where(s == 1, math.inf, where(s < 1, math.nan, total)).to(input.dtype)


@composite(out=True, tags={Tag.pointwise}, node=True, in_place="method")
def mvlgamma(input: Tensor, p: int) -> Tensor:
    """The logarithm of the multivariate gamma function of dimension `p`."""
    if p < 1:
        raise RuntimeError(f"mvlgamma(): expected p >= 1, got {p}")
    if input.dtype is dtypes.bool:
        raise RuntimeError(f"mvlgamma() is not implemented for {input.dtype}")
    dtype = input.dtype if input.is_floating_point() else dtypes.get_default_dtype()
    halves = input.new_tensor([k / 2 for k in range(p)], dtype=dtypes.compute_dtype(dtype))
    return (lgamma(input.unsqueeze(-1) - halves).sum(-1) + p * (p - 1) / 4 * math.log(math.pi)).to(dtype)
