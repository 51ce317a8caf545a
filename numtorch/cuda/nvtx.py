"""Marks and ranges for NVIDIA's profilers. Where the NVTX library is not installed, they only keep count."""

from __future__ import annotations

import contextlib as _contextlib
import ctypes as _ctypes
import functools as _functools
import threading as _threading
from collections.abc import Iterator as _Iterator
from typing import Any as _Any

__all__ = ["mark", "range", "range_end", "range_pop", "range_push", "range_start"]

_local = _threading.local()


@_functools.cache
def _library() -> _Any:
    for name in ("libnvtx3interop.so.1", "libnvToolsExt.so.1"):
        with _contextlib.suppress(OSError):
            library = _ctypes.CDLL(name)
            library.nvtxRangeStartA.restype = _ctypes.c_uint64
            return library
    return None


def _call(name: str, *arguments: _Any) -> int:
    return getattr(_library(), name)(*arguments) if _library() else 0


def range_push(msg: str) -> int:
    """Open a range inside this thread's current one, and return its depth, from 0."""
    _call("nvtxRangePushA", msg.encode())
    _local.depth = getattr(_local, "depth", 0) + 1
    return _local.depth - 1


def range_pop() -> int:
    """Close this thread's innermost range, and return its depth; -1 if there is none."""
    _call("nvtxRangePop")
    depth = getattr(_local, "depth", 0) - 1
    _local.depth = max(depth, 0)
    return depth


def range_start(msg: str) -> int:
    """Open a range that need not nest, and return its handle for `range_end`."""
    return _call("nvtxRangeStartA", msg.encode())


def range_end(range_id: int) -> None:
    """Close a range from `range_start`, on any thread."""
    _call("nvtxRangeEnd", _ctypes.c_uint64(range_id))


def mark(msg: str) -> None:
    """Name this instant."""
    _call("nvtxMarkA", msg.encode())


@_contextlib.contextmanager
def range(msg: str, *args: _Any, **kwargs: _Any) -> _Iterator[None]:
    """A range around a block or a decorated function. The other arguments go to `msg.format`."""
    range_push(msg.format(*args, **kwargs))
    try:
        yield
    finally:
        range_pop()
