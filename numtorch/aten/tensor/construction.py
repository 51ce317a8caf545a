"""Tensors from Python data, arrays and buffers."""

from __future__ import annotations

import array
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import composite, export
from numtorch.aten.define.decorators import FUNCTIONS
from numtorch.aten.define.factory import check_layout
from numtorch.aten.memory.copying import as_leaf, plain_copy
from numtorch.aten.tensor.cuda import from_cuda_array
from numtorch.aten.tensor.dlpack import from_dlpack
from numtorch.aten.tensor.python_data import from_python
from numtorch.core import levels
from numtorch.core.device import DeviceLike, as_device, defaults
from numtorch.core.formats import Layout
from numtorch.core.interception import Audience
from numtorch.core.numpy_exchange import from_numpy, is_array
from numtorch.core.pytree import leaves
from numtorch.core.shapes import Symbolic
from numtorch.core.tensor import Tensor, tensor_method
from numtorch.core.warning import warn_once
from numtorch.dtypes import DType

export(from_numpy, audience=Audience.NOBODY)


def _shared(data: Any, dtype: DType | None) -> Any:
    """A tensor over the memory of a storage, or of an array on the CPU or a GPU. Anything else stays as it is."""
    if isinstance(data, Tensor | list):
        return data
    if is_array(data):
        return from_numpy(data)
    if hasattr(data, "_read_as"):
        return data._read_as(dtype)
    if hasattr(data, "__cuda_array_interface__"):
        return from_cuda_array(data)
    return from_dlpack(data) if hasattr(data, "__dlpack__") else data


def _traced(data: Any) -> Tensor:
    """In ops, since some of its items have no values yet."""
    if isinstance(data, list | tuple):
        return FUNCTIONS["stack"](list(map(_traced, data)))
    return data.detach().reshape(()) if isinstance(data, Tensor) else FUNCTIONS["full"]((), data)


@export(audience=Audience.MODES)
def tensor(
    data: Any,
    *,
    dtype: DType | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A new leaf with a copy of `data`: a number, nested sequences of numbers, an array or a tensor.

    A storage is not copied, but shared.
    """
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    device = defaults.device if device is None else device
    target = None if device is None else as_device(device)
    if isinstance(source := _shared(data, dtype), Tensor) and hasattr(data, "_read_as"):
        result = source
    elif isinstance(source, Tensor):
        result = plain_copy(source, dtype=dtype, device=target)
    elif levels.current() and any(isinstance(each, Symbolic | levels.LevelTensor) for each in leaves(data)):
        result = _traced(data).to(dtype)
    else:
        result = from_python(data, dtype)
    return as_leaf(result if target is None else result.to(target), requires_grad, pin_memory)


@export(audience=Audience.MODES)
def as_tensor(data: Any, *, dtype: DType | None = None, device: DeviceLike | None = None) -> Tensor:
    """Like `tensor`, but it shares an array's or a tensor's memory where it can, and keeps a tensor's history."""
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    data, device = _shared(data, dtype), defaults.device if device is None else device
    if not isinstance(data, Tensor):
        return tensor(data, dtype=dtype, device=device)
    return data if dtype is device is None else data.to(dtype=dtype, device=device)


@export(audience=Audience.MODES)
def asarray(
    obj: Any,
    *,
    dtype: DType | None = None,
    device: DeviceLike | None = None,
    copy: bool | None = None,
    requires_grad: bool | None = None,
) -> Tensor:
    """`as_tensor`, which also takes a DLPack capsule, or a buffer's bytes as `dtype`.

    `copy` demands a copy, or forbids one.
    """
    if isinstance(obj, bytes | bytearray | memoryview | array.array):
        obj = frombuffer(obj, dtype=dtype or dtypes.get_default_dtype())
    source = from_dlpack(obj) if type(obj).__name__ == "PyCapsule" else _shared(obj, dtype)
    result = as_tensor(source, dtype=dtype, device=device)
    if copy is False and result is not source:
        raise ValueError("asarray(): copy=False, but only a copy can have that dtype and device, or hold Python data")
    result = result.clone() if copy and result is source else result
    if requires_grad is None or requires_grad == result.requires_grad:
        return result
    return result.requires_grad_() if requires_grad else result.detach()


@tensor_method
def new_tensor(
    self: Tensor,
    data: Any,
    *,
    dtype: DType | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
    layout: Layout | None = None,
    pin_memory: bool = False,
) -> Tensor:
    """`tensor`, by default with this tensor's dtype and device."""
    check_layout("new_tensor", layout)
    device = self.device if device is None else device
    return tensor(data, dtype=dtype or self.dtype, device=device, requires_grad=requires_grad, pin_memory=pin_memory)


@export(audience=Audience.NOBODY)
def frombuffer(buffer: Any, *, dtype: DType, count: int = -1, offset: int = 0, requires_grad: bool = False) -> Tensor:
    """A vector over the buffer's own memory: `count` elements, or all, from byte `offset` on."""
    import numpy as np

    dtype = dtypes.as_dtype(dtype)
    try:
        memory = np.frombuffer(buffer, np.uint8)
    except TypeError:
        raise ValueError(f"frombuffer(): {type(buffer).__name__} does not have the buffer protocol") from None
    if not memory.flags.writeable:
        warn_once(
            "frombuffer(): The given buffer is not writable. Nor is the tensor: call clone() before writing to it."
        )
    nbytes = len(memory) - offset if count < 0 else count * dtype.itemsize
    if offset < 0 or not 0 < nbytes <= len(memory) - offset or nbytes % dtype.itemsize:
        raise ValueError(
            f"frombuffer(): a buffer of {len(memory)} bytes, with offset={offset} and count={count}, "
            f"does not give a whole, positive number of {dtype} elements"
        )
    return as_leaf(from_numpy(memory[offset : offset + nbytes]).view(dtype), requires_grad)


@export(audience=Audience.NOBODY)
def is_tensor(obj: object) -> bool:
    """Whether `obj` is a Tensor."""
    return isinstance(obj, Tensor)


def _checked(op: str, input: Any) -> Tensor:
    if not isinstance(input, Tensor):
        raise TypeError(f"{op}(): argument 'input' must be a Tensor, not {type(input).__name__}")
    return input


@export
def is_floating_point(input: Tensor) -> bool:
    """Whether the tensor's dtype is a real floating-point one."""
    return _checked("is_floating_point", input).is_floating_point()


@export
def is_complex(input: Tensor) -> bool:
    """Whether the tensor's dtype is a complex one."""
    return _checked("is_complex", input).is_complex()


@export
def numel(input: Tensor) -> int:
    """The number of elements."""
    return _checked("numel", input).numel()


@composite(method=False)
def is_signed(input: Tensor) -> bool:
    """Whether the dtype has negative numbers."""
    return input.dtype.is_signed


@composite()
def is_same_size(input: Tensor, other: Tensor) -> bool:
    """Whether the shapes are equal."""
    return input.shape == other.shape


@composite()
def is_nonzero(input: Tensor) -> bool:
    """Whether the one element is not zero."""
    return bool(input)


@composite(function=True, method=False)
def _shape_as_tensor(input: Tensor) -> Tensor:
    """The shape, as a vector of int64 on the CPU."""
    return from_python(list(input.shape), dtypes.int64)
