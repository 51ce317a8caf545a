"""Encodings of class numbers, for `nn.functional`."""

from __future__ import annotations

from numtorch import dtypes
from numtorch.core.tensor import Tensor
from numtorch.ops.define import composite


@composite(function=False, method=False)
def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """A new last dimension, with 1 at each element's value and 0 elsewhere. By default it is just long enough."""
    if tensor.dtype is not dtypes.int64:
        raise RuntimeError(f"one_hot(): expected class numbers of torch.int64, got {tensor.dtype}")
    if num_classes == -1 and tensor.numel():
        num_classes = tensor.max().item() + 1
    if num_classes <= 0:
        raise RuntimeError(f"one_hot(): there must be at least one class, and num_classes comes to {num_classes}")
    return tensor.new_zeros((*tensor.shape, num_classes)).scatter_(-1, tensor.unsqueeze(-1), 1)
