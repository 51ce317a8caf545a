"""One recording, made by a hook that Python calls whenever this thread enters or leaves a function.

The hook gives the time since its last call to the share of the code that was running. Its clock stands still while the
profiler itself runs. It keeps no tensor alive, so the program allocates and reuses memory as it otherwise would.
"""

from __future__ import annotations

import functools
import itertools
import os
import sys
import threading
import warnings
from collections.abc import Callable
from time import perf_counter_ns
from types import FrameType
from typing import Any, NamedTuple

from numtorch.autograd.profiler import _recorders
from numtorch.core import Tensor, replay
from numtorch.core.dispatcher import BUILT_IN, OperatorEntry
from numtorch.kernels.jit import loader
from numtorch.profiler._events import ANNOTATION, MODULE, NODE, OP, FunctionEvent
from numtorch.profiler._flops import FLOPS
from numtorch.profiler._gpu import GpuTimer
from numtorch.profiler._memory import Ledger, Peak
from numtorch.profiler._roles import BUILT_INS, GENERATED, OVERHEAD, PACKAGE, PYTHON, RANKS, SHARES, Call, role_of

OnReturn = Callable[[Any], None] | None
_COMPILING = "_load", "cubin"  # in `loader`
_event_ids = itertools.count()


class Options(NamedTuple):
    gpus: bool = False
    shapes: bool = False
    memory: bool = False
    stack: bool = False
    flops: bool = False
    modules: bool = False


class Recording(NamedTuple):
    events: list[FunctionEvent]
    time: dict[str, float]
    wall_time: float
    overhead: float
    peaks: dict[str, Peak]


def _shape(value: Any) -> list[Any]:
    if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
        return list(map(_shape, value))
    return list(value._spec.shape) if isinstance(value, Tensor) else []


def _callers(frame: FrameType | None) -> list[str]:
    """The program's own frames, innermost first."""
    found = []
    while frame is not None:
        if not frame.f_code.co_filename.startswith((PACKAGE, GENERATED)):
            found.append(f"{frame.f_code.co_filename}({frame.f_lineno}): {frame.f_code.co_name}")
        frame = frame.f_back
    return found


def _calibrate() -> int:
    """The nanoseconds that Python takes to get to the hook and back, which the hook cannot time for itself."""
    calls, nothing = range(100), eval("lambda: None")  # from no file, so that its time is not taken for overhead

    def unwatched() -> int:
        start = perf_counter_ns()
        for _ in calls:
            nothing()
        return perf_counter_ns() - start

    def watched() -> int:
        recorder = EventCollector(Options())
        sys.setprofile(recorder._hook)
        for _ in calls:
            nothing()
        sys.setprofile(None)
        return recorder._clock

    return max(0, min(watched() for _ in range(5)) - min(unwatched() for _ in range(5))) // (2 * len(calls))


