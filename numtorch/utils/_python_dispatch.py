"""Dispatch modes. The name is the one under which PyTorch documents them."""

from __future__ import annotations

import threading
from typing import Any, Self

from numtorch.core import dispatcher
from numtorch.core.dispatch_keys import AUTOGRAD, PYTHON, DispatchKey, DispatchKeySet, local, local_keys
from numtorch.core.overloads import as_aten_call
from numtorch.core.overrides import skipping

__all__ = ["TorchDispatchMode"]


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.modes: list[TorchDispatchMode] = []


_local = _PerThread()


def _set_modes(modes: list[TorchDispatchMode]) -> None:
    keys, _local.modes = local.keys, modes
    keys.included = keys.included | PYTHON if modes else keys.included & ~PYTHON


class TorchDispatchMode:
    """Inside its `with` block, on this thread, each primitive op calls `__torch_dispatch__`, below autograd.

    So it sees the parts of composite ops, and the backward pass. While it runs the mode is off.
    """

    _takes_entries = False  # numtorch's own may ask for each `OperatorEntry` and its kernel's arguments, as they are

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __torch_dispatch__")

    def __enter__(self) -> Self:
        _set_modes([*_local.modes, self])
        return self

    def __exit__(self, *exception: object) -> None:
        _set_modes(_local.modes[:-1])


def _for_python_key(op: dispatcher.OperatorEntry, keys: DispatchKeySet, *arguments: Any) -> Any:
    *outer, mode = modes = _local.modes
    with local_keys(exclude=AUTOGRAD), skipping(modes=True):
        decomposition = None if mode._takes_entries else op.decomposition
        if decomposition and (result := decomposition(*arguments)) is not NotImplemented:
            return result
        overload, args, kwargs = (op, arguments, {}) if mode._takes_entries else as_aten_call(op, arguments)
        _set_modes(outer)  # the end of the block restores the keys
        try:
            result = mode.__torch_dispatch__(overload, (), args, kwargs)
        finally:
            _local.modes = modes
    return tuple(result) if type(result) is list and op.namespace == dispatcher.BUILT_IN else result


dispatcher.register_fallback(DispatchKey.Python, _for_python_key)
