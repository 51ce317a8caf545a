"""What was recorded, singly and in groups. Times are in microseconds, and memory in bytes."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numtorch.profiler import _table, _trace

OP, ANNOTATION, NODE, MODULE = "cpu_op", "user_annotation", "backward_node", "module"
_INCLUSIVE = "device_time_total", "cpu_memory_usage", "device_memory_usage"
_SUMMED = "count", "flops", "cpu_time_total", "self_cpu_time_total", *_INCLUSIVE, *(f"self_{x}" for x in _INCLUSIVE)


@dataclass
class Interval:
    start: float
    end: float

    def elapsed_us(self) -> float:
        return self.end - self.start


class Kernel(NamedTuple):
    name: str
    device: int
    duration: float
    stream: int


class _Measures:
    """The `self_` ones leave out the events inside."""

    key: str
    count = flops = 0
    cpu_time_total = self_cpu_time_total = device_time_total = self_device_time_total = 0.0
    cpu_memory_usage = self_cpu_memory_usage = device_memory_usage = self_device_memory_usage = 0

    @property
    def cpu_time(self) -> float:
        return self.cpu_time_total / (self.count or 1)

    @property
    def device_time(self) -> float:
        return self.device_time_total / (self.count or 1)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.key}: {self.count} calls, {_table.format_time(self.cpu_time_total)}>"


@dataclass(eq=False, repr=False)
class FunctionEvent(_Measures):
    """One call of an op, a backward node, a module or a named block."""

    id: int
    name: str
    trace_name: str
    _kind: str
    thread: int
    time_range: Interval
    cpu_parent: FunctionEvent | None
    cpu_children: list[FunctionEvent] = field(default_factory=list)
    input_shapes: list[Any] = field(default_factory=list)
    stack: list[str] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    _note: str | None = None
    count = 1

    @property
    def key(self) -> str:  # type: ignore[override]
        return self.name

    @property
    def is_user_annotation(self) -> bool:
        return self._kind == ANNOTATION

    def _add_up(self) -> None:
        """Its children have done so already."""
        self.cpu_time_total = self.time_range.elapsed_us()
        self.self_cpu_time_total = max(0.0, self.cpu_time_total - sum(x.cpu_time_total for x in self.cpu_children))
        self.self_device_time_total = sum(kernel.duration for kernel in self.kernels)
        for name in _INCLUSIVE:
            setattr(self, name, getattr(self, f"self_{name}") + sum(getattr(x, name) for x in self.cpu_children))


class FunctionEventAvg(_Measures):
    """The sum of a group of events."""

    def __init__(self, key: str, members: list[Any], input_shapes: Any = "", stack: Iterable[str] = ()) -> None:
        self.key, self.input_shapes, self.stack = key, input_shapes, list(stack)
        self.is_user_annotation = bool(members) and all(member.is_user_annotation for member in members)
        for name in _SUMMED:
            setattr(self, name, sum(getattr(member, name) for member in members))


class EventList(list[Any]):
    def __init__(self, events: Iterable[Any] = (), has_memory: bool = False) -> None:
        super().__init__(events)
        self._has_memory = has_memory

    @property
    def self_cpu_time_total(self) -> float:
        return sum(event.self_cpu_time_total for event in self)

    def key_averages(self, group_by_input_shapes: bool = False, group_by_stack_n: int = 0) -> EventList:
        """An entry for each name; or for each name, input shapes and innermost `group_by_stack_n` callers."""
        groups: dict[tuple[str, str, tuple[str, ...]], list[Any]] = {}
        for event in self:
            shapes = str(event.input_shapes) if group_by_input_shapes else ""
            groups.setdefault((event.key, shapes, tuple(event.stack[:group_by_stack_n])), []).append(event)
        averages = (
            FunctionEventAvg(key, members, shapes and members[0].input_shapes, stack)
            for (key, shapes, stack), members in groups.items()
        )
        return EventList(averages, self._has_memory)

    def total_average(self) -> FunctionEventAvg:
        return FunctionEventAvg("Total", self)

    def table(
        self,
        sort_by: str | None = None,
        row_limit: int = 100,
        max_src_column_width: int | None = 75,
        max_name_column_width: int | None = 55,
        max_shapes_column_width: int | None = 80,
        header: str | None = None,
        top_level_events_only: bool = False,
        time_unit: str | None = None,
    ) -> str:
        """A row for each entry, largest `sort_by` first. A negative `row_limit` is none."""
        rows = [event for event in self if not (top_level_events_only and getattr(event, "cpu_parent", None))]
        if sort_by is not None:
            name, known = sort_by.replace("cuda", "device"), (*_SUMMED, "cpu_time", "device_time")
            if name not in known:
                raise ValueError(f"table(): sort_by must be one of {', '.join(known)}; got {sort_by!r}")
            rows.sort(key=lambda event: getattr(event, name), reverse=True)
        widths = max_name_column_width, max_shapes_column_width, max_src_column_width
        shown = rows if row_limit < 0 else rows[:row_limit]
        return _table.render(self, shown, self._has_memory, widths, header, time_unit)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write JSON for Perfetto or chrome://tracing, compressed if the name ends with `.gz`."""
        if not all(isinstance(event, FunctionEvent) for event in self):
            raise TypeError("export_chrome_trace(): averages have no place in time. Export the events.")
        _trace.export(self, path)

    def __str__(self) -> str:
        return self.table()
