"""The classes and functions that users trust `load(weights_only=True)` with."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from numtorch.serialization._names import as_pickles_call_it, public_name

_TRUSTED: list[Any] = []
SYSTEM_MODULES = "os", "posix", "nt", "sys"  # never admitted, as a program may list all that a file asks for


def add_safe_globals(safe_globals: Iterable[Any]) -> None:
    """Let checkpoints call these. Each is a class or function, or a pair of one and the dotted name that files use."""
    _TRUSTED.extend([each for each in safe_globals if each not in _TRUSTED])


def get_safe_globals() -> list[Any]:
    """What has been added."""
    return list(_TRUSTED)


def clear_safe_globals() -> None:
    """Forget what has been added."""
    _TRUSTED.clear()


@contextlib.contextmanager
def safe_globals(safe_globals: Iterable[Any]) -> Iterator[None]:
    """`add_safe_globals`, until the end of the block."""
    new = [each for each in safe_globals if each not in _TRUSTED]
    add_safe_globals(new)
    try:
        yield
    finally:
        _TRUSTED[:] = [each for each in _TRUSTED if each not in new]


def trusted_by_name() -> dict[str, Any]:
    table = {}
    for each in _TRUSTED:
        if isinstance(each, tuple):
            table[each[1]] = each[0]
        else:
            table[".".join(public_name(each) or (each.__module__, each.__qualname__))] = each
    return {name: as_pickles_call_it(each) for name, each in table.items() if not _is_of_system(name, each)}


def _is_of_system(name: str, value: Any) -> bool:
    return any(str(each).partition(".")[0] in SYSTEM_MODULES for each in (name, getattr(value, "__module__", "")))
