"""The dicts in which a module keeps its parameters, buffers and children.

Python reaches `__getattr__` only by way of a failed lookup, which costs as much as a small op. So a registry mirrors
its entries in its module's `__dict__`, where `self.weight` is found at once. The registry stays the truth: other
packages write to `_parameters` and `_modules` directly, and every such write updates the mirror.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any

REGISTRIES = ("_parameters", "_buffers", "_modules")
_ABSENT = object()


def drop_mirrors(attributes: dict[str, Any], entries: Mapping[str, Any]) -> None:
    for name, value in entries.items():
        if attributes.get(name, _ABSENT) is value:
            del attributes[name]


def _mirrored(change: Callable[..., Any]) -> Any:
    def method(self: Registry, /, *args: Any, **kwargs: Any) -> Any:
        if (module := self._module()) is not None:
            drop_mirrors(vars(module), self)
        try:
            return change(self, *args, **kwargs)
        finally:
            for name, value in self.items():
                self._mirror(name, _ABSENT, value)

    return method


class Registry(dict[str, Any]):
    __slots__ = ("_module",)

    def __init__(self, module: object, entries: Mapping[str, Any] | None = None) -> None:
        self._module = weakref.ref(module)  # a cycle would keep a dropped model's memory until the next collection
        if entries:
            self.update(entries)

    def belongs_to(self, module: object) -> bool:
        return self._module() is module

    def _mirror(self, name: str, old: Any, new: Any) -> None:
        """Ordinary attributes hide an entry of the same name. A subclass's own `__getattr__` must see every read."""
        module: Any = self._module()
        if module is None or type(module).__getattr__ is not type(module)._find_member:
            return
        if not hasattr(type(module), name) and vars(module).get(name, old) is old:
            vars(module)[name] = new

    def __setitem__(self, name: str, value: Any) -> None:
        self._mirror(name, self.get(name, _ABSENT), value)
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        value = super().pop(name)
        if (module := self._module()) is not None:
            drop_mirrors(vars(module), {name: value})

    clear = _mirrored(dict.clear)
    pop = _mirrored(dict.pop)
    popitem = _mirrored(dict.popitem)
    setdefault = _mirrored(dict.setdefault)
    update = _mirrored(dict.update)
    __ior__ = _mirrored(dict.__ior__)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles are plain dicts."""
        return dict, (), None, None, iter(self.items())
