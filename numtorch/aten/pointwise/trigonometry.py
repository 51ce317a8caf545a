"""Circular and hyperbolic functions, and their inverses. `tanh` is among the activations."""

from __future__ import annotations

import math

from numtorch.aten.define.pointwise import FLOATS, INT_TO_FLOAT, pointwise, tensors_only
from numtorch.aten.pointwise.arithmetic import conj, where
from numtorch.core import Tensor
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar


@pointwise(lambda grad, input: grad * conj(input.cos()), promotion=INT_TO_FLOAT)
def sin(input: Scalar) -> Scalar:
    """The sine, within 4 ulp at any magnitude."""
    return scalar.sin(input)


@pointwise(lambda grad, input: -grad * conj(input.sin()), promotion=INT_TO_FLOAT)
def cos(input: Scalar) -> Scalar:
    """The cosine, within 4 ulp at any magnitude."""
    return scalar.cos(input)


@pointwise(lambda grad, result: grad * conj(1 + result * result), promotion=INT_TO_FLOAT)
def tan(input: Scalar) -> Scalar:
    """The tangent."""
    return scalar.floating_function("tan")(input)


@pointwise(lambda grad, input: grad * conj((1 - input * input).rsqrt()), promotion=INT_TO_FLOAT, aliases=("arcsin",))
def asin(input: Scalar) -> Scalar:
    """The inverse sine."""
    return scalar.asin(input)


@pointwise(lambda grad, input: -grad * conj((1 - input * input).rsqrt()), promotion=INT_TO_FLOAT, aliases=("arccos",))
def acos(input: Scalar) -> Scalar:
    """The inverse cosine."""
    return scalar.acos(input)


@pointwise(lambda grad, input: grad / conj(1 + input * input), promotion=INT_TO_FLOAT, aliases=("arctan",))
def atan(input: Scalar) -> Scalar:
    """The inverse tangent."""
    return scalar.atan(input)


def _squared_radius(y: Tensor, x: Tensor) -> Tensor:
    """1 at the origin, so that the angle's gradient there is zero."""
    square = y * y + x * x
    return where(square == 0, 1, square)


@pointwise(
    {
        "input": lambda grad, input, other: grad * other / _squared_radius(input, other),
        "other": lambda grad, input, other: -grad * input / _squared_radius(input, other),
    },
    promotion=INT_TO_FLOAT,
    accepts=FLOATS,
    check=tensors_only,
    aliases=("arctan2",),
)
def atan2(input: Scalar, other: Scalar) -> Scalar:
    """The angle of the point (other, input)."""
    return scalar.atan2(input, other)


@pointwise(lambda grad, input: grad * conj(cosh(input)), promotion=INT_TO_FLOAT)
def sinh(input: Scalar) -> Scalar:
    """The hyperbolic sine."""
    return scalar.sinh(input)


@pointwise(lambda grad, input: grad * conj(sinh(input)), promotion=INT_TO_FLOAT)
def cosh(input: Scalar) -> Scalar:
    """The hyperbolic cosine."""
    return scalar.cosh(input)


@pointwise(lambda grad, input: grad * conj((1 + input * input).rsqrt()), promotion=INT_TO_FLOAT, aliases=("arcsinh",))
def asinh(input: Scalar) -> Scalar:
    """The inverse hyperbolic sine."""
    return scalar.asinh(input)


def _acosh_gradient(grad: Tensor, input: Tensor) -> Tensor:
    if input.is_complex():  # two roots, so that the cut is the function's own
        return grad * conj((input + 1).rsqrt() * (input - 1).rsqrt())
    return grad * (input * input - 1).rsqrt()


@pointwise(_acosh_gradient, promotion=INT_TO_FLOAT, aliases=("arccosh",))
def acosh(input: Scalar) -> Scalar:
    """The inverse hyperbolic cosine."""
    return scalar.acosh(input)


@pointwise(lambda grad, input: grad / conj(1 - input * input), promotion=INT_TO_FLOAT, aliases=("arctanh",))
def atanh(input: Scalar) -> Scalar:
    """The inverse hyperbolic tangent."""
    return scalar.atanh(input)


def _sinc_gradient(grad: Tensor, input: Tensor) -> Tensor:
    """At zero, the first term of the series stands in, so that the second derivative is right too."""
    is_zero = input == 0
    away = where(is_zero, 1, input)
    return grad * conj(where(is_zero, input * (-(math.pi**2) / 3), (cos(away * math.pi) - sinc(away)) / away))


@pointwise(_sinc_gradient, promotion=INT_TO_FLOAT)
def sinc(input: Scalar) -> Scalar:
    """sin(pi x) / (pi x), and 1 at zero."""
    angle = input * math.pi
    return scalar.where(input == 0, 1, scalar.sin(angle) / angle)


@pointwise(lambda grad: grad * (math.pi / 180), promotion=INT_TO_FLOAT, accepts=FLOATS)
def deg2rad(input: Scalar) -> Scalar:
    """Degrees as radians."""
    return input * (math.pi / 180)


@pointwise(lambda grad: grad * (180 / math.pi), promotion=INT_TO_FLOAT, accepts=FLOATS)
def rad2deg(input: Scalar) -> Scalar:
    """Radians as degrees."""
    return input * (180 / math.pi)


@pointwise(
    {
        "input": lambda grad, input, result: grad * (input / result),
        "other": lambda grad, other, result: grad * (other / result),
    },
    accepts=FLOATS,
    check=tensors_only,
)
def hypot(input: Scalar, other: Scalar) -> Scalar:
    """sqrt(input**2 + other**2), without overflow on the way."""
    return scalar.hypot(input, other)
