"""Helpers about strides that wrapper subclasses use, under PyTorch's private names."""

from __future__ import annotations

from collections.abc import Sequence

from numtorch.core import Shape, Tensor, shapes
from numtorch.core.formats import MemoryFormat, suggested_format
from numtorch.errors import explain_missing_names


def make_contiguous_strides_for(shape: Sequence[int], row_major: bool = True) -> Shape:
    """Without `row_major`, those of a batch of matrices whose columns are contiguous."""
    order = list(range(len(shape)))[::-1]
    order[:2] = order[:2][:: 1 if row_major else -1]
    return shapes.dense_strides(tuple(shape), order)


def suggest_memory_format(x: Tensor) -> MemoryFormat:
    return suggested_format(x._spec)


explain_missing_names(__name__)
