"""The `__torch_function__` protocol of subclasses, other classes and function modes.

Note [Function handlers]
A handler gets the very function that was called, and its arguments as they were passed. So `call_handlers` is reached
before the dispatcher, and the Function key has no kernels. No op's table has an entry with that key, which sends the
entry point down its slow path, where the arguments are still at hand. Public functions that are no ops have no table:
`core.interception` makes them call `intercept` for as long as a handler may want them.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from numtorch import dtypes
from numtorch.core.pytree import CONTAINERS, leaves
from numtorch.core.tensor import Tensor
from numtorch.dtypes import DType


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.modes: list[Any] = []
        self.skips_subclasses = self.skips_modes = self.is_in_mode = False


state = _PerThread()


def disabled_torch_function(func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """As a class's `__torch_function__`, this makes its instances behave as plain tensors do."""
    with skipping(modes=False):
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def skipping(modes: bool) -> Iterator[None]:
    """Inside the block, ops call no argument's `__torch_function__`; and if `modes`, no mode's either."""
    before = state.skips_subclasses, state.skips_modes
    state.skips_subclasses, state.skips_modes = True, modes or before[1]
    try:
        yield
    finally:
        state.skips_subclasses, state.skips_modes = before


def has_mode() -> bool:
    return bool(state.modes) and not state.skips_modes


def call_handlers(func: Any, overriders: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    types = tuple(map(type, overriders))
    if has_mode():
        mode, was_in_mode = state.modes.pop(), state.is_in_mode  # so that its own calls go to the next
        state.is_in_mode = True
        try:
            result = mode.__torch_function__(func, types, args, kwargs)
        finally:
            state.modes.append(mode)
            state.is_in_mode = was_in_mode
        if result is not NotImplemented:
            return result
    for each in overriders:
        if (result := each.__torch_function__(func, types, args, kwargs)) is not NotImplemented:
            return result
    names = ", ".join(cls.__name__ for cls in types) or "the mode"
    raise TypeError(f"no implementation of {func.__name__}(): __torch_function__ gave NotImplemented for {names}")


_PLAIN = frozenset({Tensor, *dtypes.OF_NUMBER, type(None), str, DType})


def handler_of(cls: type) -> Any:
    """The class's `__torch_function__`, or None. That of PyTorch's own tensors would only call the function again."""
    return None if hasattr(cls, "_cdata") else getattr(cls, "__torch_function__", None)


def overriding(values: Iterable[Any]) -> list[Any]:
    """One value of each class that has a `__torch_function__` of its own. Subclasses come before their bases."""
    found: list[Any] = []
    for value in () if state.skips_subclasses else values:
        for each in () if type(value) in _PLAIN else leaves(value) if isinstance(value, CONTAINERS) else (value,):
            cls = type(each)
            is_new = cls not in _PLAIN and cls not in map(type, found)
            if is_new and handler_of(cls) not in (None, disabled_torch_function):
                place = next((n for n, base in enumerate(found) if isinstance(each, type(base))), len(found))
                found.insert(place, each)
    return found


def intercept(func: Any, plain: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Hand a call of `func` to those who want it, or else to `plain`, which is what `func` does."""
    overriders = overriding((*args, *kwargs.values()))
    return call_handlers(func, overriders, args, kwargs) if overriders or has_mode() else plain(*args, **kwargs)


def has_torch_function(relevant_args: Iterable[Any]) -> bool:
    """Whether a mode, or one of these values, wants to handle a call."""
    return has_mode() or bool(overriding(relevant_args))


def has_torch_function_variadic(*relevant_args: Any) -> bool:
    """`has_torch_function` of its arguments."""
    return has_torch_function(relevant_args)


has_torch_function_unary = has_torch_function_variadic


def handle_torch_function(public_api: Any, relevant_args: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
    """Pass the call `public_api(*args, **kwargs)` to those that `has_torch_function` found."""
    return call_handlers(public_api, overriding(relevant_args), args, kwargs)
