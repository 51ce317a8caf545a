"""Reductions that measure spread, and others beyond the basic ones: variances, sums that skip NaN, and `logsumexp`."""

from __future__ import annotations

from typing import Any

from numtorch import dtypes
from numtorch.aten.define import Op, composite, primitive, widened
from numtorch.aten.define.reduction import (
    REDUCTION,
    reduced_count,
    reduced_dims,
    reduction,
    run_plan,
    spread,
    unreduced,
)
from numtorch.aten.pointwise.arithmetic import conj, where
from numtorch.aten.reductions.basic import accumulation, amax, mean, sum, total_dtype
from numtorch.aten.reductions.scaling import over_length
from numtorch.core import Dims, Out, Reduction, Shape, Spec, Tensor, TensorIterator, planned, shapes
from numtorch.core.warning import warn
from numtorch.dtypes import Category, DType, Number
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


@planned
def _freedom(input: Spec, dim: Shape | None, correction: Any) -> float:
    """The degrees of freedom."""
    return max(reduced_count(input, dim) - (1.0 if correction is None else float(correction)), 0.0)


def _spread(input: Tensor, dim: Shape | None, keepdim: bool, correction: Any, is_root: bool) -> Tensor:
    """Two passes: the mean, then the squared distances from it."""
    spec, freedom = input._spec, _freedom(input._spec, dim, correction)
    centre = mean(input, dim, True, dtype=spec.accumulator(spec.dtype))
    return run_plan(_plan_spread(spec, dim, keepdim, centre._spec, is_root), input._ptr, centre._ptr, freedom)


def _centred(input: Tensor, dim: Shape | None) -> Tensor:
    return input - mean(input, dim, True, dtype=dtypes.compute_dtype(input.dtype))


def _variance_gradient(grad: Tensor, input: Tensor, dim: Shape | None, correction: Any) -> Tensor:
    return (
        2 * unreduced(widened(grad), input._spec, dim) / _freedom(input._spec, dim, correction) * _centred(input, dim)
    )


@primitive(_variance_gradient, name="var.correction", **REDUCTION)
def _var(input: Tensor, dim: Dims | None = None, *, correction: Number | None = None, keepdim: bool = False) -> Tensor:
    return _spread(input, dim, keepdim, correction, False)


def _deviation_gradient(grad: Tensor, input: Tensor, result: Tensor, dim: Shape | None, correction: Any) -> Tensor:
    if input.dtype in dtypes.HALVES:  # whose result may have few digits, or none
        grad, result = grad.float(), _std(input.float(), dim, correction=correction)
    share = unreduced(grad, input._spec, dim) / _freedom(input._spec, dim, correction)
    return over_length(_centred(input, dim), unreduced(result, input._spec, dim), share)


@primitive(_deviation_gradient, name="std.correction", **REDUCTION)
def _std(input: Tensor, dim: Dims | None = None, *, correction: Number | None = None, keepdim: bool = False) -> Tensor:
    return _spread(input, dim, keepdim, correction, True)


@primitive(name="_root_mean_square", **REDUCTION)
def root_mean_square(input: Tensor, dim: Dims) -> Tensor:
    """The root of the mean square over `dim`, which is kept."""
    spec = input._spec
    return run_plan(_plan_spread(spec, dim, True, None, True), input._ptr, float(reduced_count(spec, dim)))


def _define_spread(name: str, op: Op, doc: str) -> None:
    """`name`, and `name_mean`. A bool in the place of `dim` is `unbiased`."""

    def alone(
        input: Tensor,
        dim: Any = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Tensor:
        if input.dtype._category < Category.FLOATING:
            raise RuntimeError(f"{name}(): expected a floating point or complex dtype, got {input.dtype}")
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        if unbiased is not None and correction is not None:
            raise TypeError(f"{name}(): give 'unbiased' or 'correction', not both")
        dims = None if dim is None else shapes.as_ints(dim if isinstance(dim, list | tuple) else [dim])
        correction = int(unbiased is not False) if correction is None else correction
        if (freedom := reduced_count(input._spec, reduced_dims(name, input.ndim, dims)) - correction) <= 0:
            warn(
                f"{name}(): the number of degrees of freedom is <= 0 ({freedom:g}), so the result is not finite",
                stacklevel=3,
            )
        return op(input, dims, correction=correction, keepdim=keepdim)

    def with_mean(
        input: Tensor,
        dim: Any = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> tuple[Tensor, Tensor]:
        spread = alone(input, dim, unbiased, keepdim, correction=correction)
        return spread, mean(input, None if isinstance(dim, bool) else dim, keepdim)

    alone.__doc__, with_mean.__doc__ = doc, f"`{name}` and `mean`."
    older = "default(self, unbiased: bool = True); dim(self, dim: Dims | None, unbiased: bool = True, keepdim)"
    composite(name=name, out=True, overloads=older, **REDUCTION)(alone)
    overloads = f"{older}; correction(self, dim, *, correction, keepdim)"
    composite(name=f"{name}_mean", method=False, node=True, overloads=overloads, **REDUCTION)(with_mean)


_define_spread(
    "var", _var, "The sum of squared distances from the mean, over the count less `correction`, which is 1 by default."
)
_define_spread("std", _std, "The square root of `var`. Where it is zero, so is its gradient.")


@reduction(lambda grad, input, dim: where(input.isnan(), 0, spread(grad, input._spec, dim)), out=Out.SETS_DTYPE)
def nansum(input: Spec, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Reduction:
    """`sum`, with NaN taken as zero."""
    if input.dtype.is_complex:
        raise RuntimeError(f"nansum() is not implemented for {input.dtype}")
    dtype, compute = total_dtype(input, dtype), dtypes.compute_dtype(input.dtype)
    plain = accumulation(0, Scalar.__add__, dtype, input.accumulator(dtype))
    return plain._replace(term=lambda x: plain.term(scalar.where(scalar.isnan(x.to(compute)), 0, x.to(compute))))


@composite(out=Out.SETS_DTYPE, **REDUCTION)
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


@primitive(_logsumexp_gradient, out=True, **REDUCTION)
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
