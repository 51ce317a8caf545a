"""What packages ask about function transforms, under PyTorch's private names. Levels are numbered from 1."""

from __future__ import annotations

import enum
from types import SimpleNamespace
from typing import Any

from numtorch._functorch.flat import _add_batch_dim, _remove_batch_dim
from numtorch.autograd.grad_level import GradTrackingTensor
from numtorch.core import Tensor, levels
from numtorch.core.batching import BatchedTensor
from numtorch.core.levels import LevelTensor

__all__ = ["TransformType", "_add_batch_dim", "_remove_batch_dim"]
TransformType = enum.Enum("TransformType", "Torch Vmap Grad Jvp Functionalize")
_KINDS = {"BatchLevel": "Vmap", "GradLevel": "Grad", "ForwardLevel": "Jvp", "FunctionalLevel": "Functionalize"}


def get_interpreter_stack() -> list[Any] | None:
    return [
        SimpleNamespace(
            key=lambda level=level: TransformType[_KINDS.get(type(level).__name__, "Torch")], level=lambda n=n: n
        )
        for n, level in enumerate(levels.current(), 1)
    ] or None


def peek_interpreter_stack() -> Any:
    return (get_interpreter_stack() or [None])[-1]


def maybe_current_level() -> int | None:
    return len(levels.current()) or None


def maybe_get_level(tensor: Tensor) -> int:
    """-1 for a plain tensor, and -2 for one whose transform has returned."""
    if not isinstance(tensor, LevelTensor):
        return -1
    return levels.current().index(tensor._level) + 1 if tensor._level in levels.current() else -2


def maybe_get_bdim(tensor: Tensor) -> int:
    return 0 if is_batchedtensor(tensor) else -1


def is_batchedtensor(tensor: Tensor) -> bool:
    return isinstance(tensor, BatchedTensor)


def is_legacy_batchedtensor(tensor: Tensor) -> bool:
    """PyTorch has a second, older `vmap`, and numtorch has one."""
    return False


def is_gradtrackingtensor(tensor: Tensor) -> bool:
    return isinstance(tensor, GradTrackingTensor)


def is_functorch_wrapped_tensor(tensor: Tensor) -> bool:
    return isinstance(tensor, LevelTensor)


def get_unwrapped(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, LevelTensor):
        raise RuntimeError("get_unwrapped(): no function transform wraps this tensor")
    return tensor._value
