"""Bessel's functions of orders 0 and 1, and Airy's. As in PyTorch, only `i0`, `i1` and their scaled forms have
derivatives."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from numtorch import dtypes
from numtorch.aten.define import FUNCTIONAL, composite, on_host, scipy
from numtorch.aten.pointwise import arithmetic
from numtorch.aten.special import coefficients
from numtorch.aten.special.common import real_function, special_function
from numtorch.core import Tag, Tensor, allocate
from numtorch.core.numpy_exchange import from_numpy
from numtorch.kernels.scalar import Scalar, copysign, exp, floating_function, isinf, log, sin, sqrt, where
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


def _from_c_library(name: str, x: Scalar) -> Scalar:
    """The C library's function, in double precision, since not every library has it in single."""
    return floating_function(name)(x.to(dtypes.float64)).to(x.dtype)


def _define(name: str, function: Callable[[Scalar], Scalar], doc: str) -> None:
    def body(input: Scalar) -> Scalar:
        return function(input)

    body.__doc__ = doc
    special_function(name=f"special_{name}", overloads="default(input as x)" if name.startswith("scaled") else "")(body)


for _n in (0, 1):
    for _name, _function, _doc in (
        ("bessel_j", functools.partial(_from_c_library, f"j{_n}"), "The Bessel function of the first kind"),
        ("bessel_y", functools.partial(_from_c_library, f"y{_n}"), "The Bessel function of the second kind"),
        ("modified_bessel_i", functools.partial(modified_i, _n, False), "The modified Bessel function I"),
        ("modified_bessel_k", functools.partial(_modified_k, _n, False), "The modified Bessel function K"),
        ("scaled_modified_bessel_k", functools.partial(_modified_k, _n, True), "exp(input) times Bessel's K"),
    ):
        _define(f"{_name}{_n}", _function, f"{_doc}, of order {_n}.")


@on_host(meta=lambda input: allocate(input._spec.like()), serves="special.airy_ai")
def _airy_ai(input: Tensor) -> Tensor:
    values = scipy("airy_ai", "special").airy(input.reshape(-1).numpy(force=True))[0]
    return allocate(input._spec.like()).copy_(from_numpy(values).view(input.shape))


@composite(out=True, **FUNCTIONAL, tags={Tag.pointwise}, overloads="default(input as x)")
def special_airy_ai(input: Tensor) -> Tensor:
    """Airy's function Ai. It needs SciPy."""
    if input.is_complex():
        raise NotImplementedError(f"airy_ai() is not implemented for {input.dtype}")
    return _airy_ai(input.double()).to(input.dtype if input.is_floating_point() else dtypes.get_default_dtype())
