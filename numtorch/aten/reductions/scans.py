"""Running sums, products and extremes. They accumulate as reductions do."""

from __future__ import annotations

import math
from collections.abc import Callable

from numtorch import dtypes
from numtorch.aten.define import batching, composite, primitive, widened
from numtorch.aten.define.mapping import mapped, positions_along
from numtorch.aten.memory.copying import copied
from numtorch.aten.pointwise.arithmetic import conj, where
from numtorch.aten.pointwise.flags import is_surely_clear
from numtorch.aten.pointwise.logarithms import logaddexp_scalar
from numtorch.aten.reductions.basic import accumulation, total_dtype
from numtorch.autograd import tangents
from numtorch.core import Out, Spec, Tensor, TensorIterator, allocate, planned, wrap_dim
from numtorch.dtypes import Category, DType
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Launch, do_nothing

_MONOIDS: dict[str, tuple[float, Callable[[Scalar, Scalar], Scalar]]] = {
    "cumsum": (0, Scalar.__add__),
    "cumprod": (1, Scalar.__mul__),
    "logcumsumexp": (-math.inf, logaddexp_scalar),
    "cummax": (-math.inf, scalar.maximum),
    "cummin": (math.inf, scalar.minimum),
}


@planned
def _plan_scan(op: str, input: Spec, dim: int, dtype: DType | None, accumulator: DType | None) -> tuple[Spec, Launch]:
    dim, result = wrap_dim(op, dim, input.ndim), input.reshaped(input.shape, total_dtype(input, dtype))
    identity, combine = _MONOIDS[op]
    if result.dtype is dtypes.bool and math.isfinite(identity):
        raise NotImplementedError(f"{op}() is not implemented for {result.dtype}")
    if not result.numel:
        return result, do_nothing
    accumulator = accumulator or input.accumulator(result.dtype)
    if math.isinf(identity) and accumulator._category is dtypes.Category.INTEGER:
        identity = dtypes.integer_range(accumulator)[identity > 0]
    reduction = accumulation(identity, combine, result.dtype, accumulator)
    fold, shape = TensorIterator(op, input).trace_fold(reduction), input.shape or (1,)
    sizes = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
    return result, result.templates.plan_scan(fold, input.dtype, *sizes)


def scan(op: str, input: Tensor, dim: int, dtype: DType | None, accumulator: DType | None = None) -> Tensor:
    """The running values of one of `_MONOIDS`, unseen by autograd."""
    spec, launch = _plan_scan(op, input._spec, dim, dtype, accumulator)
    if not input._spec.is_contiguous:
        input = copied(input, input._spec.reshaped(spec.shape))
    result = allocate(spec)
    launch(result._ptr, input._ptr)
    return result


def _sums_from_end(values: Tensor, dim: int) -> Tensor:
    return cumsum(values.flip(dim), dim).flip(dim)


