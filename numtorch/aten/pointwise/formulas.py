"""Formulas that are written once. Traced on scalars one is a single kernel; run on tensors, autograd can follow it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from numtorch import dtypes
from numtorch.aten.define.mapping import mapped
from numtorch.aten.pointwise import arithmetic
from numtorch.autograd import is_grad_enabled
from numtorch.core.tensor import Tensor
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar

Value = Any  # a Scalar, a Tensor or a float


def _either(on_scalars: Callable[..., Scalar], on_tensors: Callable[..., Tensor]) -> Callable[..., Value]:
    return lambda first, *rest: (on_scalars if isinstance(first, Scalar) else on_tensors)(first, *rest)


fma = _either(scalar.fma, lambda a, b, c: a * b + c)
lerp = _either(arithmetic.lerp_scalar, lambda start, end, weight: start.lerp(end, weight))
sqrt = _either(scalar.sqrt, lambda x: x.sqrt())
exp = _either(scalar.exp, lambda x: x.exp())
sigmoid = _either(scalar.sigmoid, lambda x: x.sigmoid())
maximum = _either(scalar.maximum, lambda a, b: a.maximum(b))
minimum = _either(scalar.minimum, lambda a, b: a.minimum(b))
at_most = _either(scalar.at_most, lambda x, bound: x.clamp(max=bound))
where = _either(scalar.where, arithmetic.where)


def _in_compute_dtype(formula: Callable[..., Value], grad: Scalar, *others: Scalar) -> Scalar:
    compute = dtypes.compute_dtype(grad.dtype)
    return formula(*(value.to(compute) for value in (grad, *others))).to(grad.dtype)


def in_one_pass(formula: Callable[..., Value]) -> Callable[..., Tensor]:
    """A pointwise op's derivative, from a formula of `grad`, tensors and numbers."""

    @functools.wraps(formula)
    def derivative(*values: Any) -> Tensor:
        if is_grad_enabled():
            return formula(*values)
        return mapped("backward", _in_compute_dtype, *values, settings=(formula,))

    return derivative
