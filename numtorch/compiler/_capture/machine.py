"""The bytecode interpreter. It moves values about and follows control. What values mean is up to its `World`.

In the plain world they are Python's own, and that is how the part of a function at a graph break runs. In a trace's
world, tensors are fake and everything that is read gets a guard.
"""

from __future__ import annotations

import collections.abc
import functools
from collections.abc import Callable, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from numtorch.compiler._capture import helpers
from numtorch.compiler._capture.bytecode import variable_names
from numtorch.compiler._capture.frames import Frame
from numtorch.compiler._capture.helpers import DONE, NULL, UNBOUND, Marker


@functools.lru_cache(maxsize=4096)
def _caller_code(code: CodeType, filename: str, line: int) -> CodeType:
    calling = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
    return calling.replace(
        co_filename=filename, co_name=code.co_name, co_qualname=code.co_qualname, co_firstlineno=line
    )


class World:
    """The plain one."""

    def __init__(self) -> None:
        self.handling: BaseException | None = None  # the exception of the `except` block that is running
        self.frame: Frame  # the one that is running

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result, or a `Frame` that will give it. Tracebacks and warnings see the interpreted function's line."""
        frame = self.frame
        caller = FunctionType(_caller_code(frame.code, frame.code.co_filename, frame.line), frame.function.__globals__)
        if self.handling is None:
            return caller(function, args, kwargs)
        traceback = self.handling.__traceback__
        try:
            raise self.handling
        except BaseException as error:  # so that `sys.exception()` finds it
            error.__traceback__ = traceback
            return caller(function, args, kwargs)

    def result_of(self, function: Any, *args: Any) -> Any:
        result = self.call(function, args, {})
        return Machine(self, [result]).run() if type(result) is Frame else result

    def read(self, value: Any) -> Any:
        """A variable's value, which is about to matter."""
        return value

    def is_marker(self, value: Any, marker: Marker) -> bool:
        return value is marker

    def catch(self, error: BaseException) -> None:
        """Told of each exception before the program is."""


class Outcome(NamedTuple):
    value: Any
    has_yielded: bool = False


