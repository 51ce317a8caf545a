"""The dicts in which a module keeps its parameters, buffers and children.

Python reaches `__getattr__` only by way of a failed lookup, which costs as much as a small op. So a registry mirrors
its entries among its module's own attributes, where `self.weight` is found at once. The registry stays the truth: other
packages write to `_parameters` and `_modules` directly, and every such write updates the mirror. Programs read settings
from `vars(module)`, so that is a view without the mirrors.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

REGISTRIES = ("_parameters", "_buffers", "_modules")
_ABSENT = object()
_MutableMapping: Any = MutableMapping  # mypy allows no such base before `dict`


def drop_mirrors(attributes: dict[str, Any], entries: Mapping[str, Any]) -> None:
    for name, value in entries.items():
        if attributes.get(name, _ABSENT) is value:
            del attributes[name]


def without_mirrors(attributes: dict[str, Any]) -> dict[str, Any]:
    own = attributes.copy()
    for registry in REGISTRIES:
        drop_mirrors(own, own.get(registry) or {})
    return own


class Attributes(_MutableMapping, dict[str, Any]):
    """A live view. It is also a dict, with the items that it had at first, for compiled code that insists on one."""

    __slots__ = ("whole",)

    def __init__(self, whole: dict[str, Any]) -> None:
        self.whole = whole
        dict.update(self, self.copy())

    def copy(self) -> dict[str, Any]:
        return without_mirrors(self.whole)

    def __getitem__(self, name: str) -> Any:
        value = self.whole[name]
        for registry in REGISTRIES:
            if (self.whole.get(registry) or {}).get(name, _ABSENT) is value:
                raise KeyError(name)
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        if name in REGISTRIES:
            drop_mirrors(self.whole, self.whole.get(name) or {})
        self.whole[name] = value
        dict.__setitem__(self, name, value)

    def __delitem__(self, name: str) -> None:
        self[name] = self[name]  # raises for a mirror, and drops those of a registry
        del self.whole[name]
        dict.__delitem__(self, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __reversed__(self) -> Iterator[str]:
        return reversed(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def __repr__(self) -> str:
        return repr(self.copy())

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        self.update(other)
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class _WithDict:
    """Python gives a descriptor of the real `__dict__` only to a class that does not define that name."""


class Mirroring(_WithDict):
    _with_mirrors: Any = vars(_WithDict)["__dict__"]
    _hides_mirrors = True

    def __init_subclass__(cls, **options: Any) -> None:
        """A mixin that comes first among the bases brings the plain `__dict__` back."""
        super().__init_subclass__(**options)
        cls._hides_mirrors = next(each for each in cls.__mro__ if "__dict__" in vars(each)) is Mirroring

    @property
    def __dict__(self) -> dict[str, Any]:
        return Attributes(self._with_mirrors) if _has_mirrors(type(self)) else self._with_mirrors

    @__dict__.setter
    def __dict__(self, attributes: dict[str, Any]) -> None:
        is_view, former = isinstance(attributes, Attributes), self._with_mirrors
        former[""] = None  # compiled code watches that dict for changes
        del former[""]
        object.__setattr__(self, "_with_mirrors", attributes.whole if is_view else attributes)  # type: ignore[attr-defined]


def dict_name(cls: type) -> str:
    """The attribute that is the dict in which Python looks up an instance's others."""
    return "_with_mirrors" if issubclass(cls, Mirroring) else "__dict__"


def _has_mirrors(cls: Any) -> bool:
    """A subclass's own `__getattr__` must see every read."""
    return cls._hides_mirrors and cls.__getattr__ is cls._find_member


def _mirrored(change: Callable[..., Any]) -> Any:
    def method(self: Registry, /, *args: Any, **kwargs: Any) -> Any:
        if (module := self._module()) is not None:
            drop_mirrors(module._with_mirrors, self)
        try:
            return change(self, *args, **kwargs)
        finally:
            for name, value in self.items():
                self._mirror(name, _ABSENT, value)

    return method


class Registry(dict[str, Any]):
    __slots__ = ("_module",)

    def __init__(self, module: Mirroring, entries: Mapping[str, Any] | None = None) -> None:
        self._module = weakref.ref(module)  # a cycle would keep a dropped model's memory until the next collection
        if entries:
            self.update(entries)

    def belongs_to(self, module: object) -> bool:
        return self._module() is module

    def _mirror(self, name: str, old: Any, new: Any) -> None:
        """Ordinary attributes hide an entry of the same name."""
        module: Any = self._module()
        if module is None or (attributes := module._with_mirrors).get(name, old) is not old:
            return
        if _has_mirrors(type(module)) and not hasattr(type(module), name):
            attributes[name] = new
        elif name in attributes:  # from before its class was changed
            del attributes[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._mirror(name, self.get(name, _ABSENT), value)
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        value = super().pop(name)
        if (module := self._module()) is not None:
            drop_mirrors(module._with_mirrors, {name: value})

    clear = _mirrored(dict.clear)
    pop = _mirrored(dict.pop)
    popitem = _mirrored(dict.popitem)
    setdefault = _mirrored(dict.setdefault)
    update = _mirrored(dict.update)
    __ior__ = _mirrored(dict.__ior__)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles are plain dicts."""
        return dict, (), None, None, iter(self.items())
