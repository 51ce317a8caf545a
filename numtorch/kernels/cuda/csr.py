"""A matrix in compressed rows times a dense one: a thread for each element, so that a warp reads along a row."""

from __future__ import annotations

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.cuda.launch import THREADS, Known, Target, array, prepare
from numtorch.kernels.cuda.walk import grid_position, lesser, like
from numtorch.kernels.jit.staging import Array, load, staged, store
from numtorch.kernels.scalar import Scalar, constant, small_divmod
from numtorch.kernels.space import Launch, ceil_div


@staged
def _divide(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    return small_divmod(a, b)


@staged
def _zero(like: Array) -> Scalar:
    return constant(0, like.dtype)


def product(
    result: Array, starts: Array, columns: Array, values: Array, dense: Array, count: Scalar, width: Scalar,
    entries: Scalar, total: Scalar,
) -> None:  # fmt: skip
    item = grid_position(total)
    if item < total:
        row, place = _divide(item, width)
        entry, stop, partial = load(starts, row), lesser(load(starts, row + 1), entries), _zero(result)
        while entry < stop:
            column = load(columns, entry) if entry >= 0 else like(-1, entry)
            if column >= 0 and column < count:
                partial = partial + load(values, entry) * load(dense, column * width + place)
            entry = entry + 1
        store(result, item, partial)


def plan_csr_matmul(target: Target, dtype: DType, rows: int, columns: int, width: int, entries: int) -> Launch:
    """As the CPU's, but it passes over an entry that is out of bounds. Its callers have checked them."""
    counts = (Known(dtypes.int64, count) for count in (columns, width, entries, rows * width))
    arrays = array(dtype), array(dtypes.int64), array(dtypes.int64), array(dtype), array(dtype)
    return prepare(target, product, *arrays, *counts, blocks=ceil_div(rows * width, THREADS))
