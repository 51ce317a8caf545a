"""Letting `__torch_function__` see the public functions that are no ops, such as `F.softmax` and `Tensor.to`.

A test in each would slow every call. So while a handler may want them, their code is replaced by a call of `intercept`.
They stay the same objects, which is how handlers recognise them. See Note [Function handlers].
"""

from __future__ import annotations

import collections
import enum
import functools
import threading
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

from numtorch.core import codegen
from numtorch.core.overrides import has_mode, intercept

_lock = threading.RLock()  # fx stops in a finalizer, which can run anywhere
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


class Audience(enum.Enum):
    """Whose handlers see a function."""

    ALL = enum.auto()
    MODES = enum.auto()  # as for `tensor`, which makes a plain tensor of anything
    NOBODY = enum.auto()  # as for `is_tensor`


_functions: dict[FunctionType, Audience] = {}
_counts: collections.Counter[FunctionType] = collections.Counter()  # of reasons for intercepting each
_everywhere = 0  # of those that concern all of `_functions`


@functools.cache
def _both_versions(function: FunctionType) -> tuple[FunctionType, CodeType]:
    """A copy of the function as it was written, and the code that intercepts it."""
    plain = codegen.copy_of(function)
    vars(function).setdefault("__wrapped__", plain)  # for `inspect.signature`

    def take(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_for_modes = _functions.get(function) is Audience.MODES and _counts[function] == _everywhere  # no fx proxies
        return plain(*args, **kwargs) if is_for_modes and not has_mode() else intercept(function, plain, args, kwargs)

    template = _template(len(function.__closure__ or ()))
    constants = tuple(take if each == _PLACEHOLDER else each for each in template.co_consts)
    return plain, template.replace(co_consts=constants)


def count(functions: Iterable[FunctionType], change: int) -> None:
    """Add a reason for intercepting these functions, or with -1, take one away."""
    with _lock:
        for function in functions:
            plain, intercepting = _both_versions(function)
            _counts[function] += change
            function.__code__ = intercepting if _counts[function] else plain.__code__


def register(function: FunctionType, audience: Audience = Audience.ALL) -> None:
    """Make a public function that is no op known to handlers. The first audience that it is given holds."""
    with _lock:
        if function not in _functions:
            _functions[function] = audience
            count([function] if _everywhere and audience is not Audience.NOBODY else [], _everywhere)


def count_everywhere(change: int) -> None:
    global _everywhere
    with _lock:
        _everywhere += change
        count([each for each, audience in _functions.items() if audience is not Audience.NOBODY], change)


start_for_subclasses = functools.cache(functools.partial(count_everywhere, 1))  # each intercepts its methods itself
