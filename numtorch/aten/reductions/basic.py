"""Reductions. Sums stay accurate at any length: the CPU's are in double precision, and a GPU's are trees."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from numtorch import dtypes
from numtorch.aten.define.decorators import composite, primitive
from numtorch.aten.define.return_types import named_results
from numtorch.aten.define.tuned import widened
from numtorch.aten.pointwise.arithmetic import conj, where
from numtorch.aten.pointwise.clamping import maximum, minimum
from numtorch.core import shapes
from numtorch.core.iterator import Positions, Reduction, TensorIterator
from numtorch.core.schema import Dims, Sizes
from numtorch.core.shapes import Shape
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.dtypes import Category, DType
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar, constant, make_complex
from numtorch.kernels.scalar.scaling import is_roomy
from numtorch.kernels.space import Launch


def reduced_dims(op: str, ndim: int, dim: Shape | None) -> Shape:
    """The dimensions to reduce, in order. None, or none at all, means all."""
    return tuple(sorted(d for d in shapes.wrap_dims(op, dim, ndim) if d < ndim)) if dim else tuple(range(ndim))


def reduced_count(spec: Spec, dim: Shape | None) -> int:
    return math.prod(spec.shape[d] for d in reduced_dims("", spec.ndim, dim))


@planned
def _kept_shape(spec: Spec, dim: Shape | None) -> Shape:
    dims = reduced_dims("", spec.ndim, dim)
    return tuple(1 if d in dims else size for d, size in enumerate(spec.shape))


def unreduced(tensor: Tensor, input_spec: Spec, dim: Shape | None) -> Tensor:
    """A reduction's result, or its gradient, with the reduced dimensions back in place at size 1."""
    return tensor.reshape(_kept_shape(input_spec, dim))


def spread(grad: Tensor, input_spec: Spec, dim: Shape | None) -> Tensor:
    return unreduced(grad, input_spec, dim).expand(input_spec.shape)


def run_plan(plan: tuple[Spec, Launch], *inputs: Any) -> Tensor:
    result = allocate(plan[0])
    plan[1](result._ptr, *inputs)
    return result


def accumulation(identity: float, combine: Callable[..., Scalar], dtype: DType, wide: DType) -> Reduction:
    """Inputs are converted to `dtype` first, as PyTorch's `dtype=` does, and then accumulated in `wide`."""
    return Reduction(
        lambda: constant(identity, wide), lambda x: x.to(dtype).to(wide), combine, lambda total: total.to(dtype)
    )


def total_dtype(input: Spec, dtype: DType | None) -> DType:
    return dtype or (input.dtype if input.dtype._category >= Category.FLOATING else dtypes.int64)


@planned
def _plan_sum(input: Spec, dim: Shape | None, keepdim: bool, dtype: DType | None) -> tuple[Spec, Launch]:
    dtype = total_dtype(input, dtype)
    reduction = accumulation(0, Scalar.__add__, dtype, input.accumulator(dtype))
    return TensorIterator("sum", input).plan_reduce(reduction, reduced_dims("sum", input.ndim, dim), keepdim)


