"""A model's parameters as one vector."""

from __future__ import annotations

from collections.abc import Iterable

from numtorch.aten.shape.cat import cat
from numtorch.core import Tensor

__all__ = ["parameters_to_vector", "vector_to_parameters"]


def _on_one_device(op: str, parameters: Iterable[Tensor]) -> list[Tensor]:
    tensors = list(parameters)
    if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
        raise TypeError(f"{op}(): expected parameters on one device, got {', '.join(sorted(devices))}")
    return tensors


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """Their elements, one parameter after another."""
    return cat([tensor.reshape(-1) for tensor in _on_one_device("parameters_to_vector", parameters)])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """The inverse of `parameters_to_vector`. The parameters then share the memory of `vec`."""
    if not isinstance(vec, Tensor):
        raise TypeError(f"vector_to_parameters(): expected a Tensor, got {type(vec).__name__}")
    tensors = _on_one_device("vector_to_parameters", parameters)
    sizes = [tensor.numel() for tensor in tensors]
    if vec.ndim != 1 or len(vec) < sum(sizes):
        raise RuntimeError(f"vector_to_parameters(): expected a vector of {sum(sizes)}, got shape {list(vec.shape)}")
    for tensor, piece in zip(tensors, vec.detach()[: sum(sizes)].split(sizes), strict=True):
        tensor.data = piece.view_as(tensor)
