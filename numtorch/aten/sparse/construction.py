"""Making sparse tensors from indices and values, and reading those back. Indices are always checked."""

from __future__ import annotations

from typing import Any

from numtorch import dtypes
from numtorch.aten.define import export
from numtorch.aten.define.factory import SPARSE_FORMS
from numtorch.aten.sparse.pattern import Pattern
from numtorch.aten.sparse.tensor import INDEX_NAMES, SparseTensor, from_values, values_of
from numtorch.aten.tensor.construction import as_tensor
from numtorch.core import DType, Shape, Tensor
from numtorch.core.formats import Layout, sparse_coo, sparse_csc, sparse_csr
from numtorch.core.interception import Audience
from numtorch.core.shapes import as_ints
from numtorch.core.tensor import tensor_method, tensor_method_named
from numtorch.errors import not_supported

settings = {"checks_order": False}  # see `sparse.check_sparse_tensor_invariants`


def _as_indices(op: str, indices: Any, values: Tensor) -> Tensor:
    given = as_tensor(indices, dtype=None if isinstance(indices, Tensor) or hasattr(indices, "dtype") else dtypes.int64)
    if given.is_complex():
        raise RuntimeError(f"{op}(): indices must be integers, got {given.dtype}")
    return given.detach().to(values.device, given.dtype if given.dtype is dtypes.int32 else dtypes.int64)


def _as_values(values: Any, dtype: DType | None, device: Any, indices: Any) -> Tensor:
    home = getattr(values, "device", None) or getattr(indices, "device", None)
    return as_tensor(values, dtype=dtype, device=device or (home if not isinstance(home, str) else None))


def _finished(
    op: str, pattern: Pattern, values: Tensor, shape: Shape, requires_grad: bool, checks_order: Any
) -> Tensor:
    expected = (*pattern.entry_shape, *shape[len(pattern.shape) :])
    if values.shape != expected:
        raise RuntimeError(
            f"{op}(): for these indices and size, values must have shape {list(expected)}, got {list(values.shape)}"
        )
    pattern.check(op)
    if (settings["checks_order"] if checks_order is None else checks_order) and pattern.layout is not sparse_coo:
        rows = Pattern(
            sparse_csr,
            pattern.shape if pattern.layout is sparse_csr else (*pattern.shape[:-2], *pattern.shape[:-3:-1]),
            *pattern.indices,
        )
        if not rows.is_ordered:
            raise RuntimeError(f"{op}(): the indices within each row or column must be sorted and distinct")
    tensor = from_values(pattern, values)
    return tensor.detach().requires_grad_() if requires_grad else tensor


def empty_sparse(layout: Layout, shape: Shape, like: Tensor, sparse_dims: int | None = None) -> Tensor:
    """One with no entries."""
    if layout not in INDEX_NAMES:
        raise not_supported(f"the layout {layout}")
    count = len(shape) if sparse_dims is None else sparse_dims
    if layout is sparse_coo:
        pattern = Pattern(layout, shape[:count], like.new_zeros((count, 0), dtype=dtypes.int64), is_coalesced=True)
    elif count < 2:
        raise RuntimeError(f"a tensor of {layout} needs at least two dimensions, got shape {list(shape)}")
    else:
        batch, lines = shape[: count - 2], shape[count - 2 + (layout is sparse_csc)]
        pattern = Pattern(
            layout, shape[:count], *(like.new_zeros((*batch, n), dtype=dtypes.int64) for n in (lines + 1, 0))
        )
    return from_values(pattern, like.new_zeros((*pattern.entry_shape, *shape[count:])))


SPARSE_FORMS["empty"] = empty_sparse


