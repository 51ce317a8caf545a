"""Tensors in memory that several processes see, and how `multiprocessing` passes them.

The memory is a file with no name, so it goes when its last process does, however that ends, and /dev/shm's size does
not limit it.
"""

from __future__ import annotations

import ctypes
import gc
import mmap
import os
import threading
import weakref
from typing import Any

from numtorch import dtypes
from numtorch.core.device import CPU
from numtorch.core.spec import Spec, make_spec
from numtorch.core.storage import BorrowedStorage, Storage
from numtorch.core.tensor import Tensor, tensor_method, wrap
from numtorch.ops.factory_options import as_leaf
from numtorch.ops.host_memory import memory_of
from numtorch.ops.storages import elements_of

# Python's `mmap` would hold a second descriptor for each storage, and a process may have as few as 1,024.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t

_MAPPED: weakref.WeakValueDictionary[int, Storage] = weakref.WeakValueDictionary()  # by inode


class SharedFile:
    """A file in memory. Sent to another process, it is still the same file."""

    def __init__(self, received: Any = None) -> None:
        self.descriptor = os.memfd_create("numtorch") if received is None else received.detach()
        os.set_inheritable(self.descriptor, False)
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing.reduction import DupFd

        return type(self), (DupFd(self.descriptor),)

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
            if not (count := os.preadv(self.descriptor, [rest], start)):
                raise EOFError(f"shared memory ends {len(rest)} bytes early")
            rest, start = rest[count:], start + count
        return target


class _Mapping:
    """The owner of a shared storage's bytes."""

    def __init__(self, file: SharedFile) -> None:
        length = file.size() or 1
        self.address = _libc.mmap(None, length, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, file.descriptor, 0)
        if self.address == -1:
            raise RuntimeError(f"cannot map {length} bytes of shared memory: {os.strerror(ctypes.get_errno())}")
        weakref.finalize(self, _libc.munmap, self.address, length).atexit = False
        self.file = file
        self.former_memory: object = None


def _storage_over(file: SharedFile) -> Storage:
    """One for each file, so that tensors which are views of each other still are after separate journeys."""
    inode = os.fstat(file.descriptor).st_ino
    if (storage := _MAPPED.get(inode)) is None:
        mapping = _Mapping(file)
        storage = _MAPPED[inode] = BorrowedStorage(mapping, mapping.address, file.size(), CPU, False)
    return storage


def _move(tensors: list[Any], old: Storage, new: Storage) -> None:
    """Those of `tensors` that are over `old`. Tensors that shared a version count go on doing so."""
    twins = {old: new}
    for tensor in tensors:
        if isinstance(tensor, Tensor) and (storage := tensor._storage)._root() is old:
            if storage not in twins:
                twins[storage] = new._with_own_version()
            twins[storage]._version = storage._version
            tensor._storage, tensor._ptr = twins[storage], tensor._ptr - old._address + new._address


def _holders(storage: Storage) -> list[Any]:
    direct = gc.get_referrers(storage)
    twins = [each for each in direct if isinstance(each, Storage)]  # those of `Tensor.data`
    return direct + gc.get_referrers(*twins) if twins else direct


@tensor_method
def is_shared(self: Tensor) -> bool:
    """Whether this is in shared memory. As in PyTorch, a CUDA tensor counts as shared."""
    return self.is_cuda or isinstance(self._storage._root()._owner, _Mapping)


@tensor_method
def share_memory_(self: Tensor) -> Tensor:
    """Move this tensor's storage, with all its views, to shared memory. NumPy arrays over it stay behind."""
    if self.is_meta:
        raise RuntimeError("share_memory_(): a tensor on meta has no memory to share")
    send_shared(type(self))
    if is_shared(self):
        return self
    old, file = self._storage._root(), SharedFile()
    file.write(memory_of(elements_of(old)), 0)
    new: Any = _storage_over(file)
    if threading.current_thread() is not threading.main_thread():
        new._owner.former_memory = old._owner  # a Queue sends from a thread, while a kernel may be reading the tensor
    # To keep ops cheap, a tensor holds an address and a storage has no list of its tensors. If others keep the old
    # storage alive, they must be searched for.
    if self._storage is old:
        _move([self, self._base], old, new)
    remaining = weakref.ref(old)
    del old
    if (held := remaining()) is not None:
        _move([self, *_holders(held)], held, new)
    return self


def description(tensor: Tensor, spec: Spec) -> tuple[Any, ...]:
    """What `rebuilt` needs to know of a tensor that goes to another process, apart from its memory."""
    if not tensor.is_leaf:
        raise RuntimeError("a tensor with a history cannot go to another process. Call detach() on it first.")
    return type(tensor), spec.shape, spec.strides, spec.dtype._name, tensor.requires_grad


def rebuilt(storage: Storage, start: int, described: tuple[Any, ...]) -> Tensor:
    cls, shape, strides, dtype, requires_grad = described
    spec = make_spec(shape, strides, dtypes.BY_NAME[dtype], CPU)
    return as_leaf(wrap(spec, storage, storage._address + start, cls), requires_grad)


def _received(file: SharedFile, start: int, described: tuple[Any, ...]) -> Tensor:
    send_shared(described[0])
    return rebuilt(_storage_over(file), start, described)


def _reduce(tensor: Tensor) -> Any:
    if tensor.is_meta:
        return tensor.__reduce_ex__(4)
    if tensor.is_cuda:
        raise NotImplementedError("numtorch cannot share a CUDA tensor with another process. Send tensor.cpu().")
    described = description(tensor, tensor._spec)
    storage: Any = share_memory_(tensor)._storage._root()
    return _received, (storage._owner.file, tensor._ptr - storage._address, described), vars(tensor) or None


def send_shared(cls: type[Tensor]) -> None:
    """From now on, `multiprocessing` passes plain tensors and those of this class through shared memory."""
    from multiprocessing.reduction import ForkingPickler

    ForkingPickler.register(Tensor, _reduce)
    ForkingPickler.register(cls, _reduce)
