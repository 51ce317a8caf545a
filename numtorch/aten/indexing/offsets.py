"""How the indexing ops read and write at tensors of indices.

In general they take two steps. The first checks the indices and turns them into byte offsets. The second is an ordinary
map loop, with one operand displaced by those offsets. For one tensor of int64s, `cpu.indexing` needs no
offsets. On the CPU a bad index raises before anything is written; a GPU skips that element, and the next
synchronisation raises.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.aten.define import widened
from numtorch.aten.define.tuned import tunable
from numtorch.aten.indexing.accumulation import Combine, accumulate_wide, plan_combining, wider_dtype
from numtorch.aten.memory.copying import as_bits
from numtorch.aten.memory.views import viewed_spec
from numtorch.core import CPU, META, Number, Shape, Tensor, allocate, overlap, shapes, wrap_dim
from numtorch.core.iterator import Displaced, TensorIterator
from numtorch.core.spec import Spec, check_same_device, check_same_dtype, planned
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import SKIPPED, Failure, Launch


class Lookup(NamedTuple):
    """Which elements of a tensor some indices pick."""

    op: str
    picked: Spec  # in the shape of what is picked, with stride 0 where the indices decide
    result: Spec  # of a copy of them
    offsets: Spec  # contiguous, and broadcasts to that shape
    indices: tuple[Spec, ...]
    dims: Shape
    bounds: Shape  # the size and byte stride of each indexed dimension
    counts_from_end: bool
    error: type[Exception]
    sole_index: Spec | None  # the only one, in the shape of `offsets`, if it is dense and of int64


def _lookup(
    op: str,
    input: Spec,
    dims: Shape,
    indices: Sequence[Spec],
    picked: Spec,
    trailing: int,
    counts_from_end: bool,
    error: type[Exception],
) -> Lookup:
    """`trailing` dimensions of `picked` follow those that the indices span."""
    for index in indices:
        if index.dtype not in (dtypes.int64, dtypes.int32) and (index.numel or error is IndexError):
            raise (IndexError if counts_from_end else RuntimeError)(
                f"{op}(): indices must be int64 or int32, got {index.dtype}"
            )
        if (input.device, index.device) != (META, CPU):
            check_same_device(op, input, index)
    shape, strides = input.shape or (1,), input.strides or (0,)
    bounds = tuple(number for dim in dims for number in (shape[dim], strides[dim] * input.dtype.itemsize))
    aligned = input.reshaped(shapes.broadcast(op, *(index.shape for index in indices)) + (1,) * trailing, dtypes.int64)
    (index, *others), only = indices, None
    if picked.numel and not others and index.dtype is dtypes.int64 and index.is_dense and bounds[0]:
        only = index.restrided(aligned.shape, index.strides + (0,) * trailing)
    return Lookup(
        op, picked, picked.reshaped(picked.shape), aligned, tuple(indices), dims, bounds, counts_from_end, error, only
    )


@planned
def plan_outer(op: str, input: Spec, dims: Shape, indices: tuple[Spec, ...], counts_from_end: bool = False) -> Lookup:
    """NumPy's way: the indices' common shape replaces `dims`; in their place if they are adjacent, else in front."""
    try:
        common = shapes.broadcast(op, *(index.shape for index in indices))
    except RuntimeError as mismatch:
        raise IndexError(*mismatch.args) from None
    others = [dim for dim in range(input.ndim) if dim not in dims]
    place = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    shape, strides = [input.shape[dim] for dim in others], [input.strides[dim] for dim in others]
    shape[place:place], strides[place:place] = common, [0] * len(common)
    return _lookup(
        op, input, dims, indices, input.restrided(shape, strides), len(others) - place, counts_from_end, IndexError
    )


@planned
def plan_subscript(input: Spec, dims: Shape, indices: tuple[Spec, ...]) -> Lookup:
    """The result of a subscript has its dimensions in the order in which the input and the indices have theirs."""
    lookup = plan_outer("index", input, dims, indices, True)
    common = shapes.broadcast("index", *(index.shape for index in indices))
    spanned = (1,) * (lookup.picked.ndim - lookup.offsets.ndim) + lookup.offsets.shape
    expanded = (
        input.restrided(common, shapes.broadcast_strides(index.shape, index.strides, common)) for index in indices
    )
    aligned = (viewed_spec.uncached("index", index, spanned) or lookup.offsets for index in expanded)
    return lookup._replace(result=TensorIterator("index", lookup.picked, *aligned).result_spec(input.dtype))


@planned
def plan_aligned(op: str, input: Spec, dim: int, index: Spec) -> Lookup:
    """`gather`'s way: the index has the shape of what is picked, and replaces one coordinate."""
    dim = wrap_dim(op, dim, input.ndim)
    shape, wanted = input.shape or (1,), index.shape or (1,)
    if index.numel and (len(shape) != len(wanted) or any(wanted[d] > shape[d] for d in range(len(shape)) if d != dim)):
        raise RuntimeError(
            f"{op}(): an index of shape {list(index.shape)} does not fit shape {list(input.shape)} "
            f"outside dimension {dim}"
        )
    strides = [0 if d == dim or not index.numel else input.strides[d] for d in range(index.ndim)]
    # An expanded index is read once.
    once = [min(size, 1) if stride == 0 else size for size, stride in zip(index.shape, index.strides, strict=True)]
    return _lookup(
        op,
        input,
        (dim,),
        [index.restrided(once, index.strides)],
        input.restrided(index.shape, strides),
        0,
        False,
        RuntimeError,
    )


