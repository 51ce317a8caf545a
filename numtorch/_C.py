"""The names in `torch._C` that PyTorch's guides to extending it, and its own libraries, use."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

from numtorch.aten.memory.copying import parse_to
from numtorch.autograd import no_grad as _AutoDispatchBelowAutograd
from numtorch.core.dispatch_keys import DispatchKey, DispatchKeySet, local_keys
from numtorch.core.overrides import disabled_torch_function as _disabled_torch_function_impl
from numtorch.core.overrides import skipping

__all__ = [
    "DisableTorchFunction", "DisableTorchFunctionSubclass", "DispatchKey", "DispatchKeySet",
    "_AutoDispatchBelowAutograd", "_ExcludeDispatchKeyGuard", "_IncludeDispatchKeyGuard",
    "_disabled_torch_function_impl",
]  # fmt: skip

DisableTorchFunction = functools.partial(skipping, modes=True)
DisableTorchFunctionSubclass = functools.partial(skipping, modes=False)


def _IncludeDispatchKeyGuard(key: DispatchKey) -> AbstractContextManager[None]:
    return local_keys(include=key)


def _ExcludeDispatchKeyGuard(keys: DispatchKeySet) -> AbstractContextManager[None]:
    return local_keys(exclude=keys)


def _parse_to(
    *args: Any, device: Any = None, dtype: Any = None, non_blocking: bool = False, memory_format: Any = None
) -> tuple[Any, Any, bool, Any]:
    """The device, dtype, `non_blocking` and memory format among the arguments of `to`."""
    device, dtype, flags = parse_to(args, device, dtype)
    return device, dtype, flags[0] if flags else non_blocking, memory_format


_nn = SimpleNamespace(_parse_to=_parse_to)


def _log_api_usage_once(event: str) -> None:
    """numtorch keeps no such log."""


def _get_tracing_state() -> None:
    """TorchScript's tracer is never on."""
