"""`save`: an object is pickled with its storages left out, and both go into a container."""

from __future__ import annotations

import io
import os
import pickle
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from numtorch import dtypes
from numtorch.aten.sparse.tensor import SparseTensor
from numtorch.aten.tensor.storages import STORAGE_TYPES, TypedStorage
from numtorch.aten.tensor.wrapper_subclasses import _rebuild_wrapper_subclass, wrapper_fields
from numtorch.core import Generator, Size, Storage, Tensor
from numtorch.core.formats import Layout
from numtorch.core.overrides import skipping
from numtorch.core.spec import CONJ, NEG
from numtorch.core.wrappers import is_wrapper
from numtorch.nn.parameter import Parameter
from numtorch.serialization import _containers, _files, _options, _rebuilding
from numtorch.serialization._errors import NotAFile
from numtorch.serialization._locations import location_tag
from numtorch.serialization._names import is_named_result, public_name

DEFAULT_PROTOCOL = 2
_FRAMES_PER_LEVEL = 8  # the compiled pickler goes some times deeper in one recursion limit
_recursion_limit = threading.RLock()


class _Pickling:
    """Goes before a pickler written in Python. The compiled one can call a class by no name but its own."""

    write: Any
    memoize: Any

    def start(self, is_stream: bool) -> dict[str, TypedStorage]:
        self._tail, self._keys = (None,) * is_stream, dict[Any, str]()
        self._storages: dict[str, TypedStorage] = {}
        self._own: dict[int, str] = {}  # the keys of those, by identity
        return self._storages

    def _key(self, storage: Storage, dtype: dtypes.DType) -> str:
        """A storage is written once, with the dtype that it was first seen with. An empty one has nothing to share."""
        identity = storage if storage.nbytes() else (storage, dtype)
        if identity not in self._keys:
            self._keys[identity] = key = str(len(self._keys))
            dtype = dtypes.uint8 if storage.nbytes() % dtype.itemsize or dtype not in STORAGE_TYPES else dtype
            self._storages[key] = TypedStorage(wrap_storage=storage, dtype=dtype)
            self._own[id(self._storages[key])] = key
        return self._keys[identity]

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Storage | TypedStorage):
            return None
        key = self._own.get(id(value)) or self._key(value.untyped(), getattr(value, "dtype", dtypes.uint8))  # type: ignore[union-attr]
        typed = self._storages[key]
        if isinstance(value, TypedStorage) and value.dtype is not typed.dtype:
            raise RuntimeError(f"save(): a storage of {value.dtype} would be loaded as {typed.dtype}. Save a tensor.")
        return "storage", STORAGE_TYPES[typed.dtype], key, location_tag(typed.untyped()), typed.size(), *self._tail

    def _plain(self, tensor: Tensor) -> tuple[Any, tuple[Any, ...]]:
        shape, dtype, strides = tuple(tensor.shape), tensor.dtype, tensor._spec.strides
        if tensor.is_meta:
            return _rebuilding.meta_tensor, (dtype, shape, strides, tensor.requires_grad)
        stored = self._storages[self._key(tensor.untyped_storage(), dtype)]
        fields: Any = stored, tensor.storage_offset(), shape, strides, tensor.requires_grad, OrderedDict()
        rebuild: Any = _rebuilding.tensor_v2 if stored.dtype is dtype else _rebuilding.tensor_v3
        fields += () if stored.dtype is dtype else (dtype,)
        pending = {name: True for name, bit in (("conj", CONJ), ("neg", NEG)) if tensor._spec.math_bits & bit}
        return rebuild, (*fields, pending) if pending else fields

    def _tensor(self, tensor: Tensor) -> tuple[Any, tuple[Any, ...]]:
        state: Any = tensor.__getstate__()
        if is_wrapper(tensor):
            return _rebuilding.of_class, (_rebuild_wrapper_subclass, type(tensor), wrapper_fields(tensor), state)
        if isinstance(tensor, Parameter):
            fields: Any = tensor.detach(), tensor.requires_grad, OrderedDict()
            return (_rebuilding.parameter_with_state, (*fields, state)) if state else (_rebuilding.parameter, fields)
        rebuild, arguments = self._plain(tensor)
        is_plain = type(tensor) is Tensor and not state
        return (rebuild, arguments) if is_plain else (_rebuilding.of_class, (rebuild, type(tensor), arguments, state))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and type(value).__reduce_ex__ is Tensor.__reduce_ex__:
            with skipping(modes=True):
                return self._tensor(value)
        if isinstance(value, SparseTensor) and isinstance(value, Parameter):
            return _rebuilding.parameter, (value.detach(), value.requires_grad, OrderedDict())
        if isinstance(value, Size) or is_named_result(type(value)):
            return type(value), (tuple(value),)
        if isinstance(value, Layout):
            return _rebuilding.layout, (repr(value),)
        if isinstance(value, Generator):
            return Generator, (value.device,), (value.initial_seed(), None, value.get_state())
        return NotImplemented

    def save_reduce(self, func: Any, args: Any, *rest: Any, obj: Any = None) -> None:
        """What reduces to a plain dict, as a module's tables do, is written as one, for `weights_only`."""
        state, _, items = (*rest, None, None, None)[:3]
        if func is not dict or state is not None or obj is None:
            return super().save_reduce(func, args, *rest, obj=obj)  # type: ignore[misc]
        self.write(pickle.EMPTY_DICT)
        self.memoize(obj)
        for key, value in (dict(*args) | dict(items or ())).items():
            self.save(key)
            self.save(value)
            self.write(pickle.SETITEM)

    def save_global(self, value: Any, name: str | None = None) -> None:
        if (found := public_name(value, name)) is None:
            return super().save_global(value, name)  # type: ignore[misc]
        self.write(pickle.GLOBAL + "{}\n{}\n".format(*found).encode())
        self.memoize(value)

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        """Classes and functions reach `save_global` by a table that no subclass overrides."""
        if callable(value) and id(value) not in self.memo and public_name(value):  # type: ignore[attr-defined]
            return self.save_global(value)
        super().save(value, save_persistent_id)  # type: ignore[misc]


