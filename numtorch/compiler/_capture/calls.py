"""What a call does in a trace, for all that is not an operator."""

from __future__ import annotations

import abc
import collections
import functools
import inspect
import itertools
import math
import operator
import re
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any

from numtorch import dtypes, overrides
from numtorch.amp import autocast_mode
from numtorch.autograd import grad_mode
from numtorch.autograd.function import Function, FunctionCtx
from numtorch.compiler import _state
from numtorch.compiler._capture import (
    attributes,
    containers,
    functions,
    helpers,
    lookups,
    polyfills,
    protocols,
    rules,
    training,
    transforms,
)
from numtorch.compiler._capture.errors import CannotTrace
from numtorch.compiler._capture.helpers import ABSENT
from numtorch.compiler._capture.machine import Generator
from numtorch.compiler._capture.standard_library import GETTERS, cannot_copy
from numtorch.compiler._steps import places_in
from numtorch.compiler._symbolic import SymbolicNumber, hint_of
from numtorch.core import Size, Tensor, device
from numtorch.core.dispatch_keys import DispatchKey, local
from numtorch.core.dispatcher import BUILT_IN, OperatorEntry
from numtorch.core.overloads import OpOverloadPacket, overloads_of
from numtorch.kernels import recording
from numtorch.kernels.recording import paused
from numtorch.nn.modules._hooks import _hook_last_op

if TYPE_CHECKING:
    from numtorch.compiler._capture.tracer import Tracer

Handler = Callable[..., Any]
DESCRIPTORS = types.MethodDescriptorType, types.WrapperDescriptorType
# They look inside none of their arguments.
_AS_THEY_ARE: tuple[Any, ...] = (
    helpers.build_tuple, helpers.build_list, slice, super, types.MethodType, functools.partial, types.SimpleNamespace,
    object, object.__init__, *polyfills.STANDS_FOR, itertools.repeat, *GETTERS,
    FunctionCtx.saved_tensors.fget,  # type: ignore[attr-defined]
    Generator.send, Generator.throw, Generator.close, Generator.__next__, BaseException.with_traceback,
    grad_mode.switch, grad_mode.switch_inference, grad_mode.is_grad_enabled, grad_mode.is_inference_mode_enabled,
)  # fmt: skip
# They depend only on their arguments' values, or on settings that every trace guards.
_PURE: tuple[Any, ...] = (
    range, round, divmod, pow, hash, chr, ord, bin, hex, oct, ascii, bytes, polyfills.order_of, itertools.count,
    dtypes.finfo, dtypes.iinfo, dtypes.promote_types, dtypes.can_cast, dtypes.get_default_dtype, dtypes.as_dtype,
    device.Device, device.get_default_device, device.gpu_count,
    re.compile, re.match, re.fullmatch, re.search, re.findall, re.split, re.sub, re.subn, re.escape,
)  # fmt: skip
_OF_AUTOCAST = (
    autocast_mode._switch, autocast_mode._settings, autocast_mode._current, autocast_mode._checked,
    autocast_mode.is_autocast_enabled, autocast_mode.get_autocast_dtype, autocast_mode.is_autocast_cache_enabled,
)  # fmt: skip
# For each, how many of its first arguments are iterables.
_ITERATING = {
    enumerate: 1, zip: None, itertools.islice: 1, itertools.product: None, itertools.pairwise: 1,
    itertools.zip_longest: None, itertools.cycle: 1, itertools.combinations: 1, itertools.permutations: 1,
    itertools.combinations_with_replacement: 1, itertools.tee: 1, getattr(itertools, "batched", enumerate): 1,
}  # fmt: skip
# NumPy's functions that give a number for numbers, or for lists of them. So do its ufuncs.
_OF_NUMPY = frozenset({
    "prod", "sum", "mean", "median", "std", "var", "min", "max", "amin", "amax", "argmin", "argmax", "round", "around",
    "clip", "dot", "interp", "all", "any", "isclose", "allclose", "isscalar", "ndim", "size",
})  # fmt: skip


