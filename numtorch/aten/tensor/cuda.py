"""What tensors have for working with GPUs: pinned memory, streams, and exchange with other CUDA libraries."""

from __future__ import annotations

from typing import Any

from numtorch import dtypes
from numtorch.aten.memory.copying import _pin_memory
from numtorch.core import make_spec, shapes
from numtorch.core.device import Device, as_device, cuda_backend
from numtorch.core.storage import BorrowedStorage
from numtorch.core.tensor import Tensor, tensor_method, wrap

_TYPE_STRINGS = {
    dtype: f"{'<' if dtype.itemsize > 1 else '|'}{dtype._name[0]}{dtype.itemsize}"
    for dtype in dtypes.ALL
    if dtype is not dtypes.bfloat16
}
LEGACY_DEFAULT_STREAM = 1


def stream_number(device: Device) -> int:
    """The GPU's current stream, as the protocols for exchange name it. They forbid 0."""
    return int(cuda_backend().gpu.find_gpu(device.index).current_stream().handle) or LEGACY_DEFAULT_STREAM


def _lease(tensor: Tensor) -> Any:
    owner = tensor._storage._root()._owner
    return owner if hasattr(owner, "record_stream") else None


@tensor_method
def is_pinned(self: Tensor) -> bool:
    """Whether this is in memory that `pin_memory` gave."""
    return self.is_cpu and _lease(self) is not None


@tensor_method
def pin_memory(self: Tensor) -> Tensor:
    """This tensor in page-locked memory, from which a `non_blocking` copy to a GPU overlaps with other work."""
    return self if is_pinned(self) else _pin_memory(self)


@tensor_method
def _record_stream(self: Tensor, stream: Any) -> None:
    if lease := _lease(self):
        lease.record_stream(stream)


@tensor_method
def record_stream(self: Tensor, s: Any) -> None:
    """Keep this tensor's memory from being reused until the work that is queued on `s` when it is freed has run."""
    if not self.is_cuda:
        raise NotImplementedError(f"record_stream(): expected a CUDA tensor, got one on {self.device}")
    if not hasattr(s, "_stream"):
        raise TypeError(f"record_stream(): expected a Stream, not {type(s).__name__}")
    _record_stream(self, s._stream)


@tensor_method
def get_device(self: Tensor) -> int:
    """The number of the tensor's GPU; -1 if it is on none."""
    return -1 if self.device.index is None else self.device.index


def _cuda_array_interface(self: Tensor) -> dict[str, Any]:
    """Version 3 of Numba's protocol, by which CuPy and others share this tensor's memory."""
    spec = self._spec
    if not self.is_cuda or spec.dtype not in _TYPE_STRINGS:  # an AttributeError, so that `hasattr` says no
        raise AttributeError(f"a tensor of {spec.dtype} on {spec.device} has no __cuda_array_interface__")
    if self.requires_grad:
        raise RuntimeError("__cuda_array_interface__: the tensor requires grad. Use tensor.detach() instead.")
    return {
        "version": 3,
        "shape": spec.shape,
        "typestr": _TYPE_STRINGS[spec.dtype],
        "strides": None if spec.is_contiguous else tuple(stride * spec.dtype.itemsize for stride in spec.strides),
        "data": (self.data_ptr(), self._storage._is_read_only),
        "stream": stream_number(spec.device),
    }


Tensor.__cuda_array_interface__ = property(_cuda_array_interface)  # type: ignore[attr-defined]


def from_cuda_array(owner: Any) -> Tensor:
    """A tensor over the memory of an object with `__cuda_array_interface__`, which it keeps alive."""
    interface = owner.__cuda_array_interface__
    dtype = next((dtype for dtype, text in _TYPE_STRINGS.items() if text == interface["typestr"]), None)
    if dtype is None or interface.get("mask") is not None:
        raise TypeError(f"as_tensor(): cannot share a CUDA array of {interface['typestr']!r}, or one with a mask")
    (address, is_read_only), shape = interface["data"], shapes.as_ints(interface["shape"])
    in_bytes = interface.get("strides") or [stride * dtype.itemsize for stride in shapes.contiguous_strides(shape)]
    if any(count < 0 or count % dtype.itemsize for count in (address, *in_bytes)):
        raise ValueError(f"as_tensor(): the address and the strides {in_bytes} must be whole, non-negative elements")
    gpu = cuda_backend().gpu_holding(address)
    if interface.get("stream"):
        gpu.current_stream().follow(cuda_backend().foreign_stream(gpu, interface["stream"]))
    spec = make_spec(shape, tuple(count // dtype.itemsize for count in in_bytes), dtype, as_device(gpu.index))
    return wrap(spec, BorrowedStorage(owner, address, spec.nbytes, spec.device, is_read_only), address)
