"""Ops on the representation of floating-point numbers: signs, exponents, neighbours and non-finite values."""

from __future__ import annotations

import math

from numtorch import dtypes
from numtorch.aten.define import mapped, primitive
from numtorch.aten.define.pointwise import (
    FLOATS,
    INT_TO_FLOAT,
    TENSOR_OR_NUMBER,
    Call,
    Coefficient,
    in_place,
    pointwise,
    scalar_kernel,
    tensor_first,
    tensors_only,
)
from numtorch.aten.pointwise.arithmetic import conj, result_type, where, zero_gradient
from numtorch.core import Out, Tag, Tensor
from numtorch.dtypes import MANTISSA_BITS, DType, exponent_bias
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar

_BITS = {2: dtypes.int16, 4: dtypes.int32, 8: dtypes.int64}


@pointwise(
    {"input": lambda grad, input, result: grad * (input.sign() * result.sign()), "other": zero_gradient},
    promotion=INT_TO_FLOAT,
    accepts=FLOATS,
    check=tensor_first,
    overloads=TENSOR_OR_NUMBER,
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
    in_place="function",
    overloads="Tensor",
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


@primitive(
    lambda grad, extras: ldexp(grad, -extras[0]),
    is_flat=True,
    out=Out.EXACT,
    fields="mantissa exponent",
    tags={Tag.pointwise},
    overloads="Tensor",
)
def frexp(input: Tensor) -> tuple[Tensor, Tensor]:
    """A mantissa of magnitude in [0.5, 1) and an exponent, such that `ldexp` of them is the input."""
    if not input.dtype.is_floating_point:
        raise RuntimeError(f"frexp(): expected a floating-point tensor, got {input.dtype}")
    return mapped("frexp", _split_exponent, input)


@scalar_kernel(accepts=FLOATS)
def _nextafter(input: Scalar, other: Scalar, dtype: DType) -> Scalar:
    other = other.to(dtype).to(input.dtype)
    bits = scalar.where(input == 0, scalar.copysign(0, other), input).to(dtype).view(_BITS[dtype.itemsize])
    grows = ((other > input) ^ (input < 0)) | (input == 0)
    neighbour = scalar.where(grows, bits + 1, bits - 1).view(dtype).to(input.dtype)
    return scalar.where((input < other) | (input > other), neighbour, scalar.where(scalar.isnan(input), input, other))


@pointwise({"input": lambda grad, input, other: where(input == other, 0, grad), "other": zero_gradient})
def nextafter(input: Tensor, other: Tensor) -> Call:
    """The next number that the dtype holds after `input`, in the direction of `other`."""
    return _nextafter, input, other, result_type(input, other)


@scalar_kernel()
def _nan_to_num(input: Scalar, nan: Coefficient, posinf: Coefficient, neginf: Coefficient) -> Scalar:
    def replaced(x: Scalar) -> Scalar:
        finite = scalar.where(x == math.inf, posinf.real, scalar.where(x == -math.inf, neginf.real, x))
        return scalar.where(scalar.isnan(x), nan.real, finite)

    if input.dtype.is_complex:
        return scalar.make_complex(*map(replaced, input.parts))
    return replaced(input) if input.dtype.is_floating_point else input


@pointwise(lambda grad, input: grad * input.isfinite(), out=Out.EXACT)
def nan_to_num(
    input: Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Call:
    """Replace NaN and the infinities; by default with 0, and the dtype's greatest and least numbers."""
    if not input._spec.is_differentiable:
        return _nan_to_num, input, 0, 0, 0
    top = dtypes.finfo(input.dtype.to_real()).max
    return _nan_to_num, input, nan or 0.0, top if posinf is None else posinf, -top if neginf is None else neginf


in_place(ldexp)._op.overloads = "default"
