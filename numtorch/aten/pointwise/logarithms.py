"""Arithmetic on logarithms and powers, arranged to stay finite where the plain formula would not."""

from __future__ import annotations

import math

from numtorch import dtypes
from numtorch.aten.define import FUNCTIONAL, composite
from numtorch.aten.define.pointwise import (
    FLOATS,
    INEXACT,
    INT_TO_FLOAT,
    SPECIAL_OVERLOADS,
    Call,
    Coefficient,
    pointwise,
    scalar_kernel,
    some_tensor,
    tensors_only,
)
from numtorch.aten.pointwise.arithmetic import conj, pow, result_type, where
from numtorch.core import DType, Number, Tag, Tensor
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar


def _greater_and_gap(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """The one with the greater real part, and the other less it. Equal infinities have a gap of zero."""
    is_second = a.real < b.real
    greater, lesser = scalar.where(is_second, b, a), scalar.where(is_second, a, b)
    return greater, scalar.where((a.real == b.real) & scalar.isinf(a.real), 0, lesser - greater)


def logaddexp_scalar(a: Scalar, b: Scalar) -> Scalar:
    greater, gap = _greater_and_gap(a, b)
    return greater + scalar.log1p(scalar.exp(gap))


@pointwise(
    {
        "input": lambda grad, input, other: grad * conj((input - other).sigmoid()),
        "other": lambda grad, input, other: grad * conj((other - input).sigmoid()),
    },
    accepts=INEXACT,
    check=tensors_only,
    in_place=False,
)
def logaddexp(input: Scalar, other: Scalar) -> Scalar:
    """log(exp(input) + exp(other))"""
    return logaddexp_scalar(input, other)


@pointwise(
    {
        "input": lambda grad, input, other: grad * ((input - other) * math.log(2)).sigmoid(),
        "other": lambda grad, input, other: grad * ((other - input) * math.log(2)).sigmoid(),
    },
    accepts=FLOATS,
    check=tensors_only,
    in_place=False,
)
def logaddexp2(input: Scalar, other: Scalar) -> Scalar:
    """log2(2**input + 2**other)"""
    greater, gap = _greater_and_gap(input, other)
    return scalar.fma(scalar.log1p(scalar.exp2(gap)), 1 / math.log(2), greater)


def _times_logarithm(factor: Scalar, argument: Scalar, logarithm: Scalar) -> Scalar:
    return scalar.where((factor == 0) & ~scalar.isnan(argument), 0, factor * logarithm)


@pointwise(
    {
        "input": lambda grad, input, other: where((input == 0) & (other <= 0), 0, xlogy(grad, other)),
        "other": lambda grad, input, other: grad * input / other,
    },
    promotion=INT_TO_FLOAT,
    accepts=FLOATS,
    check=some_tensor,
    in_place="function",
    overloads="Scalar_Other(self, other: Number); Scalar_Self(self: Number, other); Tensor",
)
def xlogy(input: Scalar, other: Scalar) -> Scalar:
    """input * log(other); but 0 where `input` is, unless `other` is NaN."""
    return _times_logarithm(input, other, scalar.log(other))


@pointwise(
    {
        "input": lambda grad, input, other: where((input == 0) & (other <= -1), 0, special_xlog1py(grad, other)),
        "other": lambda grad, input, other: grad * input / (other + 1),
    },
    promotion=INT_TO_FLOAT,
    accepts=FLOATS,
    check=some_tensor,
    in_place=False,
    overloads=SPECIAL_OVERLOADS,
    **FUNCTIONAL,
)
def special_xlog1py(input: Scalar, other: Scalar) -> Scalar:
    """input * log1p(other); but 0 where `input` is, unless `other` is NaN."""
    return _times_logarithm(input, other, scalar.log1p(other))


@pointwise(
    lambda grad, input: -grad * (1 + input.log()), promotion=INT_TO_FLOAT, accepts=FLOATS, in_place=False, **FUNCTIONAL
)
def special_entr(input: Scalar) -> Scalar:
    """-x log(x); 0 at zero, and -inf below it."""
    return scalar.where(input < 0, -math.inf, _times_logarithm(-input, input, scalar.log(input)))


def _logit_gradient(grad: Tensor, input: Tensor, eps: float | None) -> Tensor:
    margin, outside = (0, math.nan) if eps is None or eps < 0 else (eps, 0)
    return where((input >= margin) & (input <= 1 - margin), grad / (input * (1 - input)), outside)


@scalar_kernel(promotion=INT_TO_FLOAT, accepts=FLOATS)
def _logit(input: Scalar, eps: Coefficient) -> Scalar:
    """A negative `eps` sets no limits."""
    p = scalar.where(eps < 0, input, scalar.where(input < eps, eps, scalar.at_most(input, 1 - eps)))
    return scalar.log(p / (1 - p))


@pointwise(_logit_gradient)
def logit(input: Tensor, eps: float | None = None) -> Call:
    """log(p / (1 - p)), the inverse of `sigmoid`. With `eps`, p is first limited to [eps, 1 - eps]."""
    return _logit, input, -1.0 if eps is None else eps


def _widest(input: Tensor | Number, exponent: Tensor | Number) -> DType:
    return dtypes.complex128 if result_type(input, exponent).is_complex else dtypes.float64


@composite(out=True, tags={Tag.pointwise}, overloads="Tensor_Tensor; Tensor_Scalar; Scalar")
def float_power(input: Tensor | Number, exponent: Tensor | Number) -> Tensor:
    """input ** exponent, in double precision."""
    dtype = _widest(input, exponent)
    return pow(*(each.to(dtype) if isinstance(each, Tensor) else each for each in (input, exponent)))


@composite(tags={Tag.pointwise}, overloads="Tensor; Scalar")
def float_power_(input: Tensor, exponent: Tensor | Number) -> Tensor:
    """`float_power`, in place."""
    if input.dtype is not (dtype := _widest(input, exponent)):
        raise RuntimeError(f"float_power_(): a result of {dtype} cannot be stored in a tensor of {input.dtype}")
    return input.pow_(exponent.to(dtype) if isinstance(exponent, Tensor) else exponent)
