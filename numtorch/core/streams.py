"""`Stream` and `Event` for any device. For a GPU they make the classes of `cuda`, which derive from them."""

from __future__ import annotations

from importlib import import_module
from typing import Any, NoReturn, Self

from numtorch.core.device import CPU, Device, DeviceLike, as_device, gpu_count


def _is_gpu(device: DeviceLike | None) -> bool:
    return gpu_count() > 0 if device is None else as_device(device).type == "cuda"


def _no_events(op: str) -> NoReturn:
    raise RuntimeError(f"{op}(): the CPU has no events, because its ops are done when they return")


class Stream:
    """A queue of work on a device: by default the current GPU, or else the CPU, whose one queue is always empty."""

    def __new__(cls, device: DeviceLike | None = None, *args: Any, **kwargs: Any) -> Any:
        is_for_gpu = cls is Stream and _is_gpu(device)
        return object.__new__(import_module("numtorch.cuda.streams").Stream if is_for_gpu else cls)

    def __init__(self, device: DeviceLike | None = None, *, priority: int = 0) -> None: ...

    @property
    def device(self) -> Device:
        return CPU

    @property
    def device_index(self) -> int:
        return -1

    @property
    def device_type(self) -> int:
        """0 for the CPU and 1 for CUDA."""
        return int(self.device is not CPU)

    @property
    def stream_id(self) -> int:
        return 0

    def query(self) -> bool:
        """Whether all that was queued has run."""
        return True

    def is_capturing(self) -> bool:
        """Whether its work is being recorded into a graph."""
        return False

    def synchronize(self) -> None:
        """Wait until all that was queued has run."""

    def record_event(self, event: Any = None) -> Any:
        _no_events("record_event")

    def wait_event(self, event: Any) -> None:
        """An event of the CPU is never recorded, so there is nothing to wait for."""

    def wait_stream(self, stream: Any) -> None:
        _no_events("wait_stream")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None: ...

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.device is CPU

    def __hash__(self) -> int:
        return hash(CPU)

    def __repr__(self) -> str:
        return "torch.Stream device_type=cpu, device_index=-1, stream_id=0"


class Event:
    """A place in a stream. One can be made on any machine, and recorded only on a GPU."""

    def __new__(cls, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_for_gpu = cls is Event and _is_gpu(device)
        return object.__new__(import_module("numtorch.cuda.streams").EventOnDevice if is_for_gpu else cls)

    def __init__(
        self,
        device: DeviceLike | None = None,
        *,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
    ) -> None: ...

    @property
    def device(self) -> Device | None:
        return CPU

    @property
    def event_id(self) -> int:
        return 0

    def record(self, stream: Any = None) -> None:
        _no_events("record")

    def wait(self, stream: Any = None) -> None:
        """Until it is recorded, an event counts as reached."""

    def query(self) -> bool:
        """Whether its stream has reached it."""
        return True

    def synchronize(self) -> None:
        """Wait until its stream has reached it."""

    def elapsed_time(self, end_event: Any) -> float:
        raise ValueError("elapsed_time(): both events must have enable_timing=True, and have been recorded")

    def __repr__(self) -> str:
        return "torch.Event device_type=cpu, device_index=-1, event_flag=0, event_id=0"


Stream.__module__ = Event.__module__ = "numtorch"