@export(audience=Audience.NOBODY)
def sparse_coo_tensor(
    indices: Any = None, values: Any = None, size: Any = None, *, dtype: DType | None = None, device: Any = None,
    pin_memory: bool = False, requires_grad: bool = False, check_invariants: bool | None = None,
    is_coalesced: bool | None = None,
) -> Tensor:  # fmt: skip
    """A sparse tensor with `values[n]` at the coordinates `indices[:, n]`. Values in one place add up.

    By default its size just holds them. With a size alone, it is empty.
    """
    op = "sparse_coo_tensor"
    if values is None:
        like = as_tensor([], dtype=dtype, device=device)
        return empty_sparse(sparse_coo, as_ints(indices if size is None else size), like).requires_grad_(requires_grad)
    values = _as_values(values, dtype, device, indices)
    values, indices = values if values.ndim else values.reshape(1), _as_indices(op, indices, values).long()
    if indices.ndim != 2:
        raise RuntimeError(f"{op}(): indices must be sparse_dim x nnz, got shape {list(indices.shape)}")
    if size is None:
        size = (
            *((indices.amax(1) + 1).clamp(min=0).tolist() if indices.shape[1] else [0] * len(indices)),
            *values.shape[1:],
        )
    if len(shape := as_ints(size)) != len(indices) + values.ndim - 1:
        raise RuntimeError(
            f"{op}(): expected {len(indices)} sparse and {values.ndim - 1} dense dimensions, got size {list(shape)}"
        )
    pattern = Pattern(sparse_coo, shape[: len(indices)], indices, is_coalesced=indices.shape[1] < 2 or None)
    tensor = _finished(op, pattern, values.pin_memory() if pin_memory else values, shape, requires_grad, None)
    return _coalesced_(tensor, True) if is_coalesced else tensor


@export(audience=Audience.NOBODY)
def sparse_compressed_tensor(
    compressed_indices: Any, plain_indices: Any, values: Any, size: Any = None, *, dtype: DType | None = None,
    layout: Layout | None = None, device: Any = None, pin_memory: bool = False, requires_grad: bool = False,
    check_invariants: bool | None = None,
) -> Tensor:  # fmt: skip
    """`sparse_csr_tensor` or `sparse_csc_tensor`, as `layout` says."""
    if layout not in (sparse_csr, sparse_csc):
        raise not_supported(f"sparse_compressed_tensor(): layout={layout}")
    op, values = f"{layout._name}_tensor", _as_values(values, dtype, device, plain_indices)
    starts, others = (_as_indices(op, each, values) for each in (compressed_indices, plain_indices))
    if starts.dtype is not others.dtype:
        starts, others = starts.long(), others.long()
    if not starts.ndim or starts.ndim != others.ndim or not starts.shape[-1]:
        raise RuntimeError(
            f"{op}(): indices of shapes {list(starts.shape)} and {list(others.shape)} do not go together"
        )
    if size is None:
        length = (
            max(others.max().item() + 1, starts.diff().max().item() if starts.shape[-1] > 1 else 0)
            if others.numel()
            else 0
        )
        matrix = (starts.shape[-1] - 1, length)[:: 1 if layout is sparse_csr else -1]
        size = (*starts.shape[:-1], *matrix, *values.shape[others.ndim :])
    if len(shape := as_ints(size)) < starts.ndim + 1:
        raise RuntimeError(
            f"{op}(): size {list(shape)} has too few dimensions for indices of shape {list(starts.shape)}"
        )
    pattern = Pattern(layout, shape[: starts.ndim + 1], starts, others)
    return _finished(op, pattern, values.pin_memory() if pin_memory else values, shape, requires_grad, check_invariants)


@export(audience=Audience.NOBODY)
def sparse_csr_tensor(crow_indices: Any, col_indices: Any, values: Any, size: Any = None, **options: Any) -> Tensor:
    """A sparse matrix whose row i has the values from `crow_indices[i]` to `crow_indices[i + 1]`, in those columns."""
    return sparse_compressed_tensor(crow_indices, col_indices, values, size, **{"layout": sparse_csr} | options)


@export(audience=Audience.NOBODY)
def sparse_csc_tensor(ccol_indices: Any, row_indices: Any, values: Any, size: Any = None, **options: Any) -> Tensor:
    """`sparse_csr_tensor`, by columns."""
    return sparse_compressed_tensor(ccol_indices, row_indices, values, size, **{"layout": sparse_csc} | options)


