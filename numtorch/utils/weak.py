"""Weak references that go by identity. The standard ones compare with `==`, which for tensors is elementwise."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, Self

from numtorch.core import Tensor

__all__ = ["TensorWeakRef", "WeakIdKeyDictionary", "WeakIdRef", "WeakTensorKeyDictionary"]


class WeakIdRef(weakref.ref[Any]):
    __slots__ = ("_id",)

    def __init__(self, key: Any, callback: Any = None) -> None:
        self._id = id(key)

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, weakref.ref) and self() is other() is not None)

    def __ne__(self, other: object) -> bool:
        return not self == other


class WeakIdKeyDictionary(MutableMapping[Any, Any]):
    """An entry lasts as long as its key does."""

    def __init__(self, dict: Any = None, ref_type: Any = WeakIdRef) -> None:
        self.data: Any = {}
        self.ref_type, own = ref_type, weakref.ref(self)
        self._remove = lambda reference: (alive := own()) is not None and alive.data.pop(reference, None)
        self.update(dict or ())

    def __getitem__(self, key: Any) -> Any:
        return self.data[self.ref_type(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.data[self.ref_type(key, self._remove)] = value

    def __delitem__(self, key: Any) -> None:
        del self.data[self.ref_type(key)]

    def __contains__(self, key: object) -> bool:
        return type(key).__weakrefoffset__ != 0 and self.ref_type(key) in self.data

    def __iter__(self) -> Iterator[Any]:
        return (key for reference in self.keyrefs() if (key := reference()) is not None)

    def __len__(self) -> int:
        return len(self.data)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        return {id(key): value for key, value in self.items()} == {id(key): value for key, value in other.items()}

    def keyrefs(self) -> list[Any]:
        return list(self.data)

    def popitem(self) -> tuple[Any, Any]:
        reference, value = self.data.popitem()
        return reference(), value

    def copy(self) -> Self:
        return type(self)(self.items(), self.ref_type)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)([(key, copy.deepcopy(value, memo)) for key, value in self.items()], self.ref_type)

    def __ior__(self, other: Any) -> Self:
        self.update(other)
        return self

    def __or__(self, other: Any) -> Self:
        return self.copy().__ior__(other) if isinstance(other, Mapping) else NotImplemented

    def __ror__(self, other: Any) -> Self:
        return type(self)(other, self.ref_type).__ior__(self) if isinstance(other, Mapping) else NotImplemented


WeakTensorKeyDictionary = WeakIdKeyDictionary


class TensorWeakRef:
    """A call gives the tensor, or None once it is gone."""

    def __init__(self, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor):
            raise AssertionError(f"expected a Tensor, got {type(tensor).__name__}")
        self.ref = weakref.ref(tensor)

    def __call__(self) -> Tensor | None:
        return self.ref()
