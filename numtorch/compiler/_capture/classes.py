"""Looking a name up in a class and its bases, with guards on what each of them has and lacks."""

from __future__ import annotations

import ctypes
from typing import Any

from numtorch.compiler._capture import rules
from numtorch.compiler._capture.guards import Guards, Source
from numtorch.compiler._capture.helpers import ABSENT
from numtorch.core.tensor import Tensor

_WORDS_BEFORE_TAG = 45  # in CPython's `PyTypeObject`, from `tp_name` up to `tp_version_tag`


def _version_tag(kind: type) -> ctypes.c_uint:
    """CPython zeroes it when the class is changed, and later gives it a number that it has never had."""
    word = ctypes.sizeof(ctypes.c_void_p)
    return ctypes.c_uint.from_address(id(kind) + object.__basicsize__ + word * (1 + _WORDS_BEFORE_TAG))


def _tags_work() -> bool:
    probe: Any = type("Probe", (), {"value": 0})
    tag, seen = _version_tag(probe), set()
    for _ in range(3):
        probe.value += 1
        seen.add(probe.value and tag.value)
    return len(seen - {0}) == 3


_TAG = _version_tag(Tensor) if _tags_work() else ctypes.c_uint()


class TensorMethods:
    """All of them, because ops call each other through them. They are compared only after the class has changed."""

    def __init__(self) -> None:
        public = ((name, each) for name, each in vars(Tensor).items() if name[:1] != "_" or name[:2] == "__")
        self._members = {name: each for name, each in public if hasattr(type(each), "__get__")}
        self._tag = -1

    def are_unchanged(self) -> bool:
        if (tag := _TAG.value) != self._tag:
            now = vars(Tensor)
            if any(now.get(name) is not each for name, each in self._members.items()):
                return False
            self._tag = tag or -1
        return True

    def __contains__(self, name: str) -> bool:
        return name in self._members


_latest = [TensorMethods()]  # shared by traces


class Classes:
    def __init__(self, guards: Guards) -> None:
        self._guards = guards
        self._lacking: dict[int, list[str]] = {}  # a class's one guard reads its list, which grows with the trace
        self._namespaces: dict[int, Source] = {}
        if not _latest[0].are_unchanged():
            _latest[0] = TensorMethods()
        self._of_tensor = _latest[0]
        self._check = self._of_tensor.are_unchanged

    def require_tensor_methods(self) -> None:
        self._guards.require("{}()", self._check, meaning="Tensor has the same methods")

    def bases(self, kind: type) -> tuple[type, ...]:
        if not (rules.is_immutable(kind) or kind is Tensor):
            self._guards.require("{}.__mro__ is {}", kind, kind.__mro__, meaning=f"{kind.__name__} has the same bases")
        return kind.__mro__

    def _require_lacking(self, kind: type, name: str) -> None:
        if id(kind) not in self._lacking:
            names = self._lacking[id(kind)] = []
            meaning = f"{kind.__name__} has gained no attribute that was looked for"
            self._guards.require("{}({})", vars(kind).keys().isdisjoint, names, meaning=meaning)
        if name not in self._lacking[id(kind)]:
            self._lacking[id(kind)].append(name)

    def find(self, kind: type, name: str, after: type | None = None) -> tuple[Any, Any]:
        """What is under the name, before any binding, and in which class. The value itself gets no guard."""
        bases = self.bases(kind)
        for owner in bases[0 if after is None else bases.index(after) + 1 :]:
            if name in vars(owner):
                return vars(owner)[name], owner
            if not rules.is_immutable(owner):
                self._require_lacking(owner, name)
        return ABSENT, None

    def source(self, owner: type, name: str) -> Source:
        if id(owner) not in self._namespaces:
            self._namespaces[id(owner)] = self._guards.constant(vars(owner), f"vars({owner.__name__})")
        return self._guards.fetch("{}[{}]", self._namespaces[id(owner)], name, path=f"{owner.__name__}.{name}")

    def member(self, kind: type, name: str, after: type | None = None) -> tuple[Any, Any]:
        """As `find`, and it must stay the same object."""
        found, owner = self.find(kind, name, after)
        if owner is Tensor and name in self._of_tensor:
            self.require_tensor_methods()
        elif found is not ABSENT and not rules.is_immutable(owner):
            self._guards.require("{} is {}", self.source(owner, name), found)
        return found, owner

    def method(self, value: Any, name: str) -> Any:
        """A special method of its class, or ABSENT."""
        return self.member(type(value), name)[0]
