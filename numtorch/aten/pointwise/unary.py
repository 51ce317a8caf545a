"""Functions of one operand."""

from __future__ import annotations

import builtins
import math

from numtorch import dtypes
from numtorch.aten.define.decorators import composite, python_operator
from numtorch.aten.define.pointwise import (
    FLOATS,
    INT_TO_FLOAT,
    REAL,
    REAL_NUMBERS,
    Call,
    Coefficient,
    pointwise,
    scalar_kernel,
)
from numtorch.aten.pointwise.arithmetic import conj as conjugate
from numtorch.aten.pointwise.arithmetic import where, zero_gradient
from numtorch.core import Out, Spec, Tag, Tensor
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar


def _check_neg(op: str, input: Spec) -> None:
    if input.dtype is dtypes.bool:
        raise RuntimeError(f"{op}() does not take bools. Use `~mask` to invert a mask.")


@pointwise(lambda grad: -grad, check=_check_neg, operator="neg", aliases=("negative",), out=Out.EXACT)
def neg(input: Scalar) -> Scalar:
    """-input"""
    return -input


@pointwise(lambda grad, input: grad * sgn(input), operator="abs", aliases=("absolute",), out=Out.EXACT)
def abs(input: Scalar) -> Scalar:
    """The magnitude of each element."""
    return builtins.abs(input)


@pointwise(zero_gradient, accepts=REAL, out=Out.EXACT, in_place="method")
def sign(input: Scalar) -> Scalar:
    """-1, 0 or 1. NaN gives 0."""
    return scalar.where(input < 0, -1, (input > 0).to(input.dtype))


@composite(out=Out.EXACT, tags={Tag.pointwise}, node=True, in_place="method")
def sgn(input: Tensor) -> Tensor:
    """`sign`; for a complex number, the one of magnitude 1 in its direction."""
    return input / where(input == 0, 1, abs(input)) if input.is_complex() else sign(input)


@pointwise(lambda grad: conj_physical(grad))
def _conj_physical(input: Scalar) -> Scalar:
    return input.conj()


@composite(out=Out.EXACT, tags={Tag.pointwise})
def conj_physical(input: Tensor) -> Tensor:
    """The complex conjugate, as a copy. A real tensor is returned as it is."""
    return _conj_physical(input) if input.is_complex() else input


@composite(tags={Tag.pointwise}, function=True)
def conj_physical_(input: Tensor) -> Tensor:
    """`conj_physical`, in place."""
    return _conj_physical.in_place(input) if input.is_complex() else input  # type: ignore[attr-defined]


@pointwise(lambda grad, result: -grad * conjugate(result * result), promotion=INT_TO_FLOAT)
def reciprocal(input: Scalar) -> Scalar:
    """1 / input"""
    return 1 / input


@pointwise(lambda grad, result: grad / (2 * conjugate(result)), promotion=INT_TO_FLOAT)
def sqrt(input: Scalar) -> Scalar:
    """The square root, correctly rounded."""
    return scalar.sqrt(input)


@pointwise(lambda grad, result: -0.5 * grad * conjugate(result**3), promotion=INT_TO_FLOAT)
def rsqrt(input: Scalar) -> Scalar:
    """1 / sqrt(input)"""
    return 1 / scalar.sqrt(input)


@pointwise(lambda grad, result: grad * conjugate(result), promotion=INT_TO_FLOAT)
def exp(input: Scalar) -> Scalar:
    """e ** input, within 4 ulp."""
    return scalar.exp(input)


@pointwise(lambda grad, result: grad * conjugate(result) * math.log(2), promotion=INT_TO_FLOAT)
def exp2(input: Scalar) -> Scalar:
    """2 ** input, within 4 ulp, and exact for whole numbers."""
    return scalar.exp2(input)


@pointwise(lambda grad, result: grad * conjugate(result + 1), promotion=INT_TO_FLOAT)
def expm1(input: Scalar) -> Scalar:
    """exp(input) - 1, accurate near zero."""
    return scalar.expm1(input)


@pointwise(lambda grad, input: grad / conjugate(input), promotion=INT_TO_FLOAT)
def log(input: Scalar) -> Scalar:
    """The natural logarithm, within 4 ulp."""
    return scalar.log(input)


@pointwise(lambda grad, input: grad / conjugate(input + 1), promotion=INT_TO_FLOAT)
def log1p(input: Scalar) -> Scalar:
    """log(1 + input), accurate near zero."""
    return scalar.log1p(input)


@pointwise(lambda grad, input: grad / conjugate(input * math.log(2)), promotion=INT_TO_FLOAT)
def log2(input: Scalar) -> Scalar:
    """The logarithm to base 2."""
    return scalar.floating_function("log2")(input)


@pointwise(lambda grad, input: grad / conjugate(input * math.log(10)), promotion=INT_TO_FLOAT)
def log10(input: Scalar) -> Scalar:
    """The logarithm to base 10."""
    return scalar.floating_function("log10")(input)


@pointwise(
    lambda grad, input: grad * (-input * input).exp() * (2 / math.sqrt(math.pi)), promotion=INT_TO_FLOAT, accepts=FLOATS
)
def erf(input: Scalar) -> Scalar:
    """The error function, within 4 ulp."""
    return scalar.erf(input)


@pointwise(zero_gradient, accepts=REAL_NUMBERS, out=Out.EXACT)
def floor(input: Scalar) -> Scalar:
    """Round down."""
    return scalar.floor(input) if input.dtype.is_floating_point else input


@pointwise(zero_gradient, accepts=REAL_NUMBERS, out=Out.EXACT)
def ceil(input: Scalar) -> Scalar:
    """Round up."""
    return scalar.ceil(input) if input.dtype.is_floating_point else input


@pointwise(zero_gradient, accepts=REAL_NUMBERS, aliases=("fix",), out=Out.EXACT)
def trunc(input: Scalar) -> Scalar:
    """Round toward zero."""
    return scalar.trunc(input) if input.dtype.is_floating_point else input


@pointwise(lambda grad: grad, accepts=FLOATS, out=Out.EXACT)
def frac(input: Scalar) -> Scalar:
    """The fractional part, with the sign of the input."""
    return input - scalar.trunc(input)


@scalar_kernel(accepts=REAL_NUMBERS)
def _round(input: Scalar) -> Scalar:
    return scalar.rint(input) if input.dtype.is_floating_point else input


@scalar_kernel(accepts=FLOATS)
def _round_decimals(input: Scalar, scale: Coefficient, is_coarse: bool) -> Scalar:
    return scalar.rint(input / scale) * scale if is_coarse else scalar.rint(input * scale) / scale


@pointwise(
    zero_gradient,
    overloads="default(self); decimals(self, *, decimals: int)",
    node=lambda decimals: "RoundBackward1" if decimals else None,
    out=Out.EXACT,
)
def round(input: Tensor, *, decimals: int = 0) -> Call:
    """Round to so many decimal places, ties to even."""
    scale = 10.0 ** min(builtins.abs(decimals), 308)
    return (_round_decimals, input, scale, decimals < 0) if decimals else (_round, input)


@composite(tags={Tag.pointwise})
def positive(input: Tensor) -> Tensor:
    """+input, which is the tensor itself."""
    if input.dtype is dtypes.bool:
        raise RuntimeError(f"positive() is not implemented for {input.dtype}")
    return input


python_operator("pos", positive)
