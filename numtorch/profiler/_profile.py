"""`profile`: starts and ends recordings as its schedule says, and gives their results."""

from __future__ import annotations

import enum
import json
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Self

from numtorch import cuda
from numtorch.core import as_device
from numtorch.profiler._events import OP, EventList, FunctionEvent
from numtorch.profiler._recorder import EventCollector, Options, Recording
from numtorch.profiler._schedule import ProfilerAction
from numtorch.profiler._summary import Summary

_RECORDING = ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE
_running: dict[str, profile] = {}  # at most one, claimed atomically
os.register_at_fork(after_in_child=_running.clear)


class ProfilerActivity(enum.Enum):
    CPU = 0
    XPU = 1
    CUDA = 2
    HPU = 3
    MTIA = 4
    PrivateUse1 = 5


def kineto_available() -> bool:
    """Packages ask this to learn whether they can use `profiler.profile`, with its schedules."""
    return True


def supported_activities() -> set[ProfilerActivity]:
    return {ProfilerActivity.CPU, ProfilerActivity.CUDA} if cuda.is_available() else {ProfilerActivity.CPU}


def _times_gpus(activities: Iterable[ProfilerActivity] | None) -> bool:
    if activities is None:
        return True
    wanted = list(activities)
    if not wanted or not all(isinstance(each, ProfilerActivity) for each in wanted):
        raise ValueError(f"profile(): activities must be one or more of ProfilerActivity; got {wanted}")
    for each in set(wanted) - {ProfilerActivity.CPU}:
        if each not in supported_activities():  # scripts name every device that they might meet
            warnings.warn(f"profile(): there is no {each.name} device to record", stacklevel=3)
    return ProfilerActivity.CUDA in wanted


class profile:
    """Records the thread that starts it: from `start` to `stop`, or in the steps that `schedule` picks."""

    _collector = EventCollector

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[[Any], Any] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        acc_events: bool = False,
    ) -> None:
        self._options = Options(
            _times_gpus(activities), record_shapes or with_flops, profile_memory, with_stack, with_flops, with_modules
        )
        self.schedule, self.on_trace_ready, self.acc_events = schedule, on_trace_ready, acc_events
        self.step_num, self.current_action = 0, ProfilerAction.NONE
        self._recorder: EventCollector | None = None
        self._finished: Recording | None = None
        self._step: FunctionEvent | None = None
        self._events: list[FunctionEvent] = []
        self._thread: int | None = None
        self._metadata: dict[str, Any] = {}
        self._has_warmed_up = False

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._thread is not None:
            self.stop()

    def start(self) -> None:
        if self._thread is not None or _running.setdefault("profile", self) is not self:
            raise RuntimeError("a profiler is already running, and there can be only one. Stop it first.")
        self._thread = threading.get_ident()
        try:
            self._begin_step(self._action())
        except BaseException:
            self.stop()
            raise

    def step(self) -> None:
        """Say that the next step begins."""
        self._check_caller("step")
        self.step_num += 1
        action = self._action()
        if self._recorder and self._step:
            self._recorder.close(self._step)
        if self.current_action is ProfilerAction.RECORD_AND_SAVE or action not in _RECORDING:
            self._finish()
        self._begin_step(action)

    def stop(self) -> None:
        self._check_caller("stop")
        self._thread = None
        _running.clear()
        self._finish()

    def _check_caller(self, method: str) -> None:
        if self._thread is None:
            raise RuntimeError(f"{method}(): the profiler is not running")
        if self._thread != threading.get_ident():
            raise RuntimeError(f"{method}() must be called by the thread that started the profiler")

    def _action(self) -> ProfilerAction:
        action = self.schedule(self.step_num) if self.schedule else ProfilerAction.RECORD
        if not isinstance(action, ProfilerAction):
            raise TypeError(f"a schedule must return a ProfilerAction, not {type(action).__name__}")
        return action

    def _begin_step(self, action: ProfilerAction) -> None:
        self.current_action = action
        self._has_warmed_up |= action is ProfilerAction.WARMUP
        if action in _RECORDING:
            recorder = self._recorder or self._collector(self._options)
            if self.schedule:
                self._step = recorder.annotate("ProfilerStep*")
                self._step.trace_name = f"ProfilerStep#{self.step_num}"
            if self._recorder is None:
                self._recorder = recorder
                recorder.start()

    def _finish(self) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            self._finished = recorder.finish()
            self._events = (self._events if self.acc_events else []) + self._finished.events
            if self.on_trace_ready:
                self.on_trace_ready(self)

    def _recording(self) -> Recording:
        if self._finished is None:
            raise RuntimeError("the profiler has finished no recording: stop it, or run the steps of a whole cycle")
        return self._finished

    def events(self) -> EventList:
        """Those of the last cycle, or with `acc_events` of all, in the order of their starts."""
        if not self._has_warmed_up:
            self._recording()
        return EventList(self._events, profile_memory=self._options.memory)

    def key_averages(self, group_by_input_shape: bool = False, group_by_stack_n: int = 0) -> EventList:
        """The events, summed by name."""
        return self.events().key_averages(group_by_input_shape, group_by_stack_n)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write JSON for Perfetto or chrome://tracing, compressed if the name ends with `.gz`."""
        self.events().export_chrome_trace(path, self._metadata)

    def export_stacks(self, path: str | os.PathLike[str], metric: str = "self_cpu_time_total") -> None:
        """Write the stacks from which a flame graph is drawn."""
        if not self._options.stack:
            raise AssertionError("export_stacks() needs with_stack=True")
        self.events().export_stacks(path, metric)

    def add_metadata(self, key: str, value: str) -> None:
        """Put a string at the top level of the traces that are exported from now on."""
        self._metadata[key] = value

    def add_metadata_json(self, key: str, value: str) -> None:
        """`add_metadata` of any value, given as JSON."""
        self._metadata[key] = json.loads(value)

    preset_metadata_json = add_metadata_json

    def summary(self, device: Any = None) -> Summary:
        """The last cycle's time, memory and calls. The memory is that of `device`; by default, of the fullest one."""
        events, time, wall_time, overhead, peaks = self._recording()
        name = max(peaks, key=lambda each: sum(peaks[each].kinds.values()) - peaks[each].kinds["cache"], default="cpu")
        if device is not None and (name := str(as_device(device))) not in peaks:
            raise ValueError(f"summary(): no memory was recorded on {name}; there is some on {list(peaks)}")
        memory, unrelated = peaks.get(name, (None, 0))
        calls = Counter(event.name for event in events if event._kind == OP)
        on_gpus = sum(event.self_device_time_total for event in events)
        return Summary(dict(time), wall_time, overhead, on_gpus, memory, unrelated, name, dict(calls.most_common()))


def stop_running() -> None:
    """Stop the profiler that this thread has left running."""
    if not _running:
        raise RuntimeError("no profiler is running")
    _running["profile"].stop()
