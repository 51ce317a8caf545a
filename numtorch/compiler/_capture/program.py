"""Running a compiled function: from segment to segment, with the instruction at each graph break run in Python.

A break may be anywhere: in a loop, in a `with` block, or many calls deep. The frames there are data, so no bytecode
is generated to resume them.
"""

from __future__ import annotations

import dataclasses
import gc
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numtorch.autograd import anomaly_mode, observers, saved_hooks
from numtorch.compiler import _state
from numtorch.compiler._aot.backend import Compiled
from numtorch.compiler._aot.plan import compiling
from numtorch.compiler._capture.errors import CannotTrace, GraphBreak, Unsupported
from numtorch.compiler._capture.frames import FrameLayout, frames_of
from numtorch.compiler._capture.history import History
from numtorch.compiler._capture.machine import Machine, World
from numtorch.compiler._capture.recovery import IN_PYTHON
from numtorch.compiler._capture.segment import Segment, Trace, location
from numtorch.compiler._freezing.backend import Frozen
from numtorch.compiler._fusion.pipeline import Settings
from numtorch.core.dispatch_keys import DispatchKey, local
from numtorch.fx import GraphModule

MOST_PLACES = 1024  # a recursion with a break in it has one for each path. Past these, it runs in Python.
# Under these keys each op is to be seen, so nothing is compiled.
_WATCHING = int(
    DispatchKey.Python | DispatchKey.Function | DispatchKey.User | DispatchKey.Tracer | DispatchKey.Transform
)


class Options(NamedTuple):
    backend: Settings | Callable[..., Any] | None  # None runs the graph as it is
    fullgraph: bool
    dynamic: bool | None
    owns_its_model: bool = False  # it is an optimised model's `forward`


@dataclasses.dataclass(eq=False)
class Place:
    """Where a trace can start: the function's entry, or the instruction after a break."""

    layouts: tuple[FrameLayout, ...]
    history: History
    segments: tuple[Segment, ...] = ()
    is_full: bool = False


