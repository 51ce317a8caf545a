"""Letting `__torch_function__` see the public functions that are no ops, such as `F.softmax` and `Tensor.to`.

They have no dispatch key, and a test in each would slow every call. So while a handler may want them, their code is
replaced by a call of `intercept`. They stay the same objects, which is how handlers recognise them.
"""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

from numtorch.nn import functional
from numtorch.ops.define import FUNCTIONS
from numtorch.ops.subclasses import intercept, plain_methods

_lock = threading.Lock()
_users: Counter[FunctionType] = Counter()
_own_code: dict[FunctionType, CodeType] = {}
_PLACEHOLDER = "the function that takes the call"


def _template(*args: Any, **kwargs: Any) -> Any:
    take: Any = "the function that takes the call"  # a constant, because the globals will be another module's
    return take(args, kwargs)


@functools.cache
def _intercepting_code(function: FunctionType) -> CodeType:
    _own_code[function] = function.__code__
    plain = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    plain.__kwdefaults__, plain.__annotations__ = function.__kwdefaults__, function.__annotations__
    vars(function).setdefault("__wrapped__", plain)  # for `inspect.signature`
    take = functools.partial(intercept, function, plain)
    return _template.__code__.replace(
        co_consts=tuple(take if each == _PLACEHOLDER else each for each in _template.__code__.co_consts)
    )


def _replaceable(candidates: Iterable[Any]) -> set[FunctionType]:
    functions = (each for each in candidates if isinstance(each, FunctionType))
    return {each for each in functions if not hasattr(each, "_op") and not each.__closure__}


def _functions() -> set[FunctionType]:
    named = (each for name, each in vars(functional).items() if not name.startswith("_"))
    public = (each for each in named if getattr(each, "__module__", "").startswith(functional.__name__))
    return _replaceable([*FUNCTIONS.values(), *public])


def _count(functions: Iterable[FunctionType], change: int) -> None:
    with _lock:
        for function in functions:
            _users[function] += change
            function.__code__ = _intercepting_code(function) if _users[function] else _own_code[function]


@functools.cache
def start_for_functions() -> None:
    """For a subclass, which intercepts its methods itself."""
    _count(_functions(), 1)


def count_modes(change: int) -> None:
    _count(_functions() | _replaceable(method for _, method in plain_methods()), change)
