"""The CPU under the names that `cuda` has, for programs that serve both. Its ops are done when they return."""

from __future__ import annotations

from contextlib import nullcontext as _nullcontext

from numtorch.core.device import DeviceLike as _DeviceLike
from numtorch.cpu import amp

__all__ = [
    "Event", "Stream", "StreamContext", "amp", "current_device", "current_stream", "device_count", "is_available",
    "is_initialized", "set_device", "stream", "synchronize",
]  # fmt: skip


def is_available() -> bool:
    """Always True."""
    return True


is_initialized = is_available


def device_count() -> int:
    """All cores are one device."""
    return 1


def current_device() -> str:
    """Always "cpu"."""
    return "cpu"


def set_device(device: _DeviceLike) -> None:
    """There is no other to choose."""


def synchronize(device: _DeviceLike | None = None) -> None:
    """There is nothing to wait for."""


class Event:
    """A place that has always been reached."""

    def query(self) -> bool:
        return True

    def record(self, stream: Stream | None = None) -> None: ...
    def wait(self, stream: Stream | None = None) -> None: ...
    def synchronize(self) -> None: ...


class Stream:
    """A queue that is always empty, so that all are alike."""

    def __init__(self, priority: int = -1) -> None: ...
    def wait_stream(self, stream: Stream) -> None: ...
    def wait_event(self, event: Event) -> None: ...

    def record_event(self) -> Event:
        return Event()


_STREAM = Stream()


def current_stream(device: _DeviceLike | None = None) -> Stream:
    """The one stream."""
    return _STREAM


stream = StreamContext = _nullcontext
