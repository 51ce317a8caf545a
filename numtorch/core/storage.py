"""A block of memory that tensors share."""

from __future__ import annotations

import weakref
from typing import Any

from numtorch.core.device import Device


class Storage:
    """Bytes on a device, alive for as long as any tensor uses them. `core.relocation` can replace them by others.

    `_version` counts the in-place writes through all of those tensors; autograd compares it to notice one.
    """

    __slots__ = ("_owner", "_address", "_nbytes", "_version", "device", "_is_inference", "__weakref__")
    _is_read_only = False  # asked before every write and every loan. The compiler has classes that then act.
    _refuses_writes = False  # an alias may, of memory that is writable
    _is_inference: bool  # unset, unless it was made in inference mode

    def __init__(self, owner: Any = 0, address: int | None = None, nbytes: int = 0, device: Any = None) -> None:
        """Users give a size or a sequence of bytes, and a `device`."""
        if address is None:
            made = self._made_from(owner, device)  # type: ignore[attr-defined]
            owner, address, nbytes, device = made._owner, made._address, made._nbytes, made.device
        self._owner = owner
        self._address = address
        self._nbytes = nbytes
        self._version = 0
        self.device = device

    def _with_own_version(self) -> Storage:
        """The same bytes, counted apart. `Tensor.data` writes through this, unseen by autograd."""
        return StorageAlias(self._root(), 0, self._refuses_writes)

    def _as_successor(self, former: Storage) -> Storage:
        """These bytes, for a tensor that had `former` until its `data` was replaced. Its version goes on."""
        alias = StorageAlias(self._root(), former._version, self._refuses_writes)
        earlier = [each for each in getattr(former, "_predecessors", ()) if each() is not None]
        alias._predecessors = [*earlier, weakref.ref(former)]
        return alias

    def _succeeds(self, other: Storage) -> bool:
        return any(each() is other for each in getattr(self, "_predecessors", ()))

    def _root(self) -> Storage:
        return self

    def _announce_write(self) -> bool:
        """For a write that does not care whether it is allowed."""
        return self._is_read_only

    def data_ptr(self) -> int:
        return self._address if self._nbytes else 0

    def nbytes(self) -> int:
        return self._nbytes

    size = __len__ = nbytes


class BorrowedStorage(Storage):
    """Memory that belongs to someone else, such as a NumPy array, and may be reached without this object.

    It has no field of its own, so that a storage can become one when it moves to shared memory.
    """

    __slots__ = ()

    def __init__(self, owner: object, address: int, nbytes: int, device: Device, is_read_only: bool) -> None:
        super().__init__(owner, address, nbytes, device)
        if is_read_only:
            self.__class__ = ReadOnlyStorage


class ReadOnlyStorage(BorrowedStorage):
    __slots__ = ()
    _is_read_only = True


class StorageAlias(Storage):
    """The bytes of another storage, wherever those move, with a version of its own."""

    __slots__ = ("_refuses_writes", "_predecessors")
    _owner: Storage
    _predecessors: list[weakref.ref[Storage]]  # unset, unless it is from `_as_successor`

    def __init__(self, root: Storage, version: int, refuses_writes: bool) -> None:
        self._owner = root
        self._refuses_writes = refuses_writes
        self._version = version
        self.device = root.device

    def _root(self) -> Storage:
        return self._owner

    @property
    def _is_read_only(self) -> bool:  # type: ignore[override]
        return self._refuses_writes or self._owner._is_read_only

    @property
    def _address(self) -> int:  # type: ignore[override]
        return self._owner._address

    @property
    def _nbytes(self) -> int:  # type: ignore[override]
        return self._owner._nbytes


class Loan:
    """Held by whatever has a storage's address and cannot follow a move, such as a NumPy array."""

    def __init__(self, storage: Storage) -> None:
        self.storage = root = storage._root()
        self.memory = root._owner
        self._mark = _LoanMark(root)
        self._mark.loan = weakref.ref(self)

    def revoke(self) -> None:
        """The storage is about to leave this memory."""


class _LoanMark(weakref.ref[Any]):
    """Python lists an object's weak references, so storages need no list of their loans."""

    __slots__ = ("loan",)
    loan: weakref.ref[Loan]


def loans_of(storage: Storage) -> list[Loan]:
    loans = (each.loan() for each in weakref.getweakrefs(storage) if type(each) is _LoanMark)
    return [loan for loan in loans if loan is not None and loan.memory is storage._owner]