def _with_room_to_recurse(work: Callable[[], Any]) -> Any:
    """The limit is the whole process's, so it is raised only for what needs that."""
    try:
        return work()
    except RecursionError:
        pass
    with _recursion_limit:
        limit = sys.getrecursionlimit()
        try:
            sys.setrecursionlimit(limit * _FRAMES_PER_LEVEL)
            return work()
        finally:
            sys.setrecursionlimit(limit)


def save(
    obj: object,
    f: Any,
    pickle_module: Any = pickle,
    pickle_protocol: int = DEFAULT_PROTOCOL,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
) -> None:
    """Write an object to a path or a binary file, so that `load`, or PyTorch's, can read it.

    Tensors that share a storage still do when they are loaded, so a small view brings all of its storage along.
    A path holds either its old contents or all of the new, whatever goes wrong.
    """
    is_path = isinstance(f, str | os.PathLike)
    if not is_path and (isinstance(f, io.TextIOBase) or not hasattr(f, "write")):
        raise NotAFile(f"save(): expected the object and then a path or a binary file, got {type(f).__name__}")
    if _options.this_thread.skips_data and not _use_new_zipfile_serialization:
        raise RuntimeError("save(): skip_data() needs the zip format")
    base = pickle._Pickler if pickle_module is pickle else pickle_module.Pickler
    if not issubclass(base, pickle._Pickler):
        raise NotImplementedError(f"save(): the pickler of {pickle_module.__name__} is compiled. Use pickle or dill.")

    def dump() -> tuple[bytes, dict[str, TypedStorage]]:
        pickler = type("Pickler", (_Pickling, base), {})(output := io.BytesIO(), pickle_protocol)
        storages = pickler.start(not _use_new_zipfile_serialization)
        pickler.dump(obj)
        return output.getvalue(), storages

    def write(file: Any, offset: int) -> None:
        if _use_new_zipfile_serialization:
            _containers.write_archive(file, offset, pickled, storages, not _disable_byteorder_record)
        else:
            _containers.write_stream(file, pickled, storages)

    pickled, storages = _with_room_to_recurse(dump)
    if is_path:
        _files.write_to(f, write, _containers.most_bytes(pickled, storages), _use_new_zipfile_serialization)
    else:
        write(f, 0)
