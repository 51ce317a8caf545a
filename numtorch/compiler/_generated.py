"""Generated functions that do not live as long as the process."""

from __future__ import annotations

import functools
import itertools
import linecache
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from numtorch.core import codegen

_numbers = itertools.count()


def generate(label: str, lines: Iterable[str], namespace: dict[str, Any]) -> FunctionType:
    """As `codegen.generate`, but the source that tracebacks show goes when the function does."""
    function = codegen.generate(f"{label} {next(_numbers)}", lines, namespace)
    weakref.finalize(function, linecache.cache.pop, function.__code__.co_filename, None).atexit = False
    return function


def node_target(name: str, function: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """`partial`, with the name that a graph's code shows."""
    named: Any = functools.partial(function, *first)
    named.__name__ = name
    return named
