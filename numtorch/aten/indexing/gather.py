"""Reading and writing at tensors of indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import batching, check_fits, widened
from numtorch.aten.define.batching import batching_rule
from numtorch.aten.define.decorators import IMPLICIT, Op, composite, out_of_place, primitive
from numtorch.aten.indexing.offsets import Lookup, plan_aligned, plan_outer, plan_subscript, read, write
from numtorch.aten.memory.checks import expect
from numtorch.aten.pointwise.arithmetic import scaled, where
from numtorch.autograd import tangents
from numtorch.core import Number, Out, Shape, Spec, Tensor, shapes, wrap_dim
from numtorch.core.batching import Call
from numtorch.core.dispatcher import OPERATORS
from numtorch.core.formats import contiguous_format
from numtorch.core.spec import check_shape

MASK_DTYPES = (dtypes.bool, dtypes.uint8)


def _placed(input: Tensor, indices: Sequence[Tensor | None]) -> tuple[Shape, tuple[Spec, ...], list[Tensor]]:
    """The indexed dimensions, and the index for each. None skips one, and a mask stands for its true elements."""
    dims, found, dim = [], [], 0
    for index in indices:
        for each in (index,) if index is None or index._spec.dtype not in MASK_DTYPES else index.nonzero(as_tuple=True):
            if each is not None:
                dims.append(dim)
                found.append(each)
            dim += 1
    if not dims or dim > input._spec.ndim:
        raise IndexError(f"expected some indices, for at most {input.ndim} dimensions, got {len(dims)} for {dim}")
    return tuple(dims), tuple([each._spec for each in found]), found


@primitive(
    lambda grad, input_spec, indices: _index_put_(grad.new_zeros(input_spec.shape), indices, grad, True),
    name="index.Tensor",
    jvp=tangents.linear,
)
def _index(input: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    dims, specs, found = _placed(input, indices)
    return read(plan_subscript(input._spec, dims, specs), input, found)


@primitive(
    {
        "input": lambda grad, indices, accumulate: (
            grad if accumulate else _index_put_(grad.clone(), indices, grad.new_zeros(()))
        ),
        "values": lambda grad, indices: _index(grad, indices),
    },
    name="index_put_.default",
    jvp=tangents.linear,
)
def _index_put_(input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    dims, specs, found = _placed(input, indices)
    return write(plan_outer("index_put_", input._spec, dims, specs, True), input, found, values, accumulate)


def _along_one(
    op: str, input: Tensor, dim: int, index: Tensor, counts_from_end: bool = False
) -> tuple[Lookup, list[Tensor]]:
    if index.ndim > 1:
        raise IndexError(f"{op}(): the index must be a vector, got shape {list(index.shape)}")
    index = index.reshape(-1 if input.ndim else ())
    return plan_outer(op, input._spec, (wrap_dim(op, dim, input.ndim),), (index._spec,), counts_from_end), [index]


@primitive(
    lambda grad, input_spec, dim, index: index_add_(grad.new_zeros(input_spec.shape), dim, index, grad),
    out=Out.EXACT | Out.APART,
    jvp=tangents.linear,
)
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices along `dim` that a vector of indices names."""
    lookup, indices = _along_one("index_select", input, dim, index)
    return read(lookup, input, indices)


@primitive(
    {
        "input": lambda grad: grad,
        "source": lambda grad, dim, index, alpha: scaled(index_select(grad, dim, index), alpha),
    },
    jvp=tangents.linear,
)
def index_add_(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1) -> Tensor:
    """Add `alpha` times each slice of `source` along `dim` to the slice that `index` names."""
    lookup, indices = _along_one("index_add_", input, dim, index)
    if source._spec.shape != lookup.picked.shape:
        raise RuntimeError(
            f"index_add_(): expected a source of shape {list(lookup.picked.shape)}, got {list(source.shape)}"
        )
    check_fits("index_add_", alpha, input.dtype)
    return write(lookup, input, indices, source, True, alpha)


index_add = out_of_place(index_add_, contiguous_format, out=Out.EXACT)


def _filled_total(grad: Tensor, dim: int, index: Tensor) -> Tensor:
    """A slice that is named twice counts once."""
    return where(index_fill_(grad.new_zeros(grad.shape, dtype=dtypes.bool), dim, index, True), grad, 0).sum()


@primitive(
    {"input": lambda grad, dim, index: index_fill(grad, dim, index, 0), "value": _filled_total},
    overloads="int_Scalar(self, dim, index, value: Number); int_Tensor",
    batching=batching.at_indices,
    jvp=tangents.linear,
)
def index_fill_(input: Tensor, dim: int, index: Tensor, value: Tensor | Number) -> Tensor:
    """Set the slices along `dim` that `index` names to a number, or to the value of a 0-dim tensor."""
    check_fits("index_fill_", value, input.dtype)
    if not input.ndim:  # its one element may be named any number of times
        index_fill_(input.unsqueeze(0), dim, index, value)
        return input
    lookup, indices = _along_one("index_fill_", input, dim, index, True)
    return write(lookup, input, indices, input.new_empty(()).fill_(value), False)


