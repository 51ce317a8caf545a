"""NumPy's ways to cut a tensor: into a number of sections, or at indices."""

from __future__ import annotations

import itertools
import operator
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import composite
from numtorch.aten.memory.slicing import _slice, split_with_sizes
from numtorch.core import Tensor
from numtorch.core.shapes import as_ints, wrap_dim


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


@composite(overloads="sections; indices; tensor_indices_or_sections")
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
    return split_with_sizes(input, [(input.shape[dim] + cuts - 1 - number) // cuts for number in range(cuts)], dim)


def _define(name: str, last_dim: int, least_ndim: int, along: str) -> None:
    def split(
        input: Tensor, indices_or_sections: Any = None, *, sections: Any = None, indices: Any = None
    ) -> tuple[Tensor, ...]:
        cuts, dim = _cuts(name, indices_or_sections, sections, indices), min(last_dim, input.ndim - 1)
        if input.ndim < least_ndim:
            raise RuntimeError(f"{name}(): expected at least {least_ndim} dimensions, got shape {list(input.shape)}")
        if isinstance(cuts, int) and (not cuts or input.shape[dim] % cuts):
            raise RuntimeError(f"{name}(): dimension {dim} of size {input.shape[dim]} has no {cuts} equal sections")
        return tensor_split(input, cuts, dim)

    split.__doc__ = f"`tensor_split` along {along}. Sections must come out equal."
    composite(name=name, overloads="int; array")(split)


_define("hsplit", 1, 1, "the columns, or along a vector")
_define("vsplit", 0, 2, "the rows")
_define("dsplit", 2, 3, "dimension 2")
