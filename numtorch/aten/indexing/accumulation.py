"""Sums and products at indices, held in a wider dtype until all terms are in. In bfloat16, 256 + 1 is 256.

For a target that is small beside the update, the totals are a wide copy of it. Otherwise there is a slot of totals for
each index, and equal indices share one, so the cost follows the size of the update.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from numtorch import dtypes
from numtorch.aten.define import mapped
from numtorch.aten.indexing.searchsorted import searchsorted
from numtorch.core import DType, Shape, Spec, Tensor, allocate, make_spec, planned, shapes
from numtorch.core.iterator import Displaced, Positions, TensorIterator
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import SKIPPED, Launch

Combine = Callable[[Scalar, Scalar], Scalar]

FEW_TERMS = 1 << 16  # float32 sums so many well within the rounding of a half
FLOAT32_STALLS_AT = 1 << 24
SORTING_COST = 64  # for each index, in elements copied


@planned
def wider_dtype(picked: Spec, accumulate: bool | Combine) -> DType | None:
    """What the totals need, if the target's own dtype will not do."""
    if accumulate in (False, scalar.maximum, scalar.minimum) or not picked.numel:
        return None
    most_terms = math.prod(size for size, stride in zip(picked.shape, picked.strides, strict=True) if not stride)
    widest = picked.accumulator(picked.dtype)
    if picked.dtype in dtypes.HALVES:
        return dtypes.float32 if accumulate is True and most_terms <= FEW_TERMS else widest
    is_single = picked.dtype in (dtypes.float32, dtypes.complex64)
    return widest if is_single and most_terms > FLOAT32_STALLS_AT and widest is not picked.dtype else None


@planned
def plan_combining(op: str, picked: Spec, offsets: Spec, values: Spec, accumulate: bool | Combine) -> Launch:
    """Launched with the target, the offsets and the values, which may be of a narrower dtype."""
    if not callable(accumulate):
        target = Displaced(picked, 0, True)
        return TensorIterator(op, offsets, values).plan_map(lambda _, new: new.to(picked.dtype), target)
    wide = dtypes.compute_dtype(picked.dtype)
    launch = TensorIterator(op, offsets, values, Displaced(picked, 0)).plan_map(
        lambda _, new, old: accumulate(old.to(wide), new.to(wide)).to(picked.dtype), Displaced(picked, 0)
    )
    return lambda target, *inputs: launch(target, *inputs, target)


@planned
def _plan_conversion(op: str, target: Spec, source: Spec) -> Launch:
    return TensorIterator(op, source).plan_map(lambda value: value.to(target.dtype), target)


@planned
def _plan_transfer(op: str, target: Spec, source: Spec, offsets: Spec) -> Launch:
    """Launched with the target, its offsets, the source, and its offsets."""
    iterator = TensorIterator(op, offsets, Displaced(source, 2), offsets)
    return iterator.plan_map(lambda _, value, __: value.to(target.dtype), Displaced(target, 0))


def _retyped(spec: Spec, strides: Shape, dtype: DType) -> Spec:
    return make_spec(spec.shape, strides, dtype, spec.device)


def _times(offset: Scalar, value: Scalar, factor: Scalar) -> Scalar:
    return scalar.where(offset == SKIPPED, offset, value * factor)


def _destination(offset: Scalar, place: Scalar) -> Scalar:
    return scalar.where(offset == SKIPPED, offset, offset + place)


@planned
def _plan_slots(picked: Spec, offsets: Spec, dtype: DType) -> tuple[Positions, Spec, Spec, int]:
    """What `picked` adds to each offset; the totals; their view that matches `picked`; and the bytes of a slot."""
    spanned = (1,) * (picked.ndim - offsets.ndim) + offsets.shape
    places = [stride * picked.dtype.itemsize for stride in picked.strides[picked.ndim - offsets.ndim :]]
    own = [
        size if count == 1 and stride else 1
        for size, count, stride in zip(picked.shape, spanned, picked.strides, strict=True)
    ]
    strides = shapes.broadcast_strides(tuple(own), shapes.contiguous_strides(tuple(own)), picked.shape)
    totals = picked.reshaped((offsets.numel * math.prod(own),), dtype)
    view = _retyped(picked, strides, dtype)
    return Positions(offsets.shape, tuple(places)), totals, view, math.prod(own) * dtype.itemsize


def accumulate_wide(
    op: str, input: Tensor, picked: Spec, offsets: Tensor, values: Tensor, accumulate: bool | Combine, dtype: DType
) -> None:
    """Accumulate in a wider dtype. `picked` is the part of `input` that the byte `offsets` displace."""
    spec, layout = input._spec, offsets._spec
    if spec.is_dense and spec.numel <= 2 * picked.numel + SORTING_COST * layout.numel:
        totals = allocate(_retyped(spec, spec.strides, dtype))
        _plan_conversion(op, totals._spec, spec)(totals._ptr, input._ptr)
        moved = mapped(op, _times, offsets, offsets, dtype.itemsize // spec.dtype.itemsize)
        view = _retyped(picked, picked.strides, dtype)
        plan_combining(op, view, layout, values._spec, accumulate)(totals._ptr, moved._ptr, values._ptr)
        _plan_conversion(op, spec, totals._spec)(input._ptr, totals._ptr)
        return
    places, totals_spec, view, slot_bytes = _plan_slots(picked, layout, dtype)
    destinations = mapped(op, _destination, offsets, places).reshape(-1)
    slots = searchsorted(destinations.sort()[0], destinations).view(layout.shape)
    totals, moved = allocate(totals_spec), mapped(op, _times, offsets, slots, slot_bytes)
    _plan_transfer(op, view, picked, layout)(totals._ptr, moved._ptr, input._ptr, offsets._ptr)
    plan_combining(op, view, layout, values._spec, accumulate)(totals._ptr, moved._ptr, values._ptr)
    _plan_transfer(op, picked, view, layout)(input._ptr, offsets._ptr, totals._ptr, moved._ptr)
