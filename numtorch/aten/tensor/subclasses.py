"""Subclasses of Tensor, and the `__torch_function__` protocol that they share with function modes.

A subclass's instances carry the Function key, so ops on plain tensors pay nothing for any of this.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

from numtorch.aten.memory.views import alias
from numtorch.core import dispatcher
from numtorch.core.dispatch_keys import FUNCTION, DispatchKey, DispatchKeySet
from numtorch.core.dispatcher import OperatorEntry
from numtorch.core.overloads import as_call
from numtorch.core.tensor import Tensor, tensor_method, wrap_at

_PLAIN_KEYS: Any = vars(Tensor)["_keys"]
_KEYS_WITH_FUNCTION = property(lambda self: _PLAIN_KEYS.__get__(self) | FUNCTION, _PLAIN_KEYS.__set__)
_INTERCEPTED_SPECIAL_METHODS = ("__getitem__", "__setitem__")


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


def overriding(values: Iterable[Any]) -> list[Any]:
    """One value of each class that has a `__torch_function__` of its own. Subclasses come before their bases."""
    found: list[Any] = []
    for value in () if state.skips_subclasses else values:
        for each in value if isinstance(value, list | tuple) else (value,):
            cls = type(each)
            is_new = cls is not Tensor and all(type(other) is not cls for other in found)
            if is_new and getattr(cls, "__torch_function__", disabled_torch_function) is not disabled_torch_function:
                found.insert(
                    next((n for n, base in enumerate(found) if isinstance(each, type(base))), len(found)), each
                )
    return found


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


def intercept(func: Any, plain: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a public function that is no op. `plain` is what it does."""
    overriders = overriding((*args, *kwargs.values()))
    return call_handlers(func, overriders, args, kwargs) if overriders or has_mode() else plain(*args, **kwargs)


def _for_function_key(op: OperatorEntry, keys: DispatchKeySet, *arguments: Any) -> Any:
    overriders = overriding(arguments)
    if overriders or has_mode():
        return call_handlers(op.entry, overriders, *as_call(op, arguments, by_keyword=True))
    return op.redispatch(keys, *arguments)


dispatcher.register_fallback(DispatchKey.Function, _for_function_key)


def _checked(cls: Any) -> Any:
    if not (isinstance(cls, type) and issubclass(cls, Tensor)):
        raise TypeError(f"expected a subclass of Tensor, got {cls!r}")
    return cls


@tensor_method
def as_subclass(self: Tensor, cls: type[Tensor]) -> Any:
    """A view of this tensor, with its history, as an instance of `cls`."""
    with skipping(modes=True):
        view = alias(self)
    view.__class__ = _checked(cls)
    return view


def _make_subclass(cls: type[Tensor], data: Tensor, require_grad: bool = False) -> Any:
    """A leaf of class `cls` over the memory of `data`."""
    with skipping(modes=True):
        return wrap_at(data._spec, data._storage, data._offset, _checked(cls)).requires_grad_(require_grad)


def _converted(result: Any, cls: type[Tensor]) -> Any:
    if isinstance(result, list | tuple) and any(isinstance(each, Tensor | list | tuple) for each in result):
        return getattr(result, "_make", type(result))([_converted(each, cls) for each in result])
    return as_subclass(result, cls) if isinstance(result, Tensor) and not isinstance(result, cls) else result


def _torch_function(cls: type[Tensor], func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """By default, an op on a subclass gives that subclass."""
    if not all(issubclass(cls, each) for each in types):
        return NotImplemented
    with skipping(modes=False):
        result = func(*args, **(kwargs or {}))
        return result if cls is Tensor else _converted(result, cls)


def plain_methods() -> Iterator[tuple[str, Any]]:
    """Tensor's public methods that are no ops."""
    for name, member in vars(Tensor).items():
        is_public = not name.startswith("_") or name in _INTERCEPTED_SPECIAL_METHODS
        if is_public and isinstance(member, FunctionType) and not hasattr(member, "_op") and member is not as_subclass:
            yield name, member


def _intercepting(method: Any) -> Any:
    return functools.wraps(method)(lambda *args, **kwargs: intercept(method, method, args, kwargs))


def _refuse_dispatch(self: Tensor, *value: Any) -> Any:
    raise NotImplementedError(
        f"{type(self).__name__}: numtorch has no __torch_dispatch__ for subclasses, only for modes"
    )


def _init_subclass(cls: Any, **options: Any) -> None:
    super(Tensor, cls).__init_subclass__(**options)
    handler = cls.__torch_function__
    cls._keys = _PLAIN_KEYS if handler is disabled_torch_function else _KEYS_WITH_FUNCTION
    if hasattr(cls, "__torch_dispatch__"):
        cls._keys = property(_refuse_dispatch, _refuse_dispatch)
    if handler is not disabled_torch_function:
        for name, method in plain_methods():
            if getattr(cls, name) is method:
                setattr(cls, name, _intercepting(method))
        if not handler.__module__.startswith("numtorch."):  # our own handlers need see only ops and methods
            importlib.import_module("numtorch.overrides._interception").start_for_functions()


for _name, _member in {
    "__init_subclass__": classmethod(_init_subclass),
    "__torch_function__": classmethod(_torch_function),
    "_make_subclass": staticmethod(_make_subclass),
}.items():
    setattr(Tensor, _name, _member)
