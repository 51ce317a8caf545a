"""Two bfloat16s in the place of one float32, which halves the steps of a product where the processor multiplies pairs.

The two are neighbours along the product's depth, the first in the low half. Copies and transpositions take a pair for
a float32, and only the register tile reads it as an int32: see `lang.multiply_add`.
"""

from __future__ import annotations

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.jit import target
from numtorch.kernels.jit.lang import (
    Pointer,
    Static,
    address_of,
    as_pointer,
    elementwise,
    lanes,
    load,
    outlined,
    splat,
    store,
)
from numtorch.kernels.scalar import Scalar, shift_right_logical

_HALVES = Static(dtypes.bfloat16)


def takes_pairs(dtype: DType) -> bool:
    return dtype is dtypes.bfloat16 and target.plans_pairs()


def factor_type(dtype: DType, joins: int) -> Static:
    """What the tile reads its factors as."""
    return Static(dtypes.int32 if joins else dtypes.compute_dtype(dtype))


def pair(low: Scalar, high: Scalar) -> Scalar:
    """Of two bfloat16s, or of floats that are rounded to them."""
    low_bits, high_bits = (each.to(dtypes.bfloat16).view(dtypes.int16).to(dtypes.int32) for each in (low, high))
    return ((low_bits & 0xFFFF) | (high_bits << 16)).view(dtypes.float32).to(dtypes.compute_dtype(low.dtype))


@elementwise
def exact_pair(low: Scalar, high: Scalar) -> Scalar:
    """Of float32s that were bfloat16s."""
    return (shift_right_logical(low.view(dtypes.int32), 16) | high.view(dtypes.int32)).view(dtypes.float32)


rounded_pair = elementwise(pair)
_as_float32 = elementwise(lambda value: value.to(dtypes.float32))  # float64 is compiled too, and never joined


@outlined
def join_rows(to: Pointer, to_step: int, source: Pointer, step: int, rows: int, columns: int) -> None:
    """Rows 2k and 2k + 1 become row k, which may be in the same memory."""
    for row in range(0, rows, 2):
        for i in range(0, columns, lanes(source)):
            second = load(source + ((row + 1) * step + i)) if row + 1 < rows else splat(0, source)
            store(to + (row // 2 * to_step + i), rounded_pair(load(source + (row * step + i)), second))


@outlined
def join_columns(source: Pointer, step: int, rows: int, columns: int) -> None:
    """Columns 2k and 2k + 1 become column k, in place."""
    for row in range(rows):
        halves = as_pointer(address_of(source + row * step), _HALVES)
        for i in range(0, columns, lanes(source)):
            store(halves + i, _as_float32(load(source + (row * step + i))))
