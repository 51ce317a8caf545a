"""The dispatcher: which kernel an op runs for a set of keys.

A kernel takes all of its op's arguments by position. An op's table maps a whole key set to one ready callable:
fallthrough, and each wrapper's link to the kernel below it, are settled when the entry is made, not on each call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from numtorch.core import replay
from numtorch.core.dispatch_keys import AUTOGRAD, FUNCTION, SUBCLASS, TRACKED, DispatchKey, DispatchKeySet
from numtorch.core.replay import Parameter, Replays
from numtorch.core.schema import Kind, Schema
from numtorch.core.tags import Out, Tag
from numtorch.kernels.jit.forking import cached_property

Kernel = Callable[..., Any]
# Makes the kernel for a key that wraps others, given the kernel that those others resolve to.
Wrapper = Callable[[Kernel], Kernel]
# One kernel for all ops: (op, the keys below its own, *arguments). It carries on with `op.redispatch`.
BoxedKernel = Callable[..., Any]
# Is given (op, key, the kind of kernel, kernel) as a table is filled, and returns what to run in its place.
Observer = Callable[["OperatorEntry", DispatchKey, str, Kernel], Kernel]

BUILT_IN = "aten"
OPERATORS: dict[str, OperatorEntry] = {}  # the built-in ones by name, and the others as "namespace::name"
OVERLOADED: dict[str, dict[str, None]] = {}  # for a name, the keys of `OPERATORS` that add an overload's name to it
# The keys whose fallbacks composites skip
_FOR_PRIMITIVES = DispatchKey.Subclass | DispatchKey.Python | DispatchKey.Tracked | DispatchKey.Conjugate
_FOR_PRIMITIVES |= DispatchKey.Packed
_PLAIN = DispatchKey.CPU | AUTOGRAD
# Entry points convert such arguments, so equal ones mean the same.
EXACT_TYPES = {
    "int",
    "bool",
    "str",
    "Dims",
    "Sizes",
    "DType",
    "Device",
    "MemoryFormat",
    "Layout",
    "Sequence[bool]",
    "Window",
}
_fallbacks: dict[DispatchKey, BoxedKernel] = {}
_observers: list[Observer] = []
ON_NEW_KERNEL: list[Callable[[], None]] = [replay.clear_all]  # called when an op that has run gets or loses a kernel


class ForWrappers(functools.partial[Any]):
    """Marks the kernel below a key as one whose tensors may have no memory, so that autograd saves them whole."""


def fallthrough(below: Kernel) -> Kernel:
    """The wrapper that skips its key."""
    return below


def registry_name(namespace: str, name: str) -> str:
    return name if namespace == BUILT_IN else f"{namespace}::{name}"


class OperatorEntry:
    """One op. Its name may end in that of an ATen overload, as "max.dim" does, where one name has several ops."""

    entry: Callable[..., Any]  # the function that Python code calls
    tags: frozenset[Tag] = frozenset()
    writes: tuple[str, ...] = ()  # the arguments that it writes to
    out: Out | None = None
    fields: str = ""  # of its result, if that is a named tuple
    overloads: str = ""  # in the notation of `core.overloads`
    older_forms: str = ""  # and in that of `core.older_forms`
    has_replays = False  # whether its default kernel is worth them: see `core.replay`
    decomposition: Kernel | None = None  # of a fused op that ATen lacks: what dispatch modes see in its place
    implicit_kernel: Kernel | None = None  # of a primitive with no derivative: its formula, in ops that have one
    batching_rule: Kernel | None = None  # see `core.batching`
    jvp_rule: Kernel | None = None  # see `autograd.tangents`

    def __init__(
        self,
        name: str,
        read_schema: Callable[[], Schema],
        default_kernel: Kernel | None = None,
        namespace: str = BUILT_IN,
        is_composite: bool = False,
    ) -> None:
        """`default_kernel` serves every backend that has no kernel of its own.

        If it `is_composite`, it only calls other ops, so dispatch modes see those and not this one.
        """
        self.name, self.namespace, self.full_name = name, namespace, registry_name(namespace, name)
        self.base_name = name.partition(".")[0]
        if self.full_name in OPERATORS:
            raise RuntimeError(f"op {self.full_name} is already defined")
        self.table: dict[int, Kernel] = {}
        self.default_kernel, self.is_composite = default_kernel, is_composite
        self._read_schema = read_schema
        self._own: dict[DispatchKey, tuple[str, Any]] = {}
        OPERATORS[self.full_name] = self
        if name != self.base_name:
            OVERLOADED.setdefault(registry_name(namespace, self.base_name), {})[self.full_name] = None

    @cached_property
    def schema(self) -> Schema:
        return self._read_schema()

    @cached_property
    def argument_names(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.schema.arguments)

    @cached_property
    def argument_types(self) -> frozenset[str]:
        return frozenset(each.type for each in self.schema.arguments)

    @cached_property
    def tensor_places(self) -> tuple[int, ...]:
        """Which arguments may be tensors, or lists of them."""
        return tuple(place for place, each in enumerate(self.schema.arguments) if each.kind is not Kind.VALUE)

    @cached_property
    def is_in_place(self) -> bool:
        """Whether it writes to its first argument, and returns that."""
        return self.namespace == BUILT_IN and self.base_name.endswith("_")

    @property
    def out_of_place(self) -> OperatorEntry | None:
        """For an in-place op: the one that gives a new tensor for the same arguments."""
        other = OPERATORS.get(self.base_name[:-1] + self.name[len(self.base_name) :].removesuffix(".default"))
        return other if other and other.argument_names == self.argument_names else None

    @property
    def hides_base(self) -> bool:
        """For a view: whether no derivative leads from it to its input."""
        return not getattr(self.handler(DispatchKey.Autograd)[1], "inputs", True)

    def _forget_kernels(self) -> None:
        for callback in ON_NEW_KERNEL if self.table else ():
            callback()
        self.table.clear()

    def _set(self, key: DispatchKey, registration: tuple[str, Any] | None) -> Callable[[], Any]:
        before = self._own.pop(key, None)
        self.has_replays &= key is not DispatchKey.CPU
        if registration:
            self._own[key] = registration
        self._forget_kernels()
        return functools.partial(self._set, key, before)

    def register(self, key: DispatchKey, kernel: Kernel) -> Callable[[], Any]:
        """Make `kernel` the end of dispatch for `key`. Like the next two, it returns the function that undoes it."""
        return self._set(key, ("kernel", kernel))

    def register_wrapper(self, key: DispatchKey, wrapper: Wrapper) -> Callable[[], Any]:
        return self._set(key, ("fallthrough" if wrapper is fallthrough else "wrapper", wrapper))

    def register_boxed(self, key: DispatchKey, kernel: BoxedKernel) -> Callable[[], Any]:
        return self._set(key, ("boxed kernel", kernel))

    def set_default(self, kernel: Kernel | None, is_composite: bool) -> Callable[[], Any]:
        undo = functools.partial(self.set_default, self.default_kernel, self.is_composite)
        self.default_kernel, self.is_composite, self.has_replays = kernel, is_composite, False
        self._forget_kernels()
        return undo

    def lookup(self, keys: int) -> Kernel:
        keys = int(keys) & ~FUNCTION  # see Note [Function handlers]
        kernel = self.table.get(keys)
        if kernel is None:
            kernel = self.table[keys] = self._resolve(DispatchKeySet(keys))
        return kernel

    def redispatch(self, keys: int, *arguments: Any) -> Any:
        """Call the op for exactly these keys, whatever its arguments and the thread say."""
        return self.lookup(keys)(*arguments)

    def handler(self, key: DispatchKey) -> tuple[str, Any]:
        """The kind of thing that serves this key, and the thing."""
        if key in self._own:
            return self._own[key]
        if key.is_backend and self.default_kernel is not None:
            return "composite" if self.is_composite else "default kernel", self.default_kernel
        if key in _fallbacks and not (self.is_composite and key & _FOR_PRIMITIVES):
            return "fallback", _fallbacks[key]
        return "missing" if key.is_backend else "fallthrough", None

    @cached_property
    def _replays(self) -> Replays:
        parameters = [
            Parameter(each.name, each.kind, each.is_optional, each.type in EXACT_TYPES)
            for each in self.schema.arguments
        ]
        return Replays(self.name, parameters, self.handler(DispatchKey.CPU)[1])

    def _resolve(self, keys: DispatchKeySet) -> Kernel:
        for key in keys:
            kind, kernel = self.handler(key)
            if kind == "missing":
                raise NotImplementedError(f"{self.full_name}() has no kernel for the {key.name} backend")
            if kind == "fallthrough":
                continue
            if kind == "wrapper":
                below = self.lookup(keys.below(key))
                kernel = kernel(ForWrappers(below) if keys & (SUBCLASS | TRACKED) else below)
            elif kind in ("fallback", "boxed kernel"):
                kernel = functools.partial(kernel, self, keys.below(key))
            elif self.has_replays and key is DispatchKey.CPU and keys | AUTOGRAD == _PLAIN:
                kernel = self._replays.kernel
            for observer in _observers:
                kernel = observer(self, key, kind, kernel)
            return kernel
        raise NotImplementedError(f"{self.full_name}() was called with no backend among its keys, {keys!r}")

    def __repr__(self) -> str:
        return f"<OperatorEntry {self.schema}>"


def _clear_tables() -> None:
    for op in list(OPERATORS.values()):
        op.table.clear()
    replay.clear_all()


def register_fallback(key: DispatchKey, kernel: BoxedKernel | None) -> Callable[[], Any]:
    """Set, or with None remove, the kernel for all ops that have none of their own for `key`. Returns the undoing."""
    before = _fallbacks.pop(key, None)
    if kernel is not None:
        _fallbacks[key] = kernel
    _clear_tables()
    return functools.partial(register_fallback, key, before)


def set_observing(observer: Observer, is_on: bool) -> None:
    (_observers.append if is_on else _observers.remove)(observer)
    replay.hold(1 if is_on else -1)
    _clear_tables()
