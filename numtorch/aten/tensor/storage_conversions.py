"""A storage's elements as another type, in another byte order, and as text."""

from __future__ import annotations

import sys
from typing import Any

from numtorch import dtypes
from numtorch.aten.memory.buffers import from_bytes
from numtorch.aten.memory.copying import CAST_METHODS
from numtorch.aten.tensor.legacy import TYPE_PREFIXES
from numtorch.aten.tensor.storages import STORAGE_TYPES, StorageType, TypedStorage, elements_of
from numtorch.core import CPU, DType, Storage
from numtorch.core.spec import contiguous_spec
from numtorch.core.tensor import Tensor, tensor_method

_CASTS = {name: dtype for name, dtype in CAST_METHODS.items() if not dtype.is_complex}
_CASTS |= {"complex_float": dtypes.complex64, "complex_double": dtypes.complex128}
_CASTS |= {dtype._name: dtype for dtype in dtypes.FLOAT8}


def _converted(storage: Any, dtype: DType) -> TypedStorage:
    return storage._elements().to(dtype, copy=True).storage()


def _type(self: Any, dtype: Any = None, non_blocking: bool = False) -> Any:
    """The name of this storage's class; or the storage converted to a class, or to the name of one."""
    if dtype is None:
        prefix = TYPE_PREFIXES.get(getattr(self, "dtype", None))  # type: ignore[arg-type]
        return f"torch.{'cuda.' * self.is_cuda}{prefix}Storage" if prefix else f"torch.storage.{type(self).__name__}"
    if dtype in (type(self), _type(self)):
        return self
    target = next((cls for cls in STORAGE_TYPES.values() if dtype in (cls, f"torch.{cls.__name__}")), None)
    if target is None:
        raise TypeError(f"type(): expected a storage class or its name, got {dtype!r}")
    return self if isinstance(self, target) else _converted(self, target.dtype).cpu()


def _repr(self: Any) -> str:
    dtype = f"dtype={self.dtype}, " if isinstance(self, TypedStorage) else ""
    values = "..." if self.device.type == "meta" else " " + "\n ".join(map(str, self.tolist()))
    return f"{values}\n[torch.storage.{type(self).__name__}({dtype}device={self.device}) of size {len(self)}]"


def byteswap(self: Storage, dtype: DType) -> None:
    """Reverse the bytes of each element, or of each part of a complex one."""
    if self.nbytes() % dtype.itemsize:
        raise RuntimeError(f"byteswap(): {self.nbytes()} bytes are no whole number of {dtype} elements")
    parts = elements_of(self).view(-1, dtype.to_real().itemsize)
    parts.copy_(parts.flip(1))


def _from_buffer(
    buffer: Any, byte_order: str | None = None, count: int = -1, offset: int = 0, dtype: DType | None = None
) -> Storage:
    """A copy of `count` elements of a buffer, or of all, from byte `offset` on."""
    if dtype is None or (byte_order not in ("little", "big", "native") and dtype.itemsize > 1):
        raise RuntimeError("from_buffer(): needs a dtype and, unless that has one byte, 'little', 'big' or 'native'")
    memory = memoryview(buffer).cast("B")
    nbytes = len(memory) - offset if count < 0 else count * dtype.itemsize
    if offset < 0 or not 0 <= nbytes <= len(memory) - offset or nbytes % dtype.itemsize:
        raise ValueError(f"from_buffer(): {len(memory)} bytes do not hold count={count} of {dtype} at offset={offset}")
    data = from_bytes(contiguous_spec((nbytes,), dtypes.uint8, CPU), memory[offset : offset + nbytes])
    storage = (data != 0 if dtype is dtypes.bool else data).untyped_storage()
    if dtype.itemsize > 1 and byte_order not in ("native", sys.byteorder):
        byteswap(storage, dtype)
    return storage


def _typed_from_buffer(cls: Any, *args: Any, **kwargs: Any) -> TypedStorage:
    """`UntypedStorage.from_buffer`, for elements of this class."""
    dtype = cls.dtype if isinstance(cls, StorageType) else kwargs.pop("dtype", None) or dtypes.get_default_dtype()
    return TypedStorage(wrap_storage=_from_buffer(*args, **kwargs, dtype=dtype), dtype=dtype)  # type: ignore[misc]


def _cast_to(dtype: DType) -> Any:
    def cast(self: Any) -> TypedStorage:
        """A copy with the dtype that the method is named after."""
        return _converted(self, dtype)

    return cast


@tensor_method
def storage_type(self: Tensor) -> type | None:
    """The class, such as `FloatStorage`, of which `storage()` counts as an instance. Newer dtypes have none."""
    return STORAGE_TYPES.get(self.dtype)


_SHARED = {"type": _type, "__repr__": _repr} | {name: _cast_to(dtype) for name, dtype in _CASTS.items()}
for _class, _members in (
    (Storage, _SHARED | {"byteswap": byteswap, "from_buffer": staticmethod(_from_buffer)}),
    (TypedStorage, _SHARED | {"from_buffer": classmethod(_typed_from_buffer)}),
    (StorageType, {"from_buffer": _typed_from_buffer}),
):
    for _name, _member in _members.items():
        setattr(_class, _name, _member)
