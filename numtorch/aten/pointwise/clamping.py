"""The greater or lesser of two operands, and limits on a value."""

from __future__ import annotations

import math
from typing import Any

from numtorch.aten.define.decorators import composite
from numtorch.aten.define.pointwise import NO_WRAP, REAL, pointwise, tensors_only
from numtorch.aten.pointwise.arithmetic import no_derivative, where
from numtorch.core.spec import Spec, check_same_dtype
from numtorch.core.tensor import Tensor
from numtorch.dtypes import Number
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar


def _share(grad: Tensor, loses: Tensor, ties: Tensor) -> Tensor:
    return where(loses, 0, where(ties, grad / 2, grad))


@pointwise(
    {
        "input": lambda grad, input, other: _share(grad, input < other, input == other),
        "other": lambda grad, input, other: _share(grad, input > other, input == other),
    },
    accepts=REAL,
    check=tensors_only,
    in_place=False,
)
def maximum(input: Scalar, other: Scalar) -> Scalar:
    """The greater of each pair; NaN if either is. Ties share the gradient."""
    return scalar.maximum(input, other)


@pointwise(
    {
        "input": lambda grad, input, other: _share(grad, input > other, input == other),
        "other": lambda grad, input, other: _share(grad, input < other, input == other),
    },
    accepts=REAL,
    check=tensors_only,
    in_place=False,
)
def minimum(input: Scalar, other: Scalar) -> Scalar:
    """The lesser of each pair; NaN if either is. Ties share the gradient."""
    return scalar.minimum(input, other)


def _to_winner(grad: Tensor, first_wins: Tensor, needs: tuple[bool, ...]) -> tuple[Any, Any]:
    return where(first_wins, grad, 0) if needs[0] else None, where(first_wins, 0, grad) if needs[1] else None


@pointwise(
    {("input", "other"): lambda grad, input, other, needs: _to_winner(grad, (input >= other) | other.isnan(), needs)},
    accepts=REAL,
    check=tensors_only,
    in_place=False,
)
def fmax(input: Scalar, other: Scalar) -> Scalar:
    """The greater of each pair; NaN only if both are."""
    return scalar.where((input >= other) | scalar.isnan(other), input, other)


@pointwise(
    {("input", "other"): lambda grad, input, other, needs: _to_winner(grad, (input <= other) | other.isnan(), needs)},
    accepts=REAL,
    check=tensors_only,
    in_place=False,
)
def fmin(input: Scalar, other: Scalar) -> Scalar:
    """The lesser of each pair; NaN only if both are."""
    return scalar.where((input <= other) | scalar.isnan(other), input, other)


def _check_heaviside(op: str, input: Spec, values: Spec) -> None:
    tensors_only(op, input, values)
    check_same_dtype(op, input, values)


@pointwise({("input", "values"): no_derivative("heaviside")}, accepts=REAL, check=_check_heaviside)
def heaviside(input: Scalar, values: Scalar) -> Scalar:
    """0 below zero, 1 above it, and `values` at it."""
    return scalar.where(input == 0, values, (input > 0).to(input.dtype))


def _bounds(min: Any, max: Any) -> tuple[Any, Any]:
    return -math.inf if min is None else min, math.inf if max is None else max


def _clamp_gradients(grad: Tensor, input: Tensor, min: Any, max: Any, needs: tuple[bool, ...]) -> tuple[Any, ...]:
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
)
def clamp(input: Scalar, min: Scalar | None = None, max: Scalar | None = None) -> Scalar:
    """Limit each element to [min, max]. Where min exceeds max, the result is max."""
    if min is None and max is None:
        raise RuntimeError("clamp(): at least one of 'min' and 'max' must be given")
    result = input if min is None else scalar.maximum(input, min)
    return result if max is None else scalar.minimum(result, max)


@composite(out=True)
def clamp_min(input: Tensor, min: Tensor | Number) -> Tensor:
    """`clamp` from below."""
    return clamp(input, min)


@composite(out=True)
def clamp_max(input: Tensor, max: Tensor | Number) -> Tensor:
    """`clamp` from above."""
    return clamp(input, None, max)


@composite()
def clamp_min_(input: Tensor, min: Tensor | Number) -> Tensor:
    """`clamp_min`, in place."""
    return input.clamp_(min)


@composite()
def clamp_max_(input: Tensor, max: Tensor | Number) -> Tensor:
    """`clamp_max`, in place."""
    return input.clamp_(None, max)
