"""Reading and writing at tensors of indices.

All of these take two steps. The first checks the indices and turns them into byte offsets. The second is an ordinary
map loop, with one operand displaced by those offsets. On the CPU a bad index raises before anything is written; a GPU
skips that element, and the next synchronisation raises.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from numtorch import dtypes
from numtorch.core import overlap, shapes
from numtorch.core.device import CPU, META
from numtorch.core.formats import contiguous_format
from numtorch.core.iterator import Displaced, TensorIterator
from numtorch.core.schema import Dims
from numtorch.core.shapes import Shape, wrap_dim
from numtorch.core.spec import Spec, check_same_device, check_same_dtype, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.dtypes import Number
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import SKIPPED, Failure, Launch
from numtorch.ops.arithmetic import scaled
from numtorch.ops.copying import as_bits
from numtorch.ops.define import composite, primitive, unsupported
from numtorch.ops.overflow import check_fits
from numtorch.ops.views import viewed_spec


class Lookup(NamedTuple):
    """Which elements of a tensor some indices pick."""

    op: str
    picked: Spec  # in the shape of what is picked, with stride 0 where the indices decide
    result: Spec  # of a copy of them
    offsets: Spec  # contiguous, and broadcasts to that shape
    find_offsets: Launch
    dims: Shape
    bounds: Shape  # the size and byte stride of each indexed dimension
    counts_from_end: bool
    error: type[Exception]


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
    offsets = indices[0].reshaped(iterator.shape, dtypes.int64)
    shape, strides = input.shape or (1,), input.strides or (0,)
    bounds = tuple(number for dim in dims for number in (shape[dim], strides[dim] * input.dtype.itemsize))
    aligned = input.reshaped(iterator.shape + (1,) * trailing, dtypes.int64)
    places = " or ".join(f"dimension {dim} with size {shape[dim]}" for dim in dims)
    failure = Failure(error, f"{op}(): index {{}} is out of bounds for {places}")
    result, find_offsets = picked.reshaped(picked.shape), iterator.plan_map(offset, offsets, failure=failure)
    return Lookup(op, picked, result, aligned, find_offsets, dims, bounds, counts_from_end, error)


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
def _plan_subscript(input: Spec, dims: Shape, indices: tuple[Spec, ...]) -> Lookup:
    """The result of a subscript has its dimensions in the order in which the input and the indices have theirs."""
    lookup = plan_outer("index", input, dims, indices, True)
    common = shapes.broadcast("index", *(index.shape for index in indices))
    spanned = (1,) * (lookup.picked.ndim - lookup.offsets.ndim) + lookup.offsets.shape
    expanded = (
        input.restrided(common, shapes.broadcast_strides(index.shape, index.strides, common)) for index in indices
    )
    aligned = (viewed_spec("index", index, spanned) or lookup.offsets for index in expanded)
    return lookup._replace(result=TensorIterator("index", lookup.picked, *aligned).result_spec(input.dtype))


@planned
def _plan_aligned(op: str, input: Spec, dim: int, index: Spec) -> Lookup:
    """`gather`'s way: the index has the shape of what is picked, and replaces one coordinate."""
    dim = wrap_dim(op, dim, input.ndim)
    shape, wanted = input.shape or (1,), index.shape or (1,)
    if index.numel and (len(shape) != len(wanted) or any(wanted[d] > shape[d] for d in range(len(shape)) if d != dim)):
        raise RuntimeError(
            f"{op}(): an index of shape {list(index.shape)} does not fit shape {list(input.shape)} "
            f"outside dimension {dim}"
        )
    strides = [0 if d == dim or not index.numel else input.strides[d] for d in range(index.ndim)]
    return _lookup(op, input, (dim,), [index], input.restrided(index.shape, strides), 0, False, RuntimeError)


def _offsets(lookup: Lookup, indices: Sequence[Tensor]) -> Tensor:
    offsets = allocate(lookup.offsets)
    if lookup.offsets.device is META or not lookup.offsets.numel:
        return offsets
    # In the place of a bad index a GPU reads element 0, so there must be one.
    if 0 in lookup.bounds[::2] or lookup.find_offsets(offsets._ptr, *[index._ptr for index in indices], *lookup.bounds):
        for dim, size, index in zip(lookup.dims, lookup.bounds[::2], indices, strict=True):
            for extreme in (index.max().item(), index.min().item()):
                if not -size * lookup.counts_from_end <= extreme < size:
                    raise lookup.error(
                        f"{lookup.op}(): index {extreme} is out of bounds for dimension {dim} with size {size}"
                    )
        raise lookup.error(f"{lookup.op}(): another thread changed the indices while they were being read")
    return offsets


