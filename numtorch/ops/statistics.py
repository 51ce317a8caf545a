"""Reductions that measure spread and size: variances, norms and `logsumexp`."""

from __future__ import annotations

import math
import warnings
from typing import Any

from numtorch import dtypes
from numtorch.core import shapes
from numtorch.core.iterator import Reduction, TensorIterator
from numtorch.core.schema import Dims
from numtorch.core.shapes import Shape
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor
from numtorch.dtypes import Category, DType
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar, constant
from numtorch.kernels.space import Launch
from numtorch.ops.arithmetic import conj, where
from numtorch.ops.define import composite, primitive
from numtorch.ops.linalg.norms import linalg_matrix_norm
from numtorch.ops.reductions import (
    accumulation,
    amax,
    amin,
    mean,
    plan_mean,
    reduced_count,
    reduced_dims,
    run_plan,
    spread,
    sum,
    total_dtype,
    unreduced,
)


def _squared_magnitude(x: Scalar) -> Scalar:
    return x.real * x.real + x.imag * x.imag if x.dtype.is_complex else x * x


@planned
def _plan_variance(input: Spec, dim: Shape | None, keepdim: bool) -> tuple[tuple[Spec, Launch], tuple[Spec, Launch]]:
    """Two passes: the mean, then the squared distances from it."""
    if input.dtype._category < Category.FLOATING:
        raise RuntimeError(f"var(): expected a floating point or complex dtype, got {input.dtype}")
    wide, dims = input.accumulator(input.dtype), reduced_dims("var", input.ndim, dim)
    centre = plan_mean(input, dim, True, wide)[0]
    reduction = Reduction(
        lambda: constant(0, wide.to_real()),
        lambda x, mean: _squared_magnitude(x.to(wide) - mean),
        Scalar.__add__,
        lambda total, freedom: (total / freedom.to(total.dtype)).to(input.dtype.to_real()),
    )
    return centre, TensorIterator("var", input, centre[0], float).plan_reduce(reduction, dims, keepdim)


def _variance_gradient(grad: Tensor, input: Tensor, dim: Shape | None, freedom: float) -> Tensor:
    return 2 * unreduced(grad, input._spec, dim) / freedom * (input - mean(input, dim, True))


@primitive(_variance_gradient, is_flat=True)
def _var(input: Tensor, dim: Dims | None, keepdim: bool, freedom: float) -> Tensor:
    centre_plan, plan = _plan_variance(input._spec, dim, keepdim)
    centre = run_plan(centre_plan, input._ptr, reduced_count(input._spec, dim))
    return run_plan(plan, input._ptr, centre._ptr, freedom)


