"""Sharing memory with NumPy, both ways. NumPy is imported only when one of these is called."""

from __future__ import annotations

import ctypes
import functools
import sys
import weakref
from typing import TYPE_CHECKING, Any

from numtorch import dtypes
from numtorch.core.device import CPU
from numtorch.core.dispatch_keys import local
from numtorch.core.spec import Spec, make_spec
from numtorch.core.storage import BorrowedStorage, Loan
from numtorch.core.tensor import Tensor, wrap
from numtorch.dtypes import DType
from numtorch.kernels.recording import needs_values

if TYPE_CHECKING:
    import numpy as np

# In NumPy's C interface, an array's address follows the object's header. Asking for it would take a microsecond.
_DATA_FIELD, _word_at = object.__basicsize__, ctypes.c_size_t.from_address


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(type(value), numpy.ndarray)  # `isinstance` would trust a proxy's word


@functools.lru_cache(64)
def dtype_of(kind: np.dtype) -> DType | None:
    return dtypes.BY_NAME.get(kind.name)


@functools.lru_cache(1024)
def _spec_of(kind: np.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Spec:
    dtype = dtype_of(kind)
    if dtype is None or dtype in dtypes.NARROW:
        supported = ", ".join(each._name for each in dtypes.ALL if each is not dtypes.bfloat16)
        raise TypeError(f"from_numpy(): cannot convert an array of {kind}; the supported types are {supported}")
    if not kind.isnative:
        raise ValueError(f"from_numpy(): the array's byte order ({kind.str}) is not this machine's")
    if any(stride < 0 or stride % dtype.itemsize for stride in strides):
        raise ValueError(
            f"from_numpy(): strides {strides} are not all non-negative multiples of the element size; pass array.copy()"
        )
    return make_spec(shape, tuple([stride // dtype.itemsize for stride in strides]), dtype, CPU)


def from_numpy(ndarray: np.ndarray) -> Tensor:
    """A tensor over the array's own memory. Writes to either show in the other."""
    if not is_array(ndarray):
        raise TypeError(f"from_numpy(): expected an ndarray, got {type(ndarray).__name__}")
    spec = _spec_of(ndarray.dtype, ndarray.shape, ndarray.strides)
    address = _word_at(id(ndarray) + _DATA_FIELD).value
    storage = BorrowedStorage(ndarray, address, spec.nbytes, CPU, not ndarray.flags.writeable)
    storage._is_inference = local.keys.is_inference
    return wrap(spec, storage, address)


class _Exported(Loan):
    """What an array keeps as its base: the description of the memory, and the storage that owns it."""

    array: weakref.ref[np.ndarray]
    __array_interface__: dict[str, Any]

    def revoke(self) -> None:
        if (array := self.array()) is not None:
            array.flags.writeable = False


@functools.lru_cache(1024)
def _described(spec: Spec, name: str) -> dict[str, Any]:
    import numpy as np

    strides = tuple([stride * spec.dtype.itemsize for stride in spec.strides])
    return {"version": 3, "shape": spec.shape, "strides": strides, "typestr": np.dtype(name).str}


def array_over(tensor: Tensor, name: str) -> np.ndarray:
    """An array of the NumPy dtype `name` at the tensor's address, on whichever device that is."""
    exported = _Exported(storage := tensor._storage)
    exported.__array_interface__ = {**_described(tensor._spec, name), "data": (tensor._ptr, storage._is_read_only)}
    array = sys.modules["numpy"].asarray(exported)
    exported.array = weakref.ref(array)
    return array


def to_numpy(tensor: Tensor) -> np.ndarray:
    """An array over the tensor's own memory."""
    needs_values("numpy()")
    spec = tensor._spec
    if spec.device is not CPU:
        raise TypeError(f"numpy(): cannot convert a tensor on {spec.device}; call cpu() first")
    if spec.dtype is dtypes.bfloat16 or spec.dtype in dtypes.NARROW:
        wider = "cfloat" if spec.dtype.is_complex else "float"
        raise TypeError(f"numpy(): NumPy has no {spec.dtype._name}; call {wider}() first")
    if spec.math_bits:
        raise RuntimeError("numpy(): NumPy has no conjugate or negative views; call resolve_conj().resolve_neg() first")
    return array_over(tensor, spec.dtype._name)