class EventCollector:
    def __init__(self, options: Options) -> None:
        if sys.getprofile() is not None:
            raise RuntimeError("another profiler, such as cProfile, has set this thread's sys.setprofile()")
        self._options = options
        self._ledger = Ledger() if options.memory else None
        self._timer = GpuTimer() if options.gpus else None
        self._events: list[FunctionEvent] = []
        self._open: list[FunctionEvent] = []
        self._roles: dict[int, tuple[int, Callable[[FrameType], OnReturn] | None, Any]] = {}  # by id of code
        self._frames: list[tuple[int, OnReturn]] = []  # for each call that has begun: the share to go back to
        self._share = self._frame_share = PYTHON  # they differ inside a built-in
        self._spent = [0] * (OVERHEAD + 1)
        self._clock = self._gap = 0
        self._started = self._last = perf_counter_ns()
        self._thread = threading.get_native_id()
        self._module_numbers: dict[str, dict[int, int]] = {}
        self._loaders = {name: getattr(loader, name) for name in _COMPILING}
        self._hook = self._on_event  # one object, to be recognised

    def start(self) -> None:
        self._gap = _calibrate()
        for name, function in self._loaders.items():
            setattr(loader, name, self._unwatched(function))
        _recorders[threading.get_ident()] = self
        replay.hold(1)
        self._started = self._last = perf_counter_ns()
        sys.setprofile(self._hook)

    def _unwatched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The compiler makes millions of calls, and would be several times slower under the hook."""

        def compile_or_load(*arguments: Any) -> Any:
            if sys.getprofile() is not self._hook:
                return function(*arguments)
            sys.setprofile(None)
            try:
                return function(*arguments)
            finally:
                sys.setprofile(self._hook)

        return compile_or_load

    def detach(self) -> bool:
        """Returns whether the hook was still in place."""
        if was_hooked := sys.getprofile() is self._hook:
            sys.setprofile(None)
        replay.hold(-len(_recorders))
        _recorders.clear()
        for name, function in self._loaders.items():
            setattr(loader, name, function)
        return was_hooked

    def finish(self) -> Recording:
        if not self.detach():
            warnings.warn(
                "the profile ends early: its hook was interrupted, or replaced by sys.setprofile()", stacklevel=4
            )
        if self._open:
            self.close(self._open[0])
        if self._timer:
            self._timer.collect()
        for event in reversed(self._events):
            event._add_up()
        time = {name: spent / 1e3 for name, spent in zip(SHARES, self._spent, strict=False)}
        overhead = (self._last - self._started - self._clock) / 1e3
        return Recording(self._events, time, self._clock / 1e3, overhead, self._ledger.finish() if self._ledger else {})

    def _on_event(self, frame: FrameType, what: str, value: Any) -> None:
        elapsed = perf_counter_ns() - self._last - self._gap
        if elapsed > 0 and self._share != OVERHEAD:
            self._spent[self._share] += elapsed
            self._clock += elapsed
        if self._ledger and self._ledger.dead:
            self._ledger.bury(self._open[-1] if self._open else None)
        if what == "call":
            share, begin, _ = self._roles.get(id(frame.f_code)) or self._learn(frame)
            outer = self._frame_share
            self._frames.append((outer, begin and begin(frame)))
            self._share = self._frame_share = outer if RANKS[outer] > RANKS[share] else share
        elif what == "return":
            if self._frames:  # else it began before the recording
                share, on_return = self._frames.pop()
                self._share = self._frame_share = share
                if on_return:
                    on_return(value)
        elif what == "c_call":
            if not RANKS[self._share]:
                self._share = BUILT_INS.get(value.__name__, self._share)
        else:
            self._share = self._frame_share
        self._last = perf_counter_ns()

    def _learn(self, frame: FrameType) -> tuple[int, Any, Any]:
        share, call = role_of(frame)
        wants_modules = self._options.modules or self._options.stack
        begin = {
            Call.OP: self._begin_op,
            Call.CUSTOM_OP: self._begin_custom_op,
            Call.NODE: self._begin_node,
            Call.MODULE: self._begin_module if wants_modules else None,
            Call.STEP: self._begin_step,
            Call.ZERO_GRAD: self._begin_zero_grad,
            Call.FETCH: self._begin_fetch,
            Call.ALLOCATE: self._begin_allocation if self._ledger else None,
            Call.GPU_LAUNCH: self._begin_launch if self._timer else None,
            None: None,
        }[call]
        found = self._roles[id(frame.f_code)] = share, begin, frame.f_code  # kept, so that its id is not used again
        return found

    # Events.

    def _begin(self, name: str, kind: str, frame: FrameType | None) -> FunctionEvent:
        parent, now = self._open[-1] if self._open else None, self._clock / 1e3
        event = FunctionEvent(next(_event_ids), name, self._thread, now, now)
        event._kind, event.cpu_parent = kind, parent
        if self._options.stack:
            event.stack = _callers(frame)
        if parent is not None:
            parent.cpu_children.append(event)
        self._events.append(event)
        self._open.append(event)
        return event

    def annotate(self, name: str, note: str | None = None) -> FunctionEvent:
        event = self._begin(name, ANNOTATION, sys._getframe())
        event._note = note
        return event

    def close(self, event: FunctionEvent, _result: Any = None) -> None:
        """Events nest, so any that are still open inside it end too."""
        while event in self._open:
            self._open.pop().time_range.end = self._clock / 1e3

    def _is_inside(self, name: str) -> bool:
        return bool(self._open) and self._open[-1].name == name

    def _span(self, name: str, kind: str, frame: FrameType) -> Callable[[Any], None]:
        return functools.partial(self.close, self._begin(name, kind, frame))

    # What happens when each kind of call begins. Each returns what is to happen when it ends.

    def _begin_op(self, frame: FrameType) -> OnReturn:
        op: OperatorEntry = frame.f_globals["op"]
        # An internal op goes by the public one's name, and is one event with it.
        name = f"{BUILT_IN}::{op.base_name.removeprefix('_')}" if op.namespace == BUILT_IN else op.full_name
        shapes = []
        if self._options.shapes:
            given = frame.f_locals | frame.f_locals.get("named", {})
            shapes = [_shape(given.get(argument.name)) for argument in op.schema.arguments]
        is_new = not self._is_inside(name)
        event = self._begin(name, OP, frame) if is_new else self._open[-1]
        if is_new:
            event.input_shapes = shapes
        if count_flops := FLOPS.get(op.full_name) if self._options.flops else None:
            operands = [
                shape or given.get(each.name) is True for shape, each in zip(shapes, op.schema.arguments, strict=True)
            ]

        def end(result: Any) -> None:
            if count_flops and isinstance(result, Tensor):
                event.flops = count_flops(result._spec.shape, *operands)
            if is_new:
                self.close(event)

        return end

    def _begin_custom_op(self, frame: FrameType) -> OnReturn:
        given = frame.f_locals
        event = self._begin(given["op"].full_name, OP, frame)
        if self._options.shapes:
            event.input_shapes = list(map(_shape, (*given["args"], *given["kwargs"].values())))
        return functools.partial(self.close, event)

    def _begin_node(self, frame: FrameType) -> OnReturn:
        node = frame.f_locals["self"]
        event = self._begin(f"autograd::engine::evaluate_function: {node.name()}", NODE, frame)
        self._begin(node.name(), NODE, frame)
        return self._labelling(node, functools.partial(self.close, event))

    def _begin_step(self, frame: FrameType) -> OnReturn:
        if not (arguments := frame.f_locals["args"]):
            return None
        name = f"Optimizer.step#{type(arguments[0]).__name__}.step"
        return None if self._is_inside(name) else self._labelling(arguments[0], self._span(name, ANNOTATION, frame))

    def _labelling(self, owner: Any, close: Callable[[Any], None]) -> OnReturn:
        if (ledger := self._ledger) is None:
            return close

        def end(result: Any) -> None:
            ledger.label(owner)
            close(result)

        return end

    def _begin_zero_grad(self, frame: FrameType) -> OnReturn:
        return self._span(f"Optimizer.zero_grad#{type(frame.f_locals['self']).__name__}.zero_grad", ANNOTATION, frame)

    def _begin_fetch(self, frame: FrameType) -> OnReturn:
        return self._span(f"enumerate(DataLoader)#{type(frame.f_locals['self']).__name__}.__next__", ANNOTATION, frame)

    def _begin_module(self, frame: FrameType) -> OnReturn:
        module = frame.f_locals["self"]
        numbers = self._module_numbers.setdefault(name := type(module).__name__, {})
        return self._span(f"nn.Module: {name}_{numbers.setdefault(id(module), len(numbers))}", MODULE, frame)

    def _begin_allocation(self, frame: FrameType) -> OnReturn:
        return self._allocated

    def _allocated(self, storage: Any) -> None:
        if self._ledger and storage is not None:
            self._ledger.allocated(storage, self._open[-1] if self._open else None)

    def _begin_launch(self, frame: FrameType) -> OnReturn:
        assert self._timer
        if self._open:
            return self._timer.begin(frame, self._open[-1])
        event = self._begin("[launch outside an op]", ANNOTATION, frame)
        self.close(event)
        return self._timer.begin(frame, event)


def _detach_in_child() -> None:
    """Or a data loader's workers would record for ever."""
    for recorder in list(_recorders.values()):
        recorder.detach()


os.register_at_fork(after_in_child=_detach_in_child)
