"""Sharing memory with NumPy, both ways. NumPy is imported only when one of these is called."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from numtorch import dtypes
from numtorch.core.device import CPU
from numtorch.core.dispatch_keys import local
from numtorch.core.spec import make_spec
from numtorch.core.storage import BorrowedStorage, Loan
from numtorch.core.tensor import Tensor, wrap
from numtorch.kernels.recording import needs_values

if TYPE_CHECKING:
    import numpy as np


def from_numpy(ndarray: np.ndarray) -> Tensor:
    """A tensor over the array's own memory. Writes to either show in the other."""
    import numpy as np

    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"from_numpy(): expected an ndarray, got {type(ndarray).__name__}")
    dtype = dtypes.BY_NAME.get(ndarray.dtype.name)
    if dtype is None or dtype in dtypes.NARROW:
        supported = ", ".join(each._name for each in dtypes.ALL if each is not dtypes.bfloat16)
        raise TypeError(
            f"from_numpy(): cannot convert an array of {ndarray.dtype}; the supported types are {supported}"
        )
    if not ndarray.dtype.isnative:
        raise ValueError(f"from_numpy(): the array's byte order ({ndarray.dtype.str}) is not this machine's")
    if any(stride < 0 or stride % dtype.itemsize for stride in ndarray.strides):
        raise ValueError(
            f"from_numpy(): strides {ndarray.strides} are not all non-negative multiples of the element size; "
            "pass array.copy()"
        )
    spec = make_spec(ndarray.shape, tuple(stride // dtype.itemsize for stride in ndarray.strides), dtype, CPU)
    address, read_only = ndarray.__array_interface__["data"]
    storage = BorrowedStorage(ndarray, address, spec.nbytes, CPU, read_only)
    storage._is_inference = local.keys.is_inference
    return wrap(spec, storage, address)


class _Exported(Loan):
    """What an array keeps as its base: the description of the memory, and the storage that owns it."""

    array: weakref.ref[np.ndarray]

    def __init__(self, tensor: Tensor, typestr: str) -> None:
        super().__init__(tensor._storage)
        spec = tensor._spec
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "data": (tensor._ptr, tensor._storage._is_read_only),
            "shape": spec.shape,
            "strides": tuple(stride * spec.dtype.itemsize for stride in spec.strides),
            "typestr": typestr,
        }

    def revoke(self) -> None:
        if (array := self.array()) is not None:
            array.flags.writeable = False


def array_over(tensor: Tensor, name: str) -> np.ndarray:
    """An array of the NumPy dtype `name` at the tensor's address, on whichever device that is."""
    import numpy as np

    array = np.asarray(exported := _Exported(tensor, np.dtype(name).str))
    exported.array = weakref.ref(array)
    return array


def to_numpy(tensor: Tensor) -> np.ndarray:
    """An array over the tensor's own memory."""
    needs_values("numpy()")
    if tensor.device is not CPU:
        raise TypeError(f"numpy(): cannot convert a tensor on {tensor.device}; call cpu() first")
    if tensor.dtype is dtypes.bfloat16 or tensor.dtype in dtypes.NARROW:
        wider = "cfloat" if tensor.dtype.is_complex else "float"
        raise TypeError(f"numpy(): NumPy has no {tensor.dtype._name}; call {wider}() first")
    if tensor._spec.math_bits:
        raise RuntimeError("numpy(): NumPy has no conjugate or negative views; call resolve_conj().resolve_neg() first")
    return array_over(tensor, tensor.dtype._name)
