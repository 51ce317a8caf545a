"""A running function as data, so that it can be stopped at any instruction, rebuilt, and continued."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from numtorch.compiler._capture.bytecode import Handler, decode, variable_names
from numtorch.compiler._capture.helpers import UNBOUND


class FrameLayout(NamedTuple):
    """All of a frame but its values."""

    code: CodeType
    filename: str  # code objects from two files can be equal
    place: int
    depth: int

    @property
    def names(self) -> list[str]:
        return ["function", *variable_names(self.code), *(f"stack{number}" for number in range(self.depth))]


class Frame:
    __slots__ = ("function", "code", "instructions", "variables", "stack", "place")

    def __init__(self, function: Any, code: CodeType, variables: list[Any], stack: list[Any], place: int = 0) -> None:
        self.function, self.code, self.instructions = function, code, decode(code)
        self.variables, self.stack = variables, stack
        self.place = place  # of the next instruction

    @property
    def layout(self) -> FrameLayout:
        return FrameLayout(self.code, self.code.co_filename, self.place, len(self.stack))

    @property
    def values(self) -> list[Any]:
        return [self.function, *self.variables, *self.stack]

    @property
    def line(self) -> int:
        return self.instructions[max(self.place - 1, 0)].line

    @property
    def is_at_handler(self) -> bool:
        return self.instructions[self.place].op == "begin_handling"

    def handlers(self) -> Iterator[Handler]:
        """Those that an exception from the current instruction may reach."""
        handler, seen = self.instructions[max(self.place - 1, 0)].handler, set()
        while handler is not None and handler not in seen:
            yield handler
            seen.add(handler)
            handler = self.instructions[handler.target].handler


def frames_of(layouts: Sequence[FrameLayout], values: Sequence[Any]) -> list[Frame]:
    frames, start = [], 0
    for code, _, place, depth in layouts:
        end = start + 1 + len(variable_names(code))
        frames.append(Frame(values[start], code, [*values[start + 1 : end]], [*values[end : end + depth]], place))
        start = end + depth
    return frames


class Default(NamedTuple):
    """Stands for an argument that was left out."""

    attribute: str
    key: int | str


@functools.lru_cache(maxsize=4096)
def _binder(code: CodeType, name: str, defaults: int, keyword_defaults: tuple[str, ...]) -> Callable[..., list[Any]]:
    """A function of the same signature that lists its arguments, so that CPython binds them and words the errors."""
    has_rest, has_keywords = (bool(code.co_flags & flag) for flag in (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS))
    named = code.co_argcount + code.co_kwonlyargcount
    names = [f"_{number}" for number in range(named + has_rest + has_keywords)]
    parameters = names[: code.co_argcount]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    parameters += [f"*{names[named]}"] if has_rest else ["*"] * bool(code.co_kwonlyargcount)
    parameters += [*names[code.co_argcount : named], *(f"**{each}" for each in names[named + has_rest :])]
    listing = eval(f"lambda {', '.join(parameters)}: [{', '.join(names)}]").__code__
    binder = FunctionType(listing.replace(co_varnames=code.co_varnames[: len(names)]), {})
    binder.__defaults__ = tuple(Default("__defaults__", number) for number in range(-defaults, 0))
    binder.__kwdefaults__ = {each: Default("__kwdefaults__", each) for each in keyword_defaults}
    binder.__qualname__ = name
    return binder


def bind(function: FunctionType, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The first values of its variables, but for the free ones."""
    code, defaults = function.__code__, len(function.__defaults__ or ())
    arguments = _binder(code, function.__qualname__, defaults, tuple(function.__kwdefaults__ or ()))(*args, **kwargs)
    return arguments + [UNBOUND] * (len(variable_names(code)) - len(code.co_freevars) - len(arguments))
