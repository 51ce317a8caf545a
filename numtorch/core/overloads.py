"""`ops.namespace.name.overload`: the dispatcher's ops under ATen's names and arguments.

Where ATen has several overloads, one op often serves them all, since its arguments may be optional, or tensors or
numbers. Its decorator then lists them, as in `overloads="default(self, *, dtype); dim"`:

| Item | Means |
| --- | --- |
| `dim` | an overload with all of the op's arguments, of which `input` is called `self` |
| `default(self, *, dtype)` | one with these, each of its usual type and default. Those left out keep their defaults. |
| `other: Number`, `dim: Dims = ()` | an argument with another type, and with this default or none |
| `...` | the op's remaining arguments |
| `input as x` | an argument under another name. A plain `input` keeps its own. |

A dispatch mode is shown the first overload that fits the call, or else the last.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numtorch.core.dispatcher import BUILT_IN, OPERATORS, OVERLOADED, OperatorEntry, registry_name
from numtorch.core.function_schema import FunctionSchema, function_schema
from numtorch.core.overrides import intercept
from numtorch.core.schema import REQUIRED, Argument, Kind, Schema
from numtorch.core.tags import Tag
from numtorch.core.tensor import Tensor
from numtorch.dtypes import DType
from numtorch.kernels.jit.forking import cached_property


def _is_default(default: Any, value: Any) -> bool:
    return default is not REQUIRED and type(value) is type(default) and value == default


def short_call(schema: Schema, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The args and kwargs that give these values, without the defaults that can be left out."""
    placed = [pair for pair in zip(schema.arguments, values, strict=True) if not pair[0].is_keyword_only]
    named = list(zip(schema.arguments, values, strict=True))[len(placed) :]
    while placed and _is_default(placed[-1][0].default, placed[-1][1]):
        placed.pop()
    return tuple(value for _, value in placed), {a.name: v for a, v in named if not _is_default(a.default, v)}


def _listed_arguments(op: OperatorEntry, listed: str) -> Iterator[tuple[str, Argument]]:
    """For each argument of an overload: the op's name for it, and the argument as the overload has it."""
    unused, is_keyword_only = {each.name: each for each in op.schema.arguments}, False
    unused["out"] = Argument("out", "Tensor", False, REQUIRED, True)
    for item in listed.split(", "):
        if item == "*":
            is_keyword_only = True
        elif item == "...":
            for name, each in list(unused.items())[:-1]:
                is_self = name == "input" and op.namespace == BUILT_IN
                yield name, each._replace(name="self" if is_self else name.removesuffix("_") or name)
        else:
            declaration, _, default = item.partition(" = ")
            name, _, kind = declaration.partition(": ")
            source, _, alias = name.partition(" as ")
            own = unused.pop("input" if source == "self" else source)
            shown = own._replace(name=alias or source, is_keyword_only=is_keyword_only)
            if kind:
                shown = shown._replace(type=kind.removesuffix(" | None"), is_optional=kind.endswith(" | None"))
                shown = shown._replace(default=ast.literal_eval(default) if default else REQUIRED)
            yield own.name, shown


