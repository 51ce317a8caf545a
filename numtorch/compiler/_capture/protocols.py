"""Operators and the built-in functions that stand for special methods, in a trace."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any

from numtorch.compiler._capture import attributes, containers, polyfills, rules
from numtorch.compiler._capture.errors import CannotTrace
from numtorch.compiler._capture.helpers import ABSENT
from numtorch.compiler._capture.machine import Generator
from numtorch.compiler._symbolic import SymbolicNumber, SymInt
from numtorch.core import Tensor

if TYPE_CHECKING:
    from numtorch.compiler._capture.tracer import Tracer

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
_SYMBOLIC = frozenset({"add", "sub", "mul", "truediv", "floordiv", "mod", "pow", *_MIRRORED})


def _is_number(value: Any) -> bool:
    return rules.is_atom(value) or isinstance(value, SymbolicNumber)


def _special(tracer: Tracer, name: str, value: Any, *args: Any) -> Any:
    """Call a special method. Without one, Python is left to say so."""
    if isinstance(value, SymbolicNumber):
        value = value.specialised()
    if (method := attributes.on_class(tracer, type(value), name)) is ABSENT or method is None:
        raise CannotTrace(f"a {type(value).__name__} has no {name}", is_error=True)
    return tracer.call(attributes.bound(tracer, method, name, value, type(value)), args, {})


def _has(tracer: Tracer, value: Any, name: str) -> bool:
    return tracer.classes.method(value, name) is not ABSENT


def _is_operand(tracer: Tracer, value: Any, *names: str) -> bool:
    """Whether it is a tensor whose special methods of these names are numtorch's own."""
    if not isinstance(value, Tensor):
        return False
    methods = (tracer.classes.method(value, name) for name in names)
    return all(
        each is ABSENT or rules.is_op(each) or (type(each) is FunctionType and rules.is_library(each))
        for each in methods
    )


def _binary(name: str, is_in_place: bool, tracer: Tracer, a: Any, b: Any) -> Any:
    function = getattr(operator, f"__{'i' * is_in_place}{name}__")
    if _is_number(a) and _is_number(b):
        is_symbolic = name in _SYMBOLIC and all(isinstance(each, int | float | SymbolicNumber) for each in (a, b))
        return tracer.natively(
            function, *((a, b) if is_symbolic or name in ("eq", "ne") else containers.plain(tracer, (a, b)))
        )
    specials = f"__i{name}__" if is_in_place else f"__{name}__", f"__{name}__", f"__{_MIRRORED.get(name, 'r' + name)}__"
    if isinstance(a, Tensor) and isinstance(b, enum.IntEnum):
        b = int(b)
    if all(_is_operand(tracer, each, *specials) or _is_number(each) for each in (a, b)):
        if name in ("eq", "ne") and (a is None or b is None):
            return name == "ne"
        return tracer.apply_op(name, function, function, (a, b), {})
    if isinstance(a, str | bytes) and name == "mod":
        return tracer.natively(function, a, containers.plain(tracer, b))
    names = [(f"__i{name}__", a, b)] * is_in_place + [(f"__{name}__", a, b)]
    if type(a) is not type(b) or name in _MIRRORED:
        reflected = (f"__{_MIRRORED.get(name, 'r' + name)}__", b, a)
        goes_first = type(a) is not type(b) and issubclass(type(b), type(a))
        overrides = tracer.classes.method(b, reflected[0]) is not tracer.classes.method(a, reflected[0])
        names.insert(is_in_place if goes_first and overrides else len(names), reflected)
    # A number or a tensor knows nothing of other objects, and a sequence's `+` and `*` raise where they might decline.
    is_arithmetic = all(isinstance(each, Tensor) or _is_number(each) for each in (a, b))
    methods = [
        (method, first, second)
        for special, first, second in names
        if not (_is_number(first) or (_is_operand(tracer, first, special) and not is_arithmetic))
        if (method := attributes.on_class(tracer, type(first), special)) is not ABSENT
    ]
    if any(isinstance(each, Tensor) for each in (a, b)) and not any(
        isinstance(each[0], FunctionType) for each in methods
    ):
        raise CannotTrace(f"a tensor meets a {type(b if isinstance(a, Tensor) else a).__name__} in {name}")
    return tracer.result_of(polyfills.binary, methods, name, a, b)


def _unary(function: Callable[[Any], Any], tracer: Tracer, value: Any) -> Any:
    if _is_operand(tracer, value, f"__{function.__name__}__"):
        return tracer.apply_op(function.__name__, function, function, (value,), {})
    if _is_number(value):
        return tracer.natively(function, containers.plain(tracer, value) if function is operator.invert else value)
    return _special(tracer, f"__{function.__name__}__", value)


def truth(tracer: Tracer, value: Any = False) -> bool:
    if _is_number(value):
        return bool(value)
    if isinstance(value, Tensor):
        raise CannotTrace("the program branches on the value of a tensor")
    for name in "__bool__", "__len__":
        if (method := attributes.on_class(tracer, type(value), name)) is not ABSENT:
            if rules.base_of(value) and not isinstance(method, FunctionType):
                return tracer.heap.is_filled(value)
            return bool(tracer.result_of(method, value))
    return True


