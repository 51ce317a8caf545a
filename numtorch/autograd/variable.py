"""`Variable`, from before tensors had gradients of their own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numtorch.autograd import engine
from numtorch.core import Tensor


class _VariableType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)

    def __call__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        if not isinstance(data, Tensor):
            raise TypeError(f"Variable(): expected a Tensor, not {type(data).__name__}")
        return data.detach().requires_grad_(requires_grad)


class _Engine:
    def queue_callback(self, callback: Callable[[], None]) -> None:
        """From a hook or a `backward`: call this when the running backward pass has ended."""
        engine.current_task().callbacks.append(callback)


class Variable(metaclass=_VariableType):
    """`Variable(x, requires_grad)` is `x.detach().requires_grad_(requires_grad)`."""

    _execution_engine = _Engine()
