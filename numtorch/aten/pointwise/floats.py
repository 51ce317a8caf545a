"""Ops on the representation of floating-point numbers: signs, exponents, neighbours and non-finite values."""

from __future__ import annotations

import math
from typing import Any

from numtorch import dtypes
from numtorch.aten.define.decorators import composite, primitive
from numtorch.aten.define.mapping import mapped
from numtorch.aten.define.pointwise import FLOATS, INT_TO_FLOAT, Coefficient, pointwise, tensor_first, tensors_only
from numtorch.aten.define.return_types import named_results
from numtorch.aten.pointwise.arithmetic import conj, result_type, where, zero_gradient
from numtorch.core.tensor import Tensor
from numtorch.dtypes import MANTISSA_BITS, Category, DType, exponent_bias
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar

_BITS = {2: dtypes.int16, 4: dtypes.int32, 8: dtypes.int64}


@pointwise(
    {"input": lambda grad, input, result: grad * (input.sign() * result.sign()), "other": zero_gradient},
    promotion=INT_TO_FLOAT,
    accepts=FLOATS,
    check=tensor_first,
)
def copysign(input: Scalar, other: Scalar) -> Scalar:
    """The magnitude of `input` with the sign of `other`."""
    return scalar.copysign(input, other)


@pointwise(
    {
        "input": lambda grad, other: ldexp(grad, conj(other)),
        "other": lambda grad, result: grad * conj(result) * math.log(2),
    },
    promotion=INT_TO_FLOAT,
    check=tensors_only,
)
def ldexp(input: Scalar, other: Scalar) -> Scalar:
    """input * 2 ** other, even where that power alone is out of range."""
    if input.dtype.is_complex:
        return input * scalar.exp2(other)
    limit = 2.5 * exponent_bias(input.dtype)
    other = scalar.at_most(scalar.at_least(other, -limit), limit)
    third = scalar.trunc(other * (1 / 3))
    return input * scalar.exp2(third) * scalar.exp2(third) * scalar.exp2(other - 2 * third)


def _split_exponent(stored: Scalar) -> tuple[Scalar, Scalar]:
    x = stored.to(dtypes.compute_dtype(stored.dtype))
    shift, bias = MANTISSA_BITS[x.dtype], exponent_bias(x.dtype)
    is_subnormal, is_plain = abs(x) < dtypes.finfo(x.dtype).tiny, (x != 0) & (abs(x) < math.inf)
    bits = scalar.where(is_subnormal, x * 2.0**shift, x).view(_BITS[x.dtype.itemsize])
    exponent = ((bits >> shift) & (2 * bias + 1)) - (bias - 1)
    mantissa = scalar.where(is_plain, (bits - (exponent << shift)).view(x.dtype), x)
    exponent = scalar.where(is_plain, scalar.where(is_subnormal, exponent - shift, exponent), 0)
    return mantissa.to(stored.dtype), exponent.to(dtypes.int32)


@primitive(lambda grad, extras: ldexp(grad, -extras[0]), is_flat=True, out=True)
def frexp(input: Tensor) -> tuple[Tensor, Tensor]:
    """A mantissa of magnitude in [0.5, 1) and an exponent, such that `ldexp` of them is the input."""
    if not input.dtype.is_floating_point:
        raise RuntimeError(f"frexp(): expected a floating-point tensor, got {input.dtype}")
    return named_results("frexp")(*mapped("frexp", _split_exponent, input))


@pointwise(
    {"input": lambda grad, input, other: where(input == other, 0, grad), "other": zero_gradient},
    accepts=FLOATS,
    node="NextafterBackward0",
)
def _nextafter(input: Scalar, other: Scalar, dtype: DType) -> Scalar:
    other = other.to(dtype).to(input.dtype)
    bits = scalar.where(input == 0, scalar.copysign(0, other), input).to(dtype).view(_BITS[dtype.itemsize])
    grows = ((other > input) ^ (input < 0)) | (input == 0)
    neighbour = scalar.where(grows, bits + 1, bits - 1).view(dtype).to(input.dtype)
    return scalar.where((input < other) | (input > other), neighbour, scalar.where(scalar.isnan(input), input, other))


@composite(out=True)
def nextafter(input: Tensor, other: Tensor) -> Tensor:
    """The next number that the dtype holds after `input`, in the direction of `other`."""
    return _nextafter(input, other, result_type(input, other))


@composite()
def nextafter_(input: Tensor, other: Tensor) -> Tensor:
    """`nextafter`, in place."""
    return _nextafter.in_place(input, other, result_type(input, other))  # type: ignore[attr-defined]


@pointwise(lambda grad, input: grad * input.isfinite(), node="NanToNumBackward0")
def _nan_to_num(input: Scalar, nan: Coefficient, posinf: Coefficient, neginf: Coefficient) -> Scalar:
    def replaced(x: Scalar) -> Scalar:
        finite = scalar.where(x == math.inf, posinf.real, scalar.where(x == -math.inf, neginf.real, x))
        return scalar.where(scalar.isnan(x), nan.real, finite)

    if input.dtype.is_complex:
        return scalar.make_complex(*map(replaced, input.parts))
    return replaced(input) if input.dtype.is_floating_point else input


def _replacements(dtype: DType, nan: float | None, posinf: float | None, neginf: float | None) -> tuple[Any, ...]:
    if dtype._category < Category.FLOATING:
        return 0, 0, 0
    largest = dtypes.finfo(dtype.to_real()).max
    return 0.0 if nan is None else nan, largest if posinf is None else posinf, -largest if neginf is None else neginf


@composite(out=True)
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN and the infinities; by default with 0, and the dtype's greatest and least numbers."""
    return _nan_to_num(input, *_replacements(input.dtype, nan, posinf, neginf))


@composite()
def nan_to_num_(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """`nan_to_num`, in place."""
    return _nan_to_num.in_place(input, *_replacements(input.dtype, nan, posinf, neginf))  # type: ignore[attr-defined]
