"""Dealing a batch out to devices, and putting the results together. Both follow tuples, lists and dicts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from numtorch.aten.shape.cat import cat
from numtorch.core import CPU, DeviceLike, Tensor

__all__ = ["gather", "scatter", "scatter_kwargs"]


def _like(model: Any, items: Iterable[Any]) -> Any:
    return getattr(model, "_make", type(model))(items)


def scatter(inputs: Any, target_gpus: Sequence[DeviceLike], dim: int = 0) -> tuple[Any, ...]:
    """One part for each GPU, or fewer if a tensor has too few chunks. What is no tensor goes to all."""
    if isinstance(inputs, Tensor):
        chunks = inputs.chunk(len(target_gpus), dim)
        return tuple(chunk.to(gpu) for chunk, gpu in zip(chunks, target_gpus, strict=False))
    if not isinstance(inputs, tuple | list | dict) or not inputs:
        return (inputs,) * len(target_gpus)
    members = inputs.items() if isinstance(inputs, dict) else inputs
    parts = zip(*(scatter(member, target_gpus, dim) for member in members), strict=False)
    return tuple(_like(inputs, part) for part in parts)


def scatter_kwargs(
    inputs: Sequence[Any], kwargs: dict[str, Any] | None, target_gpus: Sequence[DeviceLike], dim: int = 0
) -> tuple[tuple[Any, ...], tuple[dict[str, Any], ...]]:
    """The positional and the keyword arguments for each GPU that has a part of the batch."""
    positional, named = zip(*scatter((tuple(inputs), kwargs or {}), target_gpus, dim), strict=True)
    return positional, named


def gather(outputs: Sequence[Any], target_device: DeviceLike, dim: int = 0) -> Any:
    """The inverse of `scatter`, on one device; -1 is the CPU. Tensors of no dimensions become a vector."""
    first = outputs[0]
    if isinstance(first, Tensor):
        moved = (each.to(CPU if target_device == -1 else target_device) for each in outputs)
        return cat([each if each.ndim else each.view(1) for each in moved], dim)
    if first is None:
        return None
    if not isinstance(first, tuple | list | dict):
        raise TypeError(f"gather(): expected tensors, or tuples, lists or dicts of them, got {type(first).__name__}")
    if any(len(each) != len(first) for each in outputs):
        raise ValueError(f"gather(): the results have different lengths: {[len(each) for each in outputs]}")
    if isinstance(first, dict):
        return _like(first, [(key, gather([each[key] for each in outputs], target_device, dim)) for key in first])
    return _like(first, [gather(parts, target_device, dim) for parts in zip(*outputs, strict=True)])
