"""A weight as a direction and a length (Salimans and Kingma, 2016)."""

from __future__ import annotations

from numtorch import dtypes
from numtorch.core.tensor import Tensor
from numtorch.ops.define import composite
from numtorch.ops.fused import in_float32
from numtorch.ops.scaling import units_of


@composite(method=False)
def norm_except_dim(v: Tensor, pow: int = 2, dim: int = 0) -> Tensor:
    """The norm of each slice along `dim`, shaped to broadcast against `v`. A `dim` of -1 means the whole tensor."""
    if dim == -1:
        return v.norm(pow)
    shape = [1] * v.ndim
    shape[dim] = v.size(dim)
    return v.movedim(dim, 0).unsqueeze(-1).flatten(1).norm(pow, 1).view(shape)


@composite(function=True)
def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """`v`, with its slices along `dim` stretched to the lengths `g`."""
    if v.dtype in dtypes.HALVES:
        return in_float32(_weight_norm, v, g, dim)
    others = [d for d in range(v.ndim) if dim == -1 or d != dim % v.ndim]
    v = v / (units_of(v, others) if others else units_of(v.unsqueeze(-1), -1).squeeze(-1))
    return v * (g / norm_except_dim(v, 2, dim))
