"""Tensors that a module registers when they are assigned to it."""

from __future__ import annotations

from typing import Any

from numtorch.core.tensor import Tensor, wrap
from numtorch.ops.creation import empty
from numtorch.ops.subclasses import disabled_torch_function


def _given_or_empty(kind: str, data: Tensor | None) -> Tensor:
    if data is not None and not isinstance(data, Tensor):
        raise TypeError(f"{kind}(): argument 'data' must be a Tensor, not {type(data).__name__}")
    return empty(0) if data is None else data


class Parameter(Tensor):
    """A leaf over the memory of `data`, which optimizers train. Ops on it return plain tensors."""

    __torch_function__ = disabled_torch_function

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        data = _given_or_empty("Parameter", data)
        return wrap(data._spec, data._storage, data._ptr, cls).requires_grad_(requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Parameter:
        """The values alone: no gradient, and no attributes."""
        return type(self)(self.detach().clone(), self.requires_grad)

    def __repr__(self) -> str:
        return "Parameter containing:\n" + super().__repr__()


class _BufferType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and vars(instance).get("_is_buffer", False)


class Buffer(Tensor, metaclass=_BufferType):
    """State that is not trained, such as a running mean. Unless `persistent`, it stays out of the state dict.

    What this returns is a plain tensor with a mark on it, which `isinstance` recognises.
    """

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Any:
        data = _given_or_empty("Buffer", data)
        buffer = data.detach().requires_grad_(data.requires_grad)
        buffer.persistent, buffer._is_buffer = persistent, True
        return buffer
