"""The objects that a trace did not make. It never changes them: it notes what it reads, and keeps its writes aside.

All else in a trace is its own, and is made and changed as in Python. A foreign container is read an item at a time
where that is possible. For anything more it is *opened*: copied to a shadow, which then stands for it.
"""

from __future__ import annotations

import collections
import dataclasses
import numbers
import operator
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, Literal

from numtorch.compiler._capture import rules
from numtorch.compiler._capture.errors import CannotTrace
from numtorch.compiler._capture.guards import Guards, Source
from numtorch.compiler._capture.helpers import ABSENT
from numtorch.compiler._symbolic import SymbolicNumber
from numtorch.core import Tensor
from numtorch.nn.modules._registry import dict_name
from numtorch.nn.modules.module import Module

LARGEST_CONTAINER = 10_000  # items, each of which would need a guard
_ADDRESSES = range(1 << 32, 1 << 57, 8)  # where Python puts the objects that a program makes


@dataclasses.dataclass(eq=False)
class Foreign:
    value: Any
    source: Source
    entries: dict[Any, Any] = dataclasses.field(default_factory=dict)  # items and slots that were read or written
    written: dict[Any, None] = dataclasses.field(default_factory=dict)
    appended: list[Any] = dataclasses.field(default_factory=list)
    shadow: Any = None
    when_opened: list[Any] = dataclasses.field(default_factory=list)

    @property
    def has_changed(self) -> bool:
        if self.shadow is None:
            return bool(self.written or self.appended)
        now = _contents(self.shadow)
        return len(now) != len(self.when_opened) or any(map(operator.is_not, now, self.when_opened))


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _is_unsure_of_equality(value: Any) -> bool:
    """The two zeros are equal, and NaN is not equal to itself."""
    if not (rules.is_atom(value) and isinstance(value, numbers.Complex)) or isinstance(value, numbers.Integral):
        return type(value) is range
    return not value or value != value or not isinstance(value, numbers.Real)


