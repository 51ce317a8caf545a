"""Building a module without paying for its starting values."""

from __future__ import annotations

import inspect
from typing import Any

from numtorch.nn.modules.module import Module

__all__ = ["skip_init"]


def skip_init(module_cls: type, *args: Any, **kwargs: Any) -> Any:
    """`module_cls(*args, **kwargs)`, with uninitialised parameters and buffers. It draws no random numbers."""
    if not issubclass(module_cls, Module) or "device" not in inspect.signature(module_cls).parameters:
        raise RuntimeError(f"skip_init(): expected a Module class that takes `device`, got {module_cls.__name__}")
    device = kwargs.pop("device", "cpu")
    return module_cls(*args, **kwargs, device="meta").to_empty(device=device)
