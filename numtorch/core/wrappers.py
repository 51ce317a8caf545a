"""Tensors that have a spec but no memory: sparse ones, wrapper subclasses, and those of function transforms.

Each kind has a dispatch key, whose fallback turns an op into ops on what the wrapper holds. Code that asks for a
wrapper's address gets an error, so a missing rule never reads the wrong elements.
"""

from __future__ import annotations

from typing import Any, NoReturn

from numtorch.core.device import Device
from numtorch.core.overrides import disabled_torch_function
from numtorch.core.spec import Spec
from numtorch.core.storage import Storage
from numtorch.core.tensor import Tensor


def refuse_address(kind: str) -> NoReturn:
    raise RuntimeError(f"this needs the memory of a tensor, and {kind} has none of its own")


class OpaqueStorage(Storage):
    """It counts the writes to a wrapper and to its views. `_owner` says what kind of tensor that is."""

    __slots__ = ()

    def __init__(self, kind: str, nbytes: int, device: Device) -> None:
        self._owner, self._nbytes, self._version, self.device = kind, nbytes, 0, device

    @property
    def _address(self) -> int:  # type: ignore[override]
        refuse_address(self._owner)

    def data_ptr(self) -> int:
        return 0


class ValueStorage(OpaqueStorage):
    """The version is that of the memory beneath the wrapper. Two are equal if that memory is the same."""

    __slots__ = ("_beneath",)

    def __init__(self, kind: str, beneath: Storage) -> None:
        self._owner, self._beneath, self.device = kind, beneath, beneath.device

    _version = property(lambda self: self._beneath._version, lambda self, n: setattr(self._beneath, "_version", n))
    _nbytes = property(lambda self: self._beneath._nbytes)
    __hash__ = None  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return self._beneath is getattr(other, "_beneath", other)


def new_wrapper(cls: type[Tensor], spec: Spec, storage: OpaqueStorage, offset: int = 0) -> Any:
    """An instance of any class, with no history. Its `_cached_ptr` stays unset."""
    tensor = object.__new__(cls)
    tensor._spec, tensor._keys, tensor._storage, tensor._offset = spec, spec.keys, storage, offset
    tensor._edge = tensor._grad = tensor._base = None
    return tensor


def is_wrapper(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and isinstance(tensor._storage, OpaqueStorage)


class Wrapper(Tensor):
    """The base of numtorch's own."""

    __slots__ = ()
    __torch_function__ = disabled_torch_function
    _kind: str  # for errors

    @property
    def _cached_ptr(self) -> int:  # type: ignore[override]
        refuse_address(self._kind)

    _ptr = _cached_ptr
