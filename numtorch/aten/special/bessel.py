"""Bessel's functions of orders 0 and 1, and Airy's. As in PyTorch, only `i0`, `i1` and their scaled forms have
derivatives."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from numtorch import dtypes
from numtorch.aten.pointwise import arithmetic
from numtorch.aten.special import coefficients
from numtorch.aten.special.common import real_function, special_function
from numtorch.core import Tensor
from numtorch.kernels.scalar import Scalar, copysign, cos, exp, isinf, log, sin, sqrt, where
from numtorch.kernels.scalar.maths import polynomial


def _fitted(name: str, x: Scalar) -> Scalar:
    return polynomial(x, getattr(coefficients, name))


def _i_near(order: int, x: Scalar) -> Scalar:
    value = _fitted(f"I{order}_NEAR", x * x / 64)
    return value * x if order else value


def modified_i(order: int, is_scaled: bool, input: Scalar) -> Scalar:
    x = abs(input)
    near, far = _i_near(order, x), _fitted(f"I{order}_FAR", 16 / x - 1) / sqrt(x)
    half = exp(-x if is_scaled else 0.5 * x)  # two halves, because exp(x) overflows before the result does
    value = where(x <= 8, near * half, far) if is_scaled else where(x <= 8, near, far * half * half)
    return copysign(value, input) if order else value


def _modified_k(order: int, is_scaled: bool, x: Scalar) -> Scalar:
    regular, singular = _fitted(f"K{order}_NEAR", x * x / 4), log(x / 2) * _i_near(order, x)
    near = where(x == 0, math.inf, regular / x + singular if order else regular - singular)
    far = _fitted(f"K{order}_FAR", 4 / x - 1) / sqrt(x)
    return where(x <= 2, near * exp(x), far) if is_scaled else where(x <= 2, near, far * exp(-x))


def _over_argument(result: Tensor, input: Tensor) -> Tensor:
    """I1(x) / x, which tends to a half at zero."""
    is_tiny = input.abs() <= dtypes.finfo(result.dtype).eps
    return arithmetic.where(is_tiny, 0.5, result / arithmetic.where(is_tiny, 1, input))


def _i0_gradient(grad: Tensor, input: Tensor) -> Tensor:
    return grad * special_i1(input)


def _i0e_gradient(grad: Tensor, input: Tensor, result: Tensor) -> Tensor:
    return grad * (special_i1e(input) - input.sign() * result)


@real_function(_i0_gradient)
def i0(input: Scalar) -> Scalar:
    """The modified Bessel function of the first kind and order 0."""
    return modified_i(0, False, input)


@special_function(_i0e_gradient)
def special_i0e(input: Scalar) -> Scalar:
    """exp(-|input|) i0(input)"""
    return modified_i(0, True, input)


@special_function(lambda grad, input, result: grad * (i0(input) - _over_argument(result, input)))
def special_i1(input: Scalar) -> Scalar:
    """The modified Bessel function of the first kind and order 1."""
    return modified_i(1, False, input)


@special_function(
    lambda grad, input, result: grad * (special_i0e(input) - input.sign() * result - _over_argument(result, input))
)
def special_i1e(input: Scalar) -> Scalar:
    """exp(-|input|) i1(input)"""
    return modified_i(1, True, input)


@special_function(overloads="default(input as x)")
def special_spherical_bessel_j0(input: Scalar) -> Scalar:
    """sin(input) / input"""
    return where(input == 0, 1, where(isinf(input), 0, sin(input) / input))


def _waves(name: str, x: Scalar, least: float, quarters: int) -> Scalar:
    """sqrt(2) (P cos + Q sin) at x - pi / 4, less so many quarter turns. Only x is reduced, which loses no digits."""
    t, sine, cosine = 2 * (least / x) * (least / x) - 1, sin(x), cos(x)
    cosine, sine = sine + cosine, sine - cosine
    for _ in range(quarters):
        cosine, sine = sine, -cosine
    return _fitted(f"{name}_P", t) * cosine + _fitted(f"{name}_Q", t) / x * sine


def _j_near(order: int, x: Scalar) -> Scalar:
    value = _fitted(f"J{order}_NEAR", x * x / 8 - 1)
    return value * x if order else where(x == 0, 1, value)


def _bessel_j(order: int, input: Scalar) -> Scalar:
    x = abs(input)
    value = where(x <= 4, _j_near(order, x), where(isinf(x), 0, _waves(f"J{order}", x, 4, order) / sqrt(x)))
    return where(input < 0, -value, value) if order else value


def _bessel_y(order: int, x: Scalar) -> Scalar:
    regular, singular = _fitted(f"Y{order}_NEAR", x * x / 8 - 1), log(x) * _j_near(order, x)
    near = regular * x + 2 / math.pi * (singular - 1 / x) if order else regular + 2 / math.pi * singular
    far = where(x == math.inf, 0, _waves(f"J{order}", x, 4, order + 1) / sqrt(x))
    return where(x <= 4, where(x == 0, -math.inf, near), far)


def _define(name: str, function: Callable[[Scalar], Scalar], doc: str) -> None:
    def body(input: Scalar) -> Scalar:
        return function(input)

    body.__doc__ = doc
    special_function(name=f"special_{name}", overloads="default(input as x)" if name.startswith("scaled") else "")(body)


for _n in (0, 1):
    for _name, _function, _doc in (
        ("bessel_j", functools.partial(_bessel_j, _n), "The Bessel function of the first kind"),
        ("bessel_y", functools.partial(_bessel_y, _n), "The Bessel function of the second kind"),
        ("modified_bessel_i", functools.partial(modified_i, _n, False), "The modified Bessel function I"),
        ("modified_bessel_k", functools.partial(_modified_k, _n, False), "The modified Bessel function K"),
        ("scaled_modified_bessel_k", functools.partial(_modified_k, _n, True), "exp(input) times Bessel's K"),
    ):
        _define(f"{_name}{_n}", _function, f"{_doc}, of order {_n}.")


@special_function(overloads="default(input as x)")
def special_airy_ai(input: Scalar) -> Scalar:
    """Airy's function Ai."""
    root = sqrt(abs(input))
    z = abs(input) * root * (2 / 3)
    far = where(input > 0, _fitted("AI_FAR", 3.6 / z - 1) * exp(-z), _waves("AI", z, 3.4, 0)) / sqrt(root)
    value = where((input >= -3) & (input <= 2), _fitted("AI_NEAR", (input + 0.5) / 2.5), far)
    return where(isinf(input), math.nan, value)