def _may_hold_an_id(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return any(map(_may_hold_an_id, value))
    return type(value) is int and value in _ADDRESSES


class Heap:
    def __init__(
        self, guards: Guards, admit_tensor: Callable[[Tensor, Source], Any], admit_number: Callable[[Any, Source], Any]
    ) -> None:
        self.guards, self._admit_tensor, self._admit_number = guards, admit_tensor, admit_number
        self.foreign: dict[int, Foreign] = {}
        self.origins: dict[int, tuple[Any, Source]] = {}  # for what stands for a foreign object, or is one
        self.stale: set[int] = set()  # the containers that a closing call reads or changes: see `training`
        self.is_all_stale = False  # one runs the program's own code, which may change any data
        self.buffers: set[int] = set()  # the ids of those of the modules that have been met
        self._admitted: dict[str, Any] = {}
        self._first_seen: dict[int, tuple[Any, Any, Source]] = {}
        self._compared: dict[str, Source] = {}
        self._kinds_of_id: set[str] = set()

    def note_id(self, kind: Literal["traced", "given"]) -> None:
        """A traced `id` is no number, so it would never equal one that was taken before the trace."""
        if self._kinds_of_id - {kind}:
            raise CannotTrace("id() is used beside a number from outside the graph that may be an id")
        self._kinds_of_id.add(kind)

    def source_of(self, value: Any) -> Source | None:
        return self.origins[id(value)][1] if id(value) in self.origins else None

    def admit(self, value: Any, source: Source) -> Any:
        """What stands for a value in the trace, once guards say that it is one like this."""
        if source.name not in self._admitted:
            self._admitted[source.name] = self._admit(value, source)
        return self._admitted[source.name]

    def constant(self, value: Any, like: str = "") -> Foreign:
        """For an object that is reached by no path: a function's globals, a class, what a guard holds by identity."""
        source = self.guards.constant(value, like)
        if id(value) not in self.foreign:
            self._note(value, value, source)
        elif (known := self.foreign[id(value)].source) != source:
            self.guards.require("{} is {}", known, source)
        return self.foreign[id(value)]

    def _note(self, value: Any, traced: Any, source: Source) -> Any:
        self._first_seen[id(value)], self.origins[id(traced)] = (value, traced, source), (traced, source)
        if traced is value:
            self.foreign[id(value)] = Foreign(value, source)
            if isinstance(value, dict | Module):
                (self.guards.dicts if isinstance(value, dict) else self.guards.modules).add(source.name)
        return traced

    def _admit(self, value: Any, source: Source) -> Any:
        guards, kind = self.guards, type(value)
        if kind in (int, frozenset) and _may_hold_an_id(value):
            self.note_id("given")
        if kind in (int, float) and (symbol := self._admit_number(value, source)) is not None:
            return symbol
        is_opaque_function = kind is FunctionType and not rules.is_interpreted(value)
        if kind in rules.SINGLETONS or rules.is_named(value) or is_opaque_function or rules.is_op(value):
            guards.require("{} is {}", source, value)
        elif _is_unsure_of_equality(value):
            guards.require("type({0}) is {1} and repr({0}) == {2}", source, kind, repr(value))
        elif kind is frozenset and all(map(rules.is_constant_key, value)):
            guards.require("{0} is {1} or {2}({0}, {1})", source, value, rules.are_identical)
        elif rules.is_atom(value) or (
            kind is BuiltinFunctionType and isinstance(value.__self__, ModuleType | type | None)
        ):
            guards.require("type({0}) is {1} and {0} == {2}", source, kind, value)
        elif issubclass(kind, tuple) or kind in (MethodType, slice):
            return self._admit_parts(value, source)
        elif id(value) in self._first_seen:
            _, traced, first = self._first_seen[id(value)]
            guards.require("{} is {}", source, first)
            return traced
        elif issubclass(kind, Tensor):
            return self._note(value, self._admit_tensor(value, source), source)
        elif kind is FunctionType:
            self.require_code(value, source)
            guards.require("{}.__globals__ is {}", source, self.globals_of(value).source)
            guards.require("type({}) is {}", source, kind)  # a method has both attributes too
            return self._note(value, value, source)
        else:
            guards.require("type({}) is {}", source, kind)
            if issubclass(kind, Module):
                self.buffers.update(map(id, getattr(value, "_buffers", {}).values()))
            return self._note(value, value, source)
        return value

    def require_code(self, function: FunctionType, source: Source) -> None:
        code = self.guards.constant(function.__code__, f"code of {function.__name__}")
        self.guards.require("{}.__code__ is {}", source, code)

    def _admit_parts(self, value: Any, source: Source) -> Any:
        guards, kind = self.guards, type(value)
        guards.require("type({}) is {}", source, kind)
        if kind in (MethodType, slice):
            names = ("__func__", "__self__") if kind is MethodType else ("start", "stop", "step")
            made = kind(*(self.admit(getattr(value, name), guards.attribute(source, name)) for name in names))
        elif not value:
            guards.require("not {}", source)
            return value
        else:
            items = self._admit_items(value, source)
            made = kind(items) if hasattr(kind, "n_fields") else tuple.__new__(kind, items)
        self.origins[id(made)] = made, source
        return made

    def _admit_items(self, sequence: Any, source: Source) -> list[Any]:
        self._check_size(sequence)
        self.guards.require("len({}) == {}", source, len(sequence))
        return [self.admit(item, self.guards.fetch("{}[{}]", source, place)) for place, item in enumerate(sequence)]

    def _check_size(self, container: Any) -> None:
        if len(container) > LARGEST_CONTAINER:
            raise CannotTrace(f"all of a {type(container).__name__} of more than {LARGEST_CONTAINER} items is read")

    def globals_of(self, function: FunctionType) -> Foreign:
        return self.constant(function.__globals__, f"vars({function.__globals__.get('__name__', 'module')})")

    def attributes_of(self, value: Any, real: Any = None) -> Any:
        """An object's `__dict__`. For a fake tensor, `real` is the tensor."""
        name = dict_name(type(value))
        source, attributes = self.source_of(value), getattr(value if real is None else real, name)
        if source is None or id(attributes) in self.foreign:
            return attributes if source is None else self.admit(attributes, self.guards.attribute(source, name))
        own = self.guards.fetch("{}." + name, source, path=f"vars({source.path})", like=f"vars of {source.name}")
        return self._admitted.setdefault(own.name, self._note(attributes, attributes, own))

    def _check_current(self, container: Any, is_read_whole: bool = True) -> None:
        if id(self.unopened(container)) in self.stale or (
            self.is_all_stale and is_read_whole and id(container) in self.foreign
        ):
            raise CannotTrace("state is used after the step of an optimizer or a scheduler that may have changed it")

    def _checked_item(self, value: Any) -> Any:
        if self.is_all_stale and isinstance(value, Tensor | SymbolicNumber | numbers.Number | str | tuple | None):
            raise CannotTrace("data is read after a scheduler has run the program's own code")
        return value

    def _unopened(self, container: Any, is_read_whole: bool = True) -> Foreign | None:
        self._check_current(container, is_read_whole)
        known = self.foreign.get(id(container))
        return known if known and known.shadow is None else None

    def entry(self, mapping: Any, key: Any) -> Any:
        """A dict's item, or ABSENT."""
        if id(mapping) in self.stale and key in ("step", "zero_grad") and key not in mapping:  # a method is looked for
            self.guards.require("{} not in {}", key, self.foreign[id(mapping)].source)
            return ABSENT
        if not (known := self._unopened(mapping, False)) or not rules.is_constant_key(key):
            return dict.get(self.opened(mapping), key, ABSENT)
        if key not in known.entries:
            value, source = dict.get(mapping, key, ABSENT), known.source
            if value is ABSENT:
                self.guards.require(
                    "{} not in {}" if type(mapping) is dict else "not dict.__contains__({1}, {0})", key, source
                )
            else:
                is_attribute = source.path.startswith("vars(") and source.path.endswith(")")
                path = f"{source.path[5:-1]}.{key}" if is_attribute else f"{source.path}[{key!r}]"
                if type(mapping) is dict:
                    fetched = self.guards.fetch("{}[{}]", source, key, path=path)
                else:
                    fetched = self.guards.fetch("dict.get({}, {}, {})", source, key, ABSENT, path=path)
                value = self.admit(value, fetched)
            known.entries[key] = value
        return self._checked_item(known.entries[key])

    def set_entry(self, mapping: Any, key: Any, value: Any) -> None:
        if (known := self._unopened(mapping, False)) and rules.is_constant_key(key):
            known.entries[key], known.written[key] = value, None
        else:
            rules.base_of(opened := self.opened(mapping)).__setitem__(opened, key, value)

    def slot(self, owner: Any, name: str) -> Any:
        """An attribute that a foreign object keeps outside any dict. Raises what reading it raises."""
        known = self.foreign[id(owner)]
        if ("slot", name) not in known.entries:
            try:
                value = object.__getattribute__(owner, name) if not rules.is_named(owner) else getattr(owner, name)
            except (AttributeError, ValueError):
                raise CannotTrace(f"'{name}' is read before it is set") from None
            known.entries["slot", name] = self.admit(value, self.guards.attribute(known.source, name))
        return self._checked_item(known.entries["slot", name])

    def set_slot(self, owner: Any, name: str, value: Any) -> None:
        known = self.foreign[id(owner)]
        if rules.base_of(owner):
            raise CannotTrace(f"the slot '{name}' of a container is set")
        known.entries["slot", name], known.written["slot", name] = value, None

    def append(self, sequence: Any, item: Any) -> None:
        known = self._unopened(sequence, False)
        list.append(known.appended if known else self.opened(sequence), item)

    def is_filled(self, container: Any) -> bool:
        if not (known := self._unopened(container)) or type(container) not in rules.MUTABLE_CONTAINERS:
            return self.length(container) > 0
        if not known.has_changed:
            self.guards.require("{}" if container else "not {}", known.source)
        return known.has_changed or bool(container)

    def length(self, container: Any) -> int:
        base = rules.base_of(container)
        if not (known := self._unopened(container)) or known.written:
            return base.__len__(self.opened(container))
        measure = len if type(container) is base else base.__len__
        source = self.guards.fetch("{}({})", measure, known.source, like="length")
        return self.admit(base.__len__(container), source) + len(known.appended)

    def item(self, sequence: Any, index: Any) -> Any:
        """A list's item, or ABSENT where the list must be opened for it."""
        known = self._unopened(sequence)
        if (
            not known
            or known.appended
            or type(sequence) is not list
            or type(index) is not int
            or not -len(sequence) <= index < len(sequence)
        ):
            return ABSENT
        return self.admit(sequence[index], self.guards.fetch("{}[{}]", known.source, index))

    def opened(self, container: Any) -> Any:
        """What Python's own methods may be given in its place."""
        self._check_current(container)
        if (known := self.foreign.get(id(container))) is None:
            return container
        if known.shadow is None:
            known.shadow = self._copy(known)
            self.origins[id(known.shadow)] = known.shadow, known.source
            self.foreign[id(known.shadow)] = known
        return known.shadow

    def _copy(self, known: Foreign) -> Any:
        real, source, base = known.value, known.source, rules.base_of(known.value)
        if base is None:
            raise CannotTrace(f"the contents of a {type(real).__name__} are read")
        listed = [*base.__iter__(real)]
        self._check_size(listed)
        if base is collections.deque:
            if type(real) is not base:
                raise CannotTrace(f"the contents of a {type(real).__name__} are read")
            self.guards.require("{}.maxlen == {}", source, real.maxlen)
            known.when_opened = self._admit_items(listed, source)
            return base(known.when_opened, real.maxlen)
        if type(real) is not base and base is not dict:
            source = self.guards.fetch("list({}({}))", base.__iter__, source, path=source.path)
        if base is list:
            known.when_opened = self._admit_items(listed, source)
            return [*known.when_opened, *known.appended]
        if not all(map(rules.is_constant_key, listed)):
            raise CannotTrace(f"a {type(real).__name__} whose keys are objects is read")
        if any(map(_may_hold_an_id, listed)):
            self.note_id("given")
        self._require_keys(source, listed, base is dict and type(real) is not dict)
        if base is set:
            members = next((each for each in (set(listed), set.copy(real)) if _contents(each) == listed), None)
            if members is None:
                raise CannotTrace("a set is read whose order no copy of it has")
            known.when_opened = listed
            return members
        shadow = (
            collections.defaultdict(self.slot(real, "default_factory")) if base is collections.defaultdict else base()
        )
        shadow.update({key: self.entry(real, key) for key in [*listed, *known.written]})
        known.when_opened = [] if known.written else _contents(shadow)
        return shadow

    def _require_keys(self, source: Source, keys: list[Any], is_of_subclass: bool) -> None:
        listed, kinds = "dict.keys({0})" if is_of_subclass else "{0}", [*map(type, keys)]
        if not keys:
            self.guards.require(f"not {listed}", source)
        elif set(kinds) <= {str, int}:
            self.guards.require(f"[*map(type, {listed})] == {{2}} and [*{listed}] == {{1}}", source, keys, kinds)
        else:
            self.guards.require(f"{{2}}([*{listed}], {{1}})", source, keys, rules.are_identical)

    def unopened(self, value: Any) -> Any:
        """The container for its shadow, and anything else as it is."""
        return self.foreign[id(value)].value if id(value) in self.foreign else value

    def compared(self, value: Any) -> None:
        """Its identity matters: it is a key, or its `id` is."""
        if (source := self.source_of(value)) is not None:
            self._compared[source.name] = source

    def has_written_to(self, value: Any) -> bool:
        parts = (self.foreign.get(id(each)) for each in (value, getattr(value, "__dict__", None)))
        return any(known is not None and known.has_changed for known in parts)

    def changed(self) -> list[Foreign]:
        return [known for known in dict.fromkeys(self.foreign.values()) if known.has_changed]

    def require_distinct(self) -> None:
        """Two paths must not come to lead to one object, if the trace could tell."""
        kinds = {type(known.value) for known in self.changed()}
        alike = {known.source.name: known.source for known in self.foreign.values() if type(known.value) in kinds}
        for sources in self._compared, alike:
            if len(sources) > 1:
                listed = ", ".join(["id({})"] * len(sources))
                self.guards.require("len({{" + listed + "}}) == {}", *sources.values(), len(sources))

    def snapshot(self, some: list[Foreign] | None = None) -> list[Any]:
        """Equal to an earlier one only if nothing was written in between."""
        parts = (
            (known.value, *map(known.entries.get, known.written), *known.appended, *_contents(known.shadow or ()))
            for known in (self.changed() if some is None else some)
        )
        return [tuple(map(id, each)) for each in parts]
