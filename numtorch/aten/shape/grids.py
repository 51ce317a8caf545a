"""Lists of coordinates and of choices."""

from __future__ import annotations

import math
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import composite, export
from numtorch.aten.define.factory import factory
from numtorch.aten.factories.ranges import arange
from numtorch.aten.shape.cat import cat, stack
from numtorch.aten.shape.repeat import meshgrid, run_numbers
from numtorch.core import Device, Tensor
from numtorch.core.shapes import as_ints
from numtorch.dtypes import Category, DType
from numtorch.kernels.recording import is_compiling


def _ranges(starts: Tensor, stops: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """All of range(starts[i], stops[i]) end to end, `total` numbers; and before them, the `i` of each."""
    counts = stops - starts
    owners = run_numbers(counts, total)
    return owners, arange(total, device=starts.device) + (stops - counts.cumsum(0))[owners]


def _triangle_indices(op: str, row: int, col: int, offset: int, dtype: DType | None, device: Device | None) -> Tensor:
    if row < 0 or col < 0:
        raise RuntimeError(f"{op}(): a matrix cannot have {row} rows and {col} columns")
    if dtype not in (None, dtypes.int32, dtypes.int64):
        raise NotImplementedError(f"{op}() is not implemented for {dtype}")
    is_lower = op == "tril_indices"
    first = max(-row, min(offset + is_lower, col))  # the first row's number of elements left of the border
    left = sum(
        sign * math.comb(max(end, 0), 2) for sign, end in ((1, first + row), (-1, first), (-1, first + row - col))
    )
    borders = arange(row, device=device)
    if borders.is_cpu and row * col <= 4 * (left if is_lower else row * col - left) and not is_compiling():
        everything = borders.new_ones((row, col), dtype=dtypes.bool)
        return (everything.tril_ if is_lower else everything.triu_)(offset).nonzero().t().to(dtype or dtypes.int64)
    borders = (borders + first).clamp_(0, col)
    if is_lower:
        return stack(_ranges(borders.new_zeros(()), borders, left)).to(dtype or dtypes.int64)
    return stack(_ranges(borders, borders.new_full((), col), row * col - left)).to(dtype or dtypes.int64)


@factory(is_composite=True)
def tril_indices(row: int, col: int, offset: int = 0, *, dtype: DType | None, device: Device | None) -> Tensor:
    """The rows, and below them the columns, of the elements that `tril` keeps, in row-major order."""
    return _triangle_indices("tril_indices", row, col, offset, dtype, device)


@factory(is_composite=True)
def triu_indices(row: int, col: int, offset: int = 0, *, dtype: DType | None, device: Device | None) -> Tensor:
    """The rows, and below them the columns, of the elements that `triu` keeps, in row-major order."""
    return _triangle_indices("triu_indices", row, col, offset, dtype, device)


@composite(method=False)
def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """A row for each way to choose `r` of a vector's elements, in the order of `itertools`."""
    if input.ndim != 1 or r < 0:
        raise RuntimeError(f"combinations(): cannot choose {r} from shape {list(input.shape)}; expected a vector")
    # Less its place in the row, a choice without replacement is one with it, from fewer elements.
    count = len(input) if with_replacement else len(input) - r + 1
    if not r or count <= 0:
        return input[:0].reshape(0, r).clone() if r else input.new_empty(0)
    chosen = arange(count, device=input.device).unsqueeze(1)
    for length in range(2, r + 1):
        owners, following = _ranges(chosen[:, -1], chosen.new_full((), count), math.comb(count + length - 1, length))
        chosen = cat([chosen[owners], following.unsqueeze(1)], 1)
    return input[chosen if with_replacement else chosen + arange(r, device=input.device)]


@export
def cartesian_prod(*tensors: Tensor) -> Tensor:
    """A row for each way to take one element from each vector. A lone vector is returned as it is."""
    if any(isinstance(tensor, Tensor) and tensor.ndim != 1 for tensor in tensors):
        raise RuntimeError(f"cartesian_prod(): expected vectors, got shapes {[list(x.shape) for x in tensors]}")
    grids = meshgrid(tensors, indexing="ij")
    return tensors[0] if len(tensors) == 1 else stack(grids, -1).flatten(0, -2)


@composite(method=False)
def unravel_index(indices: Tensor, shape: Any) -> tuple[Tensor, ...]:
    """The coordinates, a tensor for each dimension, of these places in a flattened tensor of `shape`."""
    if indices.dtype._category is not Category.INTEGER:
        raise TypeError(f"unravel_index(): expected integer indices, got {indices.dtype}")
    sizes = as_ints(shape if isinstance(shape, list | tuple) else [shape])
    if min(sizes, default=0) < 0:
        raise ValueError(f"unravel_index(): a size cannot be negative, got {list(sizes)}")
    places = indices.long()
    coordinates = [places // math.prod(sizes[dim + 1 :]) % size for dim, size in enumerate(sizes)]
    return stack(coordinates, -1).unbind(-1) if sizes else ()
