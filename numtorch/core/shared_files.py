"""Memory that several processes see.

It is a file with no name, so it goes when its last process does, however that ends, and /dev/shm's size does not
limit it.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from typing import Any

from numtorch.core.device import CPU
from numtorch.core.storage import BorrowedStorage, Storage

# Python's `mmap` would hold a second descriptor for each storage, and a process may have as few as 1,024.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.pread.restype = ctypes.c_ssize_t
_libc.pread.argtypes = ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t

_MFD_CLOEXEC = 1

_MAPPED: weakref.WeakValueDictionary[tuple[int, int, int], Storage] = weakref.WeakValueDictionary()


def _new_descriptor() -> int:
    """From libc, because a Python that was built for an old one, as conda's are, has no `os.memfd_create`."""
    if (descriptor := _libc.memfd_create(b"numtorch", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), f"cannot make shared memory: {os.strerror(ctypes.get_errno())}")
    return descriptor


class SharedFile:
    """A file in memory. Sent to another process, it is still the same file."""

    def __init__(self, descriptor: int | None = None, path: str | None = None) -> None:
        self.path = path
        self.descriptor = _new_descriptor() if descriptor is None else descriptor
        os.set_inheritable(self.descriptor, False)
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing.reduction import DupFd

        return _received, (DupFd(self.descriptor),)

    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def write(self, data: Any, start: int) -> None:
        rest = memoryview(data)
        while rest:  # one call moves 2 GiB at most
            count = os.pwrite(self.descriptor, rest, start)
            rest, start = rest[count:], start + count

    def read_into(self, target: Any, start: int) -> Any:
        rest = memoryview(target)
        while rest:
            if (
                count := _libc.pread(self.descriptor, ctypes.byref(ctypes.c_char.from_buffer(rest)), len(rest), start)
            ) < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            if not count:
                raise EOFError(f"shared memory ends {len(rest)} bytes early")
            rest, start = rest[count:], start + count
        return target


def _received(passed: Any) -> SharedFile:
    return SharedFile(passed.detach())


class Mapping:
    """The owner of a shared storage's bytes."""

    def __init__(self, file: SharedFile, nbytes: int) -> None:
        length = nbytes or 1
        self.address = _libc.mmap(None, length, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, file.descriptor, 0)
        if self.address == -1:
            raise RuntimeError(f"cannot map {length} bytes of shared memory: {os.strerror(ctypes.get_errno())}")
        weakref.finalize(self, _libc.munmap, self.address, length).atexit = False
        self.file = file
        self.former_memory: object = None


def _identity(file: SharedFile, nbytes: int) -> tuple[int, int, int]:
    status = os.fstat(file.descriptor)
    return status.st_dev, status.st_ino, nbytes


def remember(storage: Any) -> None:
    """Make this the storage that `storage_over` gives for its file."""
    _MAPPED[_identity(storage._owner.file, storage._nbytes)] = storage


def storage_over(file: SharedFile, nbytes: int) -> Storage:
    """One for each file, so that tensors which are views of each other still are after separate journeys."""
    if (storage := _MAPPED.get(_identity(file, nbytes))) is None:
        mapping = Mapping(file, nbytes)
        remember(storage := BorrowedStorage(mapping, mapping.address, nbytes, CPU, False))
    return storage
