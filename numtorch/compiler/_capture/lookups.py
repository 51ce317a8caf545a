"""Environment variables, signatures and memoised functions in a trace. The guards look each one up again."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any

from numtorch.compiler import _modes
from numtorch.compiler._capture import rules
from numtorch.compiler._capture.errors import CannotTrace
from numtorch.kernels.recording import paused

if TYPE_CHECKING:
    from numtorch.compiler._capture.tracer import Tracer


def _looked_up(function: Callable[..., Any], tracer: Tracer, subject: Any, *constants: Any) -> Any:
    """`function(subject, *constants)`, for a subject that was there before the trace."""
    tracer.note_if_constant(subject)
    if (source := tracer.heap.source_of(subject)) is None:
        raise CannotTrace(f"a {type(subject).__name__} that was made in the graph is inspected")
    found = tracer.natively(function, subject, *constants)
    call = "{}({}" + ", {}" * len(constants) + ")"
    return tracer.heap.admit(found, tracer.guards.fetch(call, function, source, *constants))


MEMOISED = type(functools.cache(len))


def memoised(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A call through `lru_cache`. It is made ahead of the graph, so nothing before it may bear on its result."""
    source = tracer.heap.source_of(function)
    has_effects = tracer.heap.changed() or tracer.tensors.written or tracer.tensors.recorder.draws
    are_constants = rules.is_constant_key((*args, *kwargs.values()))
    keeps_nothing = function.cache_parameters()["maxsize"] == 0
    if source is None or has_effects or keeps_nothing or not are_constants or _modes.current() != tracer.entry_modes:
        raise CannotTrace(f"{getattr(function, '__name__', 'a memoised function')}() is called")
    try:
        with paused():
            found = function(*args, **kwargs)
    except Exception as error:
        raise CannotTrace(f"a memoised function raises {type(error).__name__}", is_error=True) from None
    return tracer.heap.admit(found, tracer.guards.fetch("{}(*{}, **{})", source, tuple(args), kwargs, like="memoised"))


def _getenv(tracer: Tracer, key: Any, default: Any = None) -> Any:
    return tracer.result_of(type(os.environ).get, tracer.heap.constant(os.environ).value, key, default)


def _variable(tracer: Tracer, environment: Any, key: Any) -> Any:
    if type(key) not in (str, bytes):
        raise CannotTrace(f"an environment variable is named by a {type(key).__name__}")
    if (value := _looked_up(type(environment).get, tracer, environment, key)) is None:
        raise tracer.raised(KeyError(key))
    return value


def _signature_when_bound(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(MethodType(function, object()))


def _signature(tracer: Tracer, obj: Any, **options: Any) -> Any:
    if options:
        raise CannotTrace("signature() is called with options")
    if type(obj) is MethodType:
        return _looked_up(_signature_when_bound, tracer, obj.__func__)
    return _looked_up(inspect.signature, tracer, obj)


def _parameters(signature: inspect.Signature) -> dict[str, inspect.Parameter]:
    """A trace can read a dict, but no proxy of one."""
    return dict(signature.parameters)


_GETTERS = [vars(inspect.Parameter)[name].fget for name in ("name", "kind", "default")]
HANDLERS: dict[Any, Callable[..., Any]] = {
    os.getenv: _getenv,
    type(os.environ).__getitem__: _variable,
    inspect.signature: _signature,
    vars(inspect.Signature)["parameters"].fget: functools.partial(_looked_up, _parameters),
    **{getter: functools.partial(_looked_up, getter) for getter in _GETTERS},
}