def _rebuild_sparse_tensor(layout: Any, data: Any) -> Tensor:
    """Users' files call `_utils._rebuild_sparse_tensor`, with PyTorch's arguments. They are untrusted."""
    tensors = data[: 2 if layout is sparse_coo else 3]
    if not all(isinstance(each, Tensor) for each in tensors) or any(x.is_floating_point() for x in tensors[:-1]):
        raise RuntimeError("a stored sparse tensor is damaged: its indices are not tensors of integers")
    if layout is sparse_coo:
        return sparse_coo_tensor(*data[:3], is_coalesced=data[3] if len(data) > 3 else None)
    return sparse_compressed_tensor(*data, layout=layout)


_rebuild_sparse_tensor.__module__ = "numtorch._utils"


def _reduced(self: SparseTensor, protocol: Any) -> tuple[Any, ...]:
    marks = (self._pattern.is_marked_coalesced,) * self.is_sparse
    data = (*self._pattern.indices, self._elements.detach(), self.shape, *marks)
    return _rebuild_sparse_tensor, (self.layout, data)


SparseTensor.__reduce_ex__ = _reduced  # type: ignore[method-assign,assignment]


def expect_layout(op: str, tensor: Tensor, *layouts: Layout) -> Any:
    if tensor.layout not in layouts:
        raise RuntimeError(f"{op}(): expected a tensor of {' or '.join(map(str, layouts))}, got {tensor.layout}")
    return tensor


def _define_reader(name: str, layout: Layout, place: int) -> None:
    @tensor_method_named(name)
    def read(self: Tensor) -> Tensor:
        """An index tensor of a sparse tensor."""
        return expect_layout(name, self, layout)._pattern.indices[place].detach()


for _layout, _names in INDEX_NAMES.items():
    for _place, _name in enumerate(_names):
        _define_reader("_" * (_layout is sparse_coo) + _name, _layout, _place)


def _define_copy(name: str) -> None:
    def copied(input: Tensor) -> Tensor:
        """A copy of this part of a sparse tensor."""
        return getattr(input, name)().clone()

    copied.__name__ = copied.__qualname__ = f"{name}_copy"
    export(copied)


for _name in ("values", *(name for names in INDEX_NAMES.values() for name in names)):
    _define_copy(_name)


def _need_coalesced(op: str, tensor: Tensor) -> Any:
    if expect_layout(op, tensor, *INDEX_NAMES).is_sparse and not tensor.is_coalesced():
        raise RuntimeError(f"Cannot get {op} on an uncoalesced tensor, please call .coalesce() first")
    return tensor


@tensor_method
def indices(self: Tensor) -> Tensor:
    """The coordinates of the entries of a coalesced COO tensor, one in each column."""
    return _need_coalesced("indices", self)._indices()


@tensor_method
def values(self: Tensor) -> Tensor:
    """The entries' values, in the same memory. A COO tensor must be coalesced."""
    return values_of(_need_coalesced("values", self))


@tensor_method
def _values(self: Tensor) -> Tensor:
    """`values` with no history, of a COO tensor that need not be coalesced."""
    return expect_layout("_values", self, *INDEX_NAMES)._elements.detach()


@tensor_method
def _nnz(self: Tensor) -> int:
    """The number of entries; in a batch of compressed matrices, of each."""
    return expect_layout("_nnz", self, *INDEX_NAMES)._pattern.entry_shape[-1]


@tensor_method
def is_coalesced(self: Tensor) -> bool:
    """Whether a COO tensor is known to have its entries in order, and no two in one place."""
    return expect_layout("is_coalesced", self, sparse_coo)._pattern.is_marked_coalesced


@tensor_method
def _coalesced_(self: Tensor, coalesced: bool) -> Tensor:
    """Mark a COO tensor. A claim that is false is not believed."""
    pattern = expect_layout("_coalesced_", self, sparse_coo)._pattern
    self._pattern = Pattern(sparse_coo, pattern.shape, *pattern.indices, is_coalesced=coalesced and pattern.is_ordered)
    return self


@tensor_method
def sparse_dim(self: Tensor) -> int:
    """How many dimensions the indices span, batches aside."""
    return 0 if not isinstance(self, SparseTensor) else len(self._pattern.shape) if self.is_sparse else 2


@tensor_method
def dense_dim(self: Tensor) -> int:
    """How many dimensions each value has."""
    return self.ndim - len(self._pattern.shape) if isinstance(self, SparseTensor) else self.ndim
