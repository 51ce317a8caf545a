"""Comparisons, tests of values, and logical and bitwise operators."""

from __future__ import annotations

import functools
import math

from numtorch import dtypes
from numtorch.aten.define import composite
from numtorch.aten.define.pointwise import (
    COMPARISON,
    EITHER_A_NUMBER,
    INTEGRAL,
    REAL,
    TENSOR_OR_NUMBER,
    Coefficient,
    pointwise,
    some_tensor,
    tensor_first,
    tensors_only,
)
from numtorch.aten.pointwise.arithmetic import zero_gradient
from numtorch.core import Out, Tag, Tensor
from numtorch.core.spec import check_same_dtype
from numtorch.dtypes import Category
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar

_comparison = functools.partial(
    pointwise, zero_gradient, promotion=COMPARISON, check=tensor_first, overloads=TENSOR_OR_NUMBER
)


@_comparison(operator="eq")
def eq(input: Scalar, other: Scalar) -> Scalar:
    """input == other"""
    return input == other


@_comparison(operator="ne", aliases=("not_equal",))
def ne(input: Scalar, other: Scalar) -> Scalar:
    """input != other"""
    return input != other


@_comparison(operator="lt", aliases=("less",))
def lt(input: Scalar, other: Scalar) -> Scalar:
    """input < other"""
    return input < other


@_comparison(operator="le", aliases=("less_equal",))
def le(input: Scalar, other: Scalar) -> Scalar:
    """input <= other"""
    return input <= other


@_comparison(operator="gt", aliases=("greater",))
def gt(input: Scalar, other: Scalar) -> Scalar:
    """input > other"""
    return input > other


@_comparison(operator="ge", aliases=("greater_equal",))
def ge(input: Scalar, other: Scalar) -> Scalar:
    """input >= other"""
    return input >= other


@pointwise(in_place=False)
def isnan(input: Scalar) -> Scalar:
    """Whether each element is NaN."""
    return scalar.isnan(input)


@pointwise(in_place=False)
def isinf(input: Scalar) -> Scalar:
    """Whether each element is infinite."""
    return scalar.isinf(input)


@pointwise(in_place=False, out=False)
def isfinite(input: Scalar) -> Scalar:
    """Whether each element is neither infinite nor NaN."""
    return ~(scalar.isinf(input) | scalar.isnan(input))


@pointwise(accepts=REAL, in_place=False, out=Out.EXACT)
def isposinf(input: Scalar) -> Scalar:
    """Whether each element is positive infinity."""
    return input == math.inf if input.dtype.is_floating_point else input != input


@pointwise(accepts=REAL, in_place=False, out=Out.EXACT)
def isneginf(input: Scalar) -> Scalar:
    """Whether each element is negative infinity."""
    return input == -math.inf if input.dtype.is_floating_point else input != input


@pointwise(in_place=False, out=False)
def isreal(input: Scalar) -> Scalar:
    """Whether each element's imaginary part is zero."""
    return input.imag == 0


@pointwise(accepts=REAL, in_place=False, out=Out.EXACT)
def signbit(input: Scalar) -> Scalar:
    """Whether each element's sign bit is set, as it is in -0.0."""
    return (scalar.copysign(1, input) if input.dtype.is_floating_point else input) < 0


@pointwise(in_place=False)
def _isclose(input: Scalar, other: Scalar, rtol: Coefficient, atol: Coefficient, equal_nan: bool) -> Scalar:
    distance = abs(input - other)
    close = (input == other) | (~scalar.isinf(distance) & (distance <= atol.real + rtol.real * abs(other)))
    return close | (scalar.isnan(input) & scalar.isnan(other)) if equal_nan else close


@composite(tags={Tag.pointwise})
def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """|input - other| <= atol + rtol * |other|"""
    check_same_dtype("isclose", input._spec, other._spec)
    if rtol < 0 or atol < 0:
        raise RuntimeError(f"isclose(): rtol and atol must not be negative, got {rtol} and {atol}")
    if input.dtype._category < Category.FLOATING:
        input = input.to(dtypes.float64)
    elif input.dtype in dtypes.FLOAT8:
        input, other = input.float(), other.float()
    return _isclose(input, other, rtol, atol, equal_nan)


@composite()
def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds everywhere."""
    return isclose(input, other, rtol, atol, equal_nan).all().item()


@composite()
def equal(input: Tensor, other: Tensor) -> bool:
    """Whether the two have the same shape and values."""
    if input.shape != other.shape:
        return False
    if input.is_cpu and input.numel() > 1 << 16:  # tensors that differ mostly do so from the start
        start = (*[0] * (input.ndim - 1), slice(64))
        if not eq(input[start], other[start]).all().item():
            return False
    return eq(input, other).all().item()


@pointwise(zero_gradient, in_place="method")
def logical_not(input: Scalar) -> Scalar:
    """Whether each element is zero."""
    return input == 0


@pointwise(zero_gradient, check=tensors_only)
def logical_and(input: Scalar, other: Scalar) -> Scalar:
    """Whether both are non-zero."""
    return (input != 0) & (other != 0)


@pointwise(zero_gradient, check=tensors_only)
def logical_or(input: Scalar, other: Scalar) -> Scalar:
    """Whether either is non-zero."""
    return (input != 0) | (other != 0)


@pointwise(zero_gradient, check=tensors_only)
def logical_xor(input: Scalar, other: Scalar) -> Scalar:
    """Whether exactly one is non-zero."""
    return (input != 0) ^ (other != 0)


@pointwise(accepts=INTEGRAL, operator="invert", out=Out.EXACT, in_place="method")
def bitwise_not(input: Scalar) -> Scalar:
    """~input"""
    return ~input


@pointwise(accepts=INTEGRAL, check=some_tensor, operator="and", overloads=EITHER_A_NUMBER)
def bitwise_and(input: Scalar, other: Scalar) -> Scalar:
    """input & other"""
    return input & other


@pointwise(accepts=INTEGRAL, check=some_tensor, operator="or", overloads=EITHER_A_NUMBER)
def bitwise_or(input: Scalar, other: Scalar) -> Scalar:
    """input | other"""
    return input | other


@pointwise(accepts=INTEGRAL, check=some_tensor, operator="xor", overloads=EITHER_A_NUMBER)
def bitwise_xor(input: Scalar, other: Scalar) -> Scalar:
    """input ^ other"""
    return input ^ other


_SHIFTS = "Tensor_Scalar(self, other: Number); Scalar_Tensor(self: Number, other); Tensor"


def _shifts_out(count: Scalar) -> Scalar:
    return (count < 0) | (count >= 8 * count.dtype.itemsize)


@pointwise(accepts=[Category.INTEGER], check=some_tensor, operator="lshift", overloads=_SHIFTS)
def bitwise_left_shift(input: Scalar, other: Scalar) -> Scalar:
    """input << other. A count outside the type's width shifts everything out."""
    return scalar.where(_shifts_out(other), 0, input << other)


@pointwise(accepts=[Category.INTEGER], check=some_tensor, operator="rshift", overloads=_SHIFTS)
def bitwise_right_shift(input: Scalar, other: Scalar) -> Scalar:
    """input >> other, keeping the sign. A count outside the type's width shifts everything out."""
    return scalar.where(_shifts_out(other), -(input < 0).to(input.dtype), input >> other)
