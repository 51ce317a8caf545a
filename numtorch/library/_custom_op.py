"""`custom_op`, and the functions that give any user's op its kernels and its derivative."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from numtorch.autograd import Function, no_grad
from numtorch.autograd.function_rules import by_users_rule
from numtorch.core import Tensor
from numtorch.core.batching import Call
from numtorch.core.dispatch_keys import DispatchKey, DispatchKeySet
from numtorch.core.dispatcher import BUILT_IN, OPERATORS, OperatorEntry
from numtorch.core.levels import map_results
from numtorch.core.overloads import REFUSED_LIBRARIES, OpNamespace, overloads_of
from numtorch.core.pytree import tensors_in
from numtorch.core.schema import Schema
from numtorch.library import _schemas
from numtorch.library._library import Library, as_kernel, find_op, new_op

DeviceTypes = str | Sequence[str] | None
_BACKENDS = {"cpu": DispatchKey.CPU, "cuda": DispatchKey.CUDA, "meta": DispatchKey.Meta}
_CUSTOM_OPS: dict[OperatorEntry, CustomOpDef] = {}


def _as_decorator(register: Callable[[Any], Any], function: Any) -> Any:
    def decorate(function: Any) -> Any:
        register(function)
        return function

    return decorate if function is None else decorate(function)


def _keep(undo: Callable[[], Any], lib: Library | None) -> None:
    if lib is not None:
        lib._undo.append(undo)


def _backends(device_types: str | Sequence[str]) -> list[DispatchKey]:
    names = [device_types] if isinstance(device_types, str) else device_types
    if unknown := [name for name in names if name not in _BACKENDS]:
        raise ValueError(f"unknown device type {unknown[0]!r}; numtorch has {', '.join(_BACKENDS)}")
    return [_BACKENDS[name] for name in names]


def register_kernel(op: Any, device_types: DeviceTypes, func: Any = None, /, *, lib: Library | None = None) -> Any:
    """Give an op its kernel for some types of device, or with None for all. Without `func`, a decorator."""
    entry = find_op(op)

    def register(function: Any) -> None:
        kernel = as_kernel(entry, function)
        kernel = _CUSTOM_OPS[entry]._guarded(kernel) if entry in _CUSTOM_OPS else kernel
        if device_types is None:
            _keep(entry.set_default(kernel, False), lib)
        for key in () if device_types is None else _backends(device_types):
            _keep(entry.register(key, kernel), lib)

    return _as_decorator(register, func)


def register_fake(op: Any, func: Any = None, /, *, lib: Library | None = None, allow_override: bool = True) -> Any:
    """Give an op the function that makes empty results of the right form. It serves meta tensors."""
    if REFUSED_LIBRARIES and isinstance(op, str) and not dir(OpNamespace(_schemas.split_name(op)[0])):
        return _as_decorator(lambda fake: None, func)  # a package goes on without the library that has its ops
    entry = find_op(op)
    if not allow_override and entry.handler(DispatchKey.Meta)[0] == "kernel":
        raise RuntimeError(f"register_fake(): {entry.full_name} already has one")
    return _as_decorator(lambda fake: _keep(entry.register(DispatchKey.Meta, as_kernel(entry, fake)), lib), func)


def register_vmap(op: Any, func: Any = None, /, *, lib: Library | None = None) -> Any:
    """Give an op its rule for `vmap`: `func(info, in_dims, *args, **kwargs)` returns the results and their `out_dims`.

    An op with none runs a sample at a time.
    """
    entry = find_op(op)

    def register(rule: Any) -> None:
        def batched(call: Call, **arguments: Any) -> Any:
            results = by_users_rule(call.level, entry.full_name, rule, *entry.schema.split(list(arguments.values())))
            return map_results(call.level.unwrap, results)

        before, entry.batching_rule = entry.batching_rule, batched
        _keep(lambda: setattr(entry, "batching_rule", before), lib)

    return _as_decorator(register, func)


def _flattened(values: Sequence[Any]) -> tuple[list[Any], Callable[[Sequence[Any]], list[Any]]]:
    """The values with lists of tensors spread out, and the function that gathers such a sequence up again."""
    sizes = [len(v) if isinstance(v, list) and any(isinstance(each, Tensor) for each in v) else None for v in values]

    def gathered(flat: Sequence[Any]) -> list[Any]:
        rest = iter(flat)
        return [next(rest) if size is None else [next(rest) for _ in range(size)] for size in sizes]

    return [each for v, size in zip(values, sizes, strict=True) for each in ([v] if size is None else v)], gathered


def register_autograd(
    op: Any, backward: Callable[..., Any], /, *, setup_context: Any = None, lib: Library | None = None
) -> None:
    """`setup_context(ctx, inputs, output)` and `backward(ctx, *gradients)` are as for a `Function`.

    If the op has keyword-only arguments, which get no gradient, `setup_context` also takes `keyword_only_inputs`.
    """
    entry = find_op(op)
    if entry.namespace == BUILT_IN or (entry in _CUSTOM_OPS and entry.writes):
        raise RuntimeError(f"register_autograd(): {entry.full_name} is built in, or writes to its arguments")

    def forward(ctx: Any, call: _Call, *flat: Any) -> tuple[Any, ...]:
        output = entry.redispatch(call.keys, *call.arguments)
        call.is_tuple = isinstance(output, tuple)
        results, call.gather_results = _flattened(output if call.is_tuple else (output,))
        ctx._gather_results, ctx._needs = call.gather_results, call.gather(ctx.needs_input_grad[1:])
        ctx.needs_input_grad = tuple(ctx._needs)
        if setup_context:
            args, kwargs = entry.schema.split(call.arguments)
            setup_context(ctx=ctx, inputs=args, output=output, **({"keyword_only_inputs": kwargs} if kwargs else {}))
        return tuple(results)

    def flat_backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        returned = backward(ctx, *ctx._gather_results(gradients))
        found, flat = returned if isinstance(returned, tuple) else (returned,), [None]
        if len(found) > len(ctx._needs) or any(ctx._needs[len(found) :]):
            raise RuntimeError(
                f"{entry.full_name}: backward gave {len(found)} gradients for {len(ctx._needs)} arguments"
            )
        for gradient, needs in itertools.zip_longest(found, ctx._needs):
            flat += (gradient or [None] * len(needs)) if isinstance(needs, list) else [gradient]
        return tuple(flat)

    name = "GeneratedBackwardFor_" + entry.full_name.replace("::", "_").replace(".", "_")
    function: Any = type(name, (Function,), {"forward": staticmethod(forward), "backward": staticmethod(flat_backward)})
    function._users_setup = entry.schema, setup_context  # the compiler guards what it reads

    def record(op: OperatorEntry, keys: DispatchKeySet, *arguments: Any) -> Any:
        flat, gather = _flattened(op.schema.split(arguments)[0])
        call = _Call(keys, arguments, gather)
        results = function.apply(call, *flat)
        return tuple(call.gather_results(results)) if call.is_tuple else call.gather_results(results)[0]

    _keep(entry.register_boxed(DispatchKey.Autograd, record), lib)


@dataclass
class _Call:
    keys: DispatchKeySet
    arguments: tuple[Any, ...]
    gather: Any
    gather_results: Any = None
    is_tuple: bool = False


class CustomOpDef:
    """A function that has become an op. Autograd and dispatch modes see it as one step."""

    def __init__(self, namespace: str, schema: Schema, written: Iterable[str] = ()) -> None:
        replaced = OPERATORS.get(f"{namespace}::{schema.name}")
        if namespace == BUILT_IN:
            raise ValueError(f"ops cannot be defined in the namespace {namespace!r}")
        if replaced and _CUSTOM_OPS.pop(replaced, None):  # as when a notebook's cell is run again
            del OPERATORS[replaced.full_name]
        self._op = new_op(namespace, schema, written)
        _CUSTOM_OPS[self._op] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return overloads_of(self._op)[0](*args, **kwargs)

    def _guarded(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        op = self._op

        @functools.wraps(kernel)
        def guarded(*arguments: Any) -> Any:
            if op.default_kernel is guarded and any(tensor.is_meta for tensor in tensors_in(arguments)):
                if op.schema.returns == "()":
                    return None
                raise RuntimeError(f"{op.full_name} cannot take meta tensors until register_fake() gives it a way")
            with no_grad():
                result = kernel(*arguments)
            named = zip(op.schema.arguments, arguments, strict=True)
            for tensor in tensors_in([value for argument, value in named if argument.name in op.writes]):
                tensor._storage._version += 1
            storages = {id(tensor.untyped_storage()) for tensor in tensors_in(arguments)}
            for tensor in tensors_in(result):
                if id(tensor.untyped_storage()) in storages:
                    raise RuntimeError(f"a result of {op.full_name} shares memory with an input or a result. Clone it.")
                storages.add(id(tensor.untyped_storage()))
            return result

        return guarded

    def register_kernel(self, device_types: DeviceTypes, fn: Any = None, /) -> Any:
        """See `library.register_kernel`."""
        return register_kernel(self, device_types, fn)

    def register_fake(self, fn: Any, /) -> Any:
        """See `library.register_fake`."""
        return register_fake(self, fn)

    def register_vmap(self, func: Any = None, /) -> Any:
        """See `library.register_vmap`."""
        return register_vmap(self, func)

    def register_autograd(self, backward: Callable[..., Any], /, *, setup_context: Any = None) -> None:
        """See `library.register_autograd`."""
        register_autograd(self, backward, setup_context=setup_context)

    def __repr__(self) -> str:
        return f"<CustomOpDef({self._op.full_name})>"


def custom_op(
    name: str, fn: Any = None, /, *, mutates_args: str | Iterable[str], device_types: DeviceTypes = None,
    schema: str | None = None,
) -> Any:  # fmt: skip
    """Make an annotated function the op "namespace::name". Without `fn`, a decorator."""
    namespace, short_name = _schemas.split_name(name)

    def decorate(function: Any) -> CustomOpDef:
        _, parsed, written = _schemas.parse(schema or _schemas.infer_schema(function, mutates_args=mutates_args))
        if mutates_args != "unknown" and written != set(mutates_args):
            raise ValueError(f"custom_op(): the schema writes to {sorted(written)}, but mutates_args says otherwise")
        defined = CustomOpDef(namespace, parsed._replace(name=short_name), written)
        defined.__doc__ = function.__doc__
        defined.register_kernel(device_types, function)
        return defined

    return decorate if fn is None else decorate(fn)


_kept_forever: dict[str, Library] = {}


def _library_for(qualname: str, lib: Library | None) -> tuple[Library, str]:
    namespace, name = _schemas.split_name(qualname)
    if lib is None and namespace not in _kept_forever:
        _kept_forever[namespace] = Library(namespace, "IMPL" if namespace == BUILT_IN else "FRAGMENT")
    return lib or _kept_forever[namespace], name


def define(qualname: str, schema: str, *, lib: Library | None = None) -> None:
    """Add the op "namespace::name", with a schema such as `"(Tensor x) -> Tensor"`."""
    library, name = _library_for(qualname, lib)
    library.define(name + schema)


def impl(qualname: Any, types: Any, func: Any = None, *, lib: Library | None = None) -> Any:
    """Give an op its kernel for device types, dispatch keys or "default". Also `@impl(library, name, key)`."""
    if isinstance(qualname, Library):
        return _as_decorator(lambda function: qualname.impl(types, function, func or ""), None)
    library, name = _library_for(qualname, lib)
    keys = {"default": "CompositeExplicitAutograd"} | {device: key.name for device, key in _BACKENDS.items()}

    def register(function: Any) -> None:
        for each in [types] if isinstance(types, str) else types:
            library.impl(name, function, keys.get(each, each))

    return _as_decorator(register, func)
