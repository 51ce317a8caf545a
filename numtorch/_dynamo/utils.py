"""Helpers that libraries borrow from the compiler."""

import contextlib
import sys
import warnings

from numtorch.compiler import config
from numtorch.core import Device, DeviceLike


def is_compile_supported(device_type: DeviceLike) -> bool:
    """Whether `compile` takes tensors on this type of device."""
    return Device(device_type).type in ("cpu", "cuda")


warn_once_cache: set[str] = set()


def warn_once(msg: str, stacklevel: int = 1) -> None:
    if msg not in warn_once_cache:
        warn_once_cache.add(msg)
        warnings.warn(msg, stacklevel=stacklevel + 1)


def disable_cache_limit() -> contextlib.AbstractContextManager[None]:
    """In the block, a function may be compiled any number of times."""
    return config.patch(recompile_limit=sys.maxsize)
