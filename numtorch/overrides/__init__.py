"""`__torch_function__`: modes, and helpers for writing a function that takes part in the protocol."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, Self

from numtorch.aten.tensor import subclasses as _subclasses
from numtorch.core import dispatch_keys as _keys
from numtorch.core import interception as _interception
from numtorch.core import overloads as _overloads
from numtorch.core import overrides as _protocol
from numtorch.core.overrides import (
    handle_torch_function,
    has_torch_function,
    has_torch_function_unary,
    has_torch_function_variadic,
)
from numtorch.core.tensor import Tensor as _Tensor

__all__ = [
    "TorchFunctionMode", "handle_torch_function", "has_torch_function", "has_torch_function_unary",
    "has_torch_function_variadic", "is_tensor_like", "is_tensor_method_or_property", "resolve_name",
    "wrap_torch_function",
]  # fmt: skip


@functools.cache  # a mode must leave the methods that it entered, even if a program has replaced one since
def _plain_methods() -> list[Any]:
    return [method for _, method in _subclasses.plain_methods()]


def _count_modes(change: int) -> None:
    _interception.count_everywhere(change)
    _interception.count(_plain_methods(), change)


class TorchFunctionMode:
    """Inside its `with` block, on this thread, every function and method of numtorch calls `__torch_function__`.

    While that runs the mode is off, so calling `func(*args, **kwargs)` goes on to the next mode, or to the op.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __torch_function__")

    def __enter__(self) -> Self:
        _count_modes(1)
        _protocol.state.modes.append(self)
        _keys.local.keys.included |= _keys.FUNCTION
        return self

    def __exit__(self, *exception: object) -> None:
        _protocol.state.modes.pop()
        _count_modes(-1)
        if not _protocol.state.modes and not _protocol.state.is_in_mode:
            _keys.local.keys.included &= ~_keys.FUNCTION


def is_tensor_like(value: Any) -> bool:
    """Whether its class has a `__torch_function__`, as Tensor has."""
    return hasattr(type(value), "__torch_function__")


@functools.cache
def _names() -> dict[Any, str]:
    root, names = importlib.import_module("numtorch"), dict[Any, str]()
    for path in ("", "Tensor", "nn.functional", "linalg", "fft", "special"):
        parts = path.split(".") if path else []
        for name, member in vars(functools.reduce(getattr, parts, root)).items():
            is_public = not name.startswith("_") or name.endswith("__")
            if is_public and isinstance(member, FunctionType) and member.__name__.endswith(name):
                names.setdefault(member, ".".join(["torch", *parts, name]))
    return names


def resolve_name(f: Any) -> str | None:
    """The public name of a function that a handler was given, such as "torch.nn.functional.relu"."""
    return str(f) if isinstance(f, _overloads.OpOverload | _overloads.OpOverloadPacket) else _names().get(f)


def wrap_torch_function(dispatcher: Callable[..., Iterable[Any]]) -> Callable[[Any], Any]:
    """A decorator that lets a function be overridden by the values that `dispatcher` picks from its arguments."""

    def decorate(function: Any) -> Any:
        @functools.wraps(function)
        def overridable(*args: Any, **kwargs: Any) -> Any:
            relevant = list(dispatcher(*args, **kwargs))
            if has_torch_function(relevant):
                return handle_torch_function(overridable, relevant, *args, **kwargs)
            return function(*args, **kwargs)

        return overridable

    return decorate


def is_tensor_method_or_property(func: Any) -> bool:
    """Whether a handler was given a member of Tensor, and not a function."""
    name = getattr(func, "__name__", "")
    return name == "__get__" or getattr(_Tensor, name, None) is func
