"""Environment variables and signatures in a trace. The guards look each one up again."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any

from numtorch.compiler._capture.errors import CannotTrace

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
