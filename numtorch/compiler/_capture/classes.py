"""Looking a name up in a class and its bases, with guards on what each of them has and lacks."""

from __future__ import annotations

import ctypes
from typing import Any

from numtorch.compiler._capture import rules
from numtorch.compiler._capture.guards import Guards, Source
from numtorch.compiler._capture.helpers import ABSENT
from numtorch.core import Tensor

_WORDS_BEFORE_TAG = 45  # in CPython's `PyTypeObject`, from `tp_name` up to `tp_version_tag`


def _version_tag(kind: type) -> ctypes.c_uint:
    """CPython zeroes it when the class is changed, and later gives it a number that it has never had."""
    word = ctypes.sizeof(ctypes.c_void_p)
    return ctypes.c_uint.from_address(id(kind) + object.__basicsize__ + word * (1 + _WORDS_BEFORE_TAG))


def _tags_work() -> bool:
    base: Any = type("Base", (), {"value": 0})
    derived: Any = type("Derived", (base,), {})
    tag, seen = _version_tag(derived), set()
    for _ in range(3):
        base.value += 1
        seen.add(derived.value and tag.value)
    return len(seen - {0}) == 3


_TAGS_WORK = _tags_work()


class _Assumed:
    """What a trace assumes of a class. It is compared again only after the class or a base has changed."""

    def __init__(self, kind: type) -> None:
        self._kind, self._bases = kind, kind.__mro__
        self.members: dict[tuple[int, str], Any] = {}  # by the place of a base, and a name; ABSENT for what it lacks
        self.tag, self.checked_at = _version_tag(kind) if _TAGS_WORK else ctypes.c_uint(), -1

    def holds(self) -> bool:
        type.__getattribute__(self._kind, "__init__")  # a lookup gives it a tag
        tag, namespaces = self.tag.value, [*map(vars, self._bases)]
        if self._kind.__mro__ is not self._bases or any(
            namespaces[place].get(name, ABSENT) is not member for (place, name), member in self.members.items()
        ):
            return False
        self.checked_at = tag or -1
        return True


class Classes:
    def __init__(self, guards: Guards) -> None:
        self._guards = guards
        self._assumed: dict[int, _Assumed] = {}
        self._namespaces: dict[int, Source] = {}
        self._has_tensor_methods = False

    def _of(self, kind: type) -> _Assumed:
        """It has one guard, though what is assumed grows with the trace."""
        if id(kind) not in self._assumed:
            assumed = self._assumed[id(kind)] = _Assumed(kind)
            self._guards.require(
                "{0}.value == {1}.checked_at or {1}.holds()",
                self._guards.constant(assumed.tag, f"tag of {kind.__name__}"),
                self._guards.constant(assumed, f"assumed of {kind.__name__}"),
                meaning=f"{kind.__name__} has the same bases and methods",
            )
        return self._assumed[id(kind)]

    def require_tensor_methods(self) -> None:
        """All public ones, because ops call each other through them."""
        if not self._has_tensor_methods:
            self._has_tensor_methods = True
            public = ((name, each) for name, each in vars(Tensor).items() if name[:1] != "_" or name[:2] == "__")
            self._of(Tensor).members |= {(0, name): each for name, each in public if hasattr(type(each), "__get__")}

    def bases(self, kind: type) -> tuple[type, ...]:
        if not rules.is_immutable(kind):
            self._of(kind)
        return kind.__mro__

    def find(self, kind: type, name: str, after: type | None = None) -> tuple[Any, Any]:
        """What is under the name, before any binding, and in which class. The value itself gets no guard."""
        bases = self.bases(kind)
        for place in range(0 if after is None else bases.index(after) + 1, len(bases)):
            if name in vars(owner := bases[place]):
                return vars(owner)[name], owner
            if not rules.is_immutable(owner):
                self._of(kind).members[place, name] = ABSENT
        return ABSENT, None

    def source(self, owner: type, name: str) -> Source:
        if id(owner) not in self._namespaces:
            self._namespaces[id(owner)] = self._guards.constant(vars(owner), f"vars({owner.__name__})")
        return self._guards.fetch("{}[{}]", self._namespaces[id(owner)], name, path=f"{owner.__name__}.{name}")

    def member(self, kind: type, name: str, after: type | None = None) -> tuple[Any, Any]:
        """As `find`, and it must stay the same object."""
        found, owner = self.find(kind, name, after)
        if found is not ABSENT and not rules.is_immutable(owner):
            self._of(kind).members[kind.__mro__.index(owner), name] = found
        return found, owner

    def method(self, value: Any, name: str) -> Any:
        """A special method of its class, or ABSENT."""
        return self.member(type(value), name)[0]
