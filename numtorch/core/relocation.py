"""Giving a storage other memory, so that every tensor over it follows.

Ops read `Tensor._ptr`. That is a plain slot, and a storage has no list of its tensors: anything else would slow every
op. So while there is a storage that has moved from under tensors that could not be reached, `_ptr` is a property, which
adds the tensor's offset to the storage's address. It is a slot again when the last such storage has gone.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any

from numtorch.core.device import CPU
from numtorch.core.storage import Storage, StorageAlias
from numtorch.core.tensor import Tensor

_moved: set[weakref.ref[Storage]] = set()


def _address(tensor: Tensor) -> int:
    return tensor._storage._address + tensor._offset


def _checked_address(tensor: Tensor) -> int:
    storage, spec = tensor._storage, tensor._spec
    if tensor._offset + spec.nbytes > storage._nbytes and spec.numel:
        raise RuntimeError(f"a tensor of {spec} does not fit its storage, which was resized to {storage._nbytes} bytes")
    return storage._address + tensor._offset


_CACHED, _COMPUTED, _CHECKED = vars(Tensor)["_cached_ptr"], property(_address), property(_checked_address)


def _read_addresses_through(descriptor: Any) -> None:
    if vars(Tensor)["_ptr"] is not descriptor:
        Tensor._ptr = descriptor


def _forget(reference: weakref.ref[Storage]) -> None:
    _moved.discard(reference)
    if not _moved:
        _read_addresses_through(_CACHED)
        if _moved:  # another thread came between
            _read_addresses_through(_CHECKED)


def _references(holder: Any, field: str) -> int:
    return sys.getrefcount(getattr(holder, field))


_ONE = _references(Storage(object(), 0, 0, CPU), "_owner")  # measured: Python versions count temporaries differently


def has_other_holders(tensor: Tensor, known: int) -> bool:
    if _references(tensor, "_storage") != _ONE + known - 1:
        return True
    return type(tensor._storage) is StorageAlias and _references(tensor._storage, "_owner") != _ONE


def move(tensor: Tensor, memory: Storage) -> None:
    """The tensor's storage takes over `memory`, to which the caller has copied its bytes."""
    known = [each for each in (tensor, tensor._base) if each is not None and each._storage is tensor._storage]
    storage = tensor._storage._root()
    storage._announce_write()
    former_memory, shrinks = storage._owner, memory._nbytes < storage._nbytes
    storage._owner, storage._address, storage._nbytes = memory._owner, memory._address, memory._nbytes
    storage.__class__ = type(memory)
    for each in known:
        each._cached_ptr = memory._address + each._offset
    del storage
    if shrinks or has_other_holders(tensor, len(known)):  # asked last, as another thread may be making views
        _moved.add(weakref.ref(tensor._storage._root(), _forget))
        _read_addresses_through(_CHECKED if shrinks or vars(Tensor)["_ptr"] is _CHECKED else _COMPUTED)
    del former_memory
