"""What some instructions do, as plain Python. A trace interprets these like any other function."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any


class Marker:
    """A value that only the interpreter has."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __repr__(self) -> str:
        return self.__name__


UNBOUND, NULL, DONE, ABSENT = map(Marker, ("UNBOUND", "NULL", "DONE", "ABSENT"))

# These only put values together, so a trace calls them as they are.


def build_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def build_list(*items: Any) -> list[Any]:
    return list(items)


def make_function(outer: FunctionType, code: CodeType, parts: dict[str, Any]) -> FunctionType:
    function = FunctionType(code, outer.__globals__, None, parts.get("defaults"), parts.get("closure"))
    function.__kwdefaults__ = parts.get("kwdefaults")
    if annotations := parts.get("annotations"):
        function.__annotations__ = dict(zip(annotations[::2], annotations[1::2], strict=True))
    if "annotate" in parts:
        function.__annotate__ = parts["annotate"]  # type: ignore[attr-defined]
    return function


# A trace has its own versions of these.


def load_global(function: Any, name: str) -> Any:
    for namespace in function.__globals__, function.__builtins__:
        if name in namespace:
            return namespace[name]
    raise NameError(f"name '{name}' is not defined", name=name)


def globals_of(function: FunctionType) -> dict[str, Any]:
    return function.__globals__


def import_name(function: FunctionType, name: str, level: int, names: Any) -> Any:
    return __import__(name, function.__globals__, None, names, level)


def throw(error: Any) -> None:
    raise error


def throw_from(error: Any, cause: Any) -> None:
    raise error from cause


# And these it interprets.


def build_dict(keys: tuple[Any, ...], values: tuple[Any, ...]) -> dict[Any, Any]:
    return dict(zip(keys, values))  # noqa: B905


def build_pairs(*items: Any) -> dict[Any, Any]:
    return build_dict(items[::2], items[1::2])


def merge_keywords(keywords: dict[str, Any], more: Any) -> None:
    for name in more.keys():  # noqa: SIM118
        if name in keywords:
            raise TypeError(f"got multiple values for keyword argument '{name}'")
        keywords[name] = more[name]


def read_cell(cell: Any, name: str) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        pass
    raise NameError(f"cannot access variable '{name}' where it is not associated with a value")


def import_from(module: Any, name: str) -> Any:
    found = getattr(module, name, ABSENT)
    found = sys.modules.get(f"{module.__name__}.{name}", ABSENT) if found is ABSENT else found
    if found is ABSENT:
        raise ImportError(f"cannot import name '{name}' from '{module.__name__}'")
    return found


def unpack(iterable: Any, before: int, after: int | None) -> list[Any]:
    """With `after`, the items between stand in a list of their own."""
    items: list[Any] = []
    iterator = iter(iterable)
    while len(items) < before + (after is None) and (item := next(iterator, DONE)) is not DONE:
        items.append(item)
    rest = [] if after is None else list(iterator)
    if after is None and len(items) > before:
        raise ValueError(f"too many values to unpack (expected {before})")
    if len(items) + len(rest) < before + (after or 0):
        wanted = before if after is None else f"at least {before + after}"
        raise ValueError(f"not enough values to unpack (expected {wanted}, got {len(items) + len(rest)})")
    return items if after is None else [*items, rest[: len(rest) - after], *rest[len(rest) - after :]]


def special_method(value: Any, name: str) -> Any:
    if not hasattr(type(value), name):
        raise TypeError(f"'{type(value).__name__}' object does not support the context manager protocol")
    return MethodType(getattr(type(value), name), value)


def call_exit(exit: Any, error: BaseException) -> Any:
    return exit(type(error), error, error.__traceback__)


def delegate(iterator: Any, method: str, value: Any) -> tuple[bool, Any]:
    """One turn of `yield from`: whether the iterator has finished, and what it yielded or returned."""
    try:
        return False, next(iterator) if value is None else getattr(iterator, method)(value)
    except StopIteration as stop:
        return True, stop.value


def is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def is_mapping(value: Any) -> bool:
    return isinstance(value, Mapping)


def match_keys(subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    values = tuple([subject.get(key, ABSENT) for key in keys])
    return None if any(value is ABSENT for value in values) else values


def match_class(subject: Any, kind: type, names: tuple[str, ...], count: int) -> tuple[Any, ...] | None:
    if not isinstance(subject, kind):
        return None
    positional = getattr(kind, "__match_args__", None)
    is_built_in = issubclass(kind, bool | bytearray | bytes | dict | float | frozenset | int | list | set | str | tuple)
    if count > (is_built_in if positional is None else len(positional)):
        raise TypeError(f"{kind.__name__}() accepts fewer than {count} positional sub-patterns")
    values = (
        [subject] * count if positional is None else [getattr(subject, name, ABSENT) for name in positional[:count]]
    )
    values += [getattr(subject, name, ABSENT) for name in names]
    return None if any(value is ABSENT for value in values) else tuple(values)