def _natively(function: Any, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    return tracer.natively(function, *args, **kwargs)


def pure(function: Any, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = containers.plain(tracer, (args, kwargs))
    return tracer.natively(function, *args, **kwargs)


def _of_autocast(function: Any, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    tracer.require_autocast()
    return pure(function, tracer, *args, **kwargs)


def _iterating(function: Any, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    iterables = [containers.iterable(tracer, each) for each in args[: _ITERATING[function]]]
    return tracer.natively(function, *iterables, *containers.plain(tracer, args[len(iterables) :]), **kwargs)


def _testing(tracer: Tracer, predicate: Any) -> Callable[[Any], bool]:
    """For built-in code to call. What holds such a function cannot outlive the trace."""
    return lambda item: protocols.truth(tracer, item if predicate is None else tracer.result_of(predicate, item))


def _selecting(kind: type, tracer: Tracer, predicate: Any, items: Any, /) -> Any:
    return kind(_testing(tracer, predicate), containers.iterable(tracer, items))


def _compress(tracer: Tracer, data: Any, selectors: Any) -> Any:
    data, selectors = (containers.iterable(tracer, each) for each in (data, selectors))
    return itertools.compress(data, map(_testing(tracer, None), selectors))


def _accumulate(tracer: Tracer, iterable: Any, func: Any = None, *, initial: Any = None) -> Any:
    step = functools.partial(tracer.result_of, operator.add if func is None else func)
    return itertools.accumulate(containers.iterable(tracer, iterable), step, initial=initial)


def _groupby(tracer: Tracer, iterable: Any, key: Any = None) -> Any:
    def key_of(item: Any) -> Any:
        found = item if key is None else tracer.result_of(key, item)
        return containers.key(tracer, containers.plain(tracer, found))

    return itertools.groupby(containers.iterable(tracer, iterable), key_of)


def _container(kind: type, tracer: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    return containers.construct(tracer, kind, *args, **kwargs)


def is_the_interpreters(function: FunctionType) -> bool:
    return any(function.__globals__ is each for each in (vars(helpers), vars(polyfills), cannot_copy.__globals__))


def _load_global(tracer: Tracer, function: Any, name: str) -> Any:
    heap = tracer.heap
    if is_the_interpreters(function):
        return helpers.load_global(function, name)
    if (found := heap.entry(heap.globals_of(function).value, name)) is ABSENT:
        found = heap.entry(heap.constant(function.__builtins__, "vars(builtins)").value, name)
    return tracer.natively(helpers.load_global, function, name) if found is ABSENT else found


def _import_name(tracer: Tracer, *args: Any) -> Any:
    with paused():
        return tracer.natively(helpers.import_name, *args)


def _make_function(tracer: Tracer, *args: Any) -> FunctionType:
    made = helpers.make_function(*args)
    tracer.made[id(made)] = made
    return made


def _throw(tracer: Tracer, error: Any, *cause: Any) -> None:
    if id(error) in tracer.heap.foreign:
        raise CannotTrace("an exception from outside the graph is raised", is_error=True)
    error, *cause_made = (tracer.result_of(each) if isinstance(each, type) else each for each in (error, *cause))
    tracer.natively(helpers.throw_from if cause else helpers.throw, error, *cause_made)


def _type(tracer: Tracer, value: Any) -> type:
    if isinstance(value, containers.Identity):
        return int
    if isinstance(value, SymbolicNumber):
        return type(value.hint)
    return types.GeneratorType if type(value) is Generator else polyfills.STANDS_FOR.get(type(value), type(value))


def _alternatives(kinds: Any) -> list[Any]:
    parts = kinds.__args__ if isinstance(kinds, types.UnionType) else kinds
    return [each for part in parts for each in _alternatives(part)] if isinstance(parts, tuple) else [kinds]


def _is_subclass(tracer: Tracer, kind: Any, base: Any) -> bool:
    found = tracer.natively(issubclass, kind, base)
    if tracer.classes.member(type(base), "__subclasscheck__")[1] is not type:  # an ABC may have more registered
        tracer.guards.require("issubclass({}, {}) is {}", kind, base, found)
    elif isinstance(kind, type):
        tracer.classes.bases(kind)
    return found


def _is_instance(tracer: Tracer, value: Any, base: Any) -> bool:
    kind, (check, owner) = _type(tracer, value), tracer.classes.member(type(base), "__instancecheck__")
    if kind is base:
        return True
    is_disguised = tracer.classes.find(kind, "__class__")[1] is not object
    if kind is not type(value) or (owner in (type, abc.ABCMeta) and not is_disguised):
        return _is_subclass(tracer, kind, base)
    if type(check) is FunctionType and rules.is_library(check):  # it asks what a tensor's guards cover
        return tracer.natively(isinstance, value, base)
    if type(check) is FunctionType and check.__module__ not in ("abc", "typing", "typing_extensions"):
        return protocols.truth(tracer, tracer.result_of(check, base, value))
    found, source = tracer.natively(isinstance, value, base), tracer.heap.source_of(value)
    if source is not None:
        if tracer.heap.has_written_to(value):
            raise CannotTrace(f"a {kind.__name__} that the graph has changed is checked against a protocol")
        tracer.guards.require("isinstance({}, {}) is {}", source, base, found)
    return found


def _isinstance(tracer: Tracer, value: Any, kinds: Any) -> bool:
    return any(_is_instance(tracer, value, each) for each in _alternatives(kinds))


def _issubclass(tracer: Tracer, kind: Any, kinds: Any) -> bool:
    return any(_is_subclass(tracer, kind, each) for each in _alternatives(kinds))


def _callable(tracer: Tracer, value: Any) -> bool:
    return tracer.classes.method(value, "__call__") is not ABSENT


def _total(tracer: Tracer, numbers: list[Any]) -> Any:
    """`sum`, which from Python 3.12 on makes up for the rounding of floats."""
    symbol = next((each for each in numbers if isinstance(each, SymbolicNumber)), None)
    if symbol is not None and len(numbers) > 2 and any(type(hint_of(each)) is float for each in numbers):
        return symbol.summed(numbers)
    return tracer.natively(polyfills.total_of, numbers)


def _id(tracer: Tracer, value: Any) -> Any:
    tracer.heap.note_id("traced")
    tracer.heap.compared(value)
    return containers.Identity(value)


def _getattr(tracer: Tracer, value: Any, name: str, *default: Any) -> Any:
    if not default:
        return attributes.read(tracer, value, name)
    try:
        return attributes.read(tracer, value, name)
    except AttributeError as error:
        if not tracer.is_raised(error):
            raise
        return default[0]


def _weak_reference(tracer: Tracer, value: Any) -> Any:
    if isinstance(value, Tensor):
        raise CannotTrace("a weak reference to a tensor is made")
    return tracer.natively(weakref.ref, value)


def _reading_frames(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    raise CannotTrace("it looks at Python's frames", is_final=True)  # a break would show it the interpreter's


def _hooking_last_op(tracer: Tracer, *args: Any) -> Any:
    raise CannotTrace("a module's hook needs the node of its last op", is_final=True)


def _cannot_copy(tracer: Tracer, kind: type) -> Any:
    raise CannotTrace(f"a {kind.__name__} is copied")


def _join(tracer: Tracer, separator: str, items: Any) -> Any:
    return pure(str.join, tracer, separator, containers.construct(tracer, list, items))


HANDLERS: dict[Any, Handler] = {
    **protocols.HANDLERS, **lookups.HANDLERS, **training.HANDLERS, **transforms.HANDLERS,
    **{each: functools.partial(_natively, each) for each in _AS_THEY_ARE},
    **{each: functools.partial(pure, each) for each in _PURE},
    **{each: functools.partial(_of_autocast, each) for each in _OF_AUTOCAST},
    **{each: functools.partial(_iterating, each) for each in _ITERATING},
    **{kind: functools.partial(_container, kind) for kind in (*rules.MUTABLE_CONTAINERS, tuple, frozenset, Size)},
    **dict.fromkeys((sys._getframe, inspect.currentframe, inspect.stack), _reading_frames),
    **{
        kind: functools.partial(_selecting, kind)
        for kind in (itertools.takewhile, itertools.dropwhile, itertools.filterfalse)
    },
    itertools.compress: _compress, itertools.accumulate: _accumulate, itertools.groupby: _groupby,
    _hook_last_op: _hooking_last_op, cannot_copy: _cannot_copy,
    helpers.load_global: _load_global, helpers.import_name: _import_name, helpers.make_function: _make_function,
    helpers.globals_of: lambda tracer, function: tracer.heap.globals_of(function).value,
    helpers.throw: _throw, helpers.throw_from: _throw,
    getattr: _getattr, setattr: attributes.write, delattr: attributes.write,
    vars: lambda tracer, value: attributes.read(tracer, value, "__dict__"),
    object.__getattribute__: attributes.generic, object.__setattr__: attributes.write_generic,
    object.__delattr__: attributes.write_generic,
    object.__eq__: lambda tracer, a, b: tracer.result_of(operator.is_, a, b) or NotImplemented,
    type: _type, isinstance: _isinstance, issubclass: _issubclass, id: _id, polyfills.total_of: _total,
    callable: _callable, str.join: _join, weakref.ref: _weak_reference,
    operator.call: lambda tracer, function, /, *args, **kwargs: tracer.call(function, args, kwargs),
    vars(Function)["apply"].__func__: functions.apply,
    recording.is_compiling: lambda tracer: True, _state.is_compiling: lambda tracer: True,
    _state.is_exporting: lambda tracer: False,
    _state.cudagraph_mark_step_begin: lambda tracer: None,
    overrides.has_torch_function: lambda tracer, values: False,
    overrides.has_torch_function_variadic: lambda tracer, *values: False,
}  # fmt: skip


def of_descriptor(tracer: Tracer, method: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A method of a built-in class."""
    owner, own = method.__objclass__, args[0]
    if owner in containers.KINDS:
        return containers.call_method(tracer, method, *args, **kwargs)
    if owner is re.Pattern and method.__name__ in ("finditer", "scanner"):
        raise CannotTrace(f"{method.__qualname__}() is called")
    if owner in rules.VALUES or rules.is_atom(own) or (rules.is_named(own) and method.__name__ != "__call__"):
        return pure(method, tracer, *args, **kwargs)
    if method.__name__ in ("__lt__", "__le__", "__gt__", "__ge__") and owner is object:
        return NotImplemented
    if id(own) not in tracer.heap.foreign and (
        isinstance(own, BaseException | weakref.ref) or hasattr(owner, "__next__")
    ):
        if method.__name__ in ("__str__", "__repr__"):
            containers.plain(tracer, getattr(own, "args", own))
        return tracer.natively(method, *args, **kwargs)
    raise CannotTrace(f"{method.__qualname__}() is called")


def of_builtin(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    owner, name = function.__self__, function.__name__
    if owner is math:
        if len(args) == 1 and isinstance(args[0], SymbolicNumber) and name not in ("frexp", "modf"):
            return tracer.natively(args[0].through, function, f"math.{name}")
        return pure(function, tracer, *args, **kwargs)
    if name == "__new__" and (owner is object or owner in containers.KINDS or issubclass(owner, BaseException)):
        rest = [containers.construct(tracer, list, each) for each in args[1:]] if owner in (tuple, frozenset) else []
        return tracer.natively(function, args[0], *rest, *(args[1:] if issubclass(owner, BaseException) else ()))
    if isinstance(owner, type) and owner in rules.VALUES and name != "__new__":  # such as `int.from_bytes`
        return pure(function, tracer, *args, **kwargs)
    if name == "fromkeys" and owner in rules.MUTABLE_CONTAINERS:
        return function(
            [containers.key(tracer, each) for each in containers.construct(tracer, list, args[0])], *args[1:]
        )
    if name == "from_iterable" and owner is itertools.chain:
        return tracer.result_of(polyfills.chained, *args)
    raise CannotTrace(f"{name}() is called")


def of_pointwise(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An `extend.pointwise`. The guards ask it for its expression, and the numbers in that may become symbols."""
    guards, given = tracer.guards, {name: each for name, each in kwargs.items() if name != "out"}
    operands, settings = tracer.natively(function.split, args, given)
    settings = containers.plain(tracer, settings)
    if any(function.may_read(known.value) for known in tracer.heap.changed()):
        raise CannotTrace(f"{function.name}() may read what the graph has changed")
    with paused():
        recipe, numbers = tracer.natively(function.call_for, settings)
    source = guards.fetch("{}.call_for({})", function, settings, path=f"{function.name}({settings})")
    guards.require("{}.recipe is {}", source, recipe, meaning=f"{function.name}() computes the same")
    if function.defaults():
        guards.require("{}.defaults() is {}", function, function.defaults())
    numbers = tracer.heap.admit(numbers, guards.attribute(source, "numbers"))
    return tracer.apply_op(function.name, recipe.apply, recipe.apply, (*operands, *numbers), {"out": kwargs.get("out")})


def _registrations(op: OperatorEntry) -> tuple[Any, ...]:
    return op.default_kernel, *op._own.values()


def users_composite(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The kernel and its arguments, for a user's op that only calls other ops. It is traced like any function."""
    overloads = function._overloads().values() if isinstance(function, OpOverloadPacket) else overloads_of(function._op)
    op = next((each._op for each in overloads if each.namespace != BUILT_IN and each._accepts(args, kwargs)), None)
    if op is None:
        return None
    tracer.guards.require("{}({}) == {}", _registrations, op, _registrations(op), meaning=f"{op.name} has its kernels")
    keys = functools.reduce(operator.or_, (each._keys for each in places_in((args, kwargs))), local.keys.included)
    for key in DispatchKey.Autograd, DispatchKey.Autocast:
        kind, kernel = op.handler(key)
        is_users = kind == "kernel" or (kind == "boxed kernel" and kernel.__qualname__.startswith("Library."))
        if is_users and keys & local.keys.allowed & key:
            raise CannotTrace(f"{op.full_name} has a kernel of its own for {key.name}")
    if not op.is_composite or any(key.is_backend for key in op._own):
        return None
    return vars(op.default_kernel)["__wrapped__"], *op.schema.split(op.schema.bind(args, kwargs))


def _of_numpy(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if rules.is_atom(result := pure(function, tracer, *args, **kwargs)):
        return result
    raise CannotTrace("a NumPy array is made")


def of_class(tracer: Tracer, kind: type, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if rules.is_numpys_atom(kind):
        return _of_numpy(tracer, kind, args, kwargs)
    if isinstance(special := tracer.classes.method(kind, "__call__"), FunctionType):
        return tracer.call(special, (kind, *args), kwargs)
    maker = tracer.classes.member(kind, "__new__")[1]
    is_ordinary = (
        maker is object
        or maker in containers.KINDS
        or issubclass(maker, BaseException)
        or isinstance(vars(maker)["__new__"], staticmethod)
    )
    has_finaliser = tracer.classes.find(kind, "__del__")[0] is not ABSENT
    if not is_ordinary or issubclass(kind, Tensor | collections.deque) or has_finaliser:
        raise CannotTrace(f"a {kind.__name__} is made")
    return tracer.finished(tracer.call(polyfills.construct, (kind, *args), kwargs))


def of_object(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    kind = type(function)
    if kind is functools.partial:
        inner, first, keywords = (attributes.read(tracer, function, name) for name in ("func", "args", "keywords"))
        return tracer.call(inner, (*first, *args), {**tracer.heap.opened(keywords), **kwargs})
    if kind is lookups.MEMOISED:
        return lookups.memoised(tracer, function, *containers.plain(tracer, (args, kwargs)))
    if kind in GETTERS and len(args) == 1 and not kwargs:
        parts = function.__reduce__()
        if (source := tracer.heap.source_of(function)) is not None:
            parts = tracer.heap.admit(parts, tracer.guards.fetch("{}.__reduce__()", source))
        return tracer.result_of(GETTERS[kind], *parts, *args)
    if kind.__module__ == "numpy" and (kind.__name__ == "ufunc" or getattr(function, "__name__", "") in _OF_NUMPY):
        tracer.guards.require("{} is {}", tracer.heap.source_of(function), function)
        return _of_numpy(tracer, function, args, kwargs)
    if kind is weakref.ref and id(function) in tracer.heap.foreign:
        return tracer.heap.admit(function(), tracer.guards.fetch("{}()", tracer.heap.source_of(function)))
    if (special := attributes.on_class(tracer, kind, "__call__")) is ABSENT:
        raise CannotTrace(f"a {kind.__name__} is not callable", is_error=True)
    if type(special) in DESCRIPTORS and kind is not weakref.ref:
        raise CannotTrace(f"{getattr(function, '__name__', kind.__name__)}() is called")
    return tracer.call(attributes.bound(tracer, special, "__call__", function, kind), args, kwargs)
