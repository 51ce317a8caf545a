"""The schemas of users' ops: from PyTorch's notation, or from a function's annotations."""

from __future__ import annotations

import ast
import collections.abc
import inspect
import re
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any

from numtorch import dtypes
from numtorch.core import Device, Tensor
from numtorch.core.schema import REQUIRED, Argument, Schema

_SCHEMA = re.compile(r"\s*(?:(\w+)::)?(\w*(?:\.\w+)?)\s*\((.*)\)\s*->\s*(\S.*?)\s*", re.DOTALL)
_ARGUMENT = re.compile(r"(\w+)(\([^)]*\))?(\??)(\[\d*\])?(\??)\s+([^\W\d]\w*)\s*(?:=\s*(.+))?", re.DOTALL)
_ITEM = re.compile(r"""(?:"[^"]*"|'[^']*'|\[[^\]]*\]|\([^)]*\)|[^,])+""")
_TYPES = {
    "Tensor": "Tensor", "int": "int", "SymInt": "int", "float": "float", "bool": "bool", "Scalar": "Number",
    "complex": "Number", "ScalarType": "DType", "Device": "Device", "str": "str", "Layout": "Any",
    "MemoryFormat": "Any", "Generator": "Any", "Any": "Any",
}  # fmt: skip
_OF_CLASS = {Tensor: "Tensor", dtypes.DType: "ScalarType", Device: "Device", str: "str"}
_OF_CLASS |= {int: "int", float: "float", bool: "bool"}


def split_name(name: str) -> tuple[str, str]:
    if (found := re.fullmatch(r"([^\W\d]\w*)::([^\W\d]\w*(?:\.\w+)?)", name)) is None:
        raise ValueError(f"an op's name must read 'namespace::name', got {name!r}")
    return found[1], found[2]


def _default(text: str | None) -> Any:
    try:
        return REQUIRED if text is None else dtypes.BY_NAME.get(text) or ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise RuntimeError(f"cannot read the default value {text!r} in a schema") from None


def _type(kind: str, brackets: str | None) -> str:
    if not brackets:
        return _TYPES[kind]
    return f"int{brackets}" if _TYPES[kind] == "int" and brackets != "[]" else "list"


def parse(text: str) -> tuple[str | None, Schema, set[str]]:
    """The namespace if there is one, the schema, and the arguments that are written to."""
    if (whole := _SCHEMA.fullmatch(text)) is None:
        raise RuntimeError(f"a schema must read like 'name(Tensor x, float scale=1.0) -> Tensor', got {text!r}")
    arguments, written, is_keyword_only = [], set(), False
    for item in filter(None, map(str.strip, _ITEM.findall(whole[3]))):
        if item == "*":
            is_keyword_only = True
            continue
        if (found := _ARGUMENT.fullmatch(item)) is None or found[1] not in _TYPES:
            raise RuntimeError(f"cannot read the argument {item!r} of a schema; the types are {', '.join(_TYPES)}")
        kind, alias, may_be_none, brackets, list_may_be_none, name, default = found.groups()
        is_optional = bool(list_may_be_none if brackets else may_be_none)
        notation = "".join(filter(None, found.groups()[:5]))
        arguments.append(
            Argument(name, _type(kind, brackets), is_optional, _default(default), is_keyword_only, notation)
        )
        written |= {name} if alias and "!" in alias else set()
    return whole[1], Schema(whole[2], tuple(arguments), whole[4]), written


def _notation(function: str, annotation: Any) -> str:
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        kinds = set(members) - {type(None)}
        if len(kinds) == 1 or kinds <= {int, float, bool, complex}:
            return (_notation(function, *kinds) if len(kinds) == 1 else "Scalar") + "?" * (type(None) in members)
    if origin in (list, collections.abc.Sequence) and members:
        return _notation(function, members[0]) + "[]"
    if annotation not in _OF_CLASS:
        raise ValueError(f"{function}(): an op cannot take or return {annotation}")
    return _OF_CLASS[annotation]


def infer_schema(
    prototype_function: Callable[..., Any], /, *, mutates_args: str | Iterable[str], op_name: str = ""
) -> str:
    """A function's schema, from its annotations. `mutates_args` names what it writes to, or is "unknown"."""
    name, parameters = prototype_function.__name__, inspect.signature(prototype_function).parameters
    hints, parts = typing.get_type_hints(prototype_function), []
    if missing := [each for each in (*parameters, "return") if each not in hints]:
        raise ValueError(f"{name}(): an op needs annotations, and {missing[0]!r} has none")
    kinds = {each: _notation(name, hints[each]) for each in parameters}
    tensors = {each for each, kind in kinds.items() if kind.startswith("Tensor")}
    written = tensors if mutates_args == "unknown" else set(mutates_args)
    if (isinstance(mutates_args, str) and mutates_args != "unknown") or written - tensors:
        raise ValueError(f"{name}(): mutates_args must be 'unknown' or list tensor arguments, got {mutates_args!r}")
    for number, (each, parameter) in enumerate(parameters.items()):
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ValueError(f"{name}(): an op cannot have the parameter {parameter}")
        parts += ["*"] * (parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts)
        default = parameter.default
        shown = (
            default._name
            if isinstance(default, dtypes.DType)
            else repr(str(default) if isinstance(default, Device) else default)
        )
        kind = kinds[each].replace("Tensor", f"Tensor(a{number}!)") if each in written else kinds[each]
        parts.append(f"{kind} {each}" + f"={shown}" * (default is not REQUIRED))
    result = hints["return"]
    results = typing.get_args(result) if typing.get_origin(result) is tuple else () if result is type(None) else None
    returns = _notation(name, result) if results is None else f"({', '.join(_notation(name, r) for r in results)})"
    return f"{op_name or ''}({', '.join(parts)}) -> {returns}"
