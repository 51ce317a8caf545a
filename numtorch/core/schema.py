"""An op's schema, read from the signature of the function that defines it."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from numtorch.core.shapes import Shape

REQUIRED = inspect.Parameter.empty

# Annotations with a meaning to the entry point. Both reach the kernel as a tuple of ints.
Sizes = Shape  # as the only positional argument after the tensor, it may be spread out: `x.view(2, 3)`
Dims = Shape  # one int stands for a tuple of one


class Kind(enum.Enum):
    TENSOR = "Tensor"
    OPERAND = "Tensor | Number"
    TENSORS = "Sequence[Tensor]"
    INDICES = "Sequence[Tensor | None]"
    VALUE = "any other annotation"


_KINDS = {kind.value: kind for kind in Kind}


class Argument(NamedTuple):
    name: str
    type: str  # the annotation, less any `| None`
    is_optional: bool
    default: Any
    is_keyword_only: bool
    notation: str = ""  # its type as a user's schema wrote it

    @property
    def kind(self) -> Kind:
        return _KINDS.get(self.type, Kind.VALUE)

    @property
    def is_list(self) -> bool:
        return self.kind in (Kind.TENSORS, Kind.INDICES)

    def __str__(self) -> str:
        text = f"{self.name}: {self.type} | None" if self.is_optional else f"{self.name}: {self.type}"
        return text if self.default is REQUIRED else f"{text} = {self.default!r}"


class Schema(NamedTuple):
    name: str
    arguments: tuple[Argument, ...]
    returns: str

    @property
    def names(self) -> str:
        """The arguments' names as source text."""
        return ", ".join(argument.name for argument in self.arguments)

    @property
    def call(self) -> str:
        """Source text that passes the arguments after the first on to an entry point."""
        return ", ".join(f"{a.name}={a.name}" if a.is_keyword_only else a.name for a in self.arguments[1:])

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """From a call to the value of each argument."""
        values, unused = list(args), dict(kwargs)
        if len(args) > len(self.arguments) or (args and self.arguments[len(args) - 1].is_keyword_only):
            raise TypeError(f"too many positional arguments for {self}")
        for argument in self.arguments[len(args) :]:
            values.append(unused.pop(argument.name, argument.default))
            if values[-1] is REQUIRED:
                raise TypeError(f"the argument '{argument.name}' is missing for {self}")
        if unused:
            raise TypeError(f"the keyword '{next(iter(unused))}' is unknown, or given twice, for {self}")
        return values

    def split(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The reverse of `bind`."""
        named = {a.name: value for a, value in zip(self.arguments, values, strict=True) if a.is_keyword_only}
        return tuple(values[: len(values) - len(named)]), named

    def __str__(self) -> str:
        positional = [str(argument) for argument in self.arguments if not argument.is_keyword_only]
        keywords = [str(argument) for argument in self.arguments if argument.is_keyword_only]
        return f"{self.name}({', '.join(positional + ['*'] * bool(keywords) + keywords)}) -> {self.returns}"


def parse(name: str, function: Callable[..., Any], synonyms: Mapping[str, str] | None = None) -> Schema:
    """Annotations are compared as text, after `synonyms` are replaced."""
    signature, synonyms = inspect.signature(function), synonyms or {}
    arguments = []
    for parameter in signature.parameters.values():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"op {name}: parameter {parameter} is not a plain one")
        bare = parameter.annotation.removesuffix(" | None")
        is_optional, is_keyword_only = bare != parameter.annotation, parameter.kind is parameter.KEYWORD_ONLY
        kind = synonyms.get(bare, bare)
        arguments.append(Argument(parameter.name, kind, is_optional, parameter.default, is_keyword_only))
    if name.endswith("_"):  # what is written to cannot be a number
        arguments[0] = arguments[0]._replace(type=Kind.TENSOR.value)
    returns = synonyms.get(signature.return_annotation, signature.return_annotation)
    return Schema(name, tuple(arguments), Kind.TENSOR.value if returns == Kind.OPERAND.value else returns)
