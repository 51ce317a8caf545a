"""The sparse gradients of lookups, which have an entry for each index that was used."""

from __future__ import annotations

from numtorch.aten.define import composite
from numtorch.aten.factories.ranges import arange
from numtorch.aten.sparse.pattern import Pattern, unravelled
from numtorch.aten.sparse.tensor import from_values
from numtorch.core import Dims, Tensor
from numtorch.core.batching import BatchedTensor
from numtorch.core.formats import sparse_coo
from numtorch.core.levels import layers


@composite()
def embedding_sparse_backward(
    grad: Tensor, indices: Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    if any(isinstance(each, BatchedTensor) for x in (grad, indices) for each in layers(x)):
        raise RuntimeError("vmap: a sparse gradient cannot be batched. Make the embedding with sparse=False.")
    if scale_grad_by_freq:
        raise RuntimeError("embedding(): scale_grad_by_freq is not supported with sparse gradients")
    rows, values = indices.flatten().long(), grad.reshape(indices.numel(), grad.shape[-1])
    kept = rows != padding_idx if padding_idx >= 0 else ...
    return from_values(Pattern(sparse_coo, (num_weights,), rows[kept][None].clone()).check("embedding"), values[kept])


@composite()
def _gather_sparse_backward(grad: Tensor, size: Dims, dim: int, index: Tensor) -> Tensor:
    coordinates = unravelled(arange(index.numel(), device=index.device), index.shape[: len(size)] or (1,) * len(size))
    if size:
        coordinates[dim] = index.flatten()
    return from_values(Pattern(sparse_coo, size, coordinates).check("gather"), grad.flatten())
