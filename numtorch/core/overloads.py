"""`numtorch.ops.namespace.name`: the dispatcher's ops as objects."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from numtorch.core.dispatcher import BUILT_IN, OPERATORS, OperatorEntry, registry_name
from numtorch.core.schema import REQUIRED, Argument


def _is_default(argument: Argument, value: Any) -> bool:
    return argument.default is not REQUIRED and type(value) is type(argument.default) and value == argument.default


def as_call(
    op: OperatorEntry, values: Sequence[Any], by_keyword: bool = False
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """From a kernel's arguments to a short call that gives them. With `by_keyword`, all optional ones are named."""
    pairs = list(zip(op.schema.arguments, values, strict=True))
    named = [pair for pair in pairs if pair[0].is_keyword_only or (by_keyword and pair[0].default is not REQUIRED)]
    placed = pairs[: len(pairs) - len(named)]
    while placed and _is_default(*placed[-1]):
        placed.pop()
    return tuple(value for _, value in placed), {a.name: value for a, value in named if not _is_default(a, value)}


class OpOverload:
    """One entry of the dispatcher."""

    def __init__(self, op: OperatorEntry) -> None:
        base, _, self._overloadname = op.name.partition(".")
        self._op, self._opname, self.namespace = op, base, op.namespace
        self.__name__ = f"{base}.{self._overloadname or 'default'}"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._op.entry(*args, **kwargs)

    def redispatch(self, keyset: int, /, *args: Any, **kwargs: Any) -> Any:
        """Call the op for exactly these keys."""
        return self._op.redispatch(keyset, *self._op.schema.bind(args, kwargs))

    def name(self) -> str:
        return f"{self.namespace}::{self._op.name}"

    @property
    def _schema(self) -> Any:
        return self._op.schema

    @property
    def overloadpacket(self) -> OpOverloadPacket:
        return _packet(self.namespace, self._opname)

    def __repr__(self) -> str:
        return f"{self.namespace}.{self.__name__}"


exact_overload_of = functools.cache(OpOverload)
# Each of these ops checks its arguments, then hands them as they are to a primitive of its name with an underscore.
_FRONTS = {f"_{name}": name for name in ("mm", "linear", "where", "pow")}


def overload_of(op: OperatorEntry) -> OpOverload:
    """The op as a dispatch mode is shown it, which looks for `aten.mm` and knows nothing of `aten._mm`."""
    return exact_overload_of(OPERATORS[_FRONTS[op.full_name]] if op.full_name in _FRONTS else op)


class OpOverloadPacket:
    """All the overloads of a name. A built-in op has one, which answers to any overload's name."""

    def __init__(self, namespace: str, name: str) -> None:
        self._namespace, self.__name__, self._name = namespace, name, registry_name(namespace, name)

    def _entries(self) -> list[OperatorEntry]:
        if self._namespace == BUILT_IN:
            return [OPERATORS[self._name]] if self._name in OPERATORS else []
        return [op for name, op in OPERATORS.items() if name.partition(".")[0] == self._name]

    def overloads(self) -> list[str]:
        return [op.name.partition(".")[2] or "default" for op in self._entries()]

    def __getattr__(self, overload: str) -> OpOverload:
        if overload.startswith("_"):
            raise AttributeError(overload)
        is_main = overload == "default" or self._namespace == BUILT_IN
        if (op := OPERATORS.get(self._name if is_main else f"{self._name}.{overload}")) is None:
            raise AttributeError(f"the op {self} has no overload named {overload!r}")
        return exact_overload_of(op)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        entries = (
            [OPERATORS[self._name]] if self._name in OPERATORS and self._name not in OVERLOADED else self._entries()
        )
        fitting = entries if len(entries) == 1 else [op for op in entries if op.schema.accepts(args, kwargs)]
        if not fitting:
            raise RuntimeError(f"no overload of {self} takes these arguments: {[str(op.schema) for op in entries]}")
        return fitting[0].entry(*args, **kwargs)

    def __repr__(self) -> str:
        return f"{self._namespace}.{self.__name__}"


OVERLOADED: set[str] = set()  # the names for which an overload has been defined
REFUSED_LIBRARIES: list[str] = []
_packet = functools.cache(OpOverloadPacket)


class OpNamespace:
    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, name: str) -> OpOverloadPacket:
        full_name = registry_name(self.__name__, name)
        if full_name not in OPERATORS and not (full_name in OVERLOADED and _packet(self.__name__, name)._entries()):
            raise AttributeError(f"there is no op {self.__name__}::{name}")
        return _packet(self.__name__, name)

    def __dir__(self) -> list[str]:
        return sorted({op.name.partition(".")[0] for op in OPERATORS.values() if op.namespace == self.__name__})


class Namespaces:
    """`ops.aten` has the built-in ops, and any other attribute those that `library` has defined under that name."""

    def __getattr__(self, name: str) -> OpNamespace:
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, OpNamespace(name))

    def load_library(self, path: str) -> None:
        REFUSED_LIBRARIES.append(str(path))
        raise OSError(f"numtorch cannot load {path}: a library built against PyTorch's C++ code needs that code")
