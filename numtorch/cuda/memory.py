"""What the caching allocator holds. Until CUDA has started, all figures are zero."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from numtorch.core.device import DeviceLike, cuda_backend
from numtorch.cuda import _devices

__all__ = [
    "empty_cache", "max_memory_allocated", "max_memory_reserved", "mem_get_info", "memory_allocated", "memory_reserved",
    "memory_snapshot", "memory_stats", "memory_summary", "reset_accumulated_memory_stats", "reset_peak_memory_stats",
    "reset_max_memory_allocated", "set_per_process_memory_fraction", "get_per_process_memory_fraction",
    "get_allocator_backend", "ipc_collect", "max_memory_cached", "memory_cached", "memory_stats_as_nested_dict",
    "reset_max_memory_cached",
]  # fmt: skip

# For each kind of tally, the names of its count and its bytes.
_NAMES = {
    "allocated": ("allocation", "allocated_bytes"),
    "active": ("active", "active_bytes"),
    "reserved": ("segment", "reserved_bytes"),
}
_FIGURES = ("current", "peak", "allocated", "freed")
_POOLS = ("all", "large_pool", "small_pool")


@contextlib.contextmanager
def _settled(device: DeviceLike | None) -> Iterator[Any]:
    """The allocator, locked and up to date."""
    memory = _devices.gpu_for(device).memory
    with memory.lock:
        memory.collect()
        for tallies in memory.tallies_by_size:
            tallies.settle()
        yield memory


def _stats(memory: Any) -> Iterator[tuple[str, Any]]:
    for pool, tallies in zip(_POOLS, (memory.tallies, *memory.tallies_by_size), strict=True):
        for kind, (count, nbytes) in _NAMES.items():
            yield f"{count}.{pool}", getattr(tallies, kind).count
            yield f"{nbytes}.{pool}", getattr(tallies, kind).bytes


def memory_stats(device: DeviceLike | None = None) -> dict[str, int]:
    """Figures under names like "allocated_bytes.all.peak"; also "num_alloc_retries" and "num_ooms".

    "allocation" counts the blocks that tensors hold, "active" also those that wait for another stream, and "segment"
    what the driver has given. Each has its bytes, for "all" and for the "large_pool" and the "small_pool".
    """
    if not _devices.is_initialized():
        return {}
    with _settled(device) as memory:
        figures = {f"{name}.{figure}": getattr(stat, figure) for name, stat in _stats(memory) for figure in _FIGURES}
        return dict(sorted((figures | {"num_alloc_retries": memory.retries, "num_ooms": memory.failures}).items()))


def memory_stats_as_nested_dict(device: DeviceLike | None = None) -> dict[str, Any]:
    """`memory_stats`, with a level of dicts for each part of a name."""
    nested: dict[str, Any] = {}
    for name, value in memory_stats(device).items():
        *path, last = name.split(".")
        functools.reduce(lambda level, key: level.setdefault(key, {}), path, nested)[last] = value
    return nested


def memory_allocated(device: DeviceLike | None = None) -> int:
    """The bytes that tensors hold, each rounded up to its block."""
    return memory_stats(device).get("allocated_bytes.all.current", 0)


def max_memory_allocated(device: DeviceLike | None = None) -> int:
    """The peak of `memory_allocated`."""
    return memory_stats(device).get("allocated_bytes.all.peak", 0)


def memory_reserved(device: DeviceLike | None = None) -> int:
    """The bytes that the allocator has taken from the driver."""
    return memory_stats(device).get("reserved_bytes.all.current", 0)


def max_memory_reserved(device: DeviceLike | None = None) -> int:
    """The peak of `memory_reserved`."""
    return memory_stats(device).get("reserved_bytes.all.peak", 0)


def reset_peak_memory_stats(device: DeviceLike | None = None) -> None:
    """Start each peak again from the current figure."""
    with _settled(device) as memory:
        for _, stat in _stats(memory):
            stat.peak = stat.current


# Their older names.
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats
memory_cached, max_memory_cached = memory_reserved, max_memory_reserved


def reset_accumulated_memory_stats(device: DeviceLike | None = None) -> None:
    """Start the totals of what was allocated and freed, and of retries and failures, again from zero."""
    with _settled(device) as memory:
        memory.retries = memory.failures = 0
        for _, stat in _stats(memory):
            stat.allocated = stat.freed = 0


def memory_summary(device: DeviceLike | None = None, abbreviated: bool = False) -> str:
    """`memory_stats` as a table. `abbreviated` leaves out the two pools."""
    from numtorch.kernels.cuda.memory import format_bytes

    with _settled(device) as memory:
        stats = dict(_stats(memory))
        title = f"GPU {memory.source.index}: out of memory {memory.failures} times, retried {memory.retries} times"
    rows: list[tuple[str, ...]] = [("", *_FIGURES)]
    for name in (name for names in zip(*_NAMES.values(), strict=True) for name in names):
        for pool in _POOLS[: 1 if abbreviated else None]:
            show = format_bytes if name.endswith("bytes") else str
            values = (show(getattr(stats[f"{name}.{pool}"], figure)) for figure in _FIGURES)
            rows.append((name if pool == "all" else f"  {pool}", *values))
    return "\n".join([title, *(f"{label:16}" + "".join(f"{cell:>14}" for cell in cells) for label, *cells in rows)])


def _describe(segment: Any, index: int) -> dict[str, Any]:
    blocks = [
        {"address": block.address, "size": block.size, "requested_size": block.requested, "state": block.state}
        for block in segment.and_later()
    ]
    return {
        "device": index,
        "address": segment.address,
        "total_size": sum(block["size"] for block in blocks),
        "allocated_size": sum(block["size"] for block in blocks if block["state"] == "active_allocated"),
        "active_size": sum(block["size"] for block in blocks if block["state"] != "inactive"),
        "stream": int(segment.pool.stream.handle),
        "segment_type": "small" if segment.pool.is_small else "large",
        "blocks": blocks,
    }


def memory_snapshot() -> list[dict[str, Any]]:
    """Every segment on every GPU, with its blocks."""
    segments = []
    for index in range(_devices.device_count() if _devices.is_initialized() else 0):
        with _settled(index) as memory:
            segments += [_describe(segment, index) for pool in memory.pools.values() for segment in pool.segments]
    return sorted(segments, key=lambda segment: (segment["device"], segment["address"]))


def empty_cache() -> None:
    """Give the segments that are wholly idle back to the driver: those of all GPUs, and the pinned ones."""
    if _devices.is_initialized():
        for memory in (*(gpu.memory for gpu in _devices.runtime().gpus()), cuda_backend().pinned.memory):
            memory.empty_cache()


def mem_get_info(device: DeviceLike | None = None) -> tuple[int, int]:
    """The free and the total bytes of a GPU, as the driver sees them."""
    return tuple(_devices.gpu_for(device).call("cuMemGetInfo"))


def set_per_process_memory_fraction(fraction: float, device: DeviceLike | None = None) -> None:
    """Raise `OutOfMemoryError` where the allocator would reserve more than this share of a GPU's memory."""
    if not 0 <= fraction <= 1:
        raise ValueError(f"set_per_process_memory_fraction(): expected a fraction in [0, 1], got {fraction}")
    gpu = _devices.gpu_for(device)
    gpu.memory.limit = None if fraction == 1 else int(fraction * gpu.total_memory)


def get_per_process_memory_fraction(device: DeviceLike | None = None) -> float:
    """What `set_per_process_memory_fraction` last set; at first 1."""
    gpu = _devices.gpu_for(device)
    return 1.0 if gpu.memory.limit is None else gpu.memory.limit / gpu.total_memory


def get_allocator_backend() -> str:
    """Always "native": the caching allocator."""
    return "native"


def ipc_collect() -> None:
    """There is nothing to collect, as no GPU memory is ever lent to another process."""
