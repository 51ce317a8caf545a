"""The machine's GPUs, whatever their make. For numtorch that is `cuda`."""

from __future__ import annotations

from numtorch.core.device import Device as _Device
from numtorch.cuda import current_device as current_device_index
from numtorch.cuda import (
    current_stream,
    device_count,
    empty_cache,
    is_available,
    max_memory_allocated,
    max_memory_reserved,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_accumulated_memory_stats,
    reset_peak_memory_stats,
    set_stream,
    synchronize,
)
from numtorch.cuda import device as device_index
from numtorch.cuda import mem_get_info as get_memory_info
from numtorch.cuda import set_device as set_device_index

__all__ = [
    "current_accelerator", "current_device_idx", "current_device_index", "current_stream", "device_count",
    "device_index", "empty_cache", "get_memory_info", "is_available", "max_memory_allocated", "max_memory_reserved",
    "memory_allocated", "memory_reserved", "memory_stats", "reset_accumulated_memory_stats", "reset_peak_memory_stats",
    "set_device_idx", "set_device_index", "set_stream", "synchronize",
]  # fmt: skip

current_device_idx, set_device_idx = current_device_index, set_device_index


def current_accelerator(check_available: bool = False) -> _Device | None:
    """`device("cuda")`, or None. It always checks that a GPU can be used."""
    return _Device("cuda") if is_available() else None