@planned
def _plan_read(op: str, picked: Spec, offsets: Spec, result: Spec) -> Launch:
    return TensorIterator(op, Displaced(as_bits(picked), 1), offsets).plan_map(lambda value, _: value, as_bits(result))


def read(lookup: Lookup, input: Tensor, indices: Sequence[Tensor]) -> Tensor:
    offsets = _offsets(lookup, indices)
    result = allocate(lookup.result)
    _plan_read(lookup.op, lookup.picked, lookup.offsets, lookup.result)(result._ptr, input._ptr, offsets._ptr)
    return result


@planned
def _plan_write(op: str, picked: Spec, offsets: Spec, values: Spec, accumulate: bool) -> Launch:
    check_same_dtype(op, picked, values)
    if not accumulate:
        picked, values = as_bits(picked), as_bits(values)
    return TensorIterator(op, offsets, values).plan_map(lambda _, new: new, Displaced(picked, 0, accumulate))


def write(lookup: Lookup, input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool) -> Tensor:
    """The CPU writes in order: of repeated indices the last wins, and sums are the same on any number of threads."""
    overlap.check_writable(lookup.op, input._spec)
    if overlap.shares_memory(input, values):
        values = values.clone()
    launch = _plan_write(lookup.op, lookup.picked, lookup.offsets, values._spec, accumulate)
    offsets = _offsets(lookup, indices)
    overlap.begin_write(lookup.op, input)
    launch(input._ptr, offsets._ptr, values._ptr)
    return input


def _specs(tensors: Sequence[Tensor]) -> tuple[Spec, ...]:
    return tuple([tensor._spec for tensor in tensors])


@primitive(
    lambda grad, input_spec, dims, indices: _index_put_(grad.new_zeros(input_spec.shape), dims, indices, grad, True)
)
def _index(input: Tensor, dims: Dims, indices: Sequence[Tensor]) -> Tensor:
    return read(_plan_subscript(input._spec, dims, _specs(indices)), input, indices)


@primitive(
    {
        "input": lambda grad, dims, indices, accumulate: (
            grad if accumulate else _index_put_(grad.clone(), dims, indices, grad.new_zeros(()), False)
        ),
        "values": lambda grad, dims, indices: _index(grad, dims, indices),
    }
)
def _index_put_(input: Tensor, dims: Dims, indices: Sequence[Tensor], values: Tensor, accumulate: bool) -> Tensor:
    return write(plan_outer("index_put_", input._spec, dims, _specs(indices), True), input, indices, values, accumulate)


def _along_one(op: str, input: Tensor, dim: int, index: Tensor) -> tuple[Lookup, list[Tensor]]:
    if index.ndim > 1:
        raise IndexError(f"{op}(): the index must be a vector, got shape {list(index.shape)}")
    index = index.reshape(-1 if input.ndim else ())
    return plan_outer(op, input._spec, (wrap_dim(op, dim, input.ndim),), (index._spec,)), [index]


