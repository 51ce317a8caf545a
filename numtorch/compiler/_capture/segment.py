"""Tracing from one place in a program to the next graph break, and generating the function for that part."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from numtorch.compiler import _modes
from numtorch.compiler._capture import functions, rules
from numtorch.compiler._capture.bytecode import is_live
from numtorch.compiler._capture.errors import CannotTrace, GraphBreak
from numtorch.compiler._capture.finalisers import Finalisers
from numtorch.compiler._capture.frames import Frame, FrameLayout, frames_of
from numtorch.compiler._capture.guards import Source, Unread
from numtorch.compiler._capture.helpers import UNBOUND
from numtorch.compiler._capture.history import History
from numtorch.compiler._capture.machine import Machine
from numtorch.compiler._capture.rebuild import Rebuilder
from numtorch.compiler._capture.recovery import IN_PYTHON, Kept, Recovery, Snapshot
from numtorch.compiler._capture.steady import Steady
from numtorch.compiler._capture.tracer import Tracer
from numtorch.core import Tensor
from numtorch.fx import GraphModule

MOST_INSTRUCTIONS, DEEPEST = 1_000_000, 500


@dataclasses.dataclass
class Segment:
    """`run(*values)` gives the text of a guard that fails, or else where the program has come to and its values there.

    Where it has returned, those are None and the result.
    """

    run: Callable[..., Any]
    source: str
    guards: list[str]
    modes: _modes.Modes
    graph: GraphModule | None = None
    compiled: Any = None
    graph_break: GraphBreak | None = None
    is_error: bool = False  # it ends where eager mode raises


def location(tracer: Tracer, reason: str) -> GraphBreak:
    """The innermost line of the user's."""
    running = [
        (frame, frame.function.value if type(frame.function) is Unread else frame.function)
        for frame in tracer.running()
    ]
    own = [frame for frame, function in running if not rules.is_library(function)] or [tracer.frame]
    return GraphBreak(reason, own[-1].code.co_filename, own[-1].line)


