"""NumPy's ways to cut a tensor: into a number of sections, or at indices."""

from __future__ import annotations

import itertools
import operator
from typing import Any

from numtorch import dtypes
from numtorch.aten.define.decorators import composite
from numtorch.aten.memory.slicing import _slice, split_with_sizes
from numtorch.core.shapes import as_ints, wrap_dim
from numtorch.core.tensor import Tensor


def _cuts(op: str, *spellings: Any) -> int | tuple[int, ...]:
    given = [each for each in spellings if each is not None]
    if len(given) != 1:
        raise TypeError(f"{op}(): give either a number of sections or a list of indices")
    (cuts,) = given
    if isinstance(cuts, Tensor):
        if cuts.dtype is not dtypes.int64 or cuts.ndim > 1 or not cuts.is_cpu:
            raise RuntimeError(f"{op}(): expected an int64 number or vector on the CPU, got {cuts._spec}")
        cuts = cuts.tolist()
    return as_ints(cuts) if isinstance(cuts, list | tuple) else operator.index(cuts)


@composite()
def tensor_split(
    input: Tensor, indices_or_sections: Any = None, dim: int = 0, *, sections: Any = None, indices: Any = None
) -> tuple[Tensor, ...]:
    """Views along `dim`: so many, of which the first are longer by one if need be; or those between the indices."""
    cuts = _cuts("tensor_split", indices_or_sections, sections, indices)
    if not input.ndim:
        raise RuntimeError("tensor_split(): a 0-dim tensor has no dimension to take apart")
    dim = wrap_dim("tensor_split", dim, input.ndim)
    if isinstance(cuts, tuple):
        return tuple(_slice(input, dim, start, stop, None) for start, stop in itertools.pairwise((0, *cuts, None)))
    if cuts <= 0:
        raise RuntimeError(f"tensor_split(): the number of sections must be positive, got {cuts}")
    size, longer = divmod(input.shape[dim], cuts)
    return split_with_sizes(input, [size + (number < longer) for number in range(cuts)], dim)


def _split_evenly(op: str, input: Tensor, least_ndim: int, dim: int, *spellings: Any) -> tuple[Tensor, ...]:
    cuts = _cuts(op, *spellings)
    if input.ndim < least_ndim:
        raise RuntimeError(f"{op}(): expected at least {least_ndim} dimensions, got shape {list(input.shape)}")
    if isinstance(cuts, int) and (not cuts or input.shape[dim] % cuts):
        raise RuntimeError(f"{op}(): dimension {dim} of size {input.shape[dim]} has no {cuts} equal sections")
    return tensor_split(input, cuts, dim)


@composite()
def hsplit(
    input: Tensor, indices_or_sections: Any = None, *, sections: Any = None, indices: Any = None
) -> tuple[Tensor, ...]:
    """`tensor_split` along the columns, or along a vector. Sections must come out equal."""
    return _split_evenly("hsplit", input, 1, int(input.ndim > 1), indices_or_sections, sections, indices)


@composite()
def vsplit(
    input: Tensor, indices_or_sections: Any = None, *, sections: Any = None, indices: Any = None
) -> tuple[Tensor, ...]:
    """`tensor_split` along the rows. Sections must come out equal."""
    return _split_evenly("vsplit", input, 2, 0, indices_or_sections, sections, indices)


@composite()
def dsplit(
    input: Tensor, indices_or_sections: Any = None, *, sections: Any = None, indices: Any = None
) -> tuple[Tensor, ...]:
    """`tensor_split` along dimension 2. Sections must come out equal."""
    return _split_evenly("dsplit", input, 3, 2, indices_or_sections, sections, indices)
