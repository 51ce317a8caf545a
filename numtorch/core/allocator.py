"""Allocators hand out storages. Memory goes back when the storage's last reference does."""

from __future__ import annotations

import abc

from numtorch.core.device import CPU, Device
from numtorch.core.storage import Storage
from numtorch.kernels.cpu import heap

_new = object.__new__


class Allocator(abc.ABC):
    @abc.abstractmethod
    def allocate(self, nbytes: int) -> Storage:
        """Uninitialised memory. Raises RuntimeError at once if there is none to be had."""

    @abc.abstractmethod
    def empty_cache(self) -> None:
        """Give idle memory back to the system."""


class CachingCPUAllocator(Allocator):
    """64-byte-aligned blocks from `heap`, which keeps freed ones for reuse, up to a limit."""

    def __init__(self) -> None:
        self._take = self._take_first

    def _take_first(self, nbytes: int) -> tuple[object, int]:
        self._take = heap.allocator()  # type: ignore[assignment]
        return self._take(nbytes)

    def allocate(self, nbytes: int) -> Storage:
        storage = _new(Storage)  # filled in here, because every op comes this way and `__init__` is one more call
        storage._owner, storage._address = self._take(nbytes)
        storage._nbytes = nbytes
        storage._version = 0
        storage.device = CPU
        return storage

    def empty_cache(self) -> None:
        heap.release_idle()


class MetaAllocator(Allocator):
    """Sizes without memory."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def allocate(self, nbytes: int) -> Storage:
        return Storage(None, 0, nbytes, self._device)

    def empty_cache(self) -> None:
        pass