class Trace:
    def __init__(self, layouts: Sequence[FrameLayout], values: Sequence[Any], history: History, is_whole: bool) -> None:
        self.tracer = tracer = Tracer(history, is_whole)
        names = [name for layout in layouts for name in layout.names]
        self._parameters = [tracer.guards.new_name(name) for name in names]
        paths = names if len(layouts) == 1 else self._parameters
        unread = [
            Unread(value, Source(name, path)) for value, name, path in zip(values, self._parameters, paths, strict=True)
        ]
        tracer.frames = frames_of(layouts, unread)
        tracer.frame = tracer.frames[-1]
        tracer.sure = self._parameters if tracer.frames[0].place == 0 else ()
        tracer.require_modes()
        self.finalisers = Finalisers(tracer)
        self.last_clean_step = 0  # the last one outside any `except` block
        self.result: Any = None
        self.modes = tracer.entry_modes

    def run(self, stop: int | None) -> None:
        """Up to the instruction of that number, or to the end. Only the trace's own objects change."""
        tracer, machine = self.tracer, Machine(self.tracer, self.tracer.frames)
        with _modes.isolated(), tracer.tensors.recorder.recording():
            for step in itertools.count():
                if step == stop:
                    break
                if step > MOST_INSTRUCTIONS or len(machine.frames) > DEEPEST:
                    raise CannotTrace("it runs too long or too deep to be unrolled", is_final=True)
                if tracer.handling is None and not machine.frames[-1].is_at_handler:
                    self.last_clean_step = step
                try:
                    outcome = machine.step()
                except (CannotTrace, KeyboardInterrupt):
                    raise
                except BaseException as error:
                    raise CannotTrace(
                        f"it raises {type(error).__name__}: {error}", is_final=True, is_error=True
                    ) from None
                if outcome is not None:
                    self.result = outcome.value
                    break
                self.finalisers.check()
                tracer.training.check(tracer.heap)
            self.modes = _modes.current()

    def _live_values(self, frame: Frame) -> list[Any]:
        """A tensor that nothing will read need not be computed."""
        variables = [
            UNBOUND if isinstance(each, Tensor) and not is_live(frame.instructions, frame.place, number) else each
            for number, each in enumerate(frame.variables)
        ]
        return [frame.function, *variables, *frame.stack]

    def segment(
        self, compile_graph: Callable[[GraphModule, list[Any]], Any], place_of: Callable[[tuple[FrameLayout, ...]], Any]
    ) -> Segment:
        tracer, guards, rebuilder = self.tracer, self.tracer.guards, Rebuilder(self.tracer)
        changed = tracer.heap.changed()
        earlier = tracer.training.earlier if tracer.training.calls else changed
        for known in earlier:
            rebuilder.replay(known)
        for tensor, grad in tracer.training.grads.values():
            rebuilder.lines.append(f"{rebuilder.expression(tensor)}._grad = {rebuilder.expression(grad)}")
        for function, args, kwargs in tracer.training.calls:
            given = f"{rebuilder.listed(args)}**{rebuilder.expression(kwargs)}"
            rebuilder.lines.append(f"{guards.constant(function).name}({given})")
        for known in changed if tracer.training.calls else ():
            if known not in earlier:
                rebuilder.replay(known)
        if tracer.frames:
            place = guards.constant(place_of(tuple(frame.layout for frame in tracer.frames)), "graph_break").name
            live = (each for frame in tracer.frames for each in self._live_values(frame))
            ending = f"return {place}, ({rebuilder.listed(live)})"
        else:
            ending = f"return None, {rebuilder.expression(self.result)}"
        if any(each.needs_closing and not rebuilder.has_rebuilt(each) for each in tracer.generators):
            raise CannotTrace("a generator is dropped inside its `try` or `with` block", is_final=True)
        tracer.heap.require_distinct()
        backward_guards = functions.backward_guards(tracer, rebuilder.has_rebuilt)
        switches = [
            f"{guards.constant(setter).name}({guards.constant(value).name})"
            for setter, value in self.modes.changes_from(tracer.entry_modes)
        ]
        graph = compiled = None
        lines = [*rebuilder.lines, *switches, ending]
        if (finished := tracer.tensors.finish()) is not None:
            graph, arguments, examples = finished
            graph.meta["backward_guards"] = backward_guards
            compiled, function = compile_graph(graph, examples)
            call = f"{rebuilder.outputs} = {guards.constant(compiled, 'graph').name}{function}"
            is_observed = bool(changed or tracer.training.grads or tracer.handlers_over_ops or tracer.tensors.written)
            recovery = Recovery(tracer.entry_modes, is_observed)
            lines = [*self._recovering(f"{call}({', '.join(arguments)})", recovery), *lines]
        return dataclasses.replace(self._generate(lines), graph=graph, compiled=compiled)

    def _recovering(self, call: str, recovery: Recovery) -> list[str]:
        guards, tensors = self.tracer.guards, self.tracer.tensors
        lines, draws, writes = [], tensors.recorder.may_draw, tensors.writes
        if tensors.written or (
            draws and (recovery.is_observed or any(each.may_fail for each in tensors.recorder.steps))
        ):
            risky = writes.unrepeatable if "try" in self.tracer.handlers_over_ops else writes.at_risk
            kept = [Kept(each not in writes.unrepeatable, each in risky) for each in tensors.written.values()]
            is_unsure = writes.precede_a_check and any(how.is_repeatable for how in kept)
            others = [each for each in tensors.sources() if each not in tensors.written]
            given = (", ".join(each.name for each in sources) for sources in [tensors.written, *[others] * is_unsure])
            before, snapshot = guards.new_name("before"), guards.constant(Snapshot).name
            lines.append(
                f"{before} = {snapshot}({draws}, {guards.constant(kept, 'kept').name}, [{'], ['.join(given)}])"
            )
        else:
            before = guards.constant(Snapshot(False, (), ()), "unchanged").name
        recover = f"{guards.constant(recovery, 'recover').name}(error, {before})"
        return [*lines, f"try: {call}", f"except Exception as error: return {recover}"]

    def in_python(self) -> Segment:
        """For values like these, the program is to run as it is."""
        return self._generate([f"return {self.tracer.guards.constant(IN_PYTHON).name}, None"])

    def _generate(self, body: list[str]) -> Segment:
        guards = self.tracer.guards
        run = guards.generate("segment", self._parameters, body)
        if self.tracer.history.owns_its_model:
            run = Steady(guards, self._parameters, body, run).run
        source = "\n".join(guards.source("segment", self._parameters, body))
        return Segment(run, source, guards.conditions, self.tracer.entry_modes)