@planned
def _plan_offsets(
    op: str, dims: Shape, bounds: Shape, counts_from_end: bool, error: type[Exception], *indices: Spec
) -> Launch:
    def offset(*values: Scalar) -> Scalar:
        total, all_fit = scalar.constant(0, dtypes.int64), scalar.constant(True, dtypes.bool)
        sizes_and_strides = iter(values[len(indices) :])
        for given in values[: len(indices)]:
            index, size, stride = given.to(dtypes.int64), next(sizes_and_strides), next(sizes_and_strides)
            fits = (index >= (-size if counts_from_end else 0)) & (index < size)
            index, all_fit = scalar.require(fits, index), all_fit & fits
            total += (scalar.where(index < 0, index + size, index) if counts_from_end else index) * stride
        return scalar.where(all_fit, total, SKIPPED)

    iterator = TensorIterator(op, *indices, *[int] * (2 * len(indices)))
    places = " or ".join(f"dimension {dim} with size {size}" for dim, size in zip(dims, bounds[::2], strict=True))
    failure = Failure(error, f"{op}(): index {{}} is out of bounds for {places}")
    return iterator.plan_map(offset, indices[0].reshaped(iterator.shape, dtypes.int64), failure=failure)


def _offsets(lookup: Lookup, indices: Sequence[Tensor]) -> Tensor:
    offsets = allocate(lookup.offsets)
    if lookup.offsets.device is META or not lookup.offsets.numel:
        return offsets
    # In the place of a bad index a GPU reads element 0, so there must be one.
    launch = _plan_offsets(lookup.op, lookup.dims, lookup.bounds, lookup.counts_from_end, lookup.error, *lookup.indices)
    if 0 in lookup.bounds[::2] or launch(offsets._ptr, *[index._ptr for index in indices], *lookup.bounds):
        raise _bad_index(lookup, indices)
    return offsets


def _bad_index(lookup: Lookup, indices: Sequence[Tensor]) -> Exception:
    for dim, size, index in zip(lookup.dims, lookup.bounds[::2], indices, strict=True):
        for extreme in (index.max().item(), index.min().item()):
            if not -size * lookup.counts_from_end <= extreme < size:
                return lookup.error(
                    f"{lookup.op}(): index {extreme} is out of bounds for dimension {dim} with size {size}"
                )
    return lookup.error(f"{lookup.op}(): another thread changed the indices while they were being read")


