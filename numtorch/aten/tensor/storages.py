"""What users can do with a storage. Each method goes through a tensor of its bytes."""

from __future__ import annotations

import copy
import mmap
import operator
import os
from collections.abc import Iterator
from typing import Any

from numtorch import dtypes
from numtorch.aten.define.decorators import FUNCTIONS, export
from numtorch.aten.define.factory import check_layout
from numtorch.aten.memory.copying import allocate_pinned, fill_uninitialised, plan_copy
from numtorch.aten.tensor.construction import frombuffer
from numtorch.aten.tensor.legacy import TYPE_PREFIXES
from numtorch.core import DeviceLike, DType, as_device, relocation
from numtorch.core.formats import Layout
from numtorch.core.interception import Audience
from numtorch.core.shapes import as_int
from numtorch.core.shared_files import SharedFile, storage_over
from numtorch.core.spec import contiguous_spec
from numtorch.core.storage import BorrowedStorage, Loan, Storage, loans_of
from numtorch.core.tensor import Tensor, allocate, tensor_method, wrap_at
from numtorch.kernels import switches


def elements_of(storage: Storage, dtype: DType = dtypes.uint8) -> Tensor:
    """A vector over all of a storage."""
    return wrap_at(contiguous_spec((storage._nbytes // dtype.itemsize,), dtype, storage.device), storage, 0)


def _is_resizable(storage: Storage) -> bool:
    return type(storage) is Storage and not loans_of(storage)


def resize_storage(op: str, tensor: Tensor, nbytes: int) -> None:
    """Give the tensor's storage another size. All tensors over it follow."""
    if not _is_resizable(tensor._storage._root()):
        raise RuntimeError(
            f"{op}(): the storage is not resizable, because a NumPy array, a file, another library or another process "
            "shares its memory. Call clone() first."
        )
    spec = contiguous_spec((nbytes,), dtypes.uint8, tensor._spec.device)
    memory = (allocate_pinned if tensor.is_pinned() else allocate)(spec)
    if switches.deterministic:
        fill_uninitialised(elements_of(memory._storage, tensor._spec.dtype))
    if kept := min(nbytes, tensor._storage._nbytes):
        plan_copy(spec.reshaped((kept,)), spec.reshaped((kept,)))(memory._ptr, tensor._storage._address)
    relocation.move(tensor, memory._storage)


def _new_storage(content: Any, device: DeviceLike | None, dtype: DType = dtypes.uint8) -> Storage:
    """A storage from a number of elements, or a sequence of them."""
    make = FUNCTIONS["tensor" if hasattr(content, "__len__") else "empty"]
    return make(list(content) if hasattr(content, "__len__") else content, dtype=dtype, device=device).untyped_storage()


class _Methods:
    """The methods that typed and untyped storages share."""

    def _elements(self: Any) -> Tensor:
        return elements_of(self)

    def _read_as(self: Any, dtype: DType | None) -> Tensor:
        """The elements as a tensor, for `as_tensor` and its kin."""
        return elements_of(self, dtype or dtypes.int64)

    def _over(self, elements: Tensor) -> Any:
        whole = elements.untyped_storage()
        if elements.nbytes == whole._nbytes:
            return whole
        return BorrowedStorage(Loan(whole), elements._ptr, elements.nbytes, whole.device, whole._is_read_only)

    def to(self, *, device: DeviceLike, non_blocking: bool = False) -> Any:
        return self._over(self._elements().to(device, non_blocking=non_blocking))

    def cuda(self, device: DeviceLike | None = None, non_blocking: bool = False) -> Any:
        return self.to(device="cuda" if device is None else device, non_blocking=non_blocking)

    def cpu(self) -> Any:
        return self.to(device="cpu")

    def clone(self) -> Any:
        return self._over(self._elements().clone())

    def __copy__(self) -> Any:
        return self.clone()

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        return self._over(copy.deepcopy(self._elements(), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.methodcaller("untyped_storage" if isinstance(self, Storage) else "storage"), (self._elements(),)

    def _new_shared(self, size: int, *, device: DeviceLike | None = None) -> Any:
        """Collate functions make their batches in one of these."""
        return self._over(self._elements().new_empty(size, device=device).share_memory_())

    def copy_(self, source: Any, non_blocking: bool = False) -> Any:
        self._elements().copy_(source._elements(), non_blocking)
        return self

    def fill_(self, value: Any) -> Any:
        self._elements().fill_(value)
        return self

    def resize_(self, size: int) -> Any:
        """Keep room for `size` elements. Tensors that no longer fit raise when they are used, until it grows again."""
        elements = self._elements()
        if (nbytes := as_int(size) * elements.itemsize) != elements._storage._nbytes:
            resize_storage("resize_", elements, nbytes)
        return self

    def resizable(self) -> bool:
        return _is_resizable(self._elements()._storage)

    def share_memory_(self) -> Any:
        self._elements().share_memory_()
        return self

    def is_shared(self) -> bool:
        return self._elements().is_shared()

    def is_pinned(self, device: DeviceLike = "cuda") -> bool:
        return self._elements().is_pinned()

    def pin_memory(self, device: DeviceLike = "cuda") -> Any:
        return self._over(self._elements().pin_memory())

    def new(self) -> Any:
        return self._over(self._elements().new_empty(0))

    def get_device(self) -> int | None:
        return self._elements().device.index

    def _values(self) -> Tensor:
        if (elements := self._elements()).is_meta:
            raise NotImplementedError("a storage on meta has no data")
        return elements

    def tolist(self) -> list[Any]:
        return self._values().tolist()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tolist())

    def __sizeof__(self) -> int:
        return object.__sizeof__(self) + self._elements().nbytes

    def element_size(self) -> int:
        return self._elements().itemsize

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice) and index.step not in (None, 1):
            raise RuntimeError(f"a slice of a storage must have a step of 1, got {index.step}")
        return self._over(self._elements()[index]) if isinstance(index, slice) else self._values()[index].item()

    def __setitem__(self, index: int | slice, value: Any) -> None:
        self._elements()[index] = value

    @property
    def is_cuda(self) -> bool:
        return self._elements().is_cuda

    @property
    def filename(self) -> str | None:
        """The file that `from_file(shared=True)` mapped, or None."""
        return getattr(getattr(self._elements()._storage._root()._owner, "file", None), "path", None)

    @property
    def _cdata(self) -> int:
        """The same for all that stand for one storage."""
        return id(self._elements()._storage._root())

    is_sparse = is_sparse_csr = False


class TypedStorage(_Methods):
    """A storage and the dtype of its elements."""

    def __init__(
        self,
        content: Any = 0,
        /,
        *,
        wrap_storage: Storage | None = None,
        dtype: DType | None = None,
        device: DeviceLike | None = None,
        _internal: bool = False,
    ) -> None:
        """From a number of elements, a sequence of them, or `wrap_storage`. `_internal` changes nothing."""
        if not isinstance(wrap_storage, Storage | None):
            raise TypeError(
                f"TypedStorage(): 'wrap_storage' must be an UntypedStorage, not {type(wrap_storage).__name__}"
            )
        dtype = dtype or dtypes.get_default_dtype()
        wrap_storage = _new_storage(content, device, dtype) if wrap_storage is None else wrap_storage
        self._untyped_storage, self.dtype, self.device = wrap_storage, dtype, wrap_storage.device

    def _elements(self) -> Tensor:
        return elements_of(self._untyped_storage, self.dtype)

    def _read_as(self, dtype: DType | None) -> Tensor:
        if dtype not in (None, self.dtype):
            raise RuntimeError(f"a storage of {self.dtype} cannot be read as {dtype}; its untyped() storage can")
        return self._elements()

    def _over(self, elements: Tensor) -> Any:
        return TypedStorage(wrap_storage=super()._over(elements), dtype=self.dtype)

    def untyped(self) -> Storage:
        return self._untyped_storage

    def data_ptr(self) -> int:
        return self._untyped_storage.data_ptr()

    def nbytes(self) -> int:
        return self._untyped_storage.nbytes()

    def size(self) -> int:
        return self.nbytes() // self.dtype.itemsize

    __len__ = _size = size
    _data_ptr = data_ptr

    def pickle_storage_type(self) -> str:
        return STORAGE_TYPES[self.dtype].__name__


class StorageType(type):
    """The class of `FloatStorage` and its kin, by whose names checkpoints give dtypes."""

    dtype: DType

    def __call__(
        cls, content: Any = 0, /, *, wrap_storage: Storage | None = None, _internal: bool = False
    ) -> TypedStorage:
        return TypedStorage(content, wrap_storage=wrap_storage, dtype=cls.dtype, device="cpu")

    def _new_shared(cls, size: int) -> TypedStorage:
        return cls()._new_shared(size)

    def __repr__(cls) -> str:
        return f"<class 'torch.{cls.__name__}'>"

    def from_file(cls, filename: str | os.PathLike[str], shared: bool = False, size: int = 0) -> TypedStorage:
        """`UntypedStorage.from_file`, for `size` elements."""
        return TypedStorage(wrap_storage=_map_file(filename, shared, size * cls.dtype.itemsize), dtype=cls.dtype)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, TypedStorage) and instance.dtype is cls.dtype


STORAGE_TYPES = {
    dtype: StorageType(f"{prefix}Storage", (), {"dtype": dtype, "__module__": "numtorch"})
    for dtype, prefix in TYPE_PREFIXES.items()
}


@tensor_method
def storage(self: Tensor) -> TypedStorage:
    """`untyped_storage`, with this tensor's dtype."""
    return TypedStorage(wrap_storage=self.untyped_storage(), dtype=self.dtype)


@tensor_method
def _typed_storage(self: Tensor) -> TypedStorage:
    return storage(self)


@export(audience=Audience.NOBODY)
def is_storage(obj: object, /) -> bool:
    """Whether `obj` is a storage, typed or not."""
    return isinstance(obj, Storage | TypedStorage)


def _map_file(filename: str | os.PathLike[str], shared: bool = False, nbytes: int = 0) -> Storage:
    """The start of a file, mapped into memory. If `shared`, writes go to the file, which is first made long enough."""
    with open(filename, "a+b" if shared else "rb") as file:
        if (length := os.fstat(file.fileno()).st_size) < nbytes:
            if not shared:
                raise RuntimeError(f"from_file(): {filename} has {length} bytes, and {nbytes} were asked for")
            file.truncate(nbytes)
        if not nbytes:
            return FUNCTIONS["empty"](0, device="cpu").untyped_storage()
        if shared:
            return storage_over(SharedFile(os.dup(file.fileno()), os.fspath(filename)), nbytes)
        mapped = mmap.mmap(file.fileno(), nbytes, access=mmap.ACCESS_COPY)
    return frombuffer(mapped, dtype=dtypes.uint8).untyped_storage()


@export(audience=Audience.NOBODY)
def from_file(
    filename: str,
    shared: bool | None = None,
    size: int = 0,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: DeviceLike | None = None,
    pin_memory: bool | None = False,
    requires_grad: bool = False,
) -> Tensor:
    """A vector over the first `size` elements of a file. If `shared`, writes go to the file."""
    check_layout("from_file", layout)
    if pin_memory or as_device(device or "cpu").type != "cpu":
        raise RuntimeError("from_file(): a file is mapped only into the CPU's ordinary memory")
    dtype = dtype or dtypes.get_default_dtype()
    return elements_of(_map_file(filename, bool(shared), size * dtype.itemsize), dtype).requires_grad_(requires_grad)


def _new_shared_bytes(size: int, *, device: DeviceLike = "cpu") -> Storage:
    """Collate functions make their batches in one of these."""
    return _new_storage(size, device).share_memory_()  # type: ignore[attr-defined]


_STATIC = {
    "from_file": staticmethod(_map_file),
    "_made_from": staticmethod(_new_storage),
    "_new_shared": staticmethod(_new_shared_bytes),
}
for _name, _member in {**vars(_Methods), **_STATIC, "untyped": lambda self: self}.items():
    if _name not in ("__module__", "__doc__", "__dict__", "__weakref__"):
        setattr(Storage, _name, _member)

TypedStorage.__module__ = "numtorch.storage"
FUNCTIONS.update({cls.__name__: cls for cls in (TypedStorage, *STORAGE_TYPES.values())})
