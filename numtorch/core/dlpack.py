"""DLPack's capsules, both ways. Imported on first use.

An exported capsule is NumPy's, made for an array of plain words at the tensor's address and then given the true dtype
and device. NumPy never reads that memory, and its deleter is C, which a consumer may call on any thread, without the
GIL, or at exit. A deleter made with ctypes would survive none of that with an exception pending.
"""

from __future__ import annotations

import ctypes
import enum
from typing import Any

from numtorch import dtypes
from numtorch.core import shapes
from numtorch.core.device import CPU, Device, as_device
from numtorch.core.numpy_exchange import array_over
from numtorch.core.spec import make_spec
from numtorch.core.storage import BorrowedStorage
from numtorch.core.tensor import Tensor, wrap
from numtorch.kernels.cpu import foreign_memory

VERSION = (1, 0)
_READ_ONLY, _IS_COPIED = 1, 2
_LEGACY, _VERSIONED = b"dltensor", b"dltensor_versioned"
# A capsule keeps only a pointer to its name, and may outlive this module.
_USED = {_LEGACY: b"used_dltensor", _VERSIONED: b"used_dltensor_versioned"}
ctypes.pythonapi.Py_IncRef(ctypes.py_object(tuple(_USED.values())))

_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}
_CODES |= {"float8_e4m3fn": 10, "float8_e4m3fnuz": 11, "float8_e5m2": 12, "float8_e5m2fnuz": 13, "float8_e8m0fnu": 14}
_TYPES = {
    dtype: (_CODES.get(name) or _CODES[name.rstrip("0123456789")], 8 * dtype.itemsize, 1)
    for name, dtype in dtypes.BY_NAME.items()
}
_DTYPES = {fields: dtype for dtype, fields in _TYPES.items()}


class DLDeviceType(enum.IntEnum):
    """The kinds of device that DLPack names."""

    kDLCPU = 1
    kDLCUDA = 2
    kDLCUDAHost = 3
    kDLOpenCL = 4
    kDLVulkan = 7
    kDLMetal = 8
    kDLVPI = 9
    kDLROCM = 10
    kDLROCMHost = 11
    kDLExtDev = 12
    kDLCUDAManaged = 13
    kDLOneAPI = 14
    kDLWebGPU = 15
    kDLHexagon = 16
    kDLMAIA = 17


class _Description(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Legacy(ctypes.Structure):
    _fields_ = (("tensor", _Description), ("context", ctypes.c_void_p), ("deleter", ctypes.c_void_p))
    major, flags = VERSION[0], 0


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Description),
    )


def _capsule_function(name: str, result: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((f"PyCapsule_{name}", ctypes.pythonapi))


_is_valid = _capsule_function("IsValid", ctypes.c_int)
_pointer = _capsule_function("GetPointer", ctypes.c_void_p)
_rename = _capsule_function("SetName", ctypes.c_int)


def _opened(capsule: object) -> tuple[bytes, Any]:
    for name, layout in ((_VERSIONED, _Versioned), (_LEGACY, _Legacy)):
        if _is_valid(capsule, name):
            return name, layout.from_address(_pointer(capsule, name))
    if any(_is_valid(capsule, name) for name in _USED.values()):
        raise RuntimeError("from_dlpack(): the capsule has been consumed already, which can happen only once")
    raise RuntimeError(f"from_dlpack(): expected a DLPack capsule or an object with __dlpack__, got {type(capsule)}")


def device_pair(device: Device) -> tuple[DLDeviceType, int]:
    if device.type not in ("cpu", "cuda"):
        raise BufferError(f"DLPack has no device for {device}")
    return DLDeviceType.kDLCPU if device.type == "cpu" else DLDeviceType.kDLCUDA, device.index or 0


def device_of(kind: int, index: int) -> Device:
    if kind in (DLDeviceType.kDLCPU, DLDeviceType.kDLCUDAHost):
        return CPU
    if kind in (DLDeviceType.kDLCUDA, DLDeviceType.kDLCUDAManaged):
        return as_device(index)
    raise BufferError(f"numtorch has no back end for DLPack's device type {int(kind)}")


def to_capsule(tensor: Tensor, is_versioned: bool = False, is_copy: bool = False) -> Any:
    """A capsule that keeps the tensor's memory alive."""
    dtype, device = tensor._spec.dtype, device_pair(tensor.device)
    if tensor._spec.math_bits:
        raise BufferError("DLPack has no conjugate or negative views; call resolve_conj().resolve_neg() first")
    if tensor._storage._is_read_only and not is_versioned:
        raise BufferError("only a versioned DLPack capsule can mark a tensor read-only; pass max_version, or a clone()")
    words = array_over(tensor, "complex128" if dtype.itemsize == 16 else f"u{dtype.itemsize}")
    capsule = words.__dlpack__(max_version=VERSION if is_versioned else None)
    managed = _opened(capsule)[1]
    description = managed.tensor
    description.code, description.bits, description.lanes = _TYPES[dtype]
    description.data, (description.device_type, description.device_id) = tensor._ptr, device
    if is_versioned and is_copy:
        managed.flags |= _IS_COPIED
    return capsule


def from_capsule(capsule: object) -> Tensor:
    """A tensor that owns what the capsule owned. After an error the capsule still does."""
    name, managed = _opened(capsule)
    if managed.major != VERSION[0]:
        raise BufferError(f"from_dlpack(): the capsule is of DLPack {managed.major}, and numtorch reads {VERSION[0]}")
    given = managed.tensor
    if (dtype := _DTYPES.get((given.code, given.bits, given.lanes))) is None:
        raise BufferError(f"from_dlpack(): no dtype has code {given.code}, {given.bits} bits and {given.lanes} lanes")
    device, address = device_of(given.device_type, given.device_id), given.data + given.byte_offset
    shape = tuple(given.shape[: given.ndim])
    strides = tuple(given.strides[: given.ndim]) if given.strides else shapes.contiguous_strides(shape)
    if 0 not in shape and any(stride < 0 and size > 1 for size, stride in zip(shape, strides, strict=True)):
        raise BufferError(f"from_dlpack(): a tensor cannot have the negative strides {strides}; pass a copy")
    if device is not CPU and address % dtype.itemsize:
        raise BufferError(f"from_dlpack(): a GPU cannot read {dtype} at the unaligned address {address:#x}")
    spec = make_spec(shape, tuple(map(abs, strides)), dtype, device)
    owner = foreign_memory.take_over(ctypes.addressof(managed), managed.deleter, lambda: _rename(capsule, _USED[name]))
    return wrap(spec, BorrowedStorage(owner, address, spec.nbytes, device, bool(managed.flags & _READ_ONLY)), address)
