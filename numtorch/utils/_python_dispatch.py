"""Dispatch modes. The name is the one under which PyTorch documents them."""

from __future__ import annotations

import threading
from typing import Any, Self

from numtorch.aten.tensor.subclasses import skipping
from numtorch.core import dispatcher
from numtorch.core.dispatch_keys import AUTOGRAD, DispatchKey, DispatchKeySet, local, local_keys
from numtorch.core.overloads import as_call, overload_of

__all__ = ["TorchDispatchMode"]


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.modes: list[TorchDispatchMode] = []


_local = _PerThread()


def _set_modes(modes: list[TorchDispatchMode]) -> None:
    keys, _local.modes = local.keys, modes
    keys.included = keys.included | int(DispatchKey.Python) if modes else keys.included & ~int(DispatchKey.Python)


class TorchDispatchMode:
    """Inside its `with` block, on this thread, each primitive op calls `__torch_dispatch__`, below autograd.

    So it sees the parts of composite ops, and the backward pass. While it runs the mode is off.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __torch_dispatch__")

    def __enter__(self) -> Self:
        _set_modes([*_local.modes, self])
        return self

    def __exit__(self, *exception: object) -> None:
        _set_modes(_local.modes[:-1])


def _for_python_key(op: dispatcher.OperatorEntry, keys: DispatchKeySet, *arguments: Any) -> Any:
    modes = _local.modes
    with local_keys(exclude=AUTOGRAD), skipping(modes=True):
        _set_modes(modes[:-1])  # the end of the block restores the keys
        try:
            return modes[-1].__torch_dispatch__(overload_of(op), (), *as_call(op, arguments))
        finally:
            _local.modes = modes


dispatcher.register_fallback(DispatchKey.Python, _for_python_key)