@tunable
def plan_direct_read(picked: Spec, index: Spec, bounds: Shape, counts_from_end: bool, result: Spec) -> Launch | None:
    """A read that needs no offsets, if the device has one. It takes the result, the input and the one index."""
    return None


@tunable
def plan_direct_write(
    picked: Spec, index: Spec, bounds: Shape, counts_from_end: bool, values: Spec, accumulate: bool | Combine
) -> Any:
    """Likewise for a write: a launch that checks the index, and one that takes the values, the input and the index."""
    return None


@planned
def _plan_read(op: str, picked: Spec, offsets: Spec, result: Spec) -> Launch:
    return TensorIterator(op, Displaced(as_bits(picked), 1), offsets).plan_map(lambda value, _: value, as_bits(result))


def read(lookup: Lookup, input: Tensor, indices: Sequence[Tensor]) -> Tensor:
    result = allocate(lookup.result)
    _, picked, spec, _, _, _, bounds, counts_from_end, _, only = lookup
    if only and (launch := plan_direct_read(picked, only, bounds, counts_from_end, spec)):
        if launch(result._ptr, input._ptr, indices[0]._ptr):
            raise _bad_index(lookup, indices)
        return result
    offsets = _offsets(lookup, indices)
    _plan_read(lookup.op, lookup.picked, lookup.offsets, lookup.result)(result._ptr, input._ptr, offsets._ptr)
    return result


@planned
def _plan_write(op: str, picked: Spec, offsets: Spec, values: Spec, accumulate: bool | Combine) -> Launch:
    check_same_dtype(op, picked, values)
    if accumulate:
        return plan_combining(op, picked, offsets, values, accumulate)
    return TensorIterator(op, offsets, as_bits(values)).plan_map(lambda _, new: new, Displaced(as_bits(picked), 0))


def write(
    lookup: Lookup,
    input: Tensor,
    indices: Sequence[Tensor],
    values: Tensor,
    accumulate: bool | Combine,
    alpha: Number = 1,
) -> Tensor:
    """The CPU writes in order: of repeated indices the last wins, and sums are the same on any number of threads.

    That order also lets it accumulate with any function. A GPU can only add. `alpha` multiplies the terms of a sum.
    """
    if input._spec.repeats and lookup.op in ("index_put_", "index_fill_") and not accumulate:
        overlap.warn_of_repeats(lookup.op)
    else:
        overlap.check_writable(lookup.op, input._spec)
    if overlap.shares_memory(input, values):
        values = values.clone()
    if alpha != 1 and values._spec.dtype not in dtypes.HALVES:
        values, alpha = (values * alpha).to(values.dtype), 1
    _, picked, _, _, _, _, bounds, counts_from_end, _, only = lookup
    if only and (launches := plan_direct_write(picked, only, bounds, counts_from_end, values._spec, accumulate)):
        (check, move), (index,) = launches, indices
        index = index.clone() if overlap.shares_memory(input, index) else index
        if check(index._ptr):
            raise _bad_index(lookup, indices)
        overlap.begin_write(lookup.op, input)
        if move(values._ptr, input._ptr, index._ptr):
            raise _bad_index(lookup, indices)
        return input
    launch = _plan_write(lookup.op, lookup.picked, lookup.offsets, values._spec, accumulate)
    offsets = _offsets(lookup, indices)
    overlap.begin_write(lookup.op, input)
    if accumulate and (dtype := wider_dtype(lookup.picked, accumulate)) and not input.is_meta:
        terms = values if alpha == 1 else widened(values) * alpha
        accumulate_wide(lookup.op, input, lookup.picked, offsets, terms, accumulate, dtype)
    else:
        launch(input._ptr, offsets._ptr, values._ptr)
    return input
