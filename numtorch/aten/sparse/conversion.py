"""From one layout to another."""

from __future__ import annotations

import math
from typing import Any

from numtorch.aten.define import unsupported
from numtorch.aten.factories.ranges import arange
from numtorch.aten.indexing.searchsorted import _convert_indices_from_coo_to_csr
from numtorch.aten.sparse.construction import expect_layout
from numtorch.aten.sparse.pattern import Pattern, ravelled
from numtorch.aten.sparse.tensor import (
    INDEX_NAMES,
    Passing,
    SparseTensor,
    coalesced,
    flat_values,
    from_values,
    linear,
    unchanged,
    values_at,
    with_node,
)
from numtorch.autograd import no_grad
from numtorch.core import DType, Tensor, levels
from numtorch.core.formats import Layout, sparse_coo, sparse_csc, sparse_csr, strided
from numtorch.core.tensor import tensor_method
from numtorch.errors import not_supported


class ToSparseBackward0(Passing):
    __slots__ = ()


class ToDenseBackward0(Passing):
    __slots__ = ()


def in_layout(layout: Layout, pattern: Pattern, values: Tensor) -> SparseTensor:
    """From a coalesced COO pattern and its values."""
    if layout is sparse_coo:
        return from_values(pattern, values)
    if len(pattern.shape) < 2:
        raise RuntimeError(f"a tensor of {layout} needs two sparse dimensions, got {len(pattern.shape)}")
    *batch, lines, length = shape = pattern.shape
    coordinates = pattern.coordinates
    if layout is sparse_csc:
        coordinates, lines, length = coordinates[[*range(len(batch)), -1, -2]], length, lines
        order = ravelled(coordinates, (*batch, lines, length)).argsort()
        coordinates, values = coordinates[:, order], values[order]
    matrices = math.prod(batch)
    starts = _convert_indices_from_coo_to_csr(ravelled(coordinates[:-1], (*batch, lines)), matrices * lines)
    count = len(values) // max(matrices, 1)
    if batch:
        firsts = arange(matrices, device=starts.device).unsqueeze(1)
        starts = starts[firsts * lines + arange(lines + 1, device=starts.device)] - firsts * count
        if count * matrices != len(values) or (starts[:, -1] != count).any():
            raise RuntimeError(f"in a tensor of {layout}, all matrices of a batch must have as many entries")
    indices = starts.view(*batch, lines + 1), coordinates[-1].contiguous().view(*batch, count)
    return from_values(Pattern(layout, shape, *indices), values.reshape(*batch, count, *values.shape[1:]))


def _added_up(tensor: Any) -> Tensor:
    pattern, values = tensor._pattern, flat_values(tensor)
    return (
        values.new_zeros(math.prod(pattern.shape), *values.shape[1:])
        .index_add_(0, pattern.keys, values)
        .view(tensor.shape)
    )


@tensor_method
def to_dense(self: Tensor, dtype: DType | None = None, *, masked_grad: bool | None = True) -> Tensor:
    """The same elements with strides. A sparse tensor's gradient has its own entries; or without `masked_grad`, all."""
    if not isinstance(self, SparseTensor):
        return self if dtype is None else self.to(dtype)
    if masked_grad is not False:
        return _added_up(self).to(dtype or self.dtype)
    layout, dense_dim = self.layout, self.dense_dim()
    result = _added_up(self.detach())._shallow_copy()
    return with_node(result, ToDenseBackward0, self, [lambda x: to_sparse(x, layout=layout, dense_dim=dense_dim)]).to(
        dtype or self.dtype
    )


def _from_dense(tensor: Tensor, sparse_dims: int, layout: Layout) -> Tensor:
    if not min(1, tensor.ndim) <= sparse_dims <= tensor.ndim:
        raise RuntimeError(f"to_sparse(): cannot make {sparse_dims} of {tensor.ndim} dimensions sparse")
    is_stored = tensor != 0
    is_stored = is_stored.flatten(sparse_dims).any(-1) if sparse_dims < tensor.ndim else is_stored
    pattern = Pattern(sparse_coo, tensor.shape[:sparse_dims], is_stored.nonzero().t().contiguous(), is_coalesced=True)
    if levels.current():
        return in_layout(layout, pattern, values_at(tensor, pattern))
    with no_grad():
        result = in_layout(layout, pattern, values_at(tensor, pattern).contiguous())
    return with_node(result, ToSparseBackward0, tensor, [to_dense])


@tensor_method
def to_sparse(
    self: Tensor, sparse_dim: int | None = None, *, layout: Layout | None = None, blocksize: Any = None,
    dense_dim: int | None = None,
) -> Tensor:  # fmt: skip
    """The same elements in a sparse layout, by default COO. The last `dense_dim` dimensions stay dense."""
    layout = layout or sparse_coo
    if layout is strided:
        return to_dense(self)
    if layout not in INDEX_NAMES:
        raise not_supported(f"the layout {layout}")
    unsupported("to_sparse", blocksize=(blocksize, None))
    wanted = self.ndim - dense_dim if dense_dim is not None else sparse_dim
    if not isinstance(self, SparseTensor):
        return _from_dense(self, self.ndim if wanted is None else wanted, layout)
    if wanted not in (None, len(self._pattern.shape)):
        raise RuntimeError(f"to_sparse(): a sparse tensor keeps its {self.dense_dim()} dense dimensions")
    return self if self.layout is layout else linear(lambda: in_layout(layout, *coalesced(self)), (self, unchanged))


@tensor_method
def to_sparse_coo(self: Tensor) -> Tensor:
    """`to_sparse`"""
    return to_sparse(self)


@tensor_method
def to_sparse_csr(self: Tensor, dense_dim: int | None = None) -> Tensor:
    """`to_sparse`, in compressed rows."""
    return to_sparse(self, layout=sparse_csr, dense_dim=dense_dim)


@tensor_method
def to_sparse_csc(self: Tensor, dense_dim: int | None = None) -> Tensor:
    """`to_sparse`, in compressed columns."""
    return to_sparse(self, layout=sparse_csc, dense_dim=dense_dim)


@tensor_method
def coalesce(self: Tensor) -> Tensor:
    """A COO tensor with its entries in order, and those in one place added up."""
    if expect_layout("coalesce", self, sparse_coo).is_coalesced():
        return self
    return linear(
        lambda: from_values(*coalesced(self.clone() if self._pattern.is_ordered else self)), (self, unchanged)
    )


@tensor_method
def sparse_mask(self: Tensor, mask: Tensor) -> Tensor:
    """A sparse tensor with the mask's entries, and this tensor's elements there."""
    pattern = expect_layout("sparse_mask", mask, *INDEX_NAMES)._pattern
    if self.shape != mask.shape:
        raise RuntimeError(f"sparse_mask(): shapes {list(self.shape)} and {list(mask.shape)} differ")
    return from_values(pattern, values_at(self, pattern).clone())
