"""Which values are constants, and which functions become nodes of a graph, are interpreted, or must run as they are."""

from __future__ import annotations

import collections
import enum
import functools
import numbers
import re
import sys
import types
from typing import Any

from numtorch import dtypes
from numtorch.compiler._capture.helpers import ABSENT, Marker
from numtorch.core import Device, Spec, Tensor
from numtorch.core.formats import Layout, MemoryFormat
from numtorch.core.overloads import OpOverload, OpOverloadPacket

# Immutable, and so guarded by being the same object, or by being equal.
SINGLETONS = frozenset({
    type(None), bool, types.EllipsisType, types.NotImplementedType, Marker, dtypes.DType, Layout, MemoryFormat, Spec,
    types.CodeType, types.MethodDescriptorType, types.WrapperDescriptorType, dtypes.finfo, dtypes.iinfo,
})  # fmt: skip
VALUES = frozenset({int, float, complex, str, bytes, range, Device, types.UnionType, re.Pattern, re.Match})
# Subclasses come first.
MUTABLE_CONTAINERS = (collections.OrderedDict, collections.defaultdict, dict, list, set, collections.deque)
VIEWS = tuple(
    type(getattr(kind(), view)()) for kind in (dict, collections.OrderedDict) for view in ("keys", "values", "items")
)

_IMMUTABLE_TYPE = 1 << 8  # in `__flags__`
_OPS = ("aten", "core.tensor", "nn.functional", "nn.init", "linalg", "fft", "special", "masked", "signal")
_INTERPRETED = (
    "nn.modules", "nn.legacy", "nn.parameter", "nn.parallel", "nn.utils.parametri", "nn.utils.weight_norm",
    "nn.utils.spectral_norm", "nn.utils._", "nn.utils.clip_grad", "amp.grad_scaler",
    "amp.autocast_mode", "autograd.grad_mode", "autograd.function",
    "distributions", "fx.graph_module", "cpu.amp", "cuda.amp", "compiler._api", "compiler._capture.helpers",
    "compiler._capture.polyfills", "compiler._capture.standard_library",
    "distributed.fsdp._module", "distributed.fsdp.fully_sharded_data_parallel",
    "jit", "onnx", "_C", "core.pytree", "utils._pytree", "utils._contextlib",
    "func", "_functorch.vmap", "_functorch.eager_transforms", "nn.utils.stateless", "_higher_order_ops",
)  # fmt: skip
# Backward hooks go on the nodes of eager mode, which a compiled graph does not have.
_HOOKING = ("_FullHooks", "_Gate")
_INTERPRETED_STANDARD = frozenset({
    "abc", "collections", "_collections_abc", "contextlib", "dataclasses", "enum", "functools", "types", "typing",
    "heapq",
})  # fmt: skip
_NOT_INTERPRETED = frozenset({"numpy", "scipy", "numba", "pandas", "matplotlib", "tqdm", "PIL"})


def is_atom(value: Any) -> bool:
    kind = type(value)
    return kind in SINGLETONS or kind in VALUES or is_numpys_atom(kind)


def is_numpys_atom(kind: type) -> bool:
    return kind.__module__ == "numpy" and (issubclass(kind, numbers.Number) or kind.__name__ in ("bool", "finfo"))


def is_named(value: Any) -> bool:
    """A class, a module or a member of an enum: there is one of it, though its attributes may change."""
    return issubclass(type(value), type | types.ModuleType | enum.Enum)


def is_immutable(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE)


def are_identical(a: Any, b: Any) -> bool:
    """For constants. Equal ones may differ in type, in the sign of a zero, in a range's bounds or in a set's order."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) in (tuple, list, frozenset):
        return len(a) == len(b) and all(map(are_identical, a, b))
    return repr(a) == repr(b) if isinstance(a, numbers.Number | range) else bool(a == b)


def is_constant_key(value: Any) -> bool:
    return all(map(is_constant_key, value)) if type(value) is tuple else is_atom(value) or is_named(value)


def base_of(value: Any) -> Any:
    """The built-in mutable container that its class derives from, if any."""
    return next((kind for kind in MUTABLE_CONTAINERS if issubclass(type(value), kind)), None)


def class_attribute(kind: type, name: str, after: type | None = None) -> tuple[Any, Any]:
    """What the class or a base has under the name, before any binding, and which of them has it."""
    for owner in kind.__mro__[0 if after is None else kind.__mro__.index(after) + 1 :]:
        if name in vars(owner):
            return vars(owner)[name], owner
    return ABSENT, None


def _module_of(function: types.FunctionType) -> str:
    name = function.__globals__.get("__name__")  # `__module__` may be that of a function that it wraps
    return name if isinstance(name, str) else ""


@functools.cache
def _tensor_methods() -> frozenset[Any]:
    own = (each for each in vars(Tensor).values() if isinstance(each, types.FunctionType))
    return frozenset(each for each in own if _module_of(each).partition(".")[0] in ("", "numtorch"))


def is_op(function: Any) -> bool:
    """Whether a call of it is one node."""
    if not isinstance(function, types.FunctionType):
        return isinstance(function, OpOverload | OpOverloadPacket) or type(function).__name__ == "CustomOpDef"
    package, _, module = _module_of(function).partition(".")
    if package == "numtorch":
        return module.startswith(_OPS) or function in _tensor_methods() or "_op" in vars(function)
    return not package and ("_op" in vars(function) or function in _tensor_methods())


def is_interpreted(function: types.FunctionType) -> bool:
    package, _, module = _module_of(function).partition(".")
    if package == "numtorch":
        if module == "library._custom_op":  # what stands between autograd and a user's `backward`
            return function.__code__.co_qualname.startswith(("register_autograd.<locals>", "_flattened.<locals>"))
        return module.startswith(_INTERPRETED) and not function.__code__.co_qualname.startswith(_HOOKING)
    if package in sys.stdlib_module_names and function.__code__.co_filename.startswith((sys.base_prefix, "<frozen")):
        return package in _INTERPRETED_STANDARD
    return package not in _NOT_INTERPRETED and not is_op(function)


def is_library(function: types.FunctionType) -> bool:
    return _module_of(function).partition(".")[0] == "numtorch"
