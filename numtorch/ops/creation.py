"""Factories."""

from __future__ import annotations

from numtorch.core.schema import Dims, Sizes
from numtorch.core.tensor import Tensor
from numtorch.dtypes import DType, Number
from numtorch.ops.copying import filled
from numtorch.ops.define import primitive


@primitive(function=False, is_flat=True)
def new_zeros(input: Tensor, size: Sizes, *, dtype: DType | None = None) -> Tensor:
    return filled(input._spec.reshaped(size, dtype), 0)


@primitive(function=False, is_flat=True)
def new_ones(input: Tensor, size: Sizes, *, dtype: DType | None = None) -> Tensor:
    return filled(input._spec.reshaped(size, dtype), 1)


@primitive(function=False, is_flat=True)
def new_full(input: Tensor, size: Dims, fill_value: Number, *, dtype: DType | None = None) -> Tensor:
    return filled(input._spec.reshaped(size, dtype), fill_value)
