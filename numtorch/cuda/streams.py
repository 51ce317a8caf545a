"""Streams, which queue a GPU's work, and events, which mark places in them."""

from __future__ import annotations

import functools
from typing import Any

from numtorch.autograd import streams as _autograd_streams
from numtorch.core import Device, DeviceLike, as_device
from numtorch.core import streams as _any_device
from numtorch.cuda import _devices
from numtorch.errors import not_supported

__all__ = [
    "Event", "ExternalStream", "Stream", "StreamContext", "current_stream", "default_stream",
    "get_stream_from_external", "set_stream", "stream",
]  # fmt: skip


class Stream(_any_device.Stream):
    """Work on one stream runs in order, and beside that of other streams. A lower `priority` number runs sooner.

    Each priority has 32 streams, which are handed out in turn.
    """

    def __init__(self, device: DeviceLike | None = None, priority: int = 0) -> None:
        self._stream = _devices.gpu_for(device).new_stream(priority)
        self._outer: list[StreamContext] = []

    @classmethod
    def _of(cls, stream: Any) -> Stream:
        wrapper = object.__new__(cls)
        wrapper._stream, wrapper._outer = stream, []
        return wrapper

    @property
    def device(self) -> Device:
        return as_device(self.device_index)

    @property
    def device_index(self) -> int:
        return self._stream.gpu.index

    @property
    def priority(self) -> int:
        return self._stream.priority

    @property
    def cuda_stream(self) -> int:
        """The driver's handle, for other libraries."""
        return int(self._stream.handle)

    stream_id = native_handle = cuda_stream

    def is_capturing(self) -> bool:
        """Whether its work is being recorded into a graph."""
        return self._stream.is_capturing()

    def record_event(self, event: Event | None = None) -> Event:
        """Mark the end of what is queued now."""
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        """What is queued here from now on waits for the event."""
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:
        """What is queued here from now on waits for all that is queued there now."""
        self._stream.follow(stream._stream)

    def query(self) -> bool:
        """Whether all that was queued has run."""
        return self._stream.query()

    def synchronize(self) -> None:
        """Wait until all that was queued has run."""
        self._stream.synchronize()
        _devices.finish_waiting(self._stream.gpu)

    def __enter__(self) -> Stream:
        self._outer.append(StreamContext(self))
        self._outer[-1].__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._outer.pop().__exit__()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and self._stream is other._stream

    def __hash__(self) -> int:
        return hash(self._stream)

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"


@functools.cache  # memory is cached by stream, so one handle must stay one stream
def _foreign_stream(gpu: Any, handle: int) -> Any:
    runtime = _devices.runtime()
    known = (each for each in (gpu.default_stream, *gpu._streams.values()) if int(each.handle) == handle)
    return next(known, None) or runtime.Stream(gpu, runtime.api.CUstream(handle), 0)


class ExternalStream(Stream):
    """A stream that another library made, from the driver's handle. That library must keep it alive."""

    def __init__(self, stream_ptr: int, device: DeviceLike | None = None) -> None:
        self._stream, self._outer = _foreign_stream(_devices.gpu_for(device), int(stream_ptr)), []


def get_stream_from_external(data_ptr: int, device: DeviceLike | None = None) -> Stream:
    """An `ExternalStream`."""
    return ExternalStream(data_ptr, device)


class Event(_any_device.Event):
    """A place in a stream. It belongs to the GPU on which it is first recorded, and until then counts as reached."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        if interprocess:
            raise not_supported("Event(): interprocess=True")
        self._is_timed, self._is_blocking = bool(enable_timing), bool(blocking)
        self._event: Any = None

    @property
    def device(self) -> Device | None:
        return self._event and as_device(self._event.gpu.index)

    @property
    def cuda_event(self) -> int:
        """The driver's handle, for other libraries."""
        return int(self._event.handle) if self._event else 0

    event_id = cuda_event

    def record(self, stream: Stream | None = None) -> None:
        """Move the event to the end of a stream, by default the current one."""
        queue = (stream or current_stream())._stream
        self._event = self._event or _devices.runtime().Event(queue.gpu, self._is_timed, self._is_blocking)
        if self._event.gpu is not queue.gpu:
            raise RuntimeError(f"Event.record(): the event is on {self.device}, the stream on cuda:{queue.gpu.index}")
        queue.record(self._event)

    def wait(self, stream: Stream | None = None) -> None:
        """What is queued on a stream from now on waits for the event."""
        if self._event:
            (stream or current_stream())._stream.wait(self._event)

    def query(self) -> bool:
        """Whether its stream has reached it."""
        return self._event is None or self._event.query()

    def synchronize(self) -> None:
        """Wait until its stream has reached it."""
        if self._event:
            self._event.synchronize()
            _devices.finish_waiting(self._event.gpu)

    def elapsed_time(self, end_event: Event) -> float:
        """The milliseconds from this event to another."""
        if not (self._is_timed and end_event._is_timed and self._event and end_event._event):
            raise ValueError("elapsed_time(): both events must have enable_timing=True, and have been recorded")
        if not (self.query() and end_event.query()):
            raise RuntimeError("elapsed_time(): both events must have been reached. Call synchronize() first.")
        return self._event.gpu.call("cuEventElapsedTime", self._event.handle, end_event._event.handle)

    def __repr__(self) -> str:
        return f"<torch.cuda.Event {f'{self.cuda_event:#x}' if self._event else 'uninitialized'}>"


class EventOnDevice(Event):
    """What `numtorch.Event` makes for a GPU. It differs in its arguments."""

    def __init__(self, device: DeviceLike | None = None, **options: bool) -> None:
        super().__init__(**options)


def current_stream(device: DeviceLike | None = None) -> Stream:
    """The stream on which this thread's ops on a GPU are queued."""
    return Stream._of(_devices.gpu_for(device).current_stream())


def default_stream(device: DeviceLike | None = None) -> Stream:
    """The stream that each thread starts with."""
    return Stream._of(_devices.gpu_for(device).default_stream)


def set_stream(stream: Stream | None) -> None:
    """Make a stream, and its GPU, this thread's current ones."""
    if stream is not None:
        _autograd_streams.track(runtime := _devices.runtime())
        here, index = runtime.local.here, stream.device_index
        here.device, here.streams = index, (*here.streams[:index], stream._stream, *here.streams[index + 1 :])


class StreamContext:
    """`set_stream` inside a `with` block. None changes nothing."""

    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream
        self._outer: list[tuple[Stream, int]] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._outer.append((current_stream(self.stream.device), _devices.current_device()))
            set_stream(self.stream)

    def __exit__(self, *exception: object) -> None:
        if self.stream is not None:
            stream, device = self._outer.pop()
            set_stream(stream)
            _devices.set_device(device)


def stream(stream: Stream | None) -> StreamContext:
    """`with stream(s):` queues the block's ops on `s`."""
    return StreamContext(stream)
