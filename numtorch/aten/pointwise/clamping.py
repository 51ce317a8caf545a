"""The greater or lesser of two operands, and limits on a value."""

from __future__ import annotations

import functools
import math
from typing import Any

from numtorch.aten.define.pointwise import NO_WRAP, REAL, Call, PointwiseKernel, pointwise, tensors_only
from numtorch.aten.pointwise.arithmetic import no_derivative, where
from numtorch.core import Number, Out, Tensor
from numtorch.core.spec import Spec, check_same_dtype
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar

_of_two = functools.partial(pointwise, accepts=REAL, check=tensors_only, in_place=False)


def _shares(grad: Tensor, first: Tensor, second: Tensor, needs: tuple[bool, ...]) -> tuple[Any, Any]:
    """The gradients of two operands, of which the first wins where `first` is greater. Ties get half each."""
    grad = where(first == second, grad / 2, grad)
    return where(first < second, 0, grad) if needs[0] else None, where(first > second, 0, grad) if needs[1] else None


@_of_two({("input", "other"): lambda grad, input, other, needs: _shares(grad, input, other, needs)})
def maximum(input: Scalar, other: Scalar) -> Scalar:
    """The greater of each pair; NaN if either is. Ties share the gradient."""
    return scalar.maximum(input, other)


@_of_two({("input", "other"): lambda grad, input, other, needs: _shares(grad, other, input, needs)})
def minimum(input: Scalar, other: Scalar) -> Scalar:
    """The lesser of each pair; NaN if either is. Ties share the gradient."""
    return scalar.minimum(input, other)


def _to_winner(grad: Tensor, first_wins: Tensor, needs: tuple[bool, ...]) -> tuple[Any, Any]:
    return where(first_wins, grad, 0) if needs[0] else None, where(first_wins, 0, grad) if needs[1] else None


@_of_two(
    {("input", "other"): lambda grad, input, other, needs: _to_winner(grad, (input >= other) | other.isnan(), needs)}
)
def fmax(input: Scalar, other: Scalar) -> Scalar:
    """The greater of each pair; NaN only if both are."""
    return scalar.where((input >= other) | scalar.isnan(other), input, other)


@_of_two(
    {("input", "other"): lambda grad, input, other, needs: _to_winner(grad, (input <= other) | other.isnan(), needs)}
)
def fmin(input: Scalar, other: Scalar) -> Scalar:
    """The lesser of each pair; NaN only if both are."""
    return scalar.where((input <= other) | scalar.isnan(other), input, other)


def _check_heaviside(op: str, input: Spec, values: Spec) -> None:
    tensors_only(op, input, values)
    check_same_dtype(op, input, values)


@pointwise({("input", "values"): no_derivative("heaviside")}, accepts=REAL, check=_check_heaviside, out=Out.EXACT)
def heaviside(input: Scalar, values: Scalar) -> Scalar:
    """0 below zero, 1 above it, and `values` at it."""
    return scalar.where(input == 0, values, (input > 0).to(input.dtype))


def _bounds(min: Any, max: Any) -> tuple[Any, Any]:
    return -math.inf if min is None else min, math.inf if max is None else max


def _clamp_gradients(grad: Tensor, input: Tensor, min: Any, max: Any, needs: Any) -> tuple[Any, ...]:
    low, high = _bounds(min, max)
    return (
        where((input >= low) & (input <= high), grad, 0) if needs[0] else None,
        where((input < low) & (low < high), grad, 0) if needs[1] else None,
        where((input > high) | (high < low), grad, 0) if needs[2] else None,
    )


@pointwise(
    {("input", "min", "max"): _clamp_gradients},
    promotion=NO_WRAP,
    accepts=REAL,
    aliases=("clip",),
    node="ClampBackward1",
    in_place="function",
    overloads="default(self, min: Number | None = None, max: Number | None = None); Tensor",
)
def clamp(input: Scalar, min: Scalar | None = None, max: Scalar | None = None) -> Scalar:
    """Limit each element to [min, max]. Where min exceeds max, the result is max."""
    if min is None and max is None:
        raise RuntimeError("clamp(): at least one of 'min' and 'max' must be given")
    result = input if min is None else scalar.maximum(input, min)
    return result if max is None else scalar.minimum(result, max)


_clamp = PointwiseKernel("clamp", clamp.__wrapped__, NO_WRAP, REAL)  # type: ignore[attr-defined]


@pointwise(
    {("input", "min"): lambda grad, input, min, needs: _clamp_gradients(grad, input, min, None, (*needs, False))[:2]},
    in_place="function",
    overloads="default(self, min: Number); Tensor",
    node=lambda min: "ClampMinBackward1" if isinstance(min, Tensor) else None,
)
def clamp_min(input: Tensor, min: Tensor | Number) -> Call:
    """`clamp` from below."""
    return _clamp, input, min, None


@pointwise(
    {
        ("input", "max"): lambda grad, input, max, needs: _clamp_gradients(
            grad, input, None, max, (needs[0], 0, needs[1])
        )[::2]
    },
    in_place="function",
    overloads="default(self, max: Number); Tensor",
    node=lambda max: "ClampMaxBackward1" if isinstance(max, Tensor) else None,
)
def clamp_max(input: Tensor, max: Tensor | Number) -> Call:
    """`clamp` from above."""
    return _clamp, input, None, max
