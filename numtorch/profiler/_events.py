"""What was recorded, singly and in groups. Times are in microseconds, and memory in bytes."""

from __future__ import annotations

import enum
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numtorch.profiler import _table, _trace

OP, ANNOTATION, NODE, MODULE = "cpu_op", "user_annotation", "backward_node", "module"
_INCLUSIVE = "device_time_total", "cpu_memory_usage", "device_memory_usage"
_SUMMED = "count", "flops", "cpu_time_total", "self_cpu_time_total", *_INCLUSIVE, *(f"self_{x}" for x in _INCLUSIVE)


class DeviceType(enum.Enum):
    CPU = 0
    CUDA = 1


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


def _as_text(name: str) -> property:
    return property(lambda self: _table.format_time(getattr(self, name)))


for _name in ("cpu_time", "device_time", *(name for name in _SUMMED if "time" in name)):
    setattr(_Measures, f"{_name}_str", _as_text(_name))


class FunctionEvent(_Measures):
    """One call of an op, a backward node, a module or a named block."""

    count, is_async, is_remote, is_legacy, device_type = 1, False, False, False, DeviceType.CPU
    _kind = OP
    _note: str | None = None

    def __init__(
        self,
        id: int,
        name: str,
        thread: int,
        start_us: float,
        end_us: float,
        *,
        input_shapes: list[Any] | None = None,
        stack: list[str] | None = None,
        node_id: int = -1,
        trace_name: str | None = None,
    ) -> None:
        self.id, self.name, self.trace_name, self.thread, self.node_id = id, name, trace_name or name, thread, node_id
        self.time_range, self.input_shapes, self.stack = Interval(start_us, end_us), input_shapes or [], stack or []
        self.cpu_time_total = self.self_cpu_time_total = end_us - start_us
        self.cpu_parent: FunctionEvent | None = None
        self.cpu_children: list[FunctionEvent] = []
        self.kernels: list[Kernel] = []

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

    device_type = DeviceType.CPU

    def __init__(
        self, key: Any = None, members: Sequence[Any] = (), input_shapes: Any = "", stack: Iterable[str] = ()
    ) -> None:
        self.key, self.input_shapes, self.stack = key, input_shapes, list(stack)
        self.is_user_annotation = bool(members) and all(member.is_user_annotation for member in members)
        for name in _SUMMED:
            setattr(self, name, sum(getattr(member, name) for member in members))

    def add(self, other: Any) -> FunctionEventAvg:
        """Count an event, or another sum, in."""
        self.key = other.key if self.key is None else self.key
        for name in _SUMMED:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        return self

    __iadd__ = add


class EventList(list[Any]):
    """Events, or their sums. The table has columns for a GPU and for FLOPs wherever there are such figures."""

    def __init__(
        self,
        events: Iterable[Any] = (),
        *,
        profile_memory: bool = False,
        use_device: str | None = None,
        use_cuda: bool = False,
        with_flops: bool = False,
    ) -> None:
        super().__init__(events)
        self._has_memory = profile_memory

    def _populate_cpu_children(self) -> None:
        """Nest events that were made by hand, by their times on each thread."""
        enclosing: list[FunctionEvent] = []
        ordered = sorted(self, key=lambda x: (x.thread, x.time_range.start, -x.time_range.end))
        for event in ordered:
            while enclosing and (
                enclosing[-1].thread != event.thread or enclosing[-1].time_range.end < event.time_range.end
            ):
                enclosing.pop()
            event.cpu_parent, event.cpu_children = enclosing[-1] if enclosing else None, []
            if event.cpu_parent:
                event.cpu_parent.cpu_children.append(event)
            enclosing.append(event)
        for event in reversed(ordered):
            event._add_up()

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
        return EventList(averages, profile_memory=self._has_memory)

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

    def export_chrome_trace(self, path: str | os.PathLike[str], metadata: dict[str, Any] | None = None) -> None:
        """Write JSON for Perfetto or chrome://tracing, compressed if the name ends with `.gz`."""
        if not all(isinstance(event, FunctionEvent) for event in self):
            raise TypeError("export_chrome_trace(): averages have no place in time. Export the events.")
        _trace.export(self, path, metadata or {})

    def supported_export_stacks_metrics(self) -> list[str]:
        return ["self_cpu_time_total", "self_cuda_time_total"]

    def export_stacks(self, path: str | os.PathLike[str], metric: str) -> None:
        """Write a line for each event that has a stack, in the folded format from which flame graphs are drawn."""
        if metric not in (known := self.supported_export_stacks_metrics()):
            raise ValueError(f"export_stacks(): metric must be one of {known}; got {metric!r}")
        with open(path, "w", encoding="utf-8") as file:
            for event in self:
                if event.stack and (value := int(getattr(event, metric.replace("cuda", "device")))) > 0:
                    print(";".join(re.sub(r"[\s;]", "_", place) for place in reversed(event.stack)), value, file=file)

    def __str__(self) -> str:
        return self.table()
