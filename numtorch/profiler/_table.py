"""Events as a table of text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

_TIME_UNITS = {"s": 1e6, "ms": 1e3, "us": 1.0}
_BYTE_UNITS = {"GB": 2**30, "MB": 2**20, "KB": 2**10}
_FLOP_UNITS = {"TFLOPs": 1e12, "GFLOPs": 1e9, "MFLOPs": 1e6, "KFLOPs": 1e3, "FLOPs": 1.0}


def _unit(value: float, units: dict[str, Any], smallest: str) -> str:
    return next((name for name, size in units.items() if abs(value) >= size), smallest)


def format_time(microseconds: float, unit: str | None = None) -> str:
    unit = unit or _unit(microseconds, _TIME_UNITS, "us")
    return f"{microseconds / _TIME_UNITS[unit]:.3f}{unit}"


def format_bytes(count: float) -> str:
    unit = _unit(count, _BYTE_UNITS, "")
    return f"{count / _BYTE_UNITS[unit]:.2f} {unit}" if unit else f"{count} B"


def percent(part: float, whole: float) -> str:
    return f"{part / (whole or 1):.2%}"


def clipped(text: str, width: int | None) -> str:
    return text if width is None or len(text) <= width else text[: max(0, width - 3)] + "..."


def render(
    events: Sequence[Any],
    shown: Sequence[Any],
    has_memory: bool,
    widths: tuple[int | None, int | None, int | None],
    header: str | None,
    unit: str | None,
) -> str:
    """The rows are `shown`. The columns and the totals follow from all of `events`."""
    if unit is not None and unit not in _TIME_UNITS:
        raise ValueError(f"table(): time_unit must be one of {', '.join(_TIME_UNITS)}; got {unit!r}")
    if not events:
        return ""
    cpu, gpu = (sum(getattr(event, f"self_{where}_time_total") for event in events) for where in ("cpu", "device"))
    has_gpu_memory = any(event.self_device_memory_usage for event in events)
    most_flops = max(event.flops for event in events)
    flop_unit = _unit(most_flops, _FLOP_UNITS, "FLOPs")

    def time(value: float) -> str:
        return format_time(value, unit)

    def flops(value: int) -> str:
        return f"{value / _FLOP_UNITS[flop_unit]:.3f}" if value else "--"

    def stack(places: list[str]) -> str:
        return "\n".join(clipped(place[::-1], widths[2])[::-1] for place in places)  # a path's end says the most

    columns: list[tuple[Any, str, str, Callable[[Any], str]]] = [
        (True, "Name", "key", lambda name: clipped(name, widths[0])),
        (True, "Self CPU %", "self_cpu_time_total", lambda value: percent(value, cpu)),
        (True, "Self CPU", "self_cpu_time_total", time),
        (True, "CPU total %", "cpu_time_total", lambda value: percent(value, cpu)),
        (True, "CPU total", "cpu_time_total", time),
        (True, "CPU time avg", "cpu_time", time),
        (gpu, "Self CUDA", "self_device_time_total", time),
        (gpu, "Self CUDA %", "self_device_time_total", lambda value: percent(value, gpu)),
        (gpu, "CUDA total", "device_time_total", time),
        (gpu, "CUDA time avg", "device_time", time),
        (has_memory, "CPU Mem", "cpu_memory_usage", format_bytes),
        (has_memory, "Self CPU Mem", "self_cpu_memory_usage", format_bytes),
        (has_gpu_memory, "CUDA Mem", "device_memory_usage", format_bytes),
        (has_gpu_memory, "Self CUDA Mem", "self_device_memory_usage", format_bytes),
        (True, "# of Calls", "count", str),
        (any(x.input_shapes for x in events), "Input Shapes", "input_shapes", lambda x: clipped(str(x), widths[1])),
        (any(x.stack for x in events), "Source Location", "stack", stack),
        (most_flops, f"Total {flop_unit}", "flops", flops),
    ]
    columns = [column for column in columns if column[0]]
    rows: list[Sequence[str]] = [[title for _, title, _, _ in columns]]
    for event in shown:
        rows += zip_longest(*(show(getattr(event, name)).split("\n") for _, _, name, show in columns), fillvalue="")
    sizes = [max(12, *map(len, column)) for column in zip(*rows, strict=True)]
    titles, *body = ("  ".join(map(str.rjust, row, sizes)) for row in rows)
    rule = "  ".join("-" * size for size in sizes)
    lines = ["=" * len(rule), header] if header else []
    lines += [rule, titles, rule, *body, rule, f"Self CPU time total: {time(cpu)}"]
    return "\n".join(lines + [f"Self CUDA time total: {time(gpu)}"] * bool(gpu)) + "\n"
