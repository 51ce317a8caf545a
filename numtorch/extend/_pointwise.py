"""`extend.pointwise`: a user's function of elements as one fused op."""

from __future__ import annotations

import functools
import inspect
import keyword
import re
from collections.abc import Callable, Hashable
from typing import Any

from numtorch.extend._reads import Reads, is_constant
from numtorch.extend._recipes import Call, Recipes
from numtorch.extend._values import record

MOST_SETTINGS = 64  # whose calls are remembered


def op_name(function: Any) -> str:
    """It goes into generated code, so it is made a plain identifier."""
    name = re.sub(r"\W", "", getattr(function, "__name__", ""), flags=re.ASCII).strip("_")
    return name if name.isidentifier() and not keyword.iskeyword(name) else "kernel"


class Pointwise:
    """A user's function. It is run again, on symbols, whenever something that it reads may have changed."""

    def __init__(self, function: Callable[..., Any], arity: int, integers: bool) -> None:
        self._function, self._arity, self.name = function, arity, op_name(function)
        self._signature, self._defaults = inspect.signature(function), self.defaults()
        self.recipes = Recipes(self.name, arity, integers)
        self._reads: Reads | None = None
        self._calls: dict[str, Call] = {}

    def split(self, args: Any, kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The operands, and the settings that were given."""
        if self._defaults is not self.defaults():
            self._signature, self._defaults = inspect.signature(self._function), self.defaults()
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        for key, value in bound.kwargs.items():
            if not isinstance(value, Hashable):
                kind = type(value).__name__
                raise TypeError(f"{self.name}(): the setting {key!r} must be hashable, and a {kind} is not")
        return bound.args, {key: value for key, value in bound.kwargs.items() if key in kwargs}

    def defaults(self) -> Any:
        return getattr(self._function, "__defaults__", None)

    def call_for(self, settings: dict[str, Any]) -> Call:
        key, reads = repr(settings) if settings else "", self._reads  # as text, because 1 == 1.0 == True
        is_current = reads is not None and reads.are_unchanged()
        if is_current and (found := self._calls.get(key)) is not None:
            return found
        found = self.recipes.call_for(*record(self.name, self._function, self._arity, settings))
        if not is_current or len(self._calls) >= MOST_SETTINGS:
            self._calls = {}
        if not is_current and (reads is None or reads.is_complete):
            self._reads = Reads(self._function)
        if all(map(is_constant, settings.values())):
            self._calls[key] = found
        return found

    def may_read(self, holder: Any) -> bool:
        reads = Reads(self._function)
        return not reads.is_complete or id(holder) in reads.holders


def pointwise(function: Callable[..., Any] | None = None, /, *, integers: bool = False) -> Any:
    """Turn a function of single elements into an op on tensors that runs as one vectorised loop, on any device.

    Positional parameters take tensors or numbers, which broadcast and are promoted. Keyword-only ones are settings:
    plain Python values, on which the function may loop or branch. Derivatives of any order follow from the expression.
    Integers and bools are computed as the default float, unless `integers` is true. The op also takes `out=`.
    """
    if function is None:
        return functools.partial(pointwise, integers=integers)
    signature, name = inspect.signature(function), op_name(function)
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    arity = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    if not arity or arity + kinds.count(inspect.Parameter.KEYWORD_ONLY) < len(kinds) or "out" in signature.parameters:
        raise TypeError(f"{name}(): a pointwise function needs a positional parameter, and no *args, **kwargs or out")

    own, has_settings = Pointwise(function, arity, integers), len(kinds) > arity

    @functools.wraps(function)
    def call(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        if kwargs or has_settings or len(args) != arity:
            args, kwargs = own.split(args, kwargs)
        recipe, numbers = own.call_for(kwargs)
        return recipe.apply(*args, *numbers, out=out) if numbers else recipe.op(*args, recipe, out=out)

    vars(call).update(_op=own.recipes.op_with(0)._op, _pointwise=own)
    return call
