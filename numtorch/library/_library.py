"""`Library`: defining ops, and registering kernels for dispatch keys."""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from numtorch.amp.autocast_mode import is_autocast_enabled
from numtorch.autograd.function import refusing
from numtorch.core import Tag, Tensor, dispatcher, entry_points
from numtorch.core.dispatch_keys import DispatchKey, DispatchKeySet
from numtorch.core.dispatcher import BUILT_IN, OPERATORS, Kernel, OperatorEntry
from numtorch.core.overloads import OpOverloadPacket, as_aten_call, short_call
from numtorch.core.pytree import tensors_in
from numtorch.core.schema import Schema
from numtorch.errors import not_supported
from numtorch.kernels import recording
from numtorch.library import _schemas

_DEVICE_KEYS = re.compile("(Autocast|Autograd)(CPU|CUDA)")
# Packages register kernels for devices and layouts that no tensor here can have.
_ABSENT_KEYS = re.compile(r"\w*(XPU|MPS|XLA|HPU|MTIA|PrivateUse1)|(Quantized|Sparse|SparseCsr)(CPU|CUDA)")
_DEFAULT_KERNELS = {"": True, "CompositeImplicitAutograd": True, "CompositeExplicitAutograd": False}  # is it composite?


def fallthrough_kernel() -> None:
    """Register this for a key that an op is to skip."""
    raise NotImplementedError("fallthrough_kernel() is for registering, not for calling")


def find_op(op: Any, namespace: str | None = None) -> OperatorEntry:
    """From a name, a member of `numtorch.ops`, the result of `custom_op`, or a function that is a built-in op."""
    if isinstance(op, str):
        namespace, name = _schemas.split_name(op if "::" in op or not namespace else f"{namespace}::{op}")
        base, _, overload = name.partition(".")
        packet = OpOverloadPacket(namespace, base)._overloads()
        if not (found := [each._op for key, each in packet.items() if key == (overload or "default") or not overload]):
            raise RuntimeError(f"there is no op {namespace}::{name}")
        return packet["default"]._op if not overload and "default" in packet else found[0]
    entry = getattr(op.default if isinstance(op, OpOverloadPacket) else op, "_op", None)
    if not isinstance(entry, OperatorEntry):
        raise ValueError(f"expected an op or its name, got {op!r}")
    return entry


def key_named(name: str | DispatchKey) -> DispatchKey:
    # No aliases: a kernel for "AutocastCUDA" would run on the CPU too.
    known = [key.name for key in DispatchKey if key is not DispatchKey.Function]
    if not isinstance(name, DispatchKey) and name not in known:
        raise RuntimeError(f"unknown dispatch key {name!r}; numtorch has {', '.join(known)}")
    return name if isinstance(name, DispatchKey) else DispatchKey[name]


def call_with(op: OperatorEntry, function: Callable[..., Any], arguments: Sequence[Any], *first: Any) -> Any:
    """Call a user's kernel as the schema reads. One for a built-in op need not know of defaults that are in force."""
    recording.needs_python("a user's kernel")
    args, kwargs = short_call(op.schema, arguments) if op.namespace == BUILT_IN else op.schema.split(arguments)
    return function(*first, *args, **kwargs)


def as_kernel(op: OperatorEntry, function: Callable[..., Any]) -> Kernel:
    return functools.wraps(function)(lambda *arguments: call_with(op, function, arguments))


def _without_formula(op: OperatorEntry, keys: DispatchKeySet, *arguments: Any) -> Any:
    """A result that the kernel's own ops gave no history must not pass for a constant."""
    result = op.redispatch(keys, *arguments)
    if op.is_composite or not isinstance(result, Tensor | list | tuple):
        return result
    message = f"{op.full_name} has no derivative. Give it one with register_autograd()."
    results = refusing([result] if isinstance(result, Tensor) else result, tensors_in(arguments), message)
    return results[0] if isinstance(result, Tensor) else type(result)(results)


_device_kernels: dict[tuple[OperatorEntry, DispatchKey], dict[str, Any]] = {}


def _register_for_device(op: OperatorEntry, key: DispatchKey, device: str, fn: Any, with_keyset: bool) -> Any:
    """PyTorch has Autocast and Autograd keys for each device. numtorch has one of each, whose kernel must choose."""
    kernels = _device_kernels.setdefault((op, key), {})
    kernels[device] = fn, with_keyset

    def choose(op: OperatorEntry, keys: DispatchKeySet, *arguments: Any) -> Any:
        kind = "cuda" if any(each.is_cuda for each in tensors_in(arguments)) else "cpu"
        kernel, takes_keys = kernels.get(kind, (fallthrough_kernel, False))
        if kernel is fallthrough_kernel or (key is DispatchKey.Autocast and not is_autocast_enabled(kind)):
            return op.redispatch(keys, *arguments)
        return call_with(op, kernel, arguments, *[keys] * takes_keys)

    undo = op.register_boxed(key, choose)
    return lambda: (kernels.pop(device, None), undo())


