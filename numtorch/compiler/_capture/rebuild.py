"""The code that makes real what a trace has made, and repeats its side effects."""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import operator
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from numtorch.autograd.node import Node
from numtorch.compiler._capture import polyfills, rules
from numtorch.compiler._capture.containers import Identity
from numtorch.compiler._capture.errors import CannotTrace
from numtorch.compiler._capture.frames import Frame
from numtorch.compiler._capture.guards import Unread
from numtorch.compiler._capture.heap import Foreign
from numtorch.compiler._capture.machine import Generator, World
from numtorch.compiler._capture.standard_library import GETTERS
from numtorch.compiler._capture.tracer import Tracer
from numtorch.compiler._symbolic import SymbolicNumber
from numtorch.core import Tensor
from numtorch.nn.modules._registry import dict_name

_MADE_FROM: dict[type, tuple[str, ...]] = {
    slice: ("start", "stop", "step"),
    super: ("__thisclass__", "__self__"),
    types.MethodType: ("__func__", "__self__"),
}
# Pickling one of these would list its items, and miss what is later stored in its dict.
_DICT_ITERATORS: dict[type, tuple[Any, bool]] = {
    type(way(view({}))): (view, way is reversed)
    for view in (dict.keys, dict.values, dict.items)
    for way in (iter, reversed)
}
_ANNOTATIONS = "__annotate__" if hasattr(types.FunctionType, "__annotate__") else "__annotations__"  # lazy from 3.14 on
_FUNCTION_FIELDS = "__kwdefaults__", "__name__", "__qualname__", "__doc__", "__module__", _ANNOTATIONS


def _generator(function: Any, code: Any, variables: list[Any], stack: list[Any], place: int) -> Generator:
    return Generator(World(), Frame(function, code, variables, stack, place))


def _advanced(view: Any, is_reversed: bool, left: int) -> Iterator[Any]:
    """An iterator over a dict's view, with so many items to go."""
    iterator = reversed(view) if is_reversed else iter(view)
    collections.deque(itertools.islice(iterator, len(view) - left), 0)
    return iterator


