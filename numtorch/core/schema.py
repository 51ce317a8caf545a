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
    VALUE = "any other annotation"


class Argument(NamedTuple):
    name: str
    type: str  # the annotation, less any `| None`
    is_optional: bool
    default: Any
    is_keyword_only: bool

    @property
    def kind(self) -> Kind:
        return next((kind for kind in Kind if kind.value == self.type), Kind.VALUE)

    def __str__(self) -> str:
        return f"{self.name}: {self.type}{' | None' * self.is_optional}" + (
            f" = {self.default!r}" * (self.default is not REQUIRED)
        )


class Schema(NamedTuple):
    name: str
    arguments: tuple[Argument, ...]
    returns: str

    @property
    def names(self) -> str:
        """The arguments' names as source text."""
        return ", ".join(argument.name for argument in self.arguments)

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

    def accepts(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether the call fits, with tensors just where they belong."""
        try:
            pairs = zip(self.arguments, self.bind(args, kwargs), strict=True)
        except TypeError:
            return False
        return all(value is None or (a.kind is Kind.TENSOR) == hasattr(value, "_spec") for a, value in pairs)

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
        is_keyword_only = parameter.kind is parameter.KEYWORD_ONLY
        arguments.append(
            Argument(
                parameter.name,
                synonyms.get(bare, bare),
                bare != parameter.annotation,
                parameter.default,
                is_keyword_only,
            )
        )
    if name.endswith("_"):  # what is written to cannot be a number
        arguments[0] = arguments[0]._replace(type=Kind.TENSOR.value)
    returns = synonyms.get(signature.return_annotation, signature.return_annotation)
    return Schema(name, tuple(arguments), Kind.TENSOR.value if returns == Kind.OPERAND.value else returns)