def new_op(namespace: str, schema: Schema, written: Iterable[str], tags: Iterable[Tag] = ()) -> OperatorEntry:
    op = OperatorEntry(schema.name, lambda: schema, namespace=namespace)
    op.writes, op.tags = tuple(written), frozenset(tags)
    op.entry = entry_points.general_entry(op)
    op.register_boxed(DispatchKey.Autograd, _without_formula)
    return op


def _undo_all(steps: list[Callable[[], Any]]) -> None:
    while steps:
        steps.pop()()


class Library:
    """Registrations under one namespace, which last as long as this object does.

    `kind` is "DEF" or "FRAGMENT" to define ops, and "IMPL" only to add kernels, also to the built-in "aten".
    """

    def __init__(self, ns: str, kind: str, dispatch_key: str = "") -> None:
        if kind not in ("DEF", "FRAGMENT", "IMPL"):
            raise ValueError(f"Library(): kind must be 'DEF', 'FRAGMENT' or 'IMPL', got {kind!r}")
        if not ns.isidentifier() or (ns == BUILT_IN and kind != "IMPL"):
            raise ValueError(f"Library(): ops cannot be defined in the namespace {ns!r}")
        self.ns, self.kind, self.dispatch_key = ns, kind, dispatch_key
        self._undo: list[Callable[[], Any]] = []
        self._taken: set[tuple[OperatorEntry, Any]] = set()
        weakref.finalize(self, _undo_all, self._undo).atexit = False

    def define(self, schema: str, alias_analysis: str = "", *, tags: Sequence[Any] = ()) -> str:
        """Add an op, such as `"scale(Tensor x, float by=2.0) -> Tensor"`. Returns its name."""
        if alias_analysis not in ("", "FROM_SCHEMA"):
            raise not_supported("define(): alias_analysis")
        namespace, parsed, written = _schemas.parse(schema)
        if self.kind == "IMPL" or namespace not in (None, self.ns):
            raise RuntimeError(f"define(): {self!r} cannot define {schema!r}")
        _schemas.split_name(f"{self.ns}::{parsed.name}")
        op = new_op(self.ns, parsed, written, [tags] if isinstance(tags, Tag) else tags)
        self._undo.append(functools.partial(OPERATORS.pop, op.full_name, None))
        return parsed.name

    def impl(
        self, op_name: Any, fn: Callable[..., Any], dispatch_key: str = "", *, with_keyset: bool = False,
        allow_override: bool = False,
    ) -> None:  # fmt: skip
        """Make `fn` an op's kernel for a key. `with_keyset` passes it first the keys below, for `redispatch`."""
        op, name = find_op(op_name, self.ns), dispatch_key or self.dispatch_key
        if not callable(fn):
            raise TypeError(f"impl(): the kernel must be callable, not {type(fn).__name__}")
        if (op, name) in self._taken and not allow_override:
            raise RuntimeError(f"impl(): {op.full_name} already has a kernel for {name!r}; see allow_override")
        if _ABSENT_KEYS.fullmatch(str(name)):
            return
        if name in _DEFAULT_KERNELS and not with_keyset:
            undo = op.set_default(as_kernel(op, fn), _DEFAULT_KERNELS[name])
        elif by_device := _DEVICE_KEYS.fullmatch(str(name)):
            undo = _register_for_device(op, DispatchKey[by_device[1]], by_device[2].lower(), fn, with_keyset)
        elif fn is fallthrough_kernel:
            undo = op.register_wrapper(key_named(name), dispatcher.fallthrough)
        elif with_keyset:
            undo = op.register_boxed(key_named(name), lambda op, keys, *values: call_with(op, fn, values, keys))
        else:
            undo = op.register(key_named(name), as_kernel(op, fn))
        self._taken.add((op, name))
        self._undo.append(undo)

    def fallback(self, fn: Callable[..., Any], dispatch_key: str = "", *, with_keyset: bool = False) -> None:
        """Make `fn(op, *args, **kwargs)` the kernel of all ops that have none for a key. Needs the namespace "_"."""
        if self.ns != "_":
            raise RuntimeError(f"fallback(): it serves all namespaces, so the library's must be '_', not {self.ns!r}")

        def boxed(op: OperatorEntry, keys: DispatchKeySet, *arguments: Any) -> Any:
            recording.needs_python("a user's fallback")
            overload, args, kwargs = as_aten_call(op, arguments)
            return fn(*[keys] * with_keyset, overload, *args, **kwargs)

        key = key_named(dispatch_key or self.dispatch_key)
        self._undo.append(dispatcher.register_fallback(key, None if fn is fallthrough_kernel else boxed))

    def _destroy(self) -> None:
        """Undo all that was registered through this library."""
        _undo_all(self._undo)
        self._taken.clear()

    def __repr__(self) -> str:
        return f"Library(kind={self.kind}, ns={self.ns}, dispatch_key={self.dispatch_key})"
