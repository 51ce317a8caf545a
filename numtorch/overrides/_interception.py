"""Letting `__torch_function__` see the public functions that are no ops, such as `F.softmax` and `Tensor.to`.

They have no dispatch key, and a test in each would slow every call. So while a handler may want them, their code is
replaced by a call of `intercept`. They stay the same objects, which is how handlers recognise them.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType
from typing import Any

from numtorch.aten.define.decorators import FUNCTIONS
from numtorch.aten.tensor.subclasses import intercept, plain_methods
from numtorch.core import codegen
from numtorch.nn import functional

Watcher = Callable[[FunctionType, tuple[Any, ...], dict[str, Any]], Any]

_lock = threading.RLock()  # a watcher may leave in a finalizer, which can run anywhere
_PLACEHOLDER = "the function that takes the call"


@functools.cache
def _template(cell_count: int) -> CodeType:
    """A function accepts only code with as many free variables as its closure has cells."""
    cells = "".join(f"cell{number}, " for number in range(cell_count))
    lines = [
        f"def enclosing({cells}):",
        "    def intercepted(*args, **kwargs):",
        f"        if False: ({cells})",
        f"        take = {_PLACEHOLDER!r}",  # a constant, because the globals will be another module's
        "        return take(args, kwargs)",
        "    return intercepted",
    ]
    return codegen.generate(f"interception {cell_count}", lines, {})(*range(cell_count)).__code__


class _Interceptor:
    """Takes the calls of one function, for as long as it has handlers or watchers."""

    def __init__(self, function: FunctionType) -> None:
        self._function, self.handler_count, self.watchers = function, 0, list[Watcher]()
        self._watched_code = self._code_calling(self._watched)
        self._adopt_code()
        vars(function).setdefault("__wrapped__", self._plain)  # for `inspect.signature`

    def _code_calling(self, take: Callable[..., Any]) -> CodeType:
        template = _template(len(self._function.__closure__ or ()))
        return template.replace(co_consts=tuple(take if each == _PLACEHOLDER else each for each in template.co_consts))

    def _adopt_code(self) -> None:
        own = self._function
        self._plain = FunctionType(own.__code__, own.__globals__, own.__name__, own.__defaults__, own.__closure__)
        self._plain.__kwdefaults__, self._plain.__annotations__ = own.__kwdefaults__, own.__annotations__
        self._handled_code = self._code_calling(functools.partial(intercept, own, self._plain))

    def update(self) -> None:
        known = self._plain.__code__, self._handled_code, self._watched_code
        if not any(code is self._function.__code__ for code in known):
            self._adopt_code()
        unwatched = self._handled_code if self.handler_count else self._plain.__code__
        self._function.__code__ = self._watched_code if self.watchers else unwatched

    def _watched(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for watcher in self.watchers[-1:]:
            if (result := watcher(self._function, args, kwargs)) is not NotImplemented:
                return result
        try:
            if self.handler_count:
                return intercept(self._function, self._plain, args, kwargs)
            return self._plain(*args, **kwargs)
        finally:
            if self._function.__code__ is not self._watched_code:  # an entry point gets its code in its first call
                with _lock:
                    self.update()


_interceptor = functools.cache(_Interceptor)


def _replaceable(candidates: Iterable[Any]) -> set[FunctionType]:
    functions = (each for each in candidates if isinstance(each, FunctionType))
    return {each for each in functions if not hasattr(each, "_op") and not each.__closure__}


def _functions() -> set[FunctionType]:
    named = (each for name, each in vars(functional).items() if not name.startswith("_"))
    public = (each for each in named if getattr(each, "__module__", "").startswith(functional.__name__))
    return _replaceable([*FUNCTIONS.values(), *public])


def _count(functions: Iterable[FunctionType], change: int) -> None:
    with _lock:
        for interceptor in map(_interceptor, functions):
            interceptor.handler_count += change
            interceptor.update()


def watch(functions: Iterable[FunctionType], watcher: Watcher, is_on: bool) -> None:
    """While on, `watcher` sees each call as it was written, ops' too. It gives NotImplemented to let one through."""
    with _lock:
        for interceptor in map(_interceptor, functions):
            (interceptor.watchers.append if is_on else interceptor.watchers.remove)(watcher)
            interceptor.update()


@functools.cache
def start_for_functions() -> None:
    """For a subclass, which intercepts its methods itself."""
    _count(_functions(), 1)


def count_modes(change: int) -> None:
    _count(_functions() | _replaceable(method for _, method in plain_methods()), change)
