"""Tensors in shared memory, and how `multiprocessing` passes them."""

from __future__ import annotations

import threading
from typing import Any

from numtorch import dtypes
from numtorch.aten.memory.buffers import memory_of
from numtorch.aten.memory.copying import as_leaf
from numtorch.aten.tensor.storages import TypedStorage, elements_of
from numtorch.core import CPU, Spec, make_spec, relocation, shared_files
from numtorch.core.imports import when_imported
from numtorch.core.shared_files import Mapping, SharedFile
from numtorch.core.storage import Storage, loans_of
from numtorch.core.tensor import Tensor, tensor_method, wrap_at
from numtorch.core.warning import warn


@tensor_method
def is_shared(self: Tensor) -> bool:
    """Whether this is in shared memory. As in PyTorch, a CUDA tensor counts as shared."""
    return self.is_cuda or isinstance(self._storage._root()._owner, Mapping)


def _share(tensor: Tensor) -> None:
    file = SharedFile()
    file.write(memory_of(elements_of(tensor._storage)), 0)
    memory: Any = shared_files.storage_over(file, tensor._storage._nbytes)
    if threading.current_thread() is not threading.main_thread():
        # A Queue sends from a thread, while a kernel may be reading the tensor.
        memory._owner.former_memory = tensor._storage._root()._owner
    relocation.move(tensor, memory)
    shared_files.remember(tensor._storage._root())


@tensor_method
def share_memory_(self: Tensor) -> Tensor:
    """Move this tensor's storage, with all its views, to shared memory."""
    if self.is_meta:
        raise RuntimeError("share_memory_(): a tensor on meta has no memory to share")
    if not is_shared(self):
        if loans_of(self._storage._root()):
            raise RuntimeError(
                "share_memory_(): a NumPy array or another library uses this tensor's memory, and would stay behind. "
                "Share the tensor before calling numpy() on it, or share a clone()."
            )
        _share(self)
    return self


def description(tensor: Tensor, spec: Spec) -> tuple[Any, ...]:
    """What `rebuilt` needs to know of a tensor that goes to another process, apart from its memory."""
    if not tensor.is_leaf:
        raise RuntimeError("a tensor with a history cannot go to another process. Call detach() on it first.")
    return type(tensor), spec.shape, spec.strides, spec.dtype._name, spec.math_bits, tensor.requires_grad


def rebuilt(storage: Storage, start: int, described: tuple[Any, ...]) -> Tensor:
    cls, shape, strides, dtype, math_bits, requires_grad = described
    spec = make_spec(shape, strides, dtypes.BY_NAME[dtype], CPU).with_math_bits(math_bits)
    return as_leaf(wrap_at(spec, storage, start, cls), requires_grad)


def _file_for_sending(tensor: Tensor) -> tuple[SharedFile, int]:
    """The tensor's shared file. Unlike `share_memory_` it never refuses, or a Queue's receiver would wait for ever."""
    if tensor.is_cuda:
        raise NotImplementedError("numtorch cannot share a CUDA tensor with another process. Send tensor.cpu().")
    if not is_shared(tensor):
        if _revoke_loans(tensor._storage._root()):
            warn(
                "a tensor that is sent to another process moves to shared memory. NumPy arrays over it are now "
                "read-only copies: call numpy() again.",
                stacklevel=1,
            )
        _share(tensor)
    storage: Any = tensor._storage._root()
    return storage._owner.file, storage._nbytes


def _revoke_loans(storage: Storage) -> bool:
    for loan in (loans := loans_of(storage)):
        loan.revoke()
    return bool(loans)


def _received(file: SharedFile, nbytes: int, start: int, described: tuple[Any, ...]) -> Tensor:
    return rebuilt(shared_files.storage_over(file, nbytes), start, described)


def _received_storage(file: SharedFile, nbytes: int, dtype: str | None) -> Any:
    storage = shared_files.storage_over(file, nbytes)
    return storage if dtype is None else TypedStorage(wrap_storage=storage, dtype=dtypes.BY_NAME[dtype])


def _reduce(pickler: Any, value: Any) -> Any:
    """A `ForkingPickler.reducer_override`, which unlike its table of reducers also sees subclasses."""
    if isinstance(value, Storage | TypedStorage):
        dtype = value.dtype._name if isinstance(value, TypedStorage) else None
        return _received_storage, (*_file_for_sending(value._elements()), dtype)  # type: ignore[union-attr]
    has_own_way = isinstance(value, Tensor) and type(value).__reduce_ex__ is not Tensor.__reduce_ex__
    if not isinstance(value, Tensor) or has_own_way or value.is_meta or type(value) in pickler.dispatch_table:
        return NotImplemented
    described = description(value, value._spec)
    return _received, (*_file_for_sending(value), value._offset, described), value.__getstate__()


when_imported("multiprocessing.reduction", lambda module: setattr(module.ForkingPickler, "reducer_override", _reduce))