class Machine:
    def __init__(self, world: World, frames: list[Frame]) -> None:
        self.world, self.frames = world, frames

    def run(self) -> Any:
        while (outcome := self.step()) is None:
            pass
        return outcome.value

    def step(self) -> Outcome | None:
        """One instruction. The outcome, if it was the last."""
        self.world.frame = frame = self.frames[-1]
        op, argument, _, _ = frame.instructions[frame.place]
        frame.place += 1
        try:
            return _OPS[op](self, frame, argument)
        except BaseException as error:
            if not self.unwind(error):
                raise
        return None

    def unwind(self, error: BaseException) -> bool:
        """Go to the exception's handler, if there is one."""
        world = self.world
        world.catch(error)
        if error.__context__ is None and error is not world.handling:
            error.__context__ = world.handling
        while self.frames:
            frame = self.frames[-1]
            if frame.place and (handler := frame.instructions[frame.place - 1].handler) is not None:
                frame.stack[handler.depth :] = [None] * handler.pushes_place + [error]
                frame.place = handler.target
                return True
            self.frames.pop()
        return False

    def _popped(self, frame: Frame, count: int) -> list[Any]:
        values = frame.stack[len(frame.stack) - count :]
        del frame.stack[len(frame.stack) - count :]
        return [*map(self.world.read, values)]

    def _push_call(self, frame: Frame, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        result = self.world.call(function, args, kwargs)
        (self.frames if type(result) is Frame else frame.stack).append(result)

    def _call(self, frame: Frame, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        function, *first = (each for each in self._popped(frame, 2) if each is not NULL)
        if function is super and not args:
            args = [self._variable(frame, name) for name in ("__class__", frame.code.co_varnames[0])]
        self._push_call(frame, function, [*first, *args], kwargs)

    def _variable(self, frame: Frame, name: str) -> Any:
        value = self.world.read(frame.variables[variable_names(frame.code).index(name)])
        is_cell = name in frame.code.co_cellvars or name in frame.code.co_freevars
        return self.world.result_of(helpers.read_cell, value, name) if is_cell else value

    def _op_apply(self, frame: Frame, argument: tuple[Callable[..., Any], int, tuple[int, ...]]) -> None:
        function, count, order = argument
        args = self._popped(frame, count)
        self._push_call(frame, function, [args[each] for each in order] if order else args, {})

    def _op_call_with_names(self, frame: Frame, count: int) -> None:
        *args, names = self._popped(frame, count + 1)
        placed = count - len(names)
        self._call(frame, args[:placed], dict(zip(names, args[placed:], strict=True)))

    def _op_call_spread(self, frame: Frame, _: None) -> None:
        kwargs, args = self._popped(frame, 2)
        self._call(frame, args, {} if kwargs is NULL else dict(self.world.result_of(dict, kwargs)))

    def _op_make_function(self, frame: Frame, names: tuple[str, ...]) -> None:
        *parts, code = self._popped(frame, len(names) + 1)
        given = self.world.read(frame.function), code, dict(zip(names, parts, strict=True))
        self._push_call(frame, helpers.make_function, given, {})

    def _op_return(self, frame: Frame, _: None) -> Outcome | None:
        self.frames.pop()
        if not self.frames:
            return Outcome(frame.stack.pop())
        self.frames[-1].stack.append(frame.stack.pop())
        return None

    def _op_yield(self, frame: Frame, _: None) -> Outcome:
        return Outcome(self.world.read(frame.stack.pop()), has_yielded=True)

    def _op_send(self, frame: Frame, end: int) -> None:
        iterator, value = self._popped(frame, 2)
        has_finished, value = self.world.result_of(helpers.delegate, iterator, "send", value)
        frame.stack += iterator, value
        frame.place = end if has_finished else frame.place

    def _op_load(self, frame: Frame, number: int) -> None:
        if self.world.is_marker(value := frame.variables[number], UNBOUND):
            name = variable_names(frame.code)[number]
            message = f"cannot access local variable '{name}' where it is not associated with a value"
            self.world.result_of(helpers.throw, UnboundLocalError(message))
        frame.stack.append(value)

    def _op_store(self, frame: Frame, number: int) -> None:
        frame.variables[number] = frame.stack.pop()

    def _op_take(self, frame: Frame, number: int) -> None:
        frame.stack.append(frame.variables[number])
        frame.variables[number] = UNBOUND

    def _op_make_cell(self, frame: Frame, number: int) -> None:
        value = self.world.read(frame.variables[number])
        frame.variables[number] = CellType() if value is UNBOUND else CellType(value)

    def _op_function(self, frame: Frame, _: None) -> None:
        frame.stack.append(frame.function)

    def _op_constant(self, frame: Frame, value: Any) -> None:
        frame.stack.append(value)

    def _op_pop(self, frame: Frame, _: None) -> None:
        frame.stack.pop()

    def _op_copy(self, frame: Frame, depth: int) -> None:
        frame.stack.append(frame.stack[-depth])

    def _op_swap(self, frame: Frame, depth: int) -> None:
        frame.stack[-1], frame.stack[-depth] = frame.stack[-depth], frame.stack[-1]

    def _op_spread(self, frame: Frame, _: None) -> None:
        frame.stack += reversed(self.world.result_of(tuple, *self._popped(frame, 1)))

    def _op_split_last(self, frame: Frame, _: None) -> None:
        (items,) = self._popped(frame, 1)
        frame.stack += items[:-1], items[-1]

    def _op_jump(self, frame: Frame, target: int) -> None:
        frame.place = target

    def _op_jump_if(self, frame: Frame, target: int) -> None:
        frame.place = target if self.world.read(frame.stack.pop()) else frame.place

    def _op_jump_unless(self, frame: Frame, target: int) -> None:
        frame.place = frame.place if self.world.read(frame.stack.pop()) else target

    def _op_exit_loop(self, frame: Frame, target: int) -> None:
        frame.place = target if self.world.is_marker(frame.stack[-1], DONE) else frame.place

    def _op_begin_handling(self, frame: Frame, _: None) -> None:
        frame.stack.insert(-1, self.world.handling)
        self.world.handling = self.world.read(frame.stack[-1])

    def _op_end_handling(self, frame: Frame, _: None) -> None:
        self.world.handling = self.world.read(frame.stack.pop())

    def _op_current_error(self, frame: Frame, _: None) -> None:
        frame.stack.append(self.world.handling or RuntimeError("No active exception to reraise"))

    def _op_reraise(self, frame: Frame, _: None) -> None:
        raise self.world.read(frame.stack.pop())


_OPS = {name.removeprefix("_op_"): method for name, method in vars(Machine).items() if name.startswith("_op_")}


class Generator(collections.abc.Generator[Any, Any, Any]):
    """A generator whose frame is interpreted."""

    def __init__(self, world: World, frame: Frame | None) -> None:
        self.world, self.frame = world, frame
        self.handling: BaseException | None = None

    @property
    def needs_closing(self) -> bool:
        return self.frame is not None and self.frame.place > 0 and any(h.sees_closing for h in self.frame.handlers())

    def send(self, value: Any) -> Any:
        return self._resume(value, None)

    def throw(self, error: Any, value: Any = None, traceback: Any = None) -> Any:
        return self._resume(
            None, value if isinstance(value, BaseException) else error() if isinstance(error, type) else error
        )

    def _resume(self, value: Any, error: BaseException | None) -> Any:
        world, frame, self.frame = self.world, self.frame, None
        if frame is None:
            raise error or StopIteration
        outer, outer_frame, machine = world.handling, getattr(world, "frame", frame), Machine(world, [frame])
        world.handling, world.frame = self.handling or outer, frame
        try:
            outcome = self._enter(machine, frame, value, error)
            while outcome is None:
                outcome = machine.step()
        except StopIteration as stop:
            raise RuntimeError("generator raised StopIteration") from stop
        finally:
            self.handling = None if world.handling is outer else world.handling
            world.handling, world.frame = outer, outer_frame
        if not outcome.has_yielded:
            raise StopIteration(*[outcome.value] * (outcome.value is not None))
        self.frame = frame
        return outcome.value

    def _enter(self, machine: Machine, frame: Frame, value: Any, error: BaseException | None) -> Outcome | None:
        if error is None:
            frame.stack += [value] * (frame.place > 0)
            return None
        sends = [each for each in frame.instructions[max(frame.place - 6, 0) : frame.place] if each.op == "send"]
        try:
            if sends and self.world.result_of(hasattr, frame.stack[-1], "throw"):  # it is inside `yield from`
                has_finished, value = self.world.result_of(helpers.delegate, frame.stack[-1], "throw", error)
                if not has_finished:
                    return Outcome(value, has_yielded=True)
                frame.stack.append(value)
                frame.place = sends[-1].argument
                return None
            self.world.result_of(helpers.throw, error)
        except BaseException as raised:
            if not machine.unwind(raised):
                raise
        return None

    def __del__(self) -> None:
        if type(self.world) is World and self.needs_closing:
            self.close()