class OpOverload:
    """One schema of one op."""

    def __init__(self, op: OperatorEntry, text: str) -> None:
        name, has_list, listed = text.removesuffix(")").partition("(")
        self._op, self._opname, self._overloadname, self.namespace = op, op.base_name, name, op.namespace
        self.__name__ = f"{op.base_name}.{name}"
        self._listed = listed if has_list else "..., *, out" if name == "out" and op.namespace == BUILT_IN else "..."

    @cached_property
    def _signature(self) -> tuple[Schema, tuple[str, ...]]:
        """Its arguments, and the op's name for each."""
        pairs = list(_listed_arguments(self._op, self._listed))
        schema = Schema(self.name(), tuple(shown for _, shown in pairs), self._op.schema.returns)
        return schema, tuple(name for name, _ in pairs)

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """From a call to the op's arguments, and to `out` if there is one."""
        schema, sources = self._signature
        given = dict(zip(sources, schema.bind(args, kwargs), strict=True))
        arguments = self._op.schema.arguments
        return [given.pop(each.name, None if each.default is REQUIRED else each.default) for each in arguments], given

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.namespace != BUILT_IN:
            return self._op.entry(*args, **kwargs)
        values, options = self._bind(args, kwargs)
        args, kwargs = self._op.schema.split(values)
        return self._op.entry(*args, **kwargs, **options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return intercept(self, self._call, args, kwargs)

    def redispatch(self, keyset: int, /, *args: Any, **kwargs: Any) -> Any:
        """Call the op for exactly these keys."""
        values = self._bind(args, kwargs)[0]
        is_built_in = self.namespace == BUILT_IN  # whose kernels take tuples
        return self._op.redispatch(keyset, *(tuple(x) if is_built_in and type(x) is list else x for x in values))

    def _accepts(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether the call fits, with tensors and dtypes just where they belong."""
        try:
            pairs = zip(self._signature[0].arguments, self._signature[0].bind(args, kwargs), strict=True)
        except TypeError:
            return False
        return all(
            value is None
            or each.kind is Kind.OPERAND
            or (each.type == "Tensor", each.type == "DType") == (isinstance(value, Tensor), isinstance(value, DType))
            for each, value in pairs
        )

    def _shown(self, values: Sequence[Any]) -> tuple[list[Any], bool]:
        """From the op's arguments to this overload's, and whether those fit its schema and lose nothing."""
        own = {each.name: (each, value) for each, value in zip(self._op.schema.arguments, values, strict=True)}
        shown, fits = [], True
        for argument, source in zip(self._signature[0].arguments, self._signature[1], strict=True):
            value = own.pop(source)[1]
            if value is None and not argument.is_optional and argument.default is not REQUIRED:
                value = argument.default
            elif argument.type == "int" and type(value) is tuple and len(value) == 1:
                (value,) = value
            is_number = argument.type in ("Number", "float", "int")
            fits &= argument.is_optional if value is None else not (is_number and isinstance(value, Tensor | tuple))
            shown.append(value)
        return shown, fits and all(value is None or _is_default(each.default, value) for each, value in own.values())

    def name(self) -> str:
        return f"{self.namespace}::{self.__name__}".removesuffix(".default")

    @cached_property
    def _schema(self) -> FunctionSchema:
        return function_schema(self._op, self._overloadname, *self._signature)

    @property
    def tags(self) -> list[Tag]:
        return [tag for tag in Tag if tag in self._op.tags]

    @property
    def is_view(self) -> bool:
        return Tag.view in self._op.tags

    @property
    def overloadpacket(self) -> OpOverloadPacket:
        return _packet(self.namespace, self._opname)

    _overloadpacket = overloadpacket

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.overloadpacket, self._overloadname)

    def __repr__(self) -> str:
        return f"{self.namespace}.{self.__name__}"


@functools.cache
def overloads_of(op: OperatorEntry) -> tuple[OpOverload, ...]:
    takes_out = op.out is not None and op.schema.returns == "Tensor"
    text = op.overloads or op.name.partition(".")[2] or ("default; out" if takes_out else "default")
    return tuple(OpOverload(op, each) for each in text.split("; "))


def as_aten_call(
    op: OperatorEntry, values: Sequence[Any], order: Any = None
) -> tuple[OpOverload, tuple[Any, ...], dict[str, Any]]:
    """From a kernel's arguments to the overload, args and kwargs that PyTorch would show a handler."""
    overloads = overloads_of(op) if order is None else sorted(overloads_of(op), key=order)
    for overload in (each for each in overloads if "out" not in each._signature[1]):
        shown, fits = overload._shown(values)
        if fits:
            break
    args, kwargs = short_call(overload._signature[0], shown)
    return overload, tuple(list(each) if type(each) is tuple else each for each in args), kwargs


class OpOverloadPacket:
    """All the overloads of a name."""

    def __init__(self, namespace: str, name: str) -> None:
        self._namespace, self.__name__ = namespace, name

    @property
    def _qualified_op_name(self) -> str:
        return f"{self._namespace}::{self.__name__}"

    def _overloads(self) -> dict[str, OpOverload]:
        name = registry_name(self._namespace, self.__name__)
        ops = [OPERATORS[each] for each in (name, *OVERLOADED.get(name, ())) if each in OPERATORS]
        if self._namespace == BUILT_IN and len(ops) > 1 and ops[0].name == name and not ops[0].overloads:
            del ops[0]  # it only picks one of the others, as PyTorch's Python binding does
        found: dict[str, OpOverload] = {}
        for each in (each for op in ops for each in overloads_of(op)):
            found.setdefault(each._overloadname, each)
        return found

    def overloads(self) -> list[str]:
        return list(self._overloads())

    def __getattr__(self, overload: str) -> OpOverload:
        if overload.startswith("_"):
            raise AttributeError(overload)
        if (found := self._overloads().get(overload) or find_missing(self._qualified_op_name, overload)) is None:
            raise AttributeError(f"the op {self} has no overload {overload!r}")
        return found

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        overloads = list(self._overloads().values())
        fitting = overloads if len(overloads) == 1 else [each for each in overloads if each._accepts(args, kwargs)]
        if not fitting:
            raise RuntimeError(f"no overload of {self} takes these arguments: {[str(x._schema) for x in overloads]}")
        return fitting[0]._call(*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return intercept(self, self._call, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (OpNamespace(self._namespace), self.__name__)

    def __repr__(self) -> str:
        return f"{self._namespace}.{self.__name__}"


REFUSED_LIBRARIES: list[str] = []
REBUILT_LIBRARIES: dict[str, Callable[[], object]] = {}  # for each "package/library", what defines its ops
_packet = functools.cache(OpOverloadPacket)


def find_missing(op: str, overload: str) -> Any:
    """What stands for an op, or an overload, that numtorch lacks. Nothing does, unless the alias replaces this."""


class OpNamespace:
    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, name: str) -> OpOverloadPacket:
        if name.startswith("__"):
            raise AttributeError(name)
        if OpOverloadPacket(self.__name__, name)._overloads():
            return _packet(self.__name__, name)
        if (missing := find_missing(f"{self.__name__}::{name}", "")) is None:
            raise AttributeError(f"there is no op {self.__name__}::{name}")
        return missing

    def __dir__(self) -> list[str]:
        return sorted({op.base_name for op in OPERATORS.values() if op.namespace == self.__name__})
