"""Dispatch modes. The name is the one under which PyTorch documents them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

from numtorch.aten.tensor.wrapper_subclasses import subclasses_in
from numtorch.core import Tensor, dispatcher
from numtorch.core.dispatch_keys import AUTOGRAD, PYTHON, SUBCLASS, DispatchKey, DispatchKeySet, local, local_keys
from numtorch.core.levels import dispatch
from numtorch.core.overloads import as_aten_call
from numtorch.core.overrides import skipping
from numtorch.errors import not_supported

__all__ = ["TorchDispatchMode"]


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.modes: list[TorchDispatchMode] = []
        self.entered: list[TorchDispatchMode] = []


_local = _PerThread()


def _set_modes(modes: list[TorchDispatchMode]) -> None:
    keys, _local.modes = local.keys, modes
    keys.included = keys.included | PYTHON if modes else keys.included & ~PYTHON


class TorchDispatchMode:
    """Inside its `with` block, on this thread, each primitive op calls `__torch_dispatch__`, below autograd.

    So it sees the parts of composite ops, and the backward pass. While it runs the mode is off.
    """

    _takes_entries = False  # numtorch's own may ask for each `OperatorEntry` and its kernel's arguments, as they are

    supports_higher_order_operators = False

    def __init__(self, _dispatch_key: None = None) -> None:
        if _dispatch_key is not None:
            raise not_supported("TorchDispatchMode(): _dispatch_key")

    @classmethod
    def is_infra_mode(cls) -> bool:
        """Whether the mode is one of the compiler's."""
        return cls._takes_entries

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __torch_dispatch__")

    def __enter__(self) -> Self:
        _push_mode(self)
        _local.entered.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _local.entered.pop()
        _pop_mode()


class BaseTorchDispatchMode(TorchDispatchMode):
    """Runs each op as it is."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def _get_current_dispatch_mode_stack() -> list[TorchDispatchMode]:
    return list(_local.modes)


def _get_current_dispatch_mode() -> TorchDispatchMode | None:
    return _local.modes[-1] if _local.modes else None


def is_in_torch_dispatch_mode(include_infra_modes: bool = True) -> bool:
    """Whether this thread is in a mode's `with` block, even while the mode is off."""
    return any(include_infra_modes or not mode.is_infra_mode() for mode in _local.entered)


def _push_mode(mode: TorchDispatchMode) -> None:
    _set_modes([*_local.modes, mode])


def _pop_mode() -> TorchDispatchMode:
    if not _local.modes:
        raise RuntimeError("trying to pop from an empty stack of dispatch modes")
    *outer, mode = _local.modes
    _set_modes(outer)
    return mode


@contextlib.contextmanager
def _pop_mode_temporarily() -> Iterator[TorchDispatchMode]:
    mode = _pop_mode()
    try:
        yield mode
    finally:
        _push_mode(mode)


@contextlib.contextmanager
def _disable_current_modes() -> Iterator[list[TorchDispatchMode]]:
    """No mode sees the ops in this block."""
    modes = _local.modes
    _set_modes([])
    try:
        yield modes[::-1]
    finally:
        _set_modes(modes)


def is_traceable_wrapper_subclass_type(t: type) -> bool:
    """Whether a subclass of Tensor says which tensors it holds."""
    return issubclass(t, Tensor) and hasattr(t, "__tensor_flatten__") and hasattr(t, "__tensor_unflatten__")


def is_traceable_wrapper_subclass(t: object) -> bool:
    return is_traceable_wrapper_subclass_type(type(t))


def transform_subclass(
    t: Any, callback: Callable[[str, Tensor], Tensor], outer_size: Any = None, outer_stride: Any = None
) -> Any:
    """A wrapper like this one, with `callback(name, tensor)` in the place of each tensor that it holds."""
    names, context = t.__tensor_flatten__()
    inner = {name: callback(name, getattr(t, name)) for name in names}
    return type(t).__tensor_unflatten__(inner, context, outer_size or t.size(), outer_stride or t.stride())


def return_and_correct_aliasing(func: Any, args: Any, kwargs: Any, out: Any) -> Any:
    """For the end of a `__torch_dispatch__`: an op that writes returns what it wrote to. The dispatcher links views."""
    return args[0] if func._op.is_in_place else (kwargs or {}).get("out", out)


def _for_python_key(op: dispatcher.OperatorEntry, keys: DispatchKeySet, *arguments: Any) -> Any:
    *outer, mode = modes = _local.modes
    with local_keys(exclude=AUTOGRAD), skipping(modes=True):
        decomposition = None if mode._takes_entries else op.decomposition
        if decomposition and (result := decomposition(*arguments)) is not NotImplemented:
            return result
        overload, args, kwargs = (op, arguments, {}) if mode._takes_entries else as_aten_call(op, arguments)
        _set_modes(outer)  # the end of the block restores the keys
        try:
            result = mode.__torch_dispatch__(
                overload, subclasses_in(op, arguments) if keys & SUBCLASS else (), args, kwargs
            )
            if result is NotImplemented:
                result = dispatch(op, *arguments)
        finally:
            _local.modes = modes
    return tuple(result) if type(result) is list and op.namespace == dispatcher.BUILT_IN else result


dispatcher.register_fallback(DispatchKey.Python, _for_python_key)
