"""Reductions. Sums stay accurate at any length: the CPU's are in double precision, and a GPU's are trees."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import Op, composite, primitive, widened
from numtorch.aten.define.batching import batching_rule
from numtorch.aten.define.reduction import (
    REDUCTION,
    kept_shape,
    reduced_count,
    reduced_dims,
    reduction,
    run_plan,
    spread,
    unreduced,
)
from numtorch.aten.pointwise.arithmetic import conj, where
from numtorch.aten.pointwise.clamping import maximum, minimum
from numtorch.aten.pointwise.flags import is_surely_clear
from numtorch.autograd import tangents
from numtorch.core import Dims, Out, Positions, Reduction, Shape, Sizes, Spec, Tensor, TensorIterator, planned, shapes
from numtorch.core.batching import Call
from numtorch.dtypes import Category, DType
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar, constant, make_complex
from numtorch.kernels.scalar.scaling import is_roomy
from numtorch.kernels.space import Launch


def accumulation(identity: float, combine: Callable[..., Scalar], dtype: DType, wide: DType) -> Reduction:
    """Inputs are converted to `dtype` first, as PyTorch's `dtype=` does, and then accumulated in `wide`."""
    return Reduction(
        lambda: constant(identity, wide), lambda x: x.to(dtype).to(wide), combine, lambda total: total.to(dtype)
    )


def total_dtype(input: Spec, dtype: DType | None) -> DType:
    return dtype or (input.dtype if input.dtype._category >= Category.FLOATING else dtypes.int64)


def _all_or_some(name: str, overload: str, dim: str) -> Any:
    """ATen has one overload, and one node, for reducing everything, and another for a `dim`."""
    overloads = f"default(self, *, dtype); {overload}(self, dim: {dim}, ...)"
    return {"overloads": overloads, "node": lambda dim: dim is not None and f"{name}Backward1", "out": Out.SETS_DTYPE}