def _is(tracer: Tracer, a: Any, b: Any) -> bool:
    if any(isinstance(each, SymbolicNumber) for each in (a, b)) and all(
        isinstance(each, SymbolicNumber) or type(each) in (int, float) for each in (a, b)
    ):
        raise CannotTrace("numbers are compared with `is`")
    sources = [tracer.heap.source_of(each) for each in (a, b)]
    if a is not b and type(a) is type(b) and any(sources):
        is_made_here = any(
            source is None and not tracer.is_constant(each) for each, source in zip((a, b), sources, strict=True)
        )
        if isinstance(a, tuple) and all(sources):
            raise CannotTrace("tuples are compared with `is`")
        if not is_made_here:
            tracer.guards.require("{} is not {}", sources[0] or a, sources[1] or b)
    return a is b


def _subscript(function: Callable[..., Any], tracer: Tracer, value: Any, *rest: Any) -> Any:
    if _is_operand(tracer, value, f"__{function.__name__}__"):
        return tracer.apply_op(function.__name__, function, function, (value, *rest), {})
    if isinstance(value, type) and not _has(tracer, value, "__getitem__"):
        return tracer.heap.constant(tracer.natively(function, value, *containers.plain(tracer, rest))).value
    return _special(tracer, f"__{function.__name__}__", value, *rest)


def _contains(tracer: Tracer, container: Any, item: Any) -> Any:
    if not _has(tracer, container, "__contains__"):
        return tracer.result_of(polyfills.contains, container, item)
    return truth(tracer, tracer.finished(_special(tracer, "__contains__", container, item)))


def _len(tracer: Tracer, value: Any) -> Any:
    if _is_operand(tracer, value, "__len__") and value.ndim:
        return attributes.read(tracer, value, "shape")[0]
    return _special(tracer, "__len__", value)


def _iter(tracer: Tracer, value: Any) -> Any:
    if _is_operand(tracer, value, "__iter__"):
        return iter(tracer.apply_op("unbind", "unbind", Tensor.unbind, (value,), {}))  # type: ignore[attr-defined]
    if _has(tracer, value, "__next__") and not isinstance(tracer.classes.method(value, "__iter__"), FunctionType):
        return value
    if type(value) is Generator:
        return value
    if not _has(tracer, value, "__iter__") and _has(tracer, value, "__getitem__"):
        return tracer.result_of(polyfills.items_by_index, value)
    return _special(tracer, "__iter__", value)


def _reversed(tracer: Tracer, value: Any) -> Any:
    if type(value) in containers.KINDS or rules.is_atom(value):
        return tracer.natively(reversed, tracer.heap.opened(value))
    if _has(tracer, value, "__reversed__"):
        return _special(tracer, "__reversed__", value)
    return tracer.result_of(polyfills.items_reversed, value)


def _next(tracer: Tracer, iterator: Any, *default: Any) -> Any:
    method = tracer.classes.method(iterator, "__next__")
    if isinstance(method, FunctionType) and type(iterator) is not Generator:
        if default:
            return tracer.result_of(polyfills.next_or, iterator, *default)
        return _special(tracer, "__next__", iterator)
    if id(iterator) in tracer.heap.foreign:
        raise CannotTrace("a loop goes on that began before the graph did")
    return tracer.natively(next, iterator, *default)


def _converted(kind: Any, tracer: Tracer, *args: Any) -> Any:
    """`int`, `float`, `str` and their kin."""
    if len(args) == 1 and isinstance(args[0], SymbolicNumber) and kind in (int, float):
        return args[0] if isinstance(args[0], SymInt) == (kind is int) else args[0].through(kind, kind.__name__)
    special = f"__{kind.__name__}__"
    if args and not (
        _is_number(args[0]) or rules.is_named(args[0]) or isinstance(args[0], (Tensor, *containers.KINDS))
    ):
        if kind in (str, format) and tracer.classes.member(type(args[0]), special)[1] is object:
            return _converted(repr if kind is str else str, tracer, args[0])
        return _special(tracer, special, *args, *[""] * (kind is format and len(args) == 1))
    if kind in (str, repr, format) and args and isinstance(args[0], SymbolicNumber) and not tracer.is_whole:
        raise CannotTrace("a number that changes is turned into text")
    return tracer.natively(kind, *containers.plain(tracer, args))


HANDLERS: dict[Any, Callable[..., Any]] = {
    **{
        getattr(operator, f"__{name}__"): functools.partial(_binary, name, False) for name in (*_ARITHMETIC, *_MIRRORED)
    },
    **{getattr(operator, f"__i{name}__"): functools.partial(_binary, name, True) for name in _ARITHMETIC},
    **{op: functools.partial(_unary, op) for op in (operator.neg, operator.pos, operator.invert, operator.abs, abs)},
    **{each: functools.partial(_subscript, each) for each in (operator.getitem, operator.setitem, operator.delitem)},
    **{each: functools.partial(_converted, each) for each in (int, float, complex, str, repr, format, operator.index)},
    bool: truth, operator.truth: truth, operator.not_: lambda tracer, value: not truth(tracer, value),
    operator.is_: _is, operator.is_not: lambda tracer, a, b: not _is(tracer, a, b),
    operator.contains: _contains, len: _len, iter: _iter, reversed: _reversed, next: _next,
}  # fmt: skip