@primitive(spread, is_flat=True, out=True, accumulates=True)
def sum(input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The sum over `dim`, or over everything. Integers and bools give int64."""
    spec, launch = _plan_sum(input._spec, dim, keepdim, dtype)
    result = allocate(spec)
    launch(result._ptr, input._ptr)
    return result


@composite(function=False)
def sum_to_size(input: Tensor, size: Sizes) -> Tensor:
    """Sum over the dimensions along which `size` would broadcast to this tensor's shape."""
    shape = input._spec.shape
    if not shapes.expands_to(size, shape):
        raise RuntimeError(f"sum_to_size(): size {list(size)} does not expand to shape {list(shape)}")
    extra = len(shape) - len(size)
    inner = [dim for dim, wanted in enumerate(size, extra) if wanted != shape[dim]]
    if not inner:
        return sum(input, range(extra)) if extra or not size else input
    total = sum(input, (*range(extra), *inner), True)
    return total.view(size) if extra else total


def _averaging(given: DType, result: DType, wide: DType) -> Reduction:
    """If the sum may overflow, a second one of shrunken terms runs beside it, as the imaginary part."""
    plain, shrink = accumulation(0, Scalar.__add__, result, wide), 2.0**-40
    if wide.is_complex or is_roomy(given, wide) or is_roomy(result, wide):
        return plain._replace(finish=lambda total, count: (total / count.to(wide)).to(result))

    def finish(total: Scalar, count: Scalar) -> Scalar:
        quotient, shrunken = (part / count.to(wide) for part in total.parts)
        return scalar.where(abs(quotient) < math.inf, quotient, shrunken / shrink).to(result)

    return Reduction(
        lambda: constant(0, wide.to_complex()),
        lambda x: make_complex(plain.term(x), plain.term(x) * shrink),
        Scalar.__add__,
        finish,
    )


@planned
def plan_mean(input: Spec, dim: Shape | None, keepdim: bool, dtype: DType | None) -> tuple[tuple[Spec, Launch], int]:
    result = dtype or input.dtype
    if result._category < Category.FLOATING:
        raise RuntimeError(f"mean(): expected a floating point or complex dtype, got {result}")
    reduction = _averaging(input.dtype, result, input.accumulator(result))
    dims = reduced_dims("mean", input.ndim, dim)
    return TensorIterator("mean", input, int).plan_reduce(reduction, dims, keepdim), reduced_count(input, dims)


@primitive(
    lambda grad, input_spec, dim: spread(grad / reduced_count(input_spec, dim), input_spec, dim),
    is_flat=True,
    out=True,
    accumulates=True,
)
def mean(input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The mean over `dim`, or over everything."""
    plan, count = plan_mean(input._spec, dim, keepdim, dtype)
    return run_plan(plan, input._ptr, count)


@planned
def _plan_prod(input: Spec, dim: Shape | None, keepdim: bool, dtype: DType | None) -> tuple[Spec, Launch]:
    dtype = total_dtype(input, dtype)
    reduction = accumulation(1, Scalar.__mul__, dtype, input.accumulator(dtype))
    return TensorIterator("prod", input).plan_reduce(reduction, reduced_dims("prod", input.ndim, dim), keepdim)


def _prod_gradient(grad: Tensor, input: Tensor, dim: Shape | None) -> Tensor:
    """The product of the other elements, without dividing by a zero. Exact up to the second derivative."""
    input = input.to(input._spec.accumulator(input.dtype))  # the whole product may be out of range where these are not
    is_zero = input == 0
    nonzero, zeroed = where(is_zero, 1, input), where(is_zero, input, 0)
    other_zeros = sum(is_zero, dim, True) - is_zero.long()
    zero_factor = where(other_zeros == 0, 1, where(other_zeros == 1, sum(zeroed, dim, True) - zeroed, 0))
    others = prod(nonzero, dim, True) / nonzero
    others = where((other_zeros > 0) & others.isinf(), 0, others)  # a zero wins over an overflow
    return unreduced(grad, input._spec, dim) * conj(others * zero_factor)


@primitive(_prod_gradient, is_flat=True, out=True, accumulates=True)
def prod(input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The product over `dim`, or over everything. Integers and bools give int64."""
    return run_plan(_plan_prod(input._spec, dim, keepdim, dtype), input._ptr)


@planned
def _plan_logical(op: str, input: Spec, dim: Shape | None, keepdim: bool) -> tuple[Spec, Launch]:
    result = dtypes.uint8 if input.dtype is dtypes.uint8 else dtypes.bool
    combine = operator.and_ if op == "all" else operator.or_
    reduction = Reduction(
        lambda: constant(op == "all", dtypes.bool), lambda x: x.to(dtypes.bool), combine, lambda x: x.to(result)
    )
    return TensorIterator(op, input).plan_reduce(
        reduction, () if dim == () else reduced_dims(op, input.ndim, dim), keepdim
    )


@primitive(is_flat=True, out=True)
def all(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    """Whether every element is non-zero."""
    return run_plan(_plan_logical("all", input._spec, dim, keepdim), input._ptr)


@primitive(is_flat=True, out=True)
def any(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    """Whether some element is non-zero."""
    return run_plan(_plan_logical("any", input._spec, dim, keepdim), input._ptr)


@composite()
def count_nonzero(input: Tensor, dim: Dims | None = None) -> Tensor:
    """How many elements are non-zero."""
    return sum(input != 0, dim)


@planned
def _plan_extreme(op: str, input: Spec, dim: Shape | None, keepdim: bool) -> tuple[Spec, Launch]:
    dims, greatest = reduced_dims(op, input.ndim, dim), op.endswith("max")
    if not reduced_count(input, dims):
        raise (IndexError if dim or op.startswith("arg") else RuntimeError)(
            f"{op}(): cannot reduce over no elements, in dimensions {list(dims)} of shape {list(input.shape)}"
        )
    compute = dtypes.compute_dtype(input.dtype)
    low, high = dtypes.integer_range(compute) if compute._category < Category.FLOATING else (-math.inf, math.inf)
    reduction = Reduction(
        lambda: constant(low if greatest else high, compute),
        lambda x: x.to(compute),
        scalar.maximum if greatest else scalar.minimum,
        lambda x: x.to(input.dtype),
    )
    return TensorIterator(op, input).plan_reduce(reduction, dims, keepdim)


def shared_among_ties(grad: Tensor, input: Tensor, result: Tensor, dim: Shape | None) -> Tensor:
    extreme = unreduced(result, input._spec, dim)
    ties = (input == extreme) | (input.isnan() & extreme.isnan())
    return (unreduced(widened(grad), input._spec, dim) / sum(ties, dim, True)).to(grad.dtype) * ties


@primitive(shared_among_ties, is_flat=True, out=True)
def amax(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    """The greatest value over `dim`, or over everything; NaN if there is one. Ties share the gradient."""
    return run_plan(_plan_extreme("amax", input._spec, dim, keepdim), input._ptr)


@primitive(shared_among_ties, is_flat=True, out=True)
def amin(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    """The least value over `dim`, or over everything; NaN if there is one. Ties share the gradient."""
    return run_plan(_plan_extreme("amin", input._spec, dim, keepdim), input._ptr)


@composite(out=True)
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """`amin` and `amax`."""
    return named_results("aminmax")(amin(input, dim, keepdim), amax(input, dim, keepdim))


@planned
def _plan_first_match(op: str, input: Spec, values: Spec, dim: Shape | None, keepdim: bool) -> tuple[Spec, Launch]:
    dims, compute = reduced_dims(op, input.ndim, dim), dtypes.compute_dtype(input.dtype)
    never = dtypes.integer_range(dtypes.int64)[1]

    def place_if_equal(x: Scalar, wanted: Scalar, place: Scalar) -> Scalar:
        return scalar.where((x.to(compute) == wanted.to(compute)) | scalar.isnan(x.to(compute)), place, never)

    strides = (
        shapes.contiguous_strides(input.shape) if dim is None else tuple(int(d in dims) for d in range(input.ndim))
    )
    iterator = TensorIterator(op, input, input.reshaped(_kept_shape(input, dim)), Positions(input.shape, strides))
    return iterator.plan_reduce(
        Reduction(lambda: constant(never, dtypes.int64), place_if_equal, scalar.minimum, lambda x: x), dims, keepdim
    )


def _locate_extreme(op: str, input: Tensor, dim: int | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    """Two vectorised passes: find the value, then the first place that has it."""
    if input.dtype is dtypes.bool and op.startswith("arg"):
        raise RuntimeError(f"{op}() is not implemented for {input.dtype}")
    dims = None if dim is None else (dim,)
    values = run_plan(_plan_extreme(op, input._spec, dims, keepdim), input._ptr)
    return values, run_plan(_plan_first_match(op, input._spec, values._spec, dims, keepdim), input._ptr, values._ptr)


@primitive(is_flat=True, out=True)
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Where the greatest value first stands along `dim`, or in the flattened tensor. NaN counts as greatest."""
    return _locate_extreme("argmax", input, dim, keepdim)[1]


@primitive(is_flat=True, out=True)
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Where the least value first stands along `dim`, or in the flattened tensor. NaN counts as least."""
    return _locate_extreme("argmin", input, dim, keepdim)[1]


def to_chosen(grad: Tensor, input_spec: Spec, extras: list[Tensor], dim: int) -> Tensor:
    indices, values = (unreduced(tensor, input_spec, (dim,)) for tensor in (extras[0], grad))
    return grad.new_zeros(input_spec.shape).scatter_(dim, indices, values)


@primitive(to_chosen, node="MaxBackward0", is_flat=True)
def _max_along(input: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return named_results("max")(*_locate_extreme("max", input, dim, keepdim))


@primitive(to_chosen, node="MinBackward0", is_flat=True)
def _min_along(input: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return named_results("min")(*_locate_extreme("min", input, dim, keepdim))


@primitive(lambda grad, input, result: shared_among_ties(grad, input, result, None), node="MaxBackward1", is_flat=True)
def _max_of_all(input: Tensor) -> Tensor:
    return run_plan(_plan_extreme("max", input._spec, None, False), input._ptr)


@primitive(lambda grad, input, result: shared_among_ties(grad, input, result, None), node="MinBackward1", is_flat=True)
def _min_of_all(input: Tensor) -> Tensor:
    return run_plan(_plan_extreme("min", input._spec, None, False), input._ptr)


def check_keepdim(op: str, dim: Any, keepdim: bool) -> None:
    if keepdim and (dim is None or isinstance(dim, Tensor)):
        raise TypeError(f"{op}(): keepdim=True needs a 'dim'")


@composite(out=True)
def max(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    """The greatest element; or (values, indices) along `dim`; or, given a second tensor, `maximum`."""
    check_keepdim("max", dim, keepdim)
    if other is not None or isinstance(dim, Tensor):
        return maximum(input, dim if other is None else other)
    return _max_of_all(input) if dim is None else _max_along(input, dim, keepdim)


@composite(out=True)
def min(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    """The least element; or (values, indices) along `dim`; or, given a second tensor, `minimum`."""
    check_keepdim("min", dim, keepdim)
    if other is not None or isinstance(dim, Tensor):
        return minimum(input, dim if other is None else other)
    return _min_of_all(input) if dim is None else _min_along(input, dim, keepdim)
