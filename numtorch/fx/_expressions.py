"""Arguments and targets as Python expressions. What has no spelling becomes a global of the generated function."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from numtorch.core import Device, DType, Size
from numtorch.core.formats import Layout, MemoryFormat
from numtorch.fx._names import ROOTS, Namespace, is_plain, name_of, public_path, qualified_name
from numtorch.fx.node import _PLAIN_CONTAINERS, Node

_SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**", "matmul": "@",
    "lshift": "<<", "rshift": ">>", "and_": "&", "or_": "|", "xor": "^",
}  # fmt: skip
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# By the id of the target and the number of arguments.
_OPERATORS = {(id(getattr(operator, name)), 2): f"{{}} {sign} {{}}" for name, sign in (_SYMBOLS | _COMPARISONS).items()}
_OPERATORS |= {(id(operator.neg), 1): "-{}", (id(operator.pos), 1): "+{}", (id(operator.invert), 1): "~{}"}
AUGMENTED = {id(getattr(operator, f"i{name.rstrip('_')}")): f"{sign}=" for name, sign in _SYMBOLS.items()}
_LONGEST_LITERAL_BITS = 256  # Python refuses to print very long integers


class Expressions:
    def __init__(self, names: Namespace, variables: Mapping[Node, str]) -> None:
        self._names, self._variables = names, variables
        self.globals: dict[str, Any] = {}
        self._global_names: dict[int, str] = {}

    def by_identity(self, value: Any, hint: str) -> str:
        if id(value) not in self._global_names:
            name = self._global_names[id(value)] = self._names.fresh(hint)
            self.globals[name] = value
        return self._global_names[id(value)]

    def _builtin(self, name: str) -> str:
        """Even these are globals of their own, because a parameter may have taken the name."""
        return self.by_identity(getattr(builtins, name), name)

    def _path(self, path: str) -> str:
        root, _, rest = path.partition(".")
        return self._builtin(rest) if root == "builtins" else f"{self.by_identity(ROOTS[root], root)}.{rest}"

    def function(self, function: Any) -> str:
        if path := public_path(function):
            return self._path(path)
        return self.by_identity(function, "_".join(qualified_name(function).split(".")[-2:]).strip("_"))

    def _float(self, value: float) -> str:
        if math.isfinite(value):
            return repr(value)
        name = "inf" if math.isinf(value) else "nan"
        return "-" * (math.copysign(1, value) < 0) + self.by_identity(getattr(math, name), name)

    def _listed(self, values: Iterable[Any]) -> str:
        return ", ".join(map(self.value, values))

    def _container(self, value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self.value(key)}: {self.value(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list):
            return f"[{self._listed(value)}]"
        return f"({self._listed(value)}{',' * (len(value) == 1)})"

    def value(self, value: Any) -> str:
        kind = type(value)
        if isinstance(value, Node):
            if value not in self._variables:
                raise RuntimeError(f"the node {value} is used, but is not in this graph")
            return self._variables[value]
        if value is None or kind in (bool, str, bytes) or (kind is int and value.bit_length() <= _LONGEST_LITERAL_BITS):
            return repr(value)
        if value is Ellipsis:
            return "..."
        if kind is float:
            return self._float(value)
        if kind is complex:  # its repr loses the sign of a zero
            return f"{self._builtin('complex')}({self._listed([value.real, value.imag])})"
        if kind is slice:
            return f"{self._builtin('slice')}({self._listed([value.start, value.stop, value.step])})"
        if kind in _PLAIN_CONTAINERS:
            return self._container(value)
        if kind is Size:
            return f"{self._path('torch.Size')}([{self._listed(value)}])"
        if isinstance(value, tuple) and hasattr(kind, "_make"):
            return f"{self.function(kind)}._make([{self._listed(value)}])"
        if kind in (DType, Layout, MemoryFormat):
            return self._path(repr(value))
        if callable(value):
            return self.function(value)
        return self.by_identity(value, f"device_{value}" if kind is Device else f"_{name_of(value).lower()}")

    def operand(self, value: Any) -> str:
        text = self.value(value)
        return f"({text})" if text.startswith("-") else text

    def attribute(self, owner: str, name: str) -> str:
        if not is_plain(name):
            return f"{self._builtin('getattr')}({owner}, {self.value(name)})"
        return f"({owner}).{name}" if owner[0].isdigit() else f"{owner}.{name}"

    def _index(self, index: Any) -> str:
        if type(index) is not slice:
            return self.value(index)
        parts = [index.start, index.stop] + [index.step] * (index.step is not None)
        return ":".join("" if part is None else self.value(part) for part in parts)

    def subscript(self, owner: Node, index: Any) -> str:
        if type(index) is tuple and index:
            return f"{self.value(owner)}[{', '.join(map(self._index, index))}{',' * (len(index) == 1)}]"
        return f"{self.value(owner)}[{self._index(index)}]"

    def call(self, callee: str, args: Iterable[Any], kwargs: Mapping[str, Any]) -> str:
        named = [
            f"{key} = {self.value(item)}" if is_plain(key) else f"**{self._container({key: item})}"
            for key, item in kwargs.items()
        ]
        return f"{callee}({', '.join([*map(self.value, args), *named])})"

    def function_call(self, target: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
        if not kwargs:
            if template := _OPERATORS.get((id(target), len(args))):
                return template.format(*map(self.operand, args))
            if len(args) == 2 and isinstance(args[0], Node):
                if target is operator.getitem:
                    return self.subscript(*args)
                if target is getattr and type(args[1]) is str:
                    return self.attribute(self.value(args[0]), args[1])
        return self.call(self.function(target), args, kwargs)
