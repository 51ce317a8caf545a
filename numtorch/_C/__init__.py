"""The names in `torch._C` that PyTorch's guides to extending it, and its own libraries, use."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

from numtorch import accelerator
from numtorch._C import _functorch
from numtorch.aten.memory.copying import parse_to
from numtorch.aten.tensor.wrapper_subclasses import disabled_torch_dispatch as _disabled_torch_dispatch_impl
from numtorch.autograd import no_grad as _AutoDispatchBelowAutograd
from numtorch.core import CPU, Device, Generator, Size, Tag, Tensor, levels, overrides
from numtorch.core.dispatch_keys import DispatchKey, DispatchKeySet, local_keys
from numtorch.core.overrides import disabled_torch_function as _disabled_torch_function_impl
from numtorch.core.overrides import skipping
from numtorch.nn import functional
from numtorch.utils import _python_dispatch
from numtorch.utils._mode_utils import no_dispatch as _DisableTorchDispatch

__all__ = [
    "DisableTorchFunction", "DisableTorchFunctionSubclass", "DispatchKey", "DispatchKeySet",
    "_AutoDispatchBelowAutograd", "_ExcludeDispatchKeyGuard", "_IncludeDispatchKeyGuard",
    "_disabled_torch_function_impl", "Generator", "Size", "Tag", "_DisableTorchDispatch",
    "_disabled_torch_dispatch_impl", "_functorch",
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


_nn = SimpleNamespace(**vars(functional) | {"_parse_to": _parse_to})
TensorBase = _TensorBase = Tensor
_TensorMeta = type(Tensor)


def _log_api_usage_once(event: str) -> None:
    """numtorch keeps no such log."""


def _get_tracing_state() -> None:
    """TorchScript's tracer is never on."""


def _get_accelerator() -> Device:
    return accelerator.current_accelerator() or CPU


def _are_functorch_transforms_active() -> bool:
    return bool(levels.current())


def _len_torch_dispatch_stack() -> int:
    return len(_python_dispatch._get_current_dispatch_mode_stack())


def _len_torch_function_stack() -> int:
    return len(overrides.state.modes)


def _is_torch_function_enabled() -> bool:
    return not overrides.state.skips_subclasses


_is_torch_function_mode_enabled = overrides.has_mode
