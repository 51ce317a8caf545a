"""A CPU tensor's bytes as a Python buffer, and back."""

from __future__ import annotations

import ctypes
from typing import Any

from numtorch import dtypes
from numtorch.core import Spec, Storage, Tensor, allocate, wrap
from numtorch.kernels import recording

# The letters by which `array`, `struct` and `memoryview` know these dtypes.
TYPECODES = {
    dtypes.bool: "?", dtypes.uint8: "B", dtypes.int8: "b", dtypes.int16: "h", dtypes.int32: "i", dtypes.int64: "q",
    dtypes.uint16: "H", dtypes.uint32: "I", dtypes.uint64: "Q", dtypes.float32: "f", dtypes.float64: "d",
}  # fmt: skip

_PYBUF_WRITE = 0x200
_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes from the first element to the last, gaps included. The caller must keep the tensor alive."""
    recording.needs_values("reading memory")
    nbytes = tensor._spec.nbytes
    return _memory_at(tensor._ptr, nbytes, _PYBUF_WRITE) if nbytes else memoryview(bytearray())


def from_bytes(spec: Spec, buffer: Any) -> Tensor:
    """A new CPU tensor with a copy of the buffer, which must have exactly the spec's length."""
    if (recorder := recording.local.recorder) is not None:
        address = recorder.constant(bytes(buffer))
        return wrap(spec, Storage(None, address, spec.nbytes, spec.device), address)
    result = allocate(spec)
    memory_of(result)[:] = memoryview(buffer).cast("B")
    return result