@primitive(
    lambda grad, dim: _sums_from_end(grad, dim),
    is_flat=True,
    out=Out.SETS_DTYPE,
    jvp=tangents.linear,
    batching=batching.along_dim,
)
def cumsum(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The sum of the elements up to each one along `dim`. Integers and bools give int64."""
    return scan("cumsum", input, dim, dtype)


def _cumprod_gradient(grad: Tensor, input: Tensor, dim: int) -> Tensor:
    """The products of the other elements, without dividing by a zero. Exact up to the second derivative.

    Only the first two zeros matter: the products from a third on have no first or second derivative.
    """
    if grad.dtype in dtypes.HALVES:
        grad = grad.to(grad._spec.accumulator(grad.dtype))
    input = conj(input.to(grad.dtype))
    is_zero = input == 0
    if is_surely_clear(is_zero):
        return _sums_from_end(grad * cumprod(input, dim), dim) / input
    zeros, nonzero = cumsum(is_zero, dim), where(is_zero, 1, input)
    is_first, is_second = is_zero & (zeros == 1), is_zero & (zeros == 2)
    first, second = (where(mask, input, 0).sum(dim, True) for mask in (is_first, is_second))
    terms = grad * cumprod(nonzero, dim)
    past_none, past_one, past_two = (_sums_from_end(where(zeros == n, terms, 0), dim) for n in range(3))
    finite_one, finite_two = (where(x.isfinite(), x, 0) for x in (past_one, past_two))  # a zero wins over an overflow
    at_zeros = where(is_first, past_one + second * finite_two, where(is_second, first * finite_two, 0))
    return where(is_zero, at_zeros, (past_none + first * finite_one) / nonzero)


@primitive(_cumprod_gradient, is_flat=True, out=Out.SETS_DTYPE, batching=batching.along_dim)
def cumprod(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The product of the elements up to each one along `dim`. Integers and bools give int64."""
    return scan("cumprod", input, dim, dtype)


def _check_in_place(op: str, input: Tensor, dtype: DType | None) -> DType:
    if dtype not in (None, input.dtype):
        raise RuntimeError(f"{op}(): dtype={dtype} is not that of the tensor, {input.dtype}")
    return input.dtype


@composite()
def cumsum_(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """`cumsum`, in place."""
    return input.copy_(cumsum(input, dim, dtype=_check_in_place("cumsum_", input, dtype)))


@composite()
def cumprod_(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """`cumprod`, in place."""
    return input.copy_(cumprod(input.clone(), dim, dtype=_check_in_place("cumprod_", input, dtype)))


def _place_if_reached(value: Scalar, extreme: Scalar, place: Scalar) -> Scalar:
    value, extreme = (each.to(dtypes.compute_dtype(value.dtype)) for each in (value, extreme))
    return scalar.where((value == extreme) | scalar.isnan(value), place, 0)


def _running_extreme(op: str, input: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The index is itself a running maximum, of the places where the extreme is reached."""
    if input.is_complex():
        raise NotImplementedError(f"{op}() is not implemented for {input.dtype}")
    dim, values = wrap_dim(op, dim, input.ndim), scan(op, input, dim, input.dtype)
    places = mapped(op, _place_if_reached, input, values, positions_along(input, dim))
    return values, scan("cummax", places, dim, None)


def _to_extremes(grad: Tensor, extras: list[Tensor], dim: int) -> Tensor:
    return grad.new_zeros(grad.shape).scatter_add_(dim, extras[0], grad)


@primitive(_to_extremes, is_flat=True, out=Out.EXACT, fields="values indices", batching=batching.along_dim)
def cummax(input: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The greatest element up to each one along `dim`, and where it last stood. NaN counts as greatest."""
    return _running_extreme("cummax", input, dim)


@primitive(_to_extremes, is_flat=True, out=Out.EXACT, fields="values indices", batching=batching.along_dim)
def cummin(input: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The least element up to each one along `dim`, and where it last stood. NaN counts as least."""
    return _running_extreme("cummin", input, dim)


def _logcumsumexp_gradient(grad: Tensor, input: Tensor, result: Tensor, dim: int) -> Tensor:
    """The sum from the end of grad / exp(result), times exp(input). In logarithms, so each sign goes by itself."""
    wide = dtypes.compute_dtype(input.dtype)
    if wide is not input.dtype:  # the exponential would magnify the result's rounding
        result = logcumsumexp(widened(input), dim)
    grad, input = conj(grad.to(wide)), input.to(wide)

    def share(weights: Tensor, counts: Tensor) -> Tensor:
        logarithms = where(counts, where(counts, weights, 1).log() - result, dtypes.finfo(wide.to_real()).min)
        return (logcumsumexp(logarithms.flip(dim), dim).flip(dim) + input).exp()

    if wide.is_complex:
        return conj(share(grad, grad != 0))
    return share(grad, ~(grad <= 0)) - share(-grad, grad < 0)


@primitive(_logcumsumexp_gradient, is_flat=True, out=Out.EXACT, batching=batching.along_dim)
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """log(cumsum(exp(input))), without overflow."""
    if input.dtype._category < Category.FLOATING:
        raise NotImplementedError(f"logcumsumexp() is not implemented for {input.dtype}")
    return scan("logcumsumexp", input, dim, None)