@primitive(
    lambda grad, input_spec, dim, index: index_add_(grad.new_zeros(input_spec.shape), dim, index, grad), out=True
)
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices along `dim` that a vector of indices names."""
    lookup, indices = _along_one("index_select", input, dim, index)
    return read(lookup, input, indices)


@primitive(
    {
        "input": lambda grad: grad,
        "source": lambda grad, dim, index, alpha: scaled(index_select(grad, dim, index), alpha),
    }
)
def index_add_(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1) -> Tensor:
    """Add `alpha` times each slice of `source` along `dim` to the slice that `index` names."""
    lookup, indices = _along_one("index_add_", input, dim, index)
    if source._spec.shape != lookup.picked.shape:
        raise RuntimeError(
            f"index_add_(): expected a source of shape {list(lookup.picked.shape)}, got {list(source.shape)}"
        )
    check_fits("index_add_", alpha, input.dtype)
    return write(lookup, input, indices, source if alpha == 1 else (source * alpha).to(source.dtype), True)


@composite(out=True)
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1) -> Tensor:
    """`index_add_` on a copy."""
    return index_add_(input.clone(memory_format=contiguous_format), dim, index, source, alpha=alpha)


@primitive(
    lambda grad, input_spec, dim, index: scatter_add_(grad.new_zeros(input_spec.shape), dim, index, grad), out=True
)
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """result[i, j] = input[index[i, j], j] for dim 0, and likewise for any dimension and rank."""
    unsupported("gather", sparse_grad=(sparse_grad, False))
    return read(_plan_aligned("gather", input._spec, dim, index._spec), input, [index])


def _scatter(op: str, input: Tensor, dim: int, index: Tensor, src: Tensor, accumulate: bool) -> Tensor:
    lookup = _plan_aligned(op, input._spec, dim, index._spec)
    if not index.numel():
        return input
    have, wanted = src.shape or (1,), index.shape or (1,)
    if len(have) != len(wanted) or any(size < needed for size, needed in zip(have, wanted, strict=True)):
        raise RuntimeError(
            f"{op}(): an index of shape {list(index.shape)} reaches outside a source of shape {list(src.shape)}"
        )
    return write(lookup, input, [index], src.as_strided(index.shape, (src.stride() or (0,))[: index.ndim]), accumulate)


def _source_gradient(grad: Tensor, dim: int, index: Tensor, src_spec: Spec) -> Tensor:
    """The index may cover only a corner of the source."""
    picked = gather(grad, dim, index)
    if picked._spec.shape == src_spec.shape:
        return picked
    whole = grad.new_zeros(src_spec.shape)
    if index.numel():
        whole.as_strided(index.shape, (whole.stride() or (0,))[: index.ndim]).copy_(picked)
    return whole


@primitive({"input": lambda grad, dim, index: scatter(grad, dim, index, 0), "src": _source_gradient})
def _scatter_(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _scatter("scatter_", input, dim, index, src, False)


@primitive({"input": lambda grad: grad, "src": _source_gradient})
def scatter_add_(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """input[index[i, j], j] += src[i, j] for dim 0, and likewise for any dimension and rank."""
    return _scatter("scatter_add_", input, dim, index, src, True)


@composite()
def scatter_(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | Number | None = None,
    *,
    value: Number | None = None,
    reduce: str | None = None,
) -> Tensor:
    """input[index[i, j], j] = src[i, j] for dim 0, and likewise for any dimension and rank. `src` may be a number."""
    source = value if src is None else src
    if source is None:
        raise TypeError("scatter_(): give either 'src' or 'value'")
    if not isinstance(source, Tensor):
        check_fits("scatter_", source, input.dtype)
        source = input.new_full((), source).expand(index.shape)
    if reduce == "add":
        return scatter_add_(input, dim, index, source)
    unsupported("scatter_", reduce=(reduce, None))
    return _scatter_(input, dim, index, source)


@composite(out=True)
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | Number | None = None,
    *,
    value: Number | None = None,
    reduce: str | None = None,
) -> Tensor:
    """`scatter_` on a copy."""
    return scatter_(input.clone(memory_format=contiguous_format), dim, index, src, value=value, reduce=reduce)


@composite(out=True)
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`scatter_add_` on a copy."""
    return scatter_add_(input.clone(memory_format=contiguous_format), dim, index, src)


def _embedding_gradient(grad: Tensor, weight_spec: Spec, indices: Tensor, padding_idx: int) -> Tensor:
    rows = _index_put_(grad.new_zeros(weight_spec.shape), (0,), [indices], grad, True)
    if padding_idx >= 0:
        rows[padding_idx] = 0
    return rows


@primitive(_embedding_gradient, method=False)
def embedding(weight: Tensor, indices: Tensor, padding_idx: int = -1) -> Tensor:
    """The rows of `weight` that `indices` name. Row `padding_idx`, unless that is -1, gets no gradient."""
    if weight._spec.ndim != 2:
        raise RuntimeError(f"embedding(): 'weight' must be 2-D, got shape {list(weight.shape)}")
    return read(plan_outer("embedding", weight._spec, (0,), (indices._spec,)), weight, [indices])
