"""Telling one of NVIDIA's profilers which part of a program to record."""

import contextlib as _contextlib
from collections.abc import Iterator as _Iterator

from numtorch.cuda import _devices

__all__ = ["profile", "start", "stop"]


def start() -> None:
    """Start recording on the current GPU."""
    _devices.gpu_for(None).call("cuProfilerStart")


def stop() -> None:
    """Stop recording on the current GPU."""
    _devices.gpu_for(None).call("cuProfilerStop")


@_contextlib.contextmanager
def profile() -> _Iterator[None]:
    """Record the block."""
    start()
    try:
        yield
    finally:
        stop()