class Rebuilder:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._guards = tracer, tracer.guards
        self.lines: list[str] = []
        self.outputs = tracer.guards.new_name("outputs")
        self._names: dict[int, tuple[str, Any]] = {}

    def _constant(self, value: Any) -> str:
        return self._guards.constant(value).name

    def listed(self, values: Iterable[Any]) -> str:
        return "".join(f"{self.expression(each)}, " for each in values)

    def _call(self, function: Any, *args: Any) -> str:
        return f"{self._constant(function)}({self.listed(args)})"

    def _define(self, value: Any, text: str) -> str:
        """Before its contents are filled in, so that they may refer to it."""
        name = self._guards.new_name(f"new {type(value).__name__}")
        self._names[id(value)] = name, value
        self.lines.append(f"{name} = {text}")
        return name

    def has_rebuilt(self, value: Any) -> bool:
        return id(value) in self._names

    def expression(self, value: Any) -> str:
        tracer, kind = self._tracer, type(value)
        if kind is Unread:
            return value.source.name
        if (source := tracer.heap.source_of(value)) is not None:
            return source.name
        if id(value) in self._names:
            return self._names[id(value)][0]
        if isinstance(value, SymbolicNumber):
            return f"({value.text})"
        if isinstance(value, Tensor):
            return f"{self.outputs}[{tracer.tensors.output(value)}]"
        if (
            rules.is_atom(value)
            or tracer.is_constant(value)
            or rules.is_op(value)
            or kind in (staticmethod, classmethod, property)
        ):
            return self._constant(value)
        if kind is Identity:
            return self._call(id, value.value)
        if kind is tuple:
            return self._define(value, f"({self.listed(value)})") if value else "()"
        if (call := self._as_call(value)) is not None:
            return self._define(value, call)
        return self._filled(value)

    def _as_call(self, value: Any) -> str | None:
        """For what is made in one step."""
        kind = type(value)
        if polyfills.STANDS_FOR.get(kind) is filter:
            return self._call(filter, value.function, value.items)
        if kind in polyfills.STANDS_FOR:
            return self._call(itertools.starmap, value.function, value.items)
        if names := _MADE_FROM.get(kind):
            return self._call(kind, *(getattr(value, name) for name in names))
        if kind is functools.partial:
            return f"{self._call(kind, value.func, *value.args)[:-1]}**{self.expression(value.keywords)})"
        if kind is weakref.ref and value() is not None:
            return self._call(kind, value())
        if kind in GETTERS:
            make, args = value.__reduce__()
            return f"{self.expression(make)}({self.listed(args)})"
        if kind is frozenset:
            return self._call(kind, [*value])
        if kind is Generator:
            if (frame := value.frame) is None:
                return "iter(())"
            if value.handling is None:
                return self._call(_generator, frame.function, frame.code, frame.variables, frame.stack, frame.place)
        if kind in _DICT_ITERATORS and (owners := [each for each in gc.get_referents(value) if isinstance(each, dict)]):
            view, is_reversed = _DICT_ITERATORS[kind]
            viewed = self._call(view, owners[0])
            return f"{self._constant(_advanced)}({viewed}, {is_reversed}, {operator.length_hint(value)})"
        if id(value) in self._tracer.recipes:
            return self._call(*self._tracer.recipes[id(value)][1:])
        return None

    def _filled(self, value: Any) -> str:
        kind = type(value)
        if kind is types.CellType:
            name = self._define(value, self._call(kind))
            if _is_set(value):
                self.lines.append(f"{name}.cell_contents = {self.expression(value.cell_contents)}")
            return name
        # One over a deque would take the deque's replay for a change.
        if (
            hasattr(kind, "__next__")
            and kind.__module__ in ("builtins", "collections")
            and "deque" not in kind.__name__
        ):
            make, args, *state = value.__reduce__()
            name = self._define(value, self._call(make, *args))
            self.lines.extend([f"{name}.__setstate__({self.expression(each)})" for each in state if each is not None])
            return name
        name = self._empty(value)
        if base := rules.base_of(value):
            self._fill(name, base, value, kind is base)
        for field, descriptor in ((n, each) for owner in kind.__mro__ for n, each in vars(owner).items()):
            if (
                type(descriptor) is types.MemberDescriptorType
                and "__slots__" in vars(descriptor.__objclass__)
                and hasattr(value, field)
            ):
                self.lines.append(self._call(descriptor.__set__, value, descriptor.__get__(value)))
        if kind.__dictoffset__ and (attributes := object.__getattribute__(value, dict_name(kind))):
            self._names[id(attributes)] = f"{name}.{dict_name(kind)}", attributes
            self._fill(f"{name}.{dict_name(kind)}", dict, attributes, True)
        return name

    def _empty(self, value: Any) -> str:
        kind = type(value)
        if kind is types.FunctionType:
            # Its cells first, and empty: one of them may hold the function itself.
            cells = [
                each
                for each in value.__closure__ or ()
                if not self.has_rebuilt(each) and not self._tracer.heap.source_of(each)
            ]
            names = [self._define(each, self._call(types.CellType)) for each in cells]
            namespace = self._tracer.heap.globals_of(value).value
            call = self._call(kind, value.__code__, namespace, None, value.__defaults__, value.__closure__)
            name = self._define(value, call)
            self.lines += [
                f"{own}.cell_contents = {self.expression(cell.cell_contents)}"
                for own, cell in zip(names, cells, strict=True)
                if _is_set(cell)
            ]
            self.lines += [f"{name}.{field} = {self.expression(getattr(value, field))}" for field in _FUNCTION_FIELDS]
            return name
        if kind in (list, dict):
            return self._define(value, "[]" if kind is list else "{}")
        if isinstance(value, tuple):
            maker = [kind] if hasattr(kind, "n_fields") else [tuple.__new__, kind]
            return self._define(value, self._call(*maker, (*value,)))
        if isinstance(value, BaseException):
            name = self._define(value, self._call(rules.class_attribute(kind, "__new__")[0], kind, *value.args))
            self.lines.append(f"{name}.args, {name}.__cause__ = {self.listed((value.args, value.__cause__))}")
            return name
        base = rules.base_of(value) or (types.SimpleNamespace if kind is types.SimpleNamespace else object)
        if (base is object and any(map(rules.is_immutable, kind.__mro__[:-1]))) or isinstance(value, Generator | Node):
            raise CannotTrace(f"a {kind.__name__} that was made in the graph outlives it", is_final=True)
        name = self._define(value, self._call(base.__new__, kind))
        if base is collections.defaultdict:
            self.lines.append(f"{name}.default_factory = {self.expression(value.default_factory)}")
        if base is collections.deque:
            self.lines.append(self._call(base.__init__, value, (), value.maxlen))
        return name

    def _fill(self, name: str, base: Any, contents: Any, is_exact: bool) -> None:
        owner = self._constant(base)
        if not issubclass(base, dict):
            items = self.listed(base.__iter__(contents))
            self.lines += [f"{owner}.{'update' if base is set else 'extend'}({name}, ({items}))"] * bool(items)
            return
        for key, item in base.items(contents):
            self._store(name, base, key, item, is_exact)

    def _store(self, name: str, base: Any, key: Any, item: Any, is_exact: bool) -> None:
        key, item = self.expression(key), self.expression(item)
        self.lines.append(
            f"{name}[{key}] = {item}" if is_exact else f"{self._constant(base)}.__setitem__({name}, {key}, {item})"
        )

    def replay(self, known: Foreign) -> None:
        name, base = known.source.name, rules.base_of(known.value)
        is_exact = type(known.value) is base
        if known.shadow is not None:
            if not _has_kept_its_keys(known, base):  # else a loop over it that is under way goes on undisturbed
                self.lines.append(f"{self._constant(base)}.clear({name})")
            self._fill(name, base, known.shadow, is_exact)
        elif base is list:
            self._fill(name, base, known.appended, is_exact)
        elif base is not None:
            for key in known.written:
                self._store(name, base, key, known.entries[key], is_exact)
        else:
            self.lines += [
                self._call(object.__setattr__, known.value, key[1], known.entries[key]) for key in known.written
            ]


def _has_kept_its_keys(known: Foreign, base: Any) -> bool:
    if not issubclass(base, dict):
        return False
    before = [*base.__iter__(known.value)]
    return len(before) <= len(known.shadow) and all(map(operator.is_, before, known.shadow))


def _is_set(cell: Any) -> bool:
    try:
        return cell.cell_contents is cell.cell_contents
    except ValueError:
        return False
