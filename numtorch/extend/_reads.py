"""What a function reads from outside, so that it need be run again only when some of that has changed."""

from __future__ import annotations

import dis
import functools
import math
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

from numtorch.dtypes import DType
from numtorch.extend._values import FUNCTIONS

_ABSENT = object()
_PURE_BUILTINS = (
    abs, all, any, bool, complex, enumerate, float, int, isinstance, len, list, max, min, pow, range, reversed, round,
    sum, tuple, zip,
)  # fmt: skip


def is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_constant, value))
    return value is None or type(value) in (bool, int, float, complex, str, DType)


def _is_pure(value: Any) -> bool:
    if any(value is each for each in _PURE_BUILTINS) or getattr(value, "__self__", None) is math:
        return True
    is_ours = type(value) is FunctionType and value.__globals__.get("__name__", "numtorch").startswith("numtorch")
    return is_ours and (value.__name__ in FUNCTIONS or value.__name__ == "where")


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _instructions(each)


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


class Reads:
    """Its globals, closure and defaults, those of the functions among them, and what it names in modules.

    It is not `is_complete` if one of these is an object whose contents could change unseen.
    """

    def __init__(self, function: Any) -> None:
        self.is_complete = True
        self.holders: dict[int, Any] = {}  # the namespaces and cells
        self._found: list[tuple[Callable[[], Any], Any]] = []
        self._attributes: set[str] = set()
        self._owners: dict[Any, set[str]] = {}  # modules and functions, and which of their attributes are watched
        self._follow(function)
        while pending := [(each, name) for each, seen in self._owners.items() for name in self._attributes - seen]:
            for owner, name in pending:
                self._owners[owner].add(name)
                if name in vars(owner):
                    self._watch(vars(owner), functools.partial(vars(owner).get, name, _ABSENT))

    def are_unchanged(self) -> bool:
        for read, value in self._found:
            if read() is not value:
                return False
        return self.is_complete

    def _watch(self, holder: Any, read: Callable[[], Any]) -> Any:
        self.holders[id(holder)] = holder
        self._found.append((read, value := read()))
        self._follow(value)
        return value

    def _follow(self, value: Any) -> None:
        if value is _ABSENT or is_constant(value) or type(value) is CodeType or _is_pure(value):
            return
        if type(value) not in (FunctionType, ModuleType):
            self.is_complete = False
        elif value not in self._owners:
            self._owners[value] = set()
            if type(value) is FunctionType:
                self._enter(value)

    def _enter(self, function: FunctionType) -> None:
        if function.__globals__.get("__name__", "numtorch").partition(".")[0] == "numtorch":
            self.is_complete = False
            return
        for name in "__code__", "__defaults__":
            self._watch(function, functools.partial(getattr, function, name))
        for name in (keywords := function.__kwdefaults__ or {}):
            self._watch(keywords, lambda name=name: (function.__kwdefaults__ or {}).get(name, _ABSENT))  # type: ignore[misc]
        for cell in function.__closure__ or ():
            self._watch(cell, functools.partial(_content, cell))
        named = {(each.opname, each.argval) for each in _instructions(function.__code__) if each.opcode in dis.hasname}
        for op, name in named:
            if op == "LOAD_GLOBAL":
                if (
                    self._watch(function.__globals__, functools.partial(function.__globals__.get, name, _ABSENT))
                    is _ABSENT
                ):
                    self._follow(cast(Any, function).__builtins__.get(name, _ABSENT))
            elif op in ("LOAD_ATTR", "LOAD_METHOD"):
                self._attributes.add(name)
            else:  # it imports or writes
                self.is_complete = False
