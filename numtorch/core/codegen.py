"""Generating Python functions from source text, so that the eager path has no loops over arguments."""

from __future__ import annotations

import linecache
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any


def generate(label: str, lines: Iterable[str], namespace: dict[str, Any]) -> FunctionType:
    """Run the source of one `def` in `namespace`. Tracebacks and `inspect.getsource` show it."""
    source, filename = "\n".join(lines) + "\n", f"<numtorch {label}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    defined: dict[str, FunctionType] = {}
    exec(compile(source, filename, "exec"), namespace, defined)
    (function,) = defined.values()
    return function


def indent(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]


def _placeholder(*args: Any, **kwargs: Any) -> Any:
    return globals()["_become"]()(*args, **kwargs)


def on_first_call(name: str, build: Callable[[dict[str, Any]], FunctionType]) -> Callable[..., Any]:
    """A function that takes on the code of `build(its own globals)` when it is first called.

    So importing costs nothing per op, yet the function never changes identity and is never behind a wrapper.
    """
    namespace: dict[str, Any] = {"__builtins__": __builtins__}
    function = FunctionType(_placeholder.__code__, namespace, name)

    def become() -> FunctionType:
        built = build(namespace)
        for each in namespace["_copies"]:
            each.__defaults__, each.__kwdefaults__ = built.__defaults__, built.__kwdefaults__
            if each.__code__ is _placeholder.__code__:  # else it is being intercepted
                each.__code__ = built.__code__
        return built

    namespace.update(_become=become, _copies=[function])
    function.__qualname__ = name
    return function


def all_positional(function: Any) -> FunctionType:
    """A copy of `function` that takes its keyword-only parameters by position too, as kernels do."""
    code = function.__code__
    code = code.replace(co_argcount=code.co_argcount + code.co_kwonlyargcount, co_kwonlyargcount=0)
    return FunctionType(code, function.__globals__, function.__name__, None, function.__closure__)


def copy_of(function: FunctionType) -> FunctionType:
    """Another function with the same code, now and after a first call."""
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__, twin.__annotations__ = function.__kwdefaults__, function.__annotations__
    function.__globals__.get("_copies", []).append(twin)
    return twin
