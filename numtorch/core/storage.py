"""A block of memory that tensors share."""

from __future__ import annotations

from numtorch.core.device import Device


class Storage:
    """Bytes on a device, alive for as long as any tensor uses them.

    `_version` counts the in-place writes through all of those tensors; autograd compares it to notice one.
    """

    __slots__ = ("_owner", "_address", "_nbytes", "_version", "device", "__weakref__")
    _is_read_only = False

    def __init__(self, owner: object, address: int, nbytes: int, device: Device) -> None:
        self._owner = owner
        self._address = address
        self._nbytes = nbytes
        self._version = 0
        self.device = device

    def _with_own_version(self) -> Storage:
        """The same bytes, counted apart. `Tensor.data` writes through this, unseen by autograd."""
        return BorrowedStorage(self._root(), self._address, self._nbytes, self.device, self._is_read_only)

    def _root(self) -> Storage:
        return self._owner if isinstance(self._owner, Storage) else self

    def data_ptr(self) -> int:
        return self._address

    def nbytes(self) -> int:
        return self._nbytes

    size = __len__ = nbytes

    def __repr__(self) -> str:
        return f"<UntypedStorage of {self._nbytes} bytes on {self.device}>"


class BorrowedStorage(Storage):
    """Memory that belongs to someone else, such as a NumPy array, and may be reached without this object."""

    __slots__ = ("_is_read_only",)

    def __init__(self, owner: object, address: int, nbytes: int, device: Device, is_read_only: bool) -> None:
        super().__init__(owner, address, nbytes, device)
        self._is_read_only = is_read_only
