"""Transposing, slicing and joining sparse tensors. But for a transposed compressed one, the results are no views."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numtorch.aten.factories.ranges import arange
from numtorch.aten.indexing.searchsorted import searchsorted
from numtorch.aten.shape.cat import cat
from numtorch.aten.shape.padding import constant_pad_nd
from numtorch.aten.sparse.construction import empty_sparse, expect_layout
from numtorch.aten.sparse.pattern import Pattern
from numtorch.aten.sparse.tensor import flat_values, from_values, linear, refusal, sparse_kernel, values_of
from numtorch.core import Shape, Tensor, wrap_dim
from numtorch.core.formats import sparse_coo, sparse_csc, sparse_csr
from numtorch.core.shapes import as_ints, wrap_dims
from numtorch.core.tensor import tensor_method


def _coo(shape: Sequence[int], coordinates: Tensor, values: Tensor, is_coalesced: bool | None = None) -> Tensor:
    return from_values(Pattern(sparse_coo, tuple(shape), coordinates, is_coalesced=is_coalesced), values)


def ranges(firsts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """For ranges laid end to end: which range each number is of, and the numbers."""
    owners = counts.repeat_interleave()
    return owners, arange(len(owners), device=counts.device) + (firsts - counts.cumsum(0) + counts)[owners]


@sparse_kernel("permute")
def _permute(input: Any, dims: Shape) -> Tensor:
    back = sorted(range(len(dims)), key=lambda place: dims[place] % len(dims))
    return linear(lambda: _permuted(input, dims), (input, lambda grad: grad.permute(back)))


def _permuted(input: Any, dims: Shape) -> Tensor:
    pattern, order = input._pattern, list(wrap_dims("permute", dims, input.ndim))
    count, shape = len(pattern.shape), [input.shape[dim] for dim in order]
    if len(order) != input.ndim or sorted(order[:count]) != list(range(count)):
        raise RuntimeError(f"permute(): {list(dims)} must order all dimensions, and keep sparse and dense ones apart")
    if input.is_sparse:
        values = values_of(input).permute(0, *(dim - count + 1 for dim in order[count:]))
        return _coo(shape[:count], pattern.coordinates[order[:count]], values)
    if order == list(range(input.ndim)):
        return from_values(pattern, values_of(input))
    if order != [*range(count - 2), count - 1, count - 2, *range(count, input.ndim)]:
        raise refusal("permute", input.layout, " but of its rows and columns")
    layout = sparse_csc if input.layout is sparse_csr else sparse_csr
    return from_values(Pattern(layout, tuple(shape[:count]), *pattern.indices), values_of(input))


@sparse_kernel("transpose")
def _transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    a, b = (wrap_dim("transpose", dim, input.ndim) for dim in (dim0, dim1))
    return _permute(input, tuple(b if dim == a else a if dim == b else dim for dim in range(input.ndim)))


@sparse_kernel("t")
def _t(input: Tensor) -> Tensor:
    if input.ndim > 2:
        raise RuntimeError(f"t(): expected at most 2 dimensions, got shape {list(input.shape)}")
    return _transpose(input, 0, -1)


@sparse_kernel("t_", "transpose_")
def _transpose_(input: Any, dim0: int = 0, dim1: int = -1) -> Tensor:
    if input.requires_grad:
        raise RuntimeError("transpose_(): a sparse tensor that requires grad cannot change its shape. Use transpose().")
    input.data = _transpose(input, dim0, dim1)
    return input


@sparse_kernel("unsqueeze")
def _unsqueeze(input: Any, dim: int) -> Tensor:
    pattern, dim = expect_layout("unsqueeze", input, sparse_coo)._pattern, wrap_dim("unsqueeze", dim, input.ndim + 1)
    if dim > len(pattern.shape):
        return from_values(pattern, values_of(input).unsqueeze(dim - len(pattern.shape) + 1))
    rows = pattern.coordinates
    coordinates = cat([rows[:dim], rows.new_zeros(1, rows.shape[1]), rows[dim:]])
    return _coo(
        (*pattern.shape[:dim], 1, *pattern.shape[dim:]), coordinates, values_of(input), pattern.is_marked_coalesced
    )


@sparse_kernel("index_select")
def _index_select(input: Any, dim: int, index: Tensor) -> Tensor:
    pattern, dim = expect_layout("index_select", input, sparse_coo)._pattern, wrap_dim("index_select", dim, input.ndim)
    if dim >= len(pattern.shape):
        return from_values(pattern, values_of(input).index_select(dim - len(pattern.shape) + 1, index))
    size, index = input.shape[dim], index.reshape(-1).long()
    if ((index < -size) | (index >= size)).any():
        raise IndexError(f"index_select(): an index is out of bounds for dimension {dim} with size {size}")
    (ordered, order), index = pattern.coordinates[dim].sort(stable=True), index.remainder(max(size, 1))
    firsts = searchsorted(ordered, index)
    owners, places = ranges(firsts, searchsorted(ordered, index, right=True) - firsts)
    coordinates = pattern.coordinates[:, order[places]]
    coordinates[dim] = owners
    return _coo(
        (*pattern.shape[:dim], len(index), *pattern.shape[dim + 1 :]), coordinates, values_of(input)[order[places]]
    )


@sparse_kernel("select")
def _select(input: Any, dim: int, index: int) -> Tensor:
    pattern, dim = input._pattern, wrap_dim("select", dim, input.ndim)
    count, size = len(pattern.shape), input.shape[dim]
    if not -size <= index < size:
        raise IndexError(f"select(): index {index} is out of bounds for dimension {dim} with size {size}")
    if dim >= count:
        return from_values(pattern, values_of(input).select(dim - count + len(pattern.entry_shape), index))
    shape = (*pattern.shape[:dim], *pattern.shape[dim + 1 :])
    if not input.is_sparse and dim < count - 2:
        indices = (each.select(dim, index) for each in pattern.indices)
        return from_values(Pattern(input.layout, shape, *indices), values_of(input).select(dim, index))
    kept = (pattern.coordinates[dim] == index % size).nonzero()[:, 0]
    values, others = flat_values(input)[kept], [each for each in range(count) if each != dim]
    if not others:
        return values.sum(0, dtype=values.dtype)
    return _coo(shape, pattern.coordinates[others][:, kept], values, pattern.is_marked_coalesced)


@sparse_kernel("unbind")
def _unbind(input: Tensor, dim: int) -> tuple[Tensor, ...]:
    return tuple(_select(input, dim, index) for index in range(input.size(dim)))


@sparse_kernel("narrow_copy")
def _narrow_copy(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    return _index_select(input, dim, arange(input.size(dim), device=input.device).narrow(0, start, length))


@sparse_kernel("cat")
def _cat(tensors: Sequence[Any], dim: int) -> Tensor:
    first, dim = tensors[0], wrap_dim("cat", dim, tensors[0].ndim)
    for each in tensors:
        others = [
            (*x.shape[:dim], *x.shape[dim + 1 :], expect_layout("cat", x, sparse_coo).sparse_dim())
            for x in (each, first)
        ]
        if others[0] != others[1]:
            raise RuntimeError(f"cat(): sparse tensors of shapes {list(first.shape)} and {list(each.shape)} do not fit")
    count, total, start, coordinates, values = first.sparse_dim(), sum(x.shape[dim] for x in tensors), 0, [], []
    for each in tensors:
        coordinates.append(each._pattern.coordinates.clone())
        values.append(values_of(each))
        if dim < count:
            coordinates[-1][dim] += start
        else:
            margins = [0, 0] * (each.ndim - 1 - dim) + [start, total - start - each.shape[dim]]
            values[-1] = constant_pad_nd(values[-1], margins)
        start += each.shape[dim]
    return _coo((*first.shape[:dim], total, *first.shape[dim + 1 :])[:count], cat(coordinates, 1), cat(values))


@sparse_kernel("stack")
def _stack(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return _cat([each.unsqueeze(dim) for each in tensors], dim)


@tensor_method
def sparse_resize_and_clear_(self: Tensor, size: Any, sparse_dim: int, dense_dim: int) -> Tensor:
    """Give a COO tensor a new shape, and no entries."""
    if len(size) != sparse_dim + dense_dim or expect_layout("sparse_resize_", self, sparse_coo).requires_grad:
        raise RuntimeError(
            "sparse_resize_(): the size must have sparse_dim + dense_dim dimensions, and no grad be required"
        )
    self.data = empty_sparse(sparse_coo, as_ints(size), self._elements, sparse_dim)
    return self


@tensor_method
def sparse_resize_(self: Tensor, size: Any, sparse_dim: int, dense_dim: int) -> Tensor:
    """Let the sparse dimensions of a COO tensor grow. One with no entries may take any shape."""
    if not self._nnz():
        return sparse_resize_and_clear_(self, size, sparse_dim, dense_dim)
    pattern, shape = expect_layout("sparse_resize_", self, sparse_coo)._pattern, as_ints(size)
    keeps_dense = sparse_dim == len(pattern.shape) and shape[sparse_dim:] == self.shape[sparse_dim:]
    if not keeps_dense or any(new < old for new, old in zip(shape, self.shape, strict=True)) or self.requires_grad:
        raise RuntimeError("sparse_resize_(): in a tensor with entries, the sparse dimensions may only grow")
    self.data = _coo(shape[:sparse_dim], pattern.coordinates, self._elements, pattern.is_marked_coalesced)
    return self
