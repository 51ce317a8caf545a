"""Which sizes and numbers are symbolic: those that the user marked, and those that have changed since a first trace."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from numtorch.compiler._capture.guards import Guards, Source
from numtorch.compiler._symbolic import ShapeEnvironment, hint_of
from numtorch.core import META, Spec, Tensor, make_spec
from numtorch.nn.parameter import Parameter

MARKS = "_dynamic_dimensions"  # a tensor's attribute: for some of its dimensions, whether they are dynamic


class History:
    """What the traces from one place in a program have seen."""

    def __init__(self, dynamic: bool | None, parameters: Sequence[str] = (), freezes: bool = False) -> None:
        """`parameters` has the function's own names for its arguments."""
        self.dynamic, self.freezes = dynamic, freezes
        self.owns_its_model = False  # so that its guards may keep the modules alive
        self.aliases = {f"args[{number}]": name for number, name in enumerate(parameters)}
        self.aliases |= {f"kwargs[{name!r}]": name for name in parameters}
        self._first: dict[Any, Any] = {}
        self._changed: set[Any] = set()
        self.derivative_guards: dict[type, Callable[[], str | None]] = {}  # for each custom Function, the latest
        self._changes: Counter[type] = Counter()

    def changes_of(self, function: type) -> int:
        """How often what its `backward` reads has changed between traces."""
        if function in self.derivative_guards and self.derivative_guards[function]():
            del self.derivative_guards[function]
            self._changes[function] += 1
        return self._changes[function]

    def is_replaced(self, path: str, identity: Any) -> bool:
        """Whether a weight keeps being another. Once is allowed, as when a checkpoint is assigned."""
        seen = self._first.setdefault((path, "weight"), set())
        seen.add(identity)
        return len(seen) > 2

    def has_changed(self, key: Any, value: Any) -> bool:
        if self._first.setdefault(key, value) != value:
            self._changed.add(key)
        return key in self._changed and self.dynamic is not False


class Symbols:
    """Those of one trace."""

    def __init__(self, history: History, guards: Guards) -> None:
        self._history, self._guards = history, guards
        self.environment = ShapeEnvironment(guards.require)
        self._sizes: dict[int, Any] = {}
        self._first_of_kind: dict[Any, Source] = {}

    def number(self, value: Any, source: Source) -> Any:
        root = source.path.partition("[")[0]
        is_argument = root in ("args", "kwargs", *self._history.aliases.values()) and "." not in source.path
        has_changed = self._history.has_changed((source.path, type(value)), repr(value))
        if not (has_changed or (is_argument and type(value) is int and self._history.dynamic)):
            return None
        self._guards.require("type({}) is {}", source, type(value))
        return self.environment.symbol(source.name, value)

    def _size(self, hint: int, template: str, source: Source, dim: int) -> Any:
        """Sizes that are equal now share a symbol: most are equal for a reason."""
        if hint not in self._sizes:
            name = self._guards.fetch(template, source, dim, like="size").name
            self._guards.require(f"{name} >= 2")
            self._sizes[hint] = self.environment.symbol(name, hint, least=2)
        return self._sizes[hint]

    def spec(self, tensor: Tensor, source: Source) -> Spec | None:
        """Its spec on meta, with guards on its sizes and strides, if any is symbolic. Sizes of 0 and 1 never are."""
        spec, history, marks = tensor._spec, self._history, vars(tensor).get(MARKS, {})
        by_default = bool(history.dynamic) and not isinstance(tensor, Parameter)
        changed = [history.has_changed((source.path, spec.ndim, dim), size) for dim, size in enumerate(spec.shape)]
        shape = [
            self._size(size, "{}.shape[{}]", source, dim)
            if size > 1 and marks.get(dim, changed[dim] or by_default)
            else size
            for dim, size in enumerate(spec.shape)
        ]
        if all(type(size) is int for size in shape):
            return None
        strides: list[Any] = list(spec.strides)
        products: dict[int, Any] = {1: 1}
        for dim in sorted(range(spec.ndim), key=lambda dim: (spec.strides[dim], spec.shape[dim] != 1, -dim)):
            stride = spec.strides[dim]
            if stride in products:
                strides[dim] = products[stride]
            elif history.has_changed((source.path, "stride", spec.ndim, dim), stride) and stride > 1:
                strides[dim] = self._size(stride, "{}.stride({})", source, dim)
            products[hint_of(strides[dim] * shape[dim])] = strides[dim] * shape[dim]
        listed = ("".join(f"{each!r}, " for each in numbers) for numbers in (shape, strides))
        sizes = "{{0}}.shape == ({}) and {{0}}.stride() == ({})".format(*listed)
        kind = "{0}.dtype is {1} and {0}.device is {2} and {0}._spec.math_bits == {3}"
        first = self._first_of_kind.setdefault((sizes, spec), source)
        for text in sizes, kind:  # one comparison serves for each of a cache's many tensors
            parts = source, spec.dtype, spec.device, spec.math_bits
            meaning = None if first is source else f"{source.path} is laid out like {first.path}"
            self._guards.require(
                "{0}._spec is {4}._spec or " * (first is not source) + text, *parts, first, meaning=meaning
            )
        return make_spec(tuple(shape), tuple(strides), spec.dtype, META)