index_fill: Op = out_of_place(index_fill_)


@primitive(
    {
        "input": lambda grad, dim, index: index_fill(grad, dim, index, 0),
        "source": lambda grad, dim, index, source_spec: index_select(grad, dim, index).reshape(source_spec.shape),
    },
    batching=batching.at_indices,
    jvp=tangents.linear,
)
def index_copy_(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Copy each slice of `source` along `dim` to the slice that `index` names."""
    _check_int64("index_copy_", index)
    lookup, indices = _along_one("index_copy_", input, dim, index)
    have, wanted = source.shape or (1,), lookup.picked.shape or (1,)
    if have != wanted:
        error = IndexError if len(have) != len(wanted) or have[dim] != wanted[dim] else RuntimeError
        raise error(f"index_copy_(): expected a source of shape {list(wanted)}, got {list(source.shape)}")
    return write(lookup, input, indices, source.reshape(lookup.picked.shape), False)


out_of_place(index_copy_, contiguous_format, out=Out.EXACT)


def _gather_gradient(grad: Tensor, input_spec: Spec, dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    if sparse_grad:
        return OPERATORS["_gather_sparse_backward"].entry(grad, input_spec.shape, dim, index)
    return grad.new_zeros(input_spec.shape).scatter_add_(dim, index, grad)


@primitive(
    _gather_gradient,
    out=Out.EXACT | Out.APART,
    batching=batching.along_dim,
    jvp=tangents.linear,
)
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """result[i, j] = input[index[i, j], j] for dim 0, and likewise for any dimension and rank."""
    return read(plan_aligned("gather", input._spec, dim, index._spec), input, [index])


@composite(out=Out.EXACT | Out.APART)
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`gather`, where the other dimensions broadcast and indices may count from the end. With no `dim`, flattened."""
    _check_int64("take_along_dim", indices)
    if dim is None:
        input, indices, dim = input.flatten(), indices.flatten(), 0
    if input.ndim != indices.ndim:
        raise RuntimeError(f"take_along_dim(): shapes {list(input.shape)} and {list(indices.shape)} differ in rank")
    dim, size = wrap_dim("take_along_dim", dim, input.ndim), input.size(dim)
    common = shapes.broadcast("take_along_dim", *((*x.shape[:dim], 1, *x.shape[dim + 1 :]) for x in (input, indices)))
    shape = (*common[:dim], -1, *common[dim + 1 :])
    return gather(input.expand(shape), dim, where(indices < 0, indices + size, indices).expand(shape))


def _check_int64(op: str, index: Tensor) -> None:
    if index.dtype is not dtypes.int64:
        raise RuntimeError(f"{op}(): indices must be int64, got {index.dtype}")


@primitive(
    lambda grad, input_spec, index: put_(grad.new_zeros(input_spec.shape), index, grad, True),
    out=Out.EXACT | Out.APART,
    jvp=tangents.linear,
)
def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements at these places of the flattened tensor, in the shape of `index`."""
    _check_int64("take", index)
    flat = input.reshape(-1)
    return read(plan_outer("take", flat._spec, (0,), (index._spec,), True), flat, [index])


@primitive(
    {
        "input": lambda grad, index, accumulate: grad if accumulate else put(grad, index, grad.new_zeros(index.shape)),
        "source": lambda grad, index, source_spec: take(grad, index).reshape(source_spec.shape),
    },
    jvp=tangents.linear,
)
def put_(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """Write, or add, the elements of `source` at these places of the flattened tensor."""
    _check_int64("put_", index)
    if index.numel() != source.numel():
        raise IndexError(f"put_(): got {index.numel()} indices for {source.numel()} elements")
    flat = input.reshape(-1)
    lookup = plan_outer("put_", flat._spec, (0,), (index._spec,), True)
    write(lookup, flat, [index], source.reshape(index.shape), accumulate)
    return input if flat._storage is input._storage else input.copy_(flat.view(input.shape))


put: Op = out_of_place(put_)


@primitive(IMPLICIT)
def embedding_dense_backward(
    grad_output: Tensor, indices: Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    check_shape("embedding", "a gradient", grad_output._spec, (*indices.shape, *grad_output.shape[-1:]))
    if scale_grad_by_freq:
        counts = _index_put_(indices.new_zeros(num_weights), [indices], indices.new_ones(()), True)
        grad_output = (widened(grad_output) / counts[indices].unsqueeze(-1)).to(grad_output.dtype)
    rows = _index_put_(grad_output.new_zeros((num_weights, grad_output.shape[-1])), [indices], grad_output, True)
    if padding_idx >= 0:
        rows[padding_idx] = 0
    return rows


def _embedding_gradient(
    grad: Tensor, weight_spec: Spec, indices: Tensor, padding_idx: int, scale_grad_by_freq: bool, sparse: bool
) -> Tensor:
    backward = OPERATORS["embedding_sparse_backward"].entry if sparse else embedding_dense_backward
    return backward(grad, indices, weight_spec.shape[0], padding_idx, scale_grad_by_freq)


@primitive(_embedding_gradient, method=False, jvp=tangents.linear)
def embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Tensor:
    """The rows of `weight` that `indices` name. Row `padding_idx`, unless that is -1, gets no gradient.

    With `scale_grad_by_freq`, a row's gradient is divided by how often `indices` has it.
    """
    if weight._spec.ndim != 2:
        raise RuntimeError(f"embedding(): 'weight' must be 2-D, got shape {list(weight.shape)}")
    if weight._spec.strides[1] > 1 and indices._spec.numel > weight._spec.shape[0]:  # one transposition serves all
        weight = weight.contiguous()
    return read(plan_outer("embedding", weight._spec, (0,), (indices._spec,)), weight, [indices])


def _indices_first(call: Call, input: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """The samples with their indexed dimensions first, the indices for that, their rank, and their place in a result.

    For `input[:, i]`, that is `samples.transpose(1, 2)[arange(size), i]`, of which the sample's place is 1.
    """
    if any(call.has(each) and each.dtype in MASK_DTYPES for each in indices if each is not None):
        raise RuntimeError("vmap: a batched mask cannot index, as the shape of the result depends on values")
    dims, _, found = _placed(input, indices)
    rank = max(each.ndim for each in found)
    place = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    samples = call.all(input).movedim(batching.shifted(call, dims, input.ndim), tuple(range(1, len(dims) + 1)))
    if not call.has(*found):
        return samples, (None, *found), rank, place
    numbers = OPERATORS["arange"].entry(call.size, device=found[0].device).view(call.size, *[1] * rank)
    return samples, (numbers, *(call.aligned(each, rank) for each in found)), rank, place


def _moved(tensor: Tensor, count: int, source: int, target: int) -> Tensor:
    if source == target or not count:
        return tensor
    return tensor.movedim(*(tuple(range(start + 1, start + 1 + count)) for start in (source, target)))


@batching_rule(_index)
def _batched_index(call: Call, input: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    samples, found, rank, place = _indices_first(call, input, indices)
    return _moved(_index(samples, found), rank, 0, place)


@batching_rule(_index_put_)
def _batched_index_put(call: Call, input: Tensor, indices: Any, values: Tensor, accumulate: bool) -> Any:
    samples, found, rank, place = _indices_first(call, input, indices)
    if (missing := samples.ndim - len(found) + rank - values.ndim) < 0:
        return NotImplemented
    spread = call.all(values).view(call.size, *[1] * missing, *values.shape)
    return _index_put_(samples, found, _moved(spread, rank, place, 0), accumulate)


def _spread_index(call: Call, index: Tensor, dim: int, shape: Shape) -> Tensor:
    """Each sample's vector of indices along `dim`, for `gather` or `scatter` on a batch of this shape."""
    sizes = [call.size, *[1] * (len(shape) - 1)]
    sizes[dim] = index.numel()
    return call.all(index).long().reshape(sizes).expand(*shape[:dim], -1, *shape[dim + 1 :])


@batching_rule(index_select)
def _batched_index_select(call: Call, input: Tensor, dim: int, index: Tensor) -> Any:
    if not call.has(index) or not input.ndim or index.ndim > 1 or index.is_floating_point():
        return batching.at_indices(call, **call.arguments)
    samples, dim = call.all(input), batching.shifted(call, dim, input.ndim)
    return gather(samples, dim, _spread_index(call, index, dim, samples.shape))


@batching_rule(index_add_)
def _batched_index_add(call: Call, input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Number) -> Any:
    if not call.has(index) or not input.ndim or index.ndim > 1 or index.is_floating_point():
        return batching.at_indices(call, **call.arguments)
    samples, dim = call.all(input), batching.shifted(call, dim, input.ndim)
    if (added := call.all(source)).shape != (*samples.shape[:dim], index.numel(), *samples.shape[dim + 1 :]):
        return NotImplemented
    return samples.scatter_add_(
        dim, _spread_index(call, index, dim, added.shape), added if alpha == 1 else added * alpha
    )


@batching_rule(embedding)
def _batched_embedding(call: Call, weight: Tensor, indices: Tensor, **options: Any) -> Any:
    if options["scale_grad_by_freq"] or weight.ndim != 2 or (call.has(weight) and options["padding_idx"] >= 0):
        return NotImplemented
    if not call.has(weight):
        return call.run()
    expect(call.all(indices) >= 0, "embedding(): an index is negative")
    return _batched_index(call, weight, (indices,))
