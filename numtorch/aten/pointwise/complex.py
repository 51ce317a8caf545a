"""Complex numbers from their parts, and their angles."""

from __future__ import annotations

import math
from typing import Any

from numtorch import dtypes
from numtorch.aten.define.pointwise import INT_TO_FLOAT, pointwise, tensors_only
from numtorch.aten.pointwise.arithmetic import where, zero_gradient
from numtorch.core import Out, Tensor
from numtorch.core.spec import Spec, check_same_dtype
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar


def _check_parts(op: str, first: Spec, second: Spec) -> None:
    tensors_only(op, first, second)
    check_same_dtype(op, first, second)
    if first.dtype not in (dtypes.float16, dtypes.float32, dtypes.float64):
        raise RuntimeError(f"{op}(): expected float16, float32 or float64 tensors, got {first.dtype}")


@pointwise(
    {"real": lambda grad: grad.real, "imag": lambda grad: grad.imag},
    check=_check_parts,
    in_place=False,
    method=False,
    out=Out.EXACT,
)
def complex(real: Scalar, imag: Scalar) -> Scalar:
    """real + imag * 1j"""
    return scalar.make_complex(real, imag)


def _polar_gradients(grad: Tensor, abs: Tensor, angle: Tensor) -> tuple[Any, Any]:
    cosine, sine = angle.cos(), angle.sin()
    return grad.real * cosine + grad.imag * sine, abs * (grad.imag * cosine - grad.real * sine)


@pointwise(
    {("abs", "angle"): _polar_gradients},
    check=_check_parts,
    in_place=False,
    method=False,
    out=Out.EXACT,
    saves_copies=("abs", "angle"),
)
def polar(abs: Scalar, angle: Scalar) -> Scalar:
    """abs * exp(angle * 1j)"""
    return scalar.make_complex(abs * scalar.cos(angle), abs * scalar.sin(angle))


def _angle_gradient(grad: Tensor, input: Tensor) -> Tensor:
    if not input.is_complex():
        return zero_gradient(grad)
    is_zero = input == 0
    return where(is_zero, 0, grad * 1j / where(is_zero, 1, input.conj()))


@pointwise(_angle_gradient, promotion=INT_TO_FLOAT, in_place=False)
def angle(input: Scalar) -> Scalar:
    """The argument of each element, in radians. That of a real number is pi if it is negative, and otherwise 0."""
    if input.dtype.is_complex:
        return scalar.atan2(input.imag, input.real)
    return scalar.where(scalar.isnan(input), input, (input < 0).to(input.dtype) * math.pi)
