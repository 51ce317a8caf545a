"""Numbers that a tensor's dtype cannot hold."""

from __future__ import annotations

import math
from typing import Any

from numtorch import dtypes
from numtorch.core import Tensor
from numtorch.dtypes import Category, DType, Number

_LARGEST = {dtype: dtypes.finfo(dtype).max for dtype in dtypes.MANTISSA_BITS}


def as_launch_argument(value: Any, dtype: DType) -> Any:
    """A launch takes an int as an int64. One that only a uint64 holds goes as its bits, or as a float."""
    if type(value) is not int or not 2**63 <= value < 2**64:
        return value
    return value - 2**64 if dtype is dtypes.uint64 else float(value) if dtype._category > Category.INTEGER else value


def check_fits(op: str, value: Tensor | Number, dtype: DType) -> None:
    """Refuse a value that the dtype cannot hold."""
    if isinstance(value, Tensor):
        if value.ndim:
            raise RuntimeError(f"{op}(): the value must be a number or a 0-dim tensor, got shape {list(value.shape)}")
        return
    if dtype is dtypes.bool or ((0 <= value.real <= 1 or dtype in dtypes.FLOAT8) and not value.imag):
        return
    if dtype._category is Category.INTEGER:
        low, high = dtypes.integer_range(dtype)
        fits = (low if dtype.is_signed or type(value) is not int else -high) <= value.real <= high
    else:
        fits = not math.isfinite(value.real) or abs(value.real) <= _LARGEST[dtype.to_real()]
    if not fits or (value.imag and not dtype.is_complex):
        raise RuntimeError(f"{op}(): value {value} cannot be converted to {dtype} without overflow")
