"""The dispatcher: which kernel an op runs for a set of keys.

A kernel takes all of its op's arguments by position. An op's table maps a whole key set to one ready callable:
fallthrough, and each wrapper's link to the kernel below it, are settled when the entry is made, not on each call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from numtorch.core.dispatch_keys import DispatchKey, DispatchKeySet
from numtorch.core.schema import Schema

Kernel = Callable[..., Any]
# Makes the kernel for a key that wraps others, given the kernel that those others resolve to.
Wrapper = Callable[[Kernel], Kernel]
# One kernel for all ops: (op, the keys below its own, *arguments). It carries on with `op.redispatch`.
BoxedKernel = Callable[..., Any]

OPERATORS: dict[str, OperatorEntry] = {}
_fallbacks: dict[DispatchKey, BoxedKernel] = {}


def fallthrough(below: Kernel) -> Kernel:
    """The wrapper that skips its key."""
    return below


class OperatorEntry:
    def __init__(self, name: str, read_schema: Callable[[], Schema], default_kernel: Kernel | None = None) -> None:
        """`default_kernel` serves every backend that has no kernel of its own."""
        if name in OPERATORS:
            raise RuntimeError(f"op {name} is already defined")
        self.name = name
        self.table: dict[int, Kernel] = {}
        self._read_schema = read_schema
        self._default_kernel = default_kernel
        self._wrappers: dict[DispatchKey, Wrapper] = {}
        self._kernels: dict[DispatchKey, Kernel] = {}
        OPERATORS[name] = self

    @functools.cached_property
    def schema(self) -> Schema:
        return self._read_schema()

    def register(self, key: DispatchKey, kernel: Kernel) -> None:
        """Make `kernel` the end of dispatch for `key`."""
        self._kernels[key] = kernel
        self.table.clear()

    def register_wrapper(self, key: DispatchKey, wrapper: Wrapper) -> None:
        self._wrappers[key] = wrapper
        self.table.clear()

    def lookup(self, keys: int) -> Kernel:
        kernel = self.table.get(keys)
        if kernel is None:
            kernel = self.table[int(keys)] = self._resolve(DispatchKeySet(keys))
        return kernel

    def redispatch(self, keys: int, *arguments: Any) -> Any:
        """Call the op for exactly these keys, whatever its arguments and the thread say."""
        return self.lookup(keys)(*arguments)

    def _resolve(self, keys: DispatchKeySet) -> Kernel:
        for key in keys:
            if key in self._kernels:
                return self._kernels[key]
            if key in self._wrappers:
                return self._wrappers[key](self.lookup(keys.below(key)))
            if key.is_backend and self._default_kernel is not None:
                return self._default_kernel
            if key in _fallbacks:
                return functools.partial(_fallbacks[key], self, keys.below(key))
            if key.is_backend:
                raise NotImplementedError(f"{self.name}() has no kernel for the {key.name} backend")
        raise NotImplementedError(f"{self.name}() was called with no backend among its keys, {keys!r}")

    def __repr__(self) -> str:
        return f"<OperatorEntry {self.schema}>"


def register_fallback(key: DispatchKey, kernel: BoxedKernel | None) -> None:
    """Set, or with None remove, the kernel for all ops that have none of their own for `key`."""
    if kernel is None:
        _fallbacks.pop(key, None)
    else:
        _fallbacks[key] = kernel
    for op in OPERATORS.values():
        op.table.clear()
