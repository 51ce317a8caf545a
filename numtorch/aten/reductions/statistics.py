"""Reductions that measure spread, and others beyond the basic ones: variances, sums that skip NaN, and `logsumexp`."""

from __future__ import annotations

import warnings
from typing import Any

from numtorch import dtypes
from numtorch.aten.define.decorators import composite, primitive
from numtorch.aten.define.tuned import widened
from numtorch.aten.pointwise.arithmetic import conj, where
from numtorch.aten.reductions.basic import (
    accumulation,
    amax,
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
from numtorch.aten.reductions.scaling import over_length
from numtorch.core import shapes
from numtorch.core.iterator import Reduction, TensorIterator
from numtorch.core.schema import Dims
from numtorch.core.shapes import Shape
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor
from numtorch.dtypes import Category, DType
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.scalar.scaling import sum_of_squares
from numtorch.kernels.space import Launch


@planned
def _plan_spread(
    input: Spec, dim: Shape | None, keepdim: bool, centre: Spec | None, is_root: bool
) -> tuple[Spec, Launch]:
    """The squared distances from the centres, or from zero, over a number."""
    wide = input.accumulator(input.dtype)
    squares, result = sum_of_squares(input.dtype, wide), input.dtype.to_real()
    reduction = Reduction(
        squares.start,
        (lambda x, mean: squares.term(x.to(wide) - mean)) if centre else squares.term,
        squares.combine,
        lambda total, freedom: (squares.root_mean if is_root else squares.mean)(total, freedom.to(squares.wide)).to(
            result
        ),
    )
    iterator = TensorIterator("var", input, *filter(None, [centre]), float)
    return iterator.plan_reduce(reduction, reduced_dims("var", input.ndim, dim), keepdim)


def _spread(input: Tensor, dim: Shape | None, keepdim: bool, freedom: float, is_root: bool) -> Tensor:
    """Two passes: the mean, then the squared distances from it."""
    spec = input._spec
    plan, count = plan_mean(spec, dim, True, spec.accumulator(spec.dtype))
    centre = run_plan(plan, input._ptr, count)
    return run_plan(_plan_spread(spec, dim, keepdim, centre._spec, is_root), input._ptr, centre._ptr, freedom)


def _centred(input: Tensor, dim: Shape | None) -> Tensor:
    return input - mean(input, dim, True, dtype=dtypes.compute_dtype(input.dtype))


def _variance_gradient(grad: Tensor, input: Tensor, dim: Shape | None, freedom: float) -> Tensor:
    return 2 * unreduced(widened(grad), input._spec, dim) / freedom * _centred(input, dim)


@primitive(_variance_gradient, is_flat=True)
def _var(input: Tensor, dim: Dims | None, keepdim: bool, freedom: float) -> Tensor:
    return _spread(input, dim, keepdim, freedom, False)


def _deviation_gradient(grad: Tensor, input: Tensor, result: Tensor, dim: Shape | None, freedom: float) -> Tensor:
    if input.dtype in dtypes.HALVES:  # whose result may have few digits, or none
        grad, result = grad.float(), _std(input.float(), dim, True, freedom)
    return over_length(
        _centred(input, dim), unreduced(result, input._spec, dim), unreduced(grad, input._spec, dim) / freedom
    )


@primitive(_deviation_gradient, is_flat=True)
def _std(input: Tensor, dim: Dims | None, keepdim: bool, freedom: float) -> Tensor:
    return _spread(input, dim, keepdim, freedom, True)


@primitive(
    lambda grad, input, result, dim: over_length(input, result, grad / reduced_count(input._spec, dim)),
    name="_root_mean_square",
)
def root_mean_square(input: Tensor, dim: Dims) -> Tensor:
    """Over dimensions that are kept."""
    spec = input._spec
    return run_plan(_plan_spread(spec, dim, True, None, True), input._ptr, float(reduced_count(spec, dim)))


def _dims_and_freedom(
    op: str, input: Tensor, dim: Any, unbiased: bool | None, correction: float | None
) -> tuple[Shape | None, float]:
    if input.dtype._category < Category.FLOATING:
        raise RuntimeError(f"{op}(): expected a floating point or complex dtype, got {input.dtype}")
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if unbiased is not None and correction is not None:
        raise TypeError(f"{op}(): give 'unbiased' or 'correction', not both")
    dims = None if dim is None else shapes.as_ints(dim if isinstance(dim, list | tuple) else [dim])
    correction = float(unbiased is not False) if correction is None else correction
    freedom = reduced_count(input._spec, reduced_dims(op, input.ndim, dims)) - correction
    if freedom <= 0:
        warnings.warn(f"{op}(): the degrees of freedom are {freedom:g}, so the result is not finite", stacklevel=4)
    return dims, max(freedom, 0)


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
    dims, freedom = _dims_and_freedom("var", input, dim, unbiased, correction)
    return _var(input, dims, keepdim, freedom)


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
    dims, freedom = _dims_and_freedom("std", input, dim, unbiased, correction)
    return _std(input, dims, keepdim, freedom)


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
    total = nansum(input, dim, keepdim, dtype=input._spec.accumulator(result))
    return (total / sum(input == input, dim, keepdim)).to(result)


def _logsumexp_gradient(grad: Tensor, input: Tensor, result: Tensor, dim: Shape) -> Tensor:
    if input.dtype in dtypes.HALVES:  # the exponential would magnify the result's rounding
        input = input.float()
        result = logsumexp(input, dim)
    return unreduced(grad, input._spec, dim) * conj((input - unreduced(result, input._spec, dim)).exp())


@primitive(_logsumexp_gradient, out=True)
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """log(sum(exp(input))), without overflow."""
    if input.dtype._category < Category.FLOATING:
        input = input.to(dtypes.get_default_dtype())
    if not input.numel():
        return sum(input.exp(), dim, keepdim).log()
    shift = widened(amax(input.real, dim, True))
    shift = where(shift.isinf(), 0, shift)
    total = sum((input - shift).exp(), dim, keepdim).log()
    return (total + shift.reshape(total.shape)).to(input.dtype)
