"""Sorting and selecting. Values are mapped to integer keys with the same order, so two kernels serve all dtypes."""

from __future__ import annotations

from typing import NamedTuple

from numtorch import dtypes
from numtorch.aten.define import batching, composite, primitive
from numtorch.aten.indexing.gather import gather
from numtorch.aten.memory.copying import copied
from numtorch.core import Out, Spec, Tensor, TensorIterator, allocate, make_spec, planned, shapes
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Launch, do_nothing


def _key(value: Scalar) -> Scalar:
    """NaN is greatest, and the two zeros are equal."""
    integer = dtypes.int64 if value.dtype.itemsize == 8 else dtypes.int32
    if not value.dtype.is_floating_point:
        has_no_spare_bit = not value.dtype.is_signed and value.dtype.itemsize == integer.itemsize
        return value.to(integer) ^ dtypes.integer_range(integer)[0] if has_no_spare_bit else value.to(integer)
    value, greatest = value.to(dtypes.compute_dtype(value.dtype)), dtypes.integer_range(integer)[1]
    magnitude = abs(value).view(integer)
    return scalar.where(scalar.isnan(value), greatest, scalar.where(value < 0, -magnitude, magnitude))


class _Ordering(NamedTuple):
    keys: Spec  # these two have the sorted dimension fastest
    order: Spec
    result: Spec  # the order, as the op returns it
    make_keys: Launch
    sort: Launch


@planned
def _plan_order(op: str, input: Spec, dim: int, k: int | None) -> _Ordering:
    if input.dtype.is_complex or (op == "topk" and input.dtype is dtypes.bool):
        raise RuntimeError(f"{op}() is not implemented for {input.dtype}")
    dim = shapes.wrap_dim(op, dim, input.ndim)
    length = input.shape[dim] if input.ndim else 1
    if k is not None and not 0 <= k <= length:
        raise RuntimeError(f"{op}(): k={k} is out of range for dimension {dim} of shape {list(input.shape)}")
    wanted = length if k is None or not input.ndim else k
    shape = tuple(wanted if d == dim else size for d, size in enumerate(input.shape))
    fastest_first = sorted(range(input.ndim), key=lambda d: (d != dim, -d))

    iterator = TensorIterator(op, input, int)
    program = iterator.trace(lambda value, flip: _key(value) ^ flip.to(_key(value).dtype))
    keys = make_spec(
        input.shape, shapes.dense_strides(input.shape, fastest_first), program.output_dtypes[0], input.device
    )
    order = make_spec(shape, shapes.dense_strides(shape, fastest_first), dtypes.int64, input.device)
    sort = input.templates.plan_sort(keys.dtype, input.numel // length, length, wanted) if order.numel else do_nothing
    result = input.like(dtypes.int64) if k is None else order.reshaped(shape)
    return _Ordering(keys, order, result, iterator.plan_map(program, keys), sort)


def _laid_out(tensor: Tensor, spec: Spec) -> Tensor:
    return tensor if tensor._spec.strides == spec.strides else copied(tensor, spec.like(tensor._spec.dtype))


def _order(op: str, input: Tensor, dim: int, descending: bool, k: int | None = None) -> Tensor:
    plan = _plan_order(op, input._spec, dim, k)
    keys, order = allocate(plan.keys), allocate(plan.order)
    plan.make_keys(keys._ptr, input._ptr, -descending)  # inverting all bits reverses the order
    plan.sort(order._ptr, keys._ptr)
    return _laid_out(order, plan.result)


def _with_values(op: str, input: Tensor, dim: int, order: Tensor) -> tuple[Tensor, Tensor]:
    return _laid_out(gather(input, dim, order), order._spec), order


def _to_chosen(grad: Tensor, input_spec: Spec, extras: list[Tensor], dim: int) -> Tensor:
    return grad.new_zeros(input_spec.shape).scatter_(dim, extras[0], grad)


@primitive(
    _to_chosen,
    out=Out.EXACT,
    fields="values indices",
    overloads="default(self, dim, descending); stable(self, *, stable: bool | None, dim, descending)",
    batching=batching.along_dim,
)
def sort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Tensor, Tensor]:
    """The sorted values along `dim`, and where they stood. NaN counts as greatest. Every sort is stable."""
    return _with_values("sort", input, dim, _order("sort", input, dim, descending))


@primitive(
    is_flat=True,
    out=True,
    overloads="default(self, dim, descending); stable(self, *, stable: bool, dim, descending)",
    batching=batching.along_dim,
)
def argsort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Tensor:
    """The indices that `sort` returns."""
    return _order("argsort", input, dim, descending)


@composite(out=Out.EXACT)
def msort(input: Tensor) -> Tensor:
    """The values sorted along the first dimension."""
    return sort(input, 0)[0]


@primitive(_to_chosen, out=Out.EXACT, fields="values indices", batching=batching.along_dim)
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` greatest, or least, values along `dim`, and where they stood. NaN counts as greatest.

    They always come sorted, and of equal values the earlier comes first.
    """
    return _with_values("topk", input, dim, _order("topk", input, dim, largest, k))
