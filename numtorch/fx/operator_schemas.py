"""Calls in one form, whichever way their arguments were passed."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from numtorch.core.overloads import OpOverload, OpOverloadPacket

__all__ = ["ArgsKwargsPair", "get_signature_for_torch_op", "normalize_function", "normalize_module"]


class ArgsKwargsPair(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _of_schema(schema: Any) -> inspect.Signature:
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    parameters = [
        inspect.Parameter(
            {"self": "input", "from": "from_"}.get(each.name, each.name),
            kinds[each.kwarg_only],
            default=each.default_value if each.has_default_value() else inspect.Parameter.empty,
        )
        for each in schema.arguments
    ]
    return inspect.Signature(parameters, __validate_parameters__=False)


def get_signature_for_torch_op(op: Any, return_schemas: bool = False) -> Any:
    """A signature for each overload of an op, and if asked their schemas. None for what is no op."""
    if inspect.isfunction(op) and hasattr(op, "_op"):
        op = OpOverloadPacket(op._op.namespace, op._op.base_name)
    if not isinstance(op, OpOverload | OpOverloadPacket):
        return (None, None) if return_schemas else None
    schemas = [each._schema for each in ([op] if isinstance(op, OpOverload) else op._overloads().values())]
    signatures = list(map(_of_schema, schemas))
    return (signatures, schemas) if return_schemas else signatures


def _normalized(signature: inspect.Signature, args: Any, kwargs: Any, only_keywords: bool) -> ArgsKwargsPair | None:
    if any(each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) for each in signature.parameters.values()):
        return None
    bound = signature.bind(*args, **(kwargs or {}))
    bound.apply_defaults()
    count = 0 if only_keywords else len(args)
    named = {name: value for name, value in list(bound.arguments.items())[count:] if name != "out" or value is not None}
    return ArgsKwargsPair(tuple(args[:count]), named)


def normalize_function(
    target: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    arg_types: Any = None,
    kwarg_types: Any = None,
    normalize_to_only_use_kwargs: bool = False,
) -> ArgsKwargsPair | None:
    """The call with its defaults filled in by keyword, or None if it has no one such form.

    A function has one signature for all its overloads here, so the arguments' types are not needed.
    """
    if isinstance(target, OpOverload):
        signature = _of_schema(target._schema)
    elif inspect.isfunction(target):
        signature = inspect.signature(target)
    else:
        return None
    return _normalized(signature, args, kwargs, normalize_to_only_use_kwargs)


def normalize_module(
    root: Any,
    target: str,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    normalize_to_only_use_kwargs: bool = False,
) -> ArgsKwargsPair | None:
    """`normalize_function` for a call of one of the built-in layers."""
    layer = root.get_submodule(target)
    if not type(layer).__module__.startswith(("numtorch.nn.", "torch.nn.")):
        return None
    return _normalized(inspect.signature(layer.forward), args, kwargs, normalize_to_only_use_kwargs)