@composite(out=True)
def var(
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The sum of squared distances from the mean, over the count less `correction`, which is 1 by default."""
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if unbiased is not None and correction is not None:
        raise TypeError("var(): give 'unbiased' or 'correction', not both")
    dims = None if dim is None else shapes.as_ints(dim if isinstance(dim, list | tuple) else [dim])
    correction = float(unbiased is not False) if correction is None else correction
    freedom = reduced_count(input._spec, reduced_dims("var", input.ndim, dims)) - correction
    if freedom <= 0:
        warnings.warn(f"var(): the degrees of freedom are {freedom:g}, so the result is not finite", stacklevel=3)
    return _var(input, dims, keepdim, max(freedom, 0))


@composite(out=True)
def std(
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The square root of `var`. Where it is zero, so is its gradient."""
    return _std(var(input, dim, unbiased, keepdim, correction=correction))


def _mean_beside(input: Tensor, dim: Any, keepdim: bool) -> Tensor:
    """`dim` is as `var` takes it."""
    return mean(input, None if isinstance(dim, bool) else dim, keepdim)


@composite(method=False)
def var_mean(
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`var` and `mean`."""
    return var(input, dim, unbiased, keepdim, correction=correction), _mean_beside(input, dim, keepdim)


@composite(method=False)
def std_mean(
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`std` and `mean`."""
    return std(input, dim, unbiased, keepdim, correction=correction), _mean_beside(input, dim, keepdim)


@primitive(lambda grad, result: grad / where(result == 0, math.inf, 2 * result))
def _std(variance: Tensor) -> Tensor:
    return variance.sqrt()


@planned
def _plan_euclidean(input: Spec, dim: Shape | None, keepdim: bool) -> tuple[Spec, Launch]:
    wide = input.accumulator(input.dtype)
    reduction = Reduction(
        lambda: constant(0, wide.to_real()),
        lambda x: _squared_magnitude(x.to(wide)),
        Scalar.__add__,
        lambda total: scalar.sqrt(total).to(input.dtype.to_real()),
    )
    return TensorIterator("norm", input).plan_reduce(reduction, reduced_dims("norm", input.ndim, dim), keepdim)


def _euclidean_gradient(grad: Tensor, input: Tensor, result: Tensor, dim: Shape | None) -> Tensor:
    return input * unreduced(grad / where(result == 0, math.inf, result), input._spec, dim)


@primitive(_euclidean_gradient, node="LinalgVectorNormBackward0", is_flat=True)
def _euclidean_norm(input: Tensor, dim: Dims | None, keepdim: bool) -> Tensor:
    return run_plan(_plan_euclidean(input._spec, dim, keepdim), input._ptr)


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
    input = input.to(dtype) if dtype else input
    if p is None or p in ("fro", 2):
        return _euclidean_norm(input, dim, keepdim)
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
    if input.dtype in dtypes.HALVES:  # whose powers overflow long before their norm does
        return norm(input.float(), p, dim, keepdim).to(input.dtype)
    # Zeros are kept out of both powers, whose slopes there may be infinite.
    powers = where(input == 0, 0 if p > 0 else math.inf, where(input == 0, 1, input.abs()) ** p)
    total = sum(powers, dim, keepdim)
    return where(total == 0, 0 if p > 0 else math.inf, where(total == 0, 1, total) ** (1 / p))


@composite()
def dist(input: Tensor, other: Tensor, p: float = 2.0) -> Tensor:
    """The p-norm of input - other."""
    return norm(input - other, p)


def _shrinkage(op: str, input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    if p <= 0 or maxnorm < 0:
        raise RuntimeError(f"{op}(): expected p > 0 and maxnorm >= 0, got {p} and {maxnorm}")
    if input.ndim < 2:
        raise RuntimeError(f"{op}(): expected at least 2 dimensions, got shape {list(input.shape)}")
    dim = shapes.wrap_dim(op, dim, input.ndim)
    norms = norm(input, p, [d for d in range(input.ndim) if d != dim], True, dtype=dtypes.compute_dtype(input.dtype))
    return where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)


@composite(out=True)
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Scale down each slice along `dim` whose p-norm exceeds `maxnorm`."""
    return (input * _shrinkage("renorm", input, p, dim, maxnorm)).to(input.dtype).contiguous()


@composite()
def renorm_(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """`renorm`, in place."""
    return input.mul_(_shrinkage("renorm_", input.clone() if input.requires_grad else input, p, dim, maxnorm))


@planned
def _plan_nansum(input: Spec, dim: Shape | None, keepdim: bool, dtype: DType | None) -> tuple[Spec, Launch]:
    if input.dtype.is_complex:
        raise RuntimeError(f"nansum() is not implemented for {input.dtype}")
    dtype, compute = total_dtype(input, dtype), dtypes.compute_dtype(input.dtype)
    plain = accumulation(0, Scalar.__add__, dtype, input.accumulator(dtype))
    reduction = plain._replace(term=lambda x: plain.term(scalar.where(scalar.isnan(x.to(compute)), 0, x.to(compute))))
    return TensorIterator("nansum", input).plan_reduce(reduction, reduced_dims("nansum", input.ndim, dim), keepdim)


@primitive(
    lambda grad, input, dim: where(input.isnan(), 0, spread(grad, input._spec, dim)),
    is_flat=True,
    out=True,
    accumulates=True,
)
def nansum(input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """`sum`, with NaN taken as zero."""
    return run_plan(_plan_nansum(input._spec, dim, keepdim, dtype), input._ptr)


@composite(out=True, accumulates=True)
def nanmean(input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The mean of the elements that are not NaN."""
    result = dtype or input.dtype
    if min(input.dtype._category, result._category) < Category.FLOATING:
        raise RuntimeError(f"nanmean(): expected floating point dtypes, got {input.dtype} and dtype={dtype}")
    total = nansum(input, dim, keepdim, dtype=dtypes.compute_dtype(result))
    return (total / sum(input == input, dim, keepdim)).to(result)


def _logsumexp_gradient(grad: Tensor, input: Tensor, result: Tensor, dim: Shape) -> Tensor:
    return unreduced(grad, input._spec, dim) * conj((input - unreduced(result, input._spec, dim)).exp())


@primitive(_logsumexp_gradient, out=True)
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """log(sum(exp(input))), without overflow."""
    if input.dtype._category < Category.FLOATING:
        input = input.to(dtypes.get_default_dtype())
    if not input.numel():
        return sum(input.exp(), dim, keepdim).log()
    shift = amax(input.real, dim, True)
    shift = where(shift.isinf(), 0, shift)
    total = sum((input - shift).exp(), dim, keepdim).log()
    return total + shift.reshape(total.shape)