@reduction(spread, **_all_or_some("Sum", "dim_IntList", "Dims | None"), jvp=tangents.linear)
def sum(input: Spec, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Reduction:
    """The sum over `dim`, or over everything. Integers and bools give int64."""
    dtype = total_dtype(input, dtype)
    return accumulation(0, Scalar.__add__, dtype, input.accumulator(dtype))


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
    """A mean. If the sum may overflow, a second one of shrunken terms runs beside it, as the imaginary part."""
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


@reduction(
    lambda grad, input_spec, dim: spread(grad / reduced_count(input_spec, dim), input_spec, dim),
    **_all_or_some("Mean", "dim", "Dims | None"),
    jvp=tangents.linear,
)
def mean(input: Spec, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Reduction:
    """The mean over `dim`, or over everything."""
    result = dtype or input.dtype
    if result._category < Category.FLOATING:
        raise RuntimeError(f"mean(): expected a floating point or complex dtype, got {result}")
    return _averaging(input.dtype, result, input.accumulator(result))


def _prod_gradient(grad: Tensor, input: Tensor, dim: Shape | None) -> Tensor:
    """The product of the other elements, without dividing by a zero. Exact up to the second derivative."""
    input = input.to(input._spec.accumulator(input.dtype))  # the whole product may be out of range where these are not
    is_zero = input == 0
    if is_surely_clear(is_zero):
        return unreduced(grad, input._spec, dim) * conj(prod(input, dim, True) / input)
    nonzero, zeroed = where(is_zero, 1, input), where(is_zero, input, 0)
    other_zeros = sum(is_zero, dim, True) - is_zero.long()
    zero_factor = where(other_zeros == 0, 1, where(other_zeros == 1, sum(zeroed, dim, True) - zeroed, 0))
    others = prod(nonzero, dim, True) / nonzero
    others = where((other_zeros > 0) & others.isinf(), 0, others)  # a zero wins over an overflow
    return unreduced(grad, input._spec, dim) * conj(others * zero_factor)


@reduction(_prod_gradient, **_all_or_some("Prod", "dim_int", "int"))
def prod(input: Spec, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Reduction:
    """The product over `dim`, or over everything. Integers and bools give int64."""
    dtype = total_dtype(input, dtype)
    return accumulation(1, Scalar.__mul__, dtype, input.accumulator(dtype))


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


@primitive(is_flat=True, out=Out.EXACT, overloads="default(self); dim(self, dim: int, keepdim); dims", **REDUCTION)
def all(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    """Whether every element is non-zero."""
    return run_plan(_plan_logical("all", input._spec, dim, keepdim), input._ptr)


@primitive(is_flat=True, out=Out.EXACT, overloads="default(self); dim(self, dim: int, keepdim); dims", **REDUCTION)
def any(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    """Whether some element is non-zero."""
    return run_plan(_plan_logical("any", input._spec, dim, keepdim), input._ptr)


@composite(overloads="default; dim_IntList", **REDUCTION)
def count_nonzero(input: Tensor, dim: Dims | None = None) -> Tensor:
    """How many elements are non-zero."""
    return sum(input != 0, dim)


def _extreme(op: str, input: Spec, dim: Shape | None) -> Reduction:
    dims, greatest = reduced_dims(op, input.ndim, dim), op.endswith("max")
    if not reduced_count(input, dims):
        raise (IndexError if dim or op.startswith("arg") else RuntimeError)(
            f"{op}(): cannot reduce over no elements, in dimensions {list(dims)} of shape {list(input.shape)}"
        )
    compute = dtypes.compute_dtype(input.dtype)
    low, high = dtypes.integer_range(compute) if compute._category < Category.FLOATING else (-math.inf, math.inf)
    return Reduction(
        lambda: constant(low if greatest else high, compute),
        lambda x: x.to(compute),
        scalar.maximum if greatest else scalar.minimum,
        lambda x: x.to(input.dtype),
    )


@planned
def _plan_extreme(op: str, input: Spec, dim: Shape | None, keepdim: bool) -> tuple[Spec, Launch]:
    return TensorIterator(op, input).plan_reduce(_extreme(op, input, dim), reduced_dims(op, input.ndim, dim), keepdim)


def shared_among_ties(grad: Tensor, input: Tensor, result: Tensor, dim: Shape | None) -> Tensor:
    extreme = unreduced(result, input._spec, dim)
    ties = (input == extreme) | (input.isnan() & extreme.isnan())
    return (unreduced(widened(grad), input._spec, dim) / sum(ties, dim, True)).to(grad.dtype) * ties


@reduction(shared_among_ties, out=Out.EXACT, overloads="default(self, dim: Dims = (), keepdim)")
def amax(input: Spec, dim: Dims | None = None, keepdim: bool = False) -> Reduction:
    """The greatest value over `dim`, or over everything; NaN if there is one. Ties share the gradient."""
    return _extreme("amax", input, dim)


@reduction(shared_among_ties, out=Out.EXACT, overloads="default(self, dim: Dims = (), keepdim)")
def amin(input: Spec, dim: Dims | None = None, keepdim: bool = False) -> Reduction:
    """The least value over `dim`, or over everything; NaN if there is one. Ties share the gradient."""
    return _extreme("amin", input, dim)


@composite(out=Out.EXACT, fields="min max", node=True, **REDUCTION)
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """`amin` and `amax`."""
    return amin(input, dim, keepdim), amax(input, dim, keepdim)


@planned
def _plan_first_match(op: str, input: Spec, values: Spec, dim: Shape | None, keepdim: bool) -> tuple[Spec, Launch]:
    dims, compute = reduced_dims(op, input.ndim, dim), dtypes.compute_dtype(input.dtype)
    never = dtypes.integer_range(dtypes.int64)[1]

    def place_if_equal(x: Scalar, wanted: Scalar, place: Scalar) -> Scalar:
        return scalar.where((x.to(compute) == wanted.to(compute)) | scalar.isnan(x.to(compute)), place, never)

    strides = (
        shapes.contiguous_strides(input.shape) if dim is None else tuple(int(d in dims) for d in range(input.ndim))
    )
    iterator = TensorIterator(op, input, input.reshaped(kept_shape(input, dim)), Positions(input.shape, strides))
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


@primitive(is_flat=True, out=Out.EXACT, **REDUCTION)
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Where the greatest value first stands along `dim`, or in the flattened tensor. NaN counts as greatest."""
    return _locate_extreme("argmax", input, dim, keepdim)[1]


@primitive(is_flat=True, out=Out.EXACT, **REDUCTION)
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Where the least value first stands along `dim`, or in the flattened tensor. NaN counts as least."""
    return _locate_extreme("argmin", input, dim, keepdim)[1]


def to_chosen(grad: Tensor, input_spec: Spec, extras: list[Tensor], dim: int) -> Tensor:
    indices, values = (unreduced(tensor, input_spec, (dim,)) for tensor in (extras[0], grad))
    return grad.new_zeros(input_spec.shape).scatter_(dim, indices, values)


def define_pick(name: str, along: Callable[..., Any], of_all: Callable[..., Tensor], nodes: str, is_flat: bool) -> Any:
    """The two overloads of an op that picks one element: along a dimension, with its index; and among all."""
    node_along, node_of_all = (f"{name.title()}Backward{number}" for number in nodes)

    @primitive(to_chosen, name=f"{name}.dim", node=node_along, fields="values indices", is_flat=is_flat, **REDUCTION)
    def pick_along(input: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
        return along(name, input, dim, keepdim)

    @primitive(
        lambda grad, input, result: shared_among_ties(grad, input, result, None),
        name=f"{name}.default",
        node=node_of_all,
        is_flat=is_flat,
        **REDUCTION,
    )
    def pick_of_all(input: Tensor) -> Tensor:
        return of_all(name, input)

    @batching_rule(pick_of_all)
    def of_each_sample(call: Call, input: Tensor) -> Any:
        rows = call.all(input).reshape(call.size, input.numel())
        return {"max": amax, "min": amin}[name](rows, 1) if name in ("max", "min") else NotImplemented

    def pick(input: Tensor, dim: int | None, keepdim: bool) -> Any:
        if keepdim and dim is None:
            raise TypeError(f"{name}(): keepdim=True needs a 'dim'")
        return pick_of_all(input) if dim is None else pick_along(input, dim, keepdim)

    return pick


def _extreme_of_all(op: str, input: Tensor) -> Tensor:
    return run_plan(_plan_extreme(op, input._spec, None, False), input._ptr)


def _define_extreme(name: str, adjective: str, of_two: Op) -> None:
    pick = define_pick(name, _locate_extreme, _extreme_of_all, "01", True)

    def extreme(
        input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, other: Tensor | None = None
    ) -> Any:
        dim, other = (None, dim) if isinstance(dim, Tensor) else (dim, other)
        return pick(input, dim, keepdim) if other is None or keepdim else of_two(input, other)

    extreme.__doc__ = (
        f"The {adjective} element; or (values, indices) along `dim`; or, given a second tensor, `{name}imum`."
    )
    composite(name=name, out=Out.EXACT_IF_SEVERAL, overloads="other(self, other: Tensor)")(extreme)


_define_extreme("max", "greatest", maximum)
_define_extreme("min", "least", minimum)
