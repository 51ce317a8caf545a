"""The DLPack protocol, by which array libraries share memory."""

from __future__ import annotations

from typing import Any

from numtorch.aten.define import export
from numtorch.aten.memory.copying import plain_copy
from numtorch.aten.tensor.cuda import LEGACY_DEFAULT_STREAM, is_pinned, stream_number
from numtorch.core.device import CPU, DeviceLike, as_device, cuda_backend
from numtorch.core.interception import Audience
from numtorch.core.tensor import Tensor, tensor_method
from numtorch.kernels.recording import needs_values

_NO_STREAM, _PER_THREAD_STREAM = -1, 2


@tensor_method
def __dlpack_device__(self: Tensor) -> tuple[Any, int]:
    """The tensor's `DLDeviceType`, and its device's number."""
    from numtorch.core import dlpack

    if self.is_meta:
        raise ValueError("__dlpack_device__(): DLPack has no device for meta")
    return (dlpack.DLDeviceType.kDLCUDAHost, 0) if is_pinned(self) else dlpack.device_pair(self.device)


def _make_wait(stream: int | None, tensor: Tensor) -> None:
    """The consumer's stream waits for what is queued on the current one."""
    if stream == _PER_THREAD_STREAM:
        raise BufferError("__dlpack__(): the per-thread default stream, 2, is not supported")
    if stream is not None and stream < 1:
        raise AssertionError(f"__dlpack__(): stream={stream} is no CUDA stream; the default one is 1")
    if (stream := stream or LEGACY_DEFAULT_STREAM) != stream_number(tensor.device):
        gpu = cuda_backend().gpu.find_gpu(tensor.device.index)
        waiting = gpu.default_stream if stream == LEGACY_DEFAULT_STREAM else cuda_backend().foreign_stream(gpu, stream)
        waiting.follow(gpu.current_stream())


@tensor_method
def __dlpack__(
    self: Tensor,
    *,
    stream: int | None = _NO_STREAM,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """A capsule over this tensor's memory, or a copy's, for another library's `from_dlpack`."""
    from numtorch.core import dlpack

    needs_values("__dlpack__()")
    if self.requires_grad:
        raise BufferError("__dlpack__(): the tensor requires grad. Use tensor.detach() instead.")
    if stream is not None and type(stream) is not int:
        raise TypeError(f"__dlpack__(): stream must be an int or None, not {type(stream).__name__}")
    if self.is_meta:
        raise BufferError("__dlpack__(): a meta tensor has no memory")
    source = self.device
    device = source if dl_device is None else dlpack.device_of(*dl_device)
    if copy is False and device is not source:
        raise ValueError(f"__dlpack__(): copy=False, but only a copy can go from {source} to {device}")
    if source is device is CPU and stream not in (None, _NO_STREAM):
        raise AssertionError("__dlpack__(): the CPU has no streams; pass stream=None")
    is_copy = bool(copy) or device is not source
    result = plain_copy(self, device=device) if is_copy else self
    if result.is_cuda and stream != _NO_STREAM:
        _make_wait(stream, result)
    return dlpack.to_capsule(result, max_version is not None and max_version[0] >= 1, is_copy)


@export
def to_dlpack(data: Tensor) -> Any:
    """A capsule over the tensor's memory, in DLPack's unversioned form. It can be consumed once."""
    from numtorch.core import dlpack

    if not isinstance(data, Tensor):
        raise TypeError(f"to_dlpack(): expected a Tensor, not {type(data).__name__}")
    needs_values("to_dlpack()")
    return dlpack.to_capsule(data)


@export(audience=Audience.NOBODY)
def from_dlpack(ext_tensor: Any, *, device: DeviceLike | None = None, copy: bool | None = None) -> Tensor:
    """A tensor over the memory of a capsule or an object with `__dlpack__`. `copy` demands a copy, or forbids one."""
    from numtorch.core import dlpack

    needs_values("from_dlpack()")
    if not hasattr(ext_tensor, "__dlpack__"):
        if device is not None or copy is not None:
            raise AssertionError("from_dlpack(): device and copy apply to an object with __dlpack__, not to a capsule")
        return dlpack.from_capsule(ext_tensor)
    source = dlpack.device_of(*ext_tensor.__dlpack_device__())
    target = source if device is None else as_device(device)
    dlpack.device_pair(target)
    if copy is False and target is not source:
        raise ValueError(f"from_dlpack(): copy=False, but only a copy can go from {source} to {target}")
    stream = {} if source is CPU else {"stream": stream_number(source)}
    # Few producers can reach another device, so a move is made here.
    asked = {} if copy is None or target is not source else {"copy": copy}
    try:
        capsule, is_copy = ext_tensor.__dlpack__(**stream, **asked, max_version=dlpack.VERSION), asked.get("copy")
    except TypeError:  # it is older than these keywords
        capsule, is_copy = ext_tensor.__dlpack__(**stream), False
    result = dlpack.from_capsule(capsule)
    if result.device is not target or (copy and not is_copy):
        return plain_copy(result, device=target)
    return result
