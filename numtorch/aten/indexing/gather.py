"""Reading and writing at tensors of indices."""

from __future__ import annotations

from collections.abc import Sequence

from numtorch import dtypes
from numtorch.aten.define import check_fits, widened
from numtorch.aten.define.decorators import IMPLICIT, Op, composite, out_of_place, primitive, unsupported
from numtorch.aten.indexing.offsets import Lookup, plan_aligned, plan_outer, plan_subscript, read, write
from numtorch.aten.pointwise.arithmetic import scaled, where
from numtorch.core import Number, Out, Shape, Spec, Tensor, shapes, wrap_dim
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
    return write(lookup, input, indices, source, True, alpha)


index_add = out_of_place(index_add_, contiguous_format, out=Out.EXACT)


def _filled_total(grad: Tensor, dim: int, index: Tensor) -> Tensor:
    """A slice that is named twice counts once."""
    return where(index_fill_(grad.new_zeros(grad.shape, dtype=dtypes.bool), dim, index, True), grad, 0).sum()


@primitive(
    {"input": lambda grad, dim, index: index_fill(grad, dim, index, 0), "value": _filled_total},
    overloads="int_Scalar(self, dim, index, value: Number); int_Tensor",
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
    }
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


@primitive(
    lambda grad, input_spec, dim, index: grad.new_zeros(input_spec.shape).scatter_add_(dim, index, grad),
    out=Out.EXACT | Out.APART,
)
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """result[i, j] = input[index[i, j], j] for dim 0, and likewise for any dimension and rank."""
    unsupported("gather", sparse_grad=(sparse_grad, False))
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
    lambda grad, input_spec, index: put_(grad.new_zeros(input_spec.shape), index, grad, True), out=Out.EXACT | Out.APART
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
    }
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
    grad: Tensor, weight_spec: Spec, indices: Tensor, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    return embedding_dense_backward(grad, indices, weight_spec.shape[0], padding_idx, scale_grad_by_freq)


@primitive(_embedding_gradient, method=False)
def embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Tensor:
    """The rows of `weight` that `indices` name. Row `padding_idx`, unless that is -1, gets no gradient.

    With `scale_grad_by_freq`, a row's gradient is divided by how often `indices` has it.
    """
    if sparse:
        unsupported("embedding", sparse=(sparse, False))
    if weight._spec.ndim != 2:
        raise RuntimeError(f"embedding(): 'weight' must be 2-D, got shape {list(weight.shape)}")
    if weight._spec.strides[1] > 1 and indices._spec.numel > weight._spec.shape[0]:  # one transposition serves all
        weight = weight.contiguous()
    return read(plan_outer("embedding", weight._spec, (0,), (indices._spec,)), weight, [indices])
