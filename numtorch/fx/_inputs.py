"""The placeholders for a traced function's parameters."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import numtorch
from numtorch.fx.node import has_side_effect
from numtorch.fx.proxy import Proxy, TracerBase

_STARS: dict[Any, str] = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


class PHBase:
    """In `concrete_args`, marks a value, or a part of one, that is traced after all."""

    def __repr__(self) -> str:
        return "PH"


@has_side_effect
def _assert_is_none(value: Any, message: str) -> None:
    """Pickled graphs name this function."""
    numtorch._assert(value is None, message)


def _has_marker(value: Any) -> bool:
    if isinstance(value, tuple | list | dict):
        return any(map(_has_marker, value.values() if isinstance(value, dict) else value))
    return isinstance(value, PHBase)


def _specialised(given: Callable[[], Proxy], value: Any, name: str) -> Any:
    """What the function gets for a concrete value. The graph checks that later calls pass the same."""
    if isinstance(value, PHBase):
        return given()
    message = f"{name} was fixed to {value!r} when the graph was traced, but has another value now"
    if _has_marker(value) or (type(value) in (tuple, list, dict) and value):
        whole = given()
        length = whole.tracer.create_proxy("call_function", len, (whole,), {})
        length.node.meta["is_wrapped"] = True  # for a trace of this graph's own code
        numtorch._assert(length == len(value), message)
        keys = value if isinstance(value, dict) else range(len(value))
        items = [_specialised(lambda key=key: whole[key], value[key], name) for key in keys]  # type: ignore[misc]
        if isinstance(value, dict):
            return dict(zip(value, items, strict=True))
        return getattr(value, "_make", type(value))(items)
    if value is None:
        proxy = given()
        proxy.tracer.create_proxy("call_function", _assert_is_none, (proxy, message), {})
    elif (
        isinstance(value, int | float | str | tuple | list | dict | numtorch.dtype | numtorch.device) and value == value
    ):
        numtorch._assert(given() == value, message)
    else:
        warnings.warn(f"the graph cannot check that {name} stays the {type(value).__name__} given here", stacklevel=2)
    return value


def _input(tracer: TracerBase, parameter: inspect.Parameter, concrete: Mapping[str, Any]) -> Any:
    name, stars = parameter.name, _STARS.get(parameter.kind, "")
    default = () if parameter.default is parameter.empty else (parameter.default,)
    annotation = None if parameter.annotation is parameter.empty else parameter.annotation
    if name not in concrete:
        return tracer.create_proxy("placeholder", stars + name, default, {}, type_expr=annotation)
    proxy = tracer.create_proxy("placeholder", stars + name, default, {}, name=f"{name}_1")
    return _specialised(lambda: proxy, concrete[name], name)


def _with_plain_parameters(function: FunctionType, names: list[str]) -> Callable[..., Any]:
    """A copy in which `*args` and `**kwargs` are one value each, so that a proxy can stand for them."""
    code = function.__code__
    flags = code.co_flags & ~(inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    code = code.replace(co_argcount=len(names), co_posonlyargcount=0, co_kwonlyargcount=0, co_flags=flags)
    plain = FunctionType(code, function.__globals__, function.__name__, None, function.__closure__)
    return lambda *values: plain(**dict(zip(names, values, strict=True)))


def inputs_for(
    tracer: TracerBase, function: Any, leading: list[Any], concrete: Mapping[str, Any] | tuple[Any, ...] | None
) -> tuple[Callable[..., Any], list[Any]]:
    """A function that takes every parameter by position, and the values for it. `leading` has `self`, or nothing."""
    declared = inspect.unwrap(function) if hasattr(function, "_op") else function  # an op's `out=` is no input
    parameters = list(inspect.signature(declared).parameters.values())
    is_bare = isinstance(function, FunctionType) and not {"__wrapped__", "__signature__"} & vars(function).keys()
    if not is_bare:  # behind a decorator, these can only be left empty
        parameters = [each for each in parameters if each.kind not in _STARS]
    if leading and is_bare and parameters[0].kind in _STARS:
        raise RuntimeError("to be traced, forward() must have `self` as a parameter of its own, not inside *args")
    traced = parameters[len(leading) :]
    names = [each.name for each in traced]
    if isinstance(concrete, tuple) and len(concrete) != len(names):
        raise RuntimeError(f"concrete_args has {len(concrete)} values for the parameters {names}")
    fixed = dict(zip(names, concrete, strict=True)) if isinstance(concrete, tuple) else dict(concrete or {})
    fixed = {name.lstrip("*"): value for name, value in fixed.items()}
    if unknown := [name for name in fixed if name not in names]:
        raise RuntimeError(f"concrete_args has {unknown}, but the parameters are {names}")
    values = leading + [_input(tracer, each, fixed) for each in traced]
    if is_bare:
        return _with_plain_parameters(function, [each.name for each in parameters]), values
    named = [each.name for each in traced if each.kind is each.KEYWORD_ONLY]
    count = len(values) - len(named)
    return lambda *given: function(*given[:count], **dict(zip(named, given[count:], strict=True))), values
