"""Norms of vectors. They are right wherever the result is in range, whether or not the powers are."""

from __future__ import annotations

import math

from numtorch import dtypes
from numtorch.aten.define.decorators import composite, primitive
from numtorch.aten.define.tuned import widened
from numtorch.aten.linalg.norms import linalg_matrix_norm
from numtorch.aten.pointwise.arithmetic import where
from numtorch.aten.reductions.basic import (
    amax,
    amin,
    reduced_count,
    reduced_dims,
    run_plan,
    sum,
    unreduced,
)
from numtorch.aten.reductions.scaling import over_length, units_of
from numtorch.core import shapes
from numtorch.core.iterator import Reduction, TensorIterator
from numtorch.core.schema import Dims
from numtorch.core.shapes import Shape
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor
from numtorch.dtypes import Category, DType
from numtorch.kernels.scalar.scaling import sum_of_squares
from numtorch.kernels.space import Launch


@planned
def _plan_euclidean(input: Spec, dim: Shape | None, keepdim: bool, dtype: DType) -> tuple[Spec, Launch]:
    squares = sum_of_squares(input.dtype, input.accumulator(input.dtype))
    reduction = Reduction(
        squares.start, squares.term, squares.combine, lambda total: squares.root_mean(total, 1).to(dtype.to_real())
    )
    return TensorIterator("norm", input).plan_reduce(reduction, reduced_dims("norm", input.ndim, dim), keepdim)


def _euclidean_gradient(grad: Tensor, input: Tensor, result: Tensor, dim: Shape | None) -> Tensor:
    if result._spec.dtype in dtypes.HALVES:  # which may have overflowed
        result = _euclidean_norm(input, dim, True, dtypes.float32)
    return over_length(input, unreduced(result, input._spec, dim), unreduced(grad, input._spec, dim))


@primitive(_euclidean_gradient, node="LinalgVectorNormBackward0", is_flat=True)
def _euclidean_norm(input: Tensor, dim: Dims | None, keepdim: bool, dtype: DType) -> Tensor:
    return run_plan(_plan_euclidean(input._spec, dim, keepdim, dtype), input._ptr)


def _power_gradient(grad: Tensor, input: Tensor, result: Tensor, p: float, dim: Shape | None) -> Tensor:
    """Zeros are kept out of the power, whose slope there may be infinite."""
    length = unreduced(result, input._spec, dim)
    is_flat = (input == 0) | (length == 0)
    ratios = where(is_flat, 1, input) / where(length == 0, 1, length)
    return where(is_flat, 0, ratios ** (p - 1) * unreduced(grad, input._spec, dim))


@primitive(_power_gradient, node="LinalgVectorNormBackward0")
def _power_norm(input: Tensor, p: float, dim: Dims | None, keepdim: bool) -> Tensor:
    """Of magnitudes, in units of the one that counts most. Powers between 0 and 1 stay in range as they are."""
    if 0 < p < 1 or not input.numel():
        return sum(input**p, dim, keepdim) ** (1 / p)
    peak = (amax if p > 0 else amin)(input, dim, True)
    peak = where((peak > 0) & (peak < math.inf), peak, 1)
    total = sum((input / peak) ** p, dim, keepdim)
    return total ** (1 / p) * peak.view(total.shape)


def _matrix_dims(input: Tensor, dim: Shape | None) -> Shape:
    if dim is None and input.ndim != 2:
        raise RuntimeError(f"norm(): the nuclear norm needs a matrix, or two dims, got shape {list(input.shape)}")
    return dim or (0, 1)


@composite(out=True)
def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The vector p-norm over `dim`, or over everything. "fro" is the 2-norm, and "nuc" the nuclear norm."""
    if input.dtype._category < Category.FLOATING:
        raise RuntimeError(f"norm(): expected a floating point or complex dtype, got {input.dtype}")
    if dtype and dtypes.promote_types(input.dtype, dtype) is not dtype:
        raise RuntimeError(f"norm(): dtype={dtype} cannot hold the values of {input.dtype}")
    if dtype and not (dtype is dtypes.float32 and p in ("fro", 2)):  # that kernel widens halves as it reads them
        input = input.to(dtype)
    if p is None or p in ("fro", 2):
        return _euclidean_norm(input, dim, keepdim, dtype or input._spec.dtype)
    if p == "nuc":
        return linalg_matrix_norm(input, p, _matrix_dims(input, dim), keepdim)
    if isinstance(p, str):
        raise RuntimeError(f"norm(): p must be a number, 'fro' or 'nuc', got {p!r}")
    if (p < 0 or p == math.inf) and not reduced_count(input._spec, reduced_dims("norm", input.ndim, dim)):
        raise RuntimeError(f"norm(): p={p} has no value over no elements, in shape {list(input.shape)}")
    if math.isinf(p):
        return (amax if p > 0 else amin)(input.abs(), dim, keepdim)
    if p in (0, 1):
        return sum(input.abs() if p else input.abs().sign(), dim, keepdim)
    return _power_norm(widened(input).abs(), p, dim, keepdim).to(input.dtype.to_real())


@composite()
def dist(input: Tensor, other: Tensor, p: float = 2.0) -> Tensor:
    """The p-norm of input - other."""
    return norm(input - other, p)


def _shrunk(op: str, input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    if p <= 0 or maxnorm < 0:
        raise RuntimeError(f"{op}(): expected p > 0 and maxnorm >= 0, got {p} and {maxnorm}")
    if input.ndim < 2:
        raise RuntimeError(f"{op}(): expected at least 2 dimensions, got shape {list(input.shape)}")
    dim = shapes.wrap_dim(op, dim, input.ndim)
    others = [d for d in range(input.ndim) if d != dim]
    if input.dtype._category < Category.FLOATING:
        raise RuntimeError(f"{op}(): expected a floating point or complex dtype, got {input.dtype}")
    units = units_of(input, others).clamp(min=1)
    scaled = input / units
    norms = norm(scaled, p, others, True)
    return where(norms * units > maxnorm, scaled * (maxnorm / (norms + 1e-7 / units)), input)


@composite(out=True)
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Scale down each slice along `dim` whose p-norm exceeds `maxnorm`."""
    return _shrunk("renorm", input, p, dim, maxnorm).to(input.dtype).contiguous()


@composite()
def renorm_(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """`renorm`, in place."""
    return input.copy_(_shrunk("renorm_", input.clone() if input.requires_grad else input, p, dim, maxnorm))
