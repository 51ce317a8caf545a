"""Norms of vectors. They are right wherever the result is in range, whether or not the powers are."""

from __future__ import annotations

import math

from numtorch import dtypes
from numtorch.aten.define import FUNCTIONAL, primitive, widened
from numtorch.aten.define.reduction import REDUCTION, reduced_count, reduced_dims, run_plan, unreduced
from numtorch.aten.pointwise.arithmetic import where
from numtorch.aten.reductions.basic import amax, amin, shared_among_ties
from numtorch.aten.reductions.scaling import over_length
from numtorch.core import Dims, DType, Number, Out, Reduction, Shape, Spec, Tensor, TensorIterator, planned
from numtorch.kernels.scalar.scaling import sum_of_squares
from numtorch.kernels.space import Launch


@planned
def _plan_euclidean(input: Spec, dim: Shape | None, keepdim: bool, dtype: DType) -> tuple[Spec, Launch]:
    squares = sum_of_squares(input.dtype, input.accumulator(input.dtype))
    reduction = Reduction(
        squares.start, squares.term, squares.combine, lambda total: squares.root_mean(total, 1).to(dtype.to_real())
    )
    return TensorIterator("norm", input).plan_reduce(reduction, reduced_dims("norm", input.ndim, dim), keepdim)


def _power_norm(magnitudes: Tensor, p: float, dim: Shape | None, keepdim: bool) -> Tensor:
    """The p-norm, in units of the magnitude that counts most. Powers between 0 and 1 stay in range as they are."""
    if 0 < p < 1 or not magnitudes.numel():
        return (magnitudes**p).sum(dim, keepdim) ** (1 / p)
    peak = (amax if p > 0 else amin)(magnitudes, dim, True)
    peak = where((peak > 0) & (peak < math.inf), peak, 1)
    total = ((magnitudes / peak) ** p).sum(dim, keepdim)
    return total ** (1 / p) * peak.view(total.shape)


def _norm_gradient(
    grad: Tensor, input: Tensor, result: Tensor, ord: float, dim: Shape | None, dtype: DType | None
) -> Tensor:
    input = input.to(dtype) if dtype and ord != 2 else input
    if math.isinf(ord):
        return shared_among_ties(grad, input.abs(), result, dim) * input.sgn()
    grad = unreduced(grad, input._spec, dim)
    if ord in (0, 1):
        return grad * input.sgn() if ord else input.new_zeros(input.shape)
    if result._spec.dtype in dtypes.HALVES:  # which may have overflowed
        result = linalg_vector_norm(input, ord, dim, dtype=dtypes.float32)
    length = unreduced(result, input._spec, dim)
    if ord == 2:
        return over_length(input, length, grad)
    is_flat = (input == 0) | (length == 0)  # zeros are kept out of the power, whose slope there may be infinite
    ratios = where(is_flat, 1, widened(input).abs()) / where(length == 0, 1, length)
    return where(is_flat, 0, ratios ** (ord - 1) * grad) * input.sgn()


@planned
def norm_dtype(op: str, input: Spec, dtype: DType | None) -> DType:
    """The dtype that the input is first converted to."""
    if not input.is_differentiable:
        raise RuntimeError(f"{op}(): expected a floating point or complex dtype, got {input.dtype}")
    if dtype and (dtype.is_complex != input.dtype.is_complex or dtypes.promote_types(input.dtype, dtype) is not dtype):
        raise RuntimeError(f"{op}(): dtype={dtype} must be of the same kind as {input.dtype}, and no narrower")
    return dtype or input.dtype


@primitive(_norm_gradient, out=Out.EXACT, **REDUCTION, **FUNCTIONAL)
def linalg_vector_norm(
    input: Tensor, ord: Number = 2, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """sum(abs(input) ** ord) ** (1 / ord) over `dim`, or over everything. Order 0 counts what is not zero."""
    wanted = norm_dtype("linalg.vector_norm", input._spec, dtype)
    if dtype and not (dtype is dtypes.float32 and ord == 2):  # that kernel widens halves as it reads them
        input = input.to(dtype)
    if ord == 2:
        return run_plan(_plan_euclidean(input._spec, dim, keepdim, wanted), input._ptr)
    if isinstance(ord, complex):
        raise RuntimeError(f"norm(): expected a real order, got {ord}")
    if (ord < 0 or ord == math.inf) and not reduced_count(input._spec, reduced_dims("norm", input.ndim, dim)):
        raise RuntimeError(f"norm(): p={ord} has no value over no elements, in shape {list(input.shape)}")
    if math.isinf(ord):
        return (amax if ord > 0 else amin)(input.abs(), dim, keepdim)
    if ord in (0, 1):
        return (input.abs() if ord else input.abs().sign()).sum(dim, keepdim)
    return _power_norm(widened(input).abs(), ord, dim, keepdim).to(wanted.to_real())