def _entry(target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return target(*args, **kwargs)


def _is_watched() -> bool:
    return bool(
        local.keys.included & _WATCHING or (observers.ALL and (saved_hooks.current() or anomaly_mode.is_enabled))
    )


class Program:
    """All that has been compiled for one function, with one set of options."""

    def __init__(self, options: Options, home: GraphBreak, parameters: Sequence[str]) -> None:
        self.options, self.home, self._parameters = options, home, parameters
        self.reset()

    def reset(self) -> None:
        self.places: dict[tuple[FrameLayout, ...], Place] = {}
        self.segments: list[Segment] = []
        self.has_waited = False  # for one call, under a stance that puts compiling off
        self.recompilations: list[str] = []
        self.declined: list[GraphBreak] = []  # what runs eagerly though it is no break
        self._start = Place((FrameLayout(_entry.__code__, __file__, 0, 0),), self._history(self._parameters))

    def _history(self, parameters: Sequence[str] = ()) -> History:
        history = History(self.options.dynamic, parameters, bool(getattr(self.options.backend, "freezes", None)))
        history.owns_its_model = self.options.owns_its_model
        return history

    def _place(self, layouts: tuple[FrameLayout, ...]) -> Place:
        if (place := self.places.get(layouts)) is None:
            if len(self.places) >= MOST_PLACES:
                return Place(layouts, History(False), is_full=True)
            place = self.places.setdefault(layouts, Place(layouts, self._history()))
        return place

    def run(self, target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values: Sequence[Any]
        place, values = self._start, (_entry, target, args, kwargs)
        while True:
            error, reached = None, IN_PYTHON
            if not _is_watched():
                reached, found, error = self._run_segment(place, values)
                if reached is None:
                    return found
                if reached is not IN_PYTHON:
                    place, values = reached, found
            if reached is IN_PYTHON and place is self._start:
                if error is not None:
                    raise error
                return target(*args, **kwargs)
            frames = frames_of(place.layouts, values)
            values = found = ()  # only the frames hold them, so that each is freed when eager mode frees it
            machine = Machine(world := World(), frames)
            depth = len(frames) if reached is IN_PYTHON else len(frames) + 1
            if error is not None and not machine.unwind(error):
                raise error
            while (outcome := machine.step()) is None:
                if len(frames) < depth and world.handling is None and not frames[-1].is_at_handler:
                    break
            else:
                return outcome.value
            place = self._place(tuple([each.layout for each in frames]))
            values = tuple([value for each in frames for value in each.values])
            del frames, machine, world

    def _run_segment(self, place: Place, values: Sequence[Any]) -> tuple[Any, Any, BaseException | None]:
        failed, segments = [], place.segments
        for attempt in range(2):
            for segment in segments:
                try:
                    outcome = segment.run(*values)
                except BaseException as error:
                    if segment.graph:
                        segment.modes.restore()
                    return IN_PYTHON, None, error
                if type(outcome) is not str:
                    try:
                        return outcome[0], outcome[1], None
                    finally:
                        del outcome  # a trace's exceptions may keep this frame until the next collection
                failed.append(outcome)
            if attempt and segments:
                self._decline(self._where(place, f"this guard failed as soon as it was made: {failed[-1]}"), False)
            elif not (attempt or place.is_full):
                segments = self._compile(place, values, failed)
                continue
            break
        return IN_PYTHON, None, None

    def _where(self, place: Place, reason: str) -> GraphBreak:
        frames = frames_of(place.layouts, [None] * sum(len(each.names) for each in place.layouts))
        own = [each for each in frames if _state.is_users(each.code)]
        return GraphBreak(reason, own[-1].code.co_filename, own[-1].line) if own else self.home._replace(reason=reason)

    def _compile(self, place: Place, values: Sequence[Any], failed: list[str]) -> tuple[Segment, ...]:
        if _state.stance.name == "fail_on_recompile":
            why = self._where(place, f"this guard failed: {failed[0]}" if failed else "it has not been compiled")
            raise RuntimeError(f"Detected recompile when the compiler's stance is 'fail_on_recompile': at {why}")
        if _state.stance.name == "eager_on_recompile":
            return ()
        with compiling:
            if len(place.segments) >= _state.config.recompile_limit * (4 if self.options.owns_its_model else 1):
                limit = self._where(
                    place,
                    f"it was compiled {len(place.segments)} times, the limit; the last guard to fail was {failed[0]}",
                )
                self._decline(limit, is_error=False)
                warnings.warn(
                    f"numtorch.compile: {limit}. From now on, what no compilation fits runs eagerly.", stacklevel=5
                )
                place.is_full = True
                return ()
            segment, has_finalisers = self._trace(place, values)
            if has_finalisers:
                gc.collect()  # a trace has cycles, which hold the program's values
            if failed:
                self.recompilations.append(str(self._where(place, f"this guard failed: {failed[0]}")))
            place.segments = (segment, *place.segments)
            self.segments.append(segment)
            return (segment,)

    def _decline(self, why: GraphBreak, is_error: bool) -> None:
        if self.options.fullgraph and not is_error:
            raise Unsupported(f"fullgraph=True, but at {why}")
        if why not in self.declined:
            self.declined.append(why)

    def _decline_graph(self, reason: str, is_error: bool) -> None:
        self._decline(self.home._replace(reason=reason), is_error)

    def _trace(self, place: Place, values: Sequence[Any]) -> tuple[Segment, bool]:
        """The segment, and whether the end of one of the values can be observed.

        A trace changes nothing outside it. So where one fails, the next stops short of that instruction.
        """
        stop, found, is_error = None, None, False
        while True:
            trace = Trace(place.layouts, values, place.history, self.options.fullgraph)
            has_finalisers = bool(trace.finalisers.owners)
            try:
                trace.run(stop)
                segment = trace.segment(self._compile_graph, self._place)
                return dataclasses.replace(segment, graph_break=found, is_error=is_error), has_finalisers
            except CannotTrace as error:
                why = location(trace.tracer, error.reason)
                why = why if _state.is_users_file(why.filename) else self.home._replace(reason=why.reason)
                is_whole = self.options.fullgraph and not error.is_fused
                if is_whole and not error.is_error:
                    raise Unsupported(f"fullgraph=True, but at {why}") from None
                if error.is_final or stop is not None or is_whole:
                    self._decline(why, error.is_error)
                    return trace.in_python(), has_finalisers
                stop, found, is_error = trace.last_clean_step, why, error.is_error
            except Exception as error:
                if not _state.config.suppress_errors or self.options.fullgraph:
                    raise
                why = self._where(place, f"compiling raised {type(error).__name__}: {error}")
                warnings.warn(f"numtorch.compile: {why}. It runs eagerly.", stacklevel=6)
                self._decline(why, is_error=False)
                return trace.in_python(), has_finalisers

    def _compile_graph(self, graph: GraphModule, examples: list[Any]) -> tuple[Any, str]:
        """What runs it, and the attribute of that to call."""
        backend = self.options.backend
        if backend is None or (graph.meta["runs_as_it_is"] and isinstance(backend, Settings)):
            return graph, ".forward"
        if isinstance(backend, Settings):
            return (Frozen if graph.meta["has_weights"] else Compiled)(graph, backend, self._decline_graph), ".run"
        if not callable(compiled := backend(graph, examples)):
            raise TypeError(f"compile(): the backend must return a callable, not {type(compiled).__name__}")
        return compiled, ""
