"""Functions of sparse tensors whose gradients keep to the tensors' own entries."""

from __future__ import annotations

import contextlib
from typing import Any

from numtorch.amp._casting import is_eligible
from numtorch.amp.autocast_mode import get_autocast_dtype, is_autocast_enabled
from numtorch.aten.factories.ranges import arange
from numtorch.aten.shape.cat import stack
from numtorch.aten.sparse import construction, products, reductions
from numtorch.aten.sparse.products import sampled_addmm
from numtorch.aten.sparse.tensor import SparseTensor
from numtorch.aten.tensor.storages import TYPE_PREFIXES
from numtorch.core import DType, Number, Tensor
from numtorch.core.formats import Layout, sparse_coo
from numtorch.core.shapes import as_ints
from numtorch.errors import explain_missing_names

__all__ = ["addmm", "check_sparse_tensor_invariants", "log_softmax", "mm", "sampled_addmm", "softmax", "spdiags", "sum"]


def mm(mat1: Tensor, mat2: Tensor, reduce: str | None = None) -> Tensor:
    """mat1 @ mat2. For CSR times dense, `reduce` may be "mean", "amax" or "amin" in the place of the sum."""
    if is_autocast_enabled(kind := "cuda" if mat1.is_cuda else "cpu"):
        mat1, mat2 = (x.to(get_autocast_dtype(kind)) if is_eligible(x, kind) else x for x in (mat1, mat2))
    return products.masked_mm(mat1, mat2) if reduce is None else products.reduced_mm(mat1, mat2, reduce)


def addmm(mat: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """beta * mat + alpha * mm(mat1, mat2)"""
    return products.added("sparse.addmm", mat, mm(mat1, mat2), beta, alpha)


def sum(input: Tensor, dim: Any = None, dtype: DType | None = None) -> Tensor:
    """The sum along some dimensions of a COO tensor, or of all. It is dense if no sparse dimension is left."""
    dims = None if dim is None else as_ints([dim] if isinstance(dim, int) else dim)
    result = reductions.total(construction.expect_layout("sparse.sum", input, sparse_coo), dims, False, dtype)
    return result if result.sparse_dim() else result.to_dense()


def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """Softmax over the entries of a COO tensor, as if all other elements were -inf."""
    return reductions.softmax(construction.expect_layout("sparse.softmax", input, sparse_coo).to(dtype), dim, False)


def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """The logarithm of each entry of `softmax`."""
    return reductions.softmax(construction.expect_layout("sparse.log_softmax", input, sparse_coo).to(dtype), dim, True)


def spdiags(diagonals: Tensor, offsets: Tensor, shape: Any, layout: Layout | None = None) -> Tensor:
    """A sparse matrix that has `diagonals[k, j]` in column j of the diagonal `offsets[k]`."""
    diagonals, offsets = diagonals.reshape(-1, diagonals.shape[-1]), offsets.reshape(-1, 1)
    if len(diagonals) != len(offsets) or len(offsets.unique()) != len(offsets) or len(shape) != 2:
        raise RuntimeError("spdiags(): expected one distinct offset for each diagonal, and the shape of a matrix")
    columns = arange(diagonals.shape[1], device=diagonals.device).expand_as(diagonals)
    is_inside = (columns >= offsets) & (columns - offsets < shape[0]) & (columns < shape[1])
    indices = stack([(columns - offsets)[is_inside], columns[is_inside]])
    return construction.sparse_coo_tensor(indices, diagonals[is_inside], shape).to_sparse(layout=layout)


class check_sparse_tensor_invariants(contextlib.ContextDecorator):
    """Whether a new compressed tensor must also have sorted, distinct indices. Bounds are checked in any case."""

    def __init__(self, enable: bool = True) -> None:
        self._is_on, self._before = enable, list[bool]()

    @staticmethod
    def is_enabled() -> bool:
        return construction.settings["checks_order"]

    @staticmethod
    def enable() -> None:
        construction.settings["checks_order"] = True

    @staticmethod
    def disable() -> None:
        construction.settings["checks_order"] = False

    def __enter__(self) -> None:
        self._before.append(self.is_enabled())
        construction.settings["checks_order"] = self._is_on

    def __exit__(self, *exception: object) -> None:
        construction.settings["checks_order"] = self._before.pop()


class _LegacyType(type):
    """`sparse.FloatTensor(indices, values, size)` and its kin."""

    dtype: DType

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        given = (args,) if all(isinstance(each, int) for each in args) else args
        return construction.sparse_coo_tensor(*(given if args else [(0,)]), dtype=cls.dtype, device=device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, SparseTensor) and instance.is_sparse and instance.dtype is cls.dtype


for _dtype, _prefix in TYPE_PREFIXES.items():
    globals()[f"{_prefix}Tensor"] = _LegacyType(f"{_prefix}Tensor", (), {"dtype": _dtype, "__module__": __name__})

explain_missing_names(__name__)
