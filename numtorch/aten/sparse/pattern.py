"""Where a sparse tensor's stored elements, its *entries*, lie: its index tensors, and what follows from them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from numtorch.aten.define import composite
from numtorch.aten.factories.ranges import arange
from numtorch.aten.indexing.searchsorted import _convert_indices_from_coo_to_csr, searchsorted
from numtorch.aten.shape.cat import cat, stack
from numtorch.core import Shape, Tensor
from numtorch.core.formats import Layout, sparse_coo, sparse_csc, sparse_csr


@composite(function=True)
def _convert_indices_from_csr_to_coo(
    crow_indices: Tensor, col_indices: Tensor, *, out_int32: bool = False, transpose: bool = False
) -> Tensor:
    """The row and the column of each entry, after its place in any batch; with `transpose`, the column and the row."""
    entries = arange(col_indices.shape[-1], device=col_indices.device).expand(col_indices.shape).contiguous()
    rows = searchsorted(crow_indices[..., 1:].long().contiguous(), entries, right=True)
    leading = unravelled(arange(math.prod(rows.shape[:-1]), device=rows.device), rows.shape[:-1])
    pair = [rows.flatten(), col_indices.long().flatten()][:: -1 if transpose else 1]
    found = cat([leading.repeat_interleave(rows.shape[-1], 1), stack(pair)]) if rows.ndim > 1 else stack(pair)
    return found.int() if out_int32 else found


def ravelled(coordinates: Tensor, shape: Sequence[int]) -> Tensor:
    """Each entry's place in row-major order."""
    keys = coordinates[0] if len(coordinates) else coordinates.new_zeros(coordinates.shape[1])
    for dim in range(1, len(coordinates)):
        keys = coordinates[dim].add(keys, alpha=shape[dim])
    return keys.contiguous()


def unravelled(keys: Tensor, shape: Shape) -> Tensor:
    rows = []
    for size in shape[:0:-1]:
        keys, rest = keys // max(size, 1), keys
        rows.append(rest.sub(keys, alpha=size))
    return stack([keys, *rows[::-1]]) if shape else keys.new_zeros(0, len(keys))


def _check_range(op: str, indices: Tensor, size: int, dim: int) -> None:
    if indices.numel() and not indices.is_meta:
        low, high = (each.item() for each in indices.aminmax())
        if low < 0:
            raise RuntimeError(f"{op}(): found negative index {low} for dim {dim}")
        if high >= size:
            raise RuntimeError(f"{op}(): found index {high} for dim {dim} of size {size}")


class Pattern:
    """It never changes, and many tensors may share it. `shape` leaves out the dense dimensions.

    COO has one tensor of coordinates. CSR has where each row starts, and each entry's column. CSC is the reverse.
    """

    def __init__(self, layout: Layout, shape: Shape, *indices: Tensor, is_coalesced: bool | None = None) -> None:
        self.layout, self.shape, self.indices, self._is_coalesced = layout, tuple(shape), indices, is_coalesced
        self._derived: dict[str, Any] = {}
        self._versions = [each._version for each in indices]

    @property
    def entry_shape(self) -> Shape:
        """What the values' shape starts with."""
        return (self.indices[0].shape[1],) if self.layout is sparse_coo else tuple(self.indices[1].shape)

    def check(self, op: str) -> Pattern:
        if self.layout is sparse_coo:
            for dim, size in enumerate(self.shape):
                _check_range(op, self.indices[0][dim], size, dim)
            return self
        starts, others = self.indices
        lines, length = self.shape[-2:][:: 1 if self.layout is sparse_csr else -1]
        if starts.shape != (*self.shape[:-2], lines + 1) or others.shape[:-1] != self.shape[:-2]:
            raise RuntimeError(
                f"{op}(): indices of {list(starts.shape)} and {list(others.shape)} do not fit {list(self.shape)}"
            )
        _check_range(op, others, length, len(self.shape) - 1 - (self.layout is sparse_csc))
        is_wrong = (starts[..., 0] != 0) | (starts[..., -1] != others.shape[-1]) | (starts.diff() < 0).any(-1)
        if not starts.is_meta and is_wrong.any():
            raise RuntimeError(
                f"{op}(): the compressed indices must rise from 0 to the number of entries, {others.shape[-1]}"
            )
        return self

    def _once(self, name: str, derive: Any) -> Any:
        """A program may still write to the index tensors that it gave."""
        if (versions := [each._version for each in self.indices]) != self._versions:
            self.check("a sparse tensor whose indices were written to")
            self._derived, self._versions, self._is_coalesced = {}, versions, None
        if name not in self._derived:
            self._derived[name] = derive()
        return self._derived[name]

    @property
    def coordinates(self) -> Tensor:
        """A row for each dimension, and a column for each entry."""
        if self.layout is sparse_coo:
            return self._once("coordinates", lambda: self.indices[0])
        transposes = self.layout is sparse_csc
        return self._once("coordinates", lambda: _convert_indices_from_csr_to_coo(*self.indices, transpose=transposes))

    @property
    def keys(self) -> Tensor:
        return self._once("keys", lambda: ravelled(self.coordinates, self.shape))

    @property
    def is_marked_coalesced(self) -> bool:
        return bool(self._is_coalesced)

    @property
    def is_ordered(self) -> bool:
        """Whether the entries are in row-major order, with no two in one place."""
        return self._once("ordered", lambda: self._is_coalesced or bool((self.keys[1:] > self.keys[:-1]).all()))

    def merged(self) -> tuple[Pattern, Tensor | None]:
        """The coalesced COO pattern, and which of its entries each of these goes to; None if it is the same one."""

        def derive() -> tuple[Pattern, Tensor | None]:
            if self.is_ordered:
                return Pattern(sparse_coo, self.shape, self.coordinates, is_coalesced=True), None
            keys, places = self.keys.unique(return_inverse=True)
            return Pattern(sparse_coo, self.shape, unravelled(keys, self.shape), is_coalesced=True), places

        is_merged = self.layout is sparse_coo and self._is_coalesced and self.is_ordered
        return (self, None) if is_merged else self._once("merged", derive)

    def compressed_rows(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Of a matrix, or in CSC of its transpose: the starts, the columns, and the entries' order if that is new."""

        def derive() -> tuple[Tensor, Tensor, Tensor | None]:
            if self.layout is not sparse_coo:
                return self.indices[0].long(), self.indices[1].long(), None
            (rows, columns), order = self.indices[0], None
            if not self._is_coalesced and bool((rows[1:] < rows[:-1]).any()):
                rows, order = rows.sort(stable=True)
                columns = columns[order]
            return _convert_indices_from_coo_to_csr(rows, self.shape[0]), columns.contiguous(), order

        return self._once("rows", derive)

    def find(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """In a coalesced pattern: the entry at each of these places, and whether there is one. The last is a spare."""
        own = cat([self.keys, keys.new_full((1,), -1)])
        places = searchsorted(self.keys, keys)
        return places, own[places] == keys
