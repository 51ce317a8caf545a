"""Events in Chrome's trace format."""

from __future__ import annotations

import gzip
import json
import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any


def _entries(events: Iterable[Any]) -> Iterator[dict[str, Any]]:
    process = os.getpid()
    busy_until: dict[tuple[int, int], float] = {}
    for event in events:
        details = {"Input Dims": event.input_shapes, "Call stack": event.stack, "flops": event.flops}
        details |= {"CPU bytes": event.cpu_memory_usage, "CUDA bytes": event.device_memory_usage, "args": event._note}
        yield {
            "ph": "X", "cat": event._kind, "name": event.trace_name, "pid": process, "tid": event.thread,
            "ts": event.time_range.start, "dur": event.cpu_time_total,
            "args": {name: value for name, value in details.items() if value},
        }  # fmt: skip
        for name, device, duration, stream in event.kernels:
            start = max(event.time_range.start, busy_until.get((device, stream), 0.0))
            busy_until[device, stream] = start + duration
            yield {
                "ph": "X", "cat": "kernel", "name": name, "pid": device, "tid": stream, "ts": start, "dur": duration,
                "args": {"op": event.name},
            }  # fmt: skip
    for device in sorted({device for device, _ in busy_until}):
        yield {"ph": "M", "name": "process_name", "pid": device, "args": {"name": f"cuda:{device}"}}


def export(events: Iterable[Any], path: str | os.PathLike[str], metadata: dict[str, Any]) -> None:
    text = json.dumps(metadata | {"displayTimeUnit": "ms", "traceEvents": list(_entries(events))}, default=str).encode()
    with open(path, "wb") as file:
        file.write(gzip.compress(text) if os.fspath(path).endswith(".gz") else text)


def tensorboard_trace_handler(
    dir_name: str | os.PathLike[str], worker_name: str | None = None, use_gzip: bool = False
) -> Callable[[Any], None]:
    """For `on_trace_ready`: writes each cycle's trace to a new file in a folder."""

    def write(profile: Any) -> None:
        os.makedirs(dir_name, exist_ok=True)
        worker = worker_name or f"{socket.gethostname()}_{os.getpid()}"
        name = f"{worker}.{time.time_ns()}.pt.trace.json{'.gz' * use_gzip}"
        profile.export_chrome_trace(os.path.join(dir_name, name))

    return write
