"""The storage classes, at the path that checkpoints give."""

from typing import Any as _Any

from numtorch import dtypes as _dtypes
from numtorch.aten.tensor.storages import STORAGE_TYPES as _STORAGE_TYPES
from numtorch.aten.tensor.storages import TypedStorage
from numtorch.core.storage import Storage as UntypedStorage
from numtorch.errors import submodule_or_error as _submodule_or_error

__all__ = ["TypedStorage", "UntypedStorage"]

StorageBase = _StorageBase = UntypedStorage


def _dtype_to_storage_type_map() -> dict[_dtypes.DType, str]:
    return {dtype: cls.__name__ for dtype, cls in _STORAGE_TYPES.items()}


def _storage_type_to_dtype_map() -> dict[str, _dtypes.DType]:
    return {cls.__name__: dtype for dtype, cls in _STORAGE_TYPES.items()}


def __getattr__(name: str) -> _Any:
    """`Storage` is the class for the default dtype."""
    return _STORAGE_TYPES[_dtypes.get_default_dtype()] if name == "Storage" else _submodule_or_error(__name__, name)
