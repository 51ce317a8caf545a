"""Changing in place which elements a tensor sees, and in what shape."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numtorch.aten.define import composite
from numtorch.aten.tensor.storages import TypedStorage, resize_storage
from numtorch.autograd import inference_mode, is_grad_enabled
from numtorch.autograd.views import move_history
from numtorch.core import Dims, Sizes, Storage, Tag
from numtorch.core.dispatch_keys import WRAPPERS
from numtorch.core.formats import MemoryFormat, in_format, preserve_format, suggested_format
from numtorch.core.levels import LevelTensor
from numtorch.core.spec import Spec, check_same_device, check_same_dtype
from numtorch.core.tensor import Tensor, wrap_at


def _become(op: str, input: Tensor, take: Callable[[Tensor], Tensor]) -> Tensor:
    """Make the tensor the view `take(input)`, with that view's history."""
    if isinstance(input, LevelTensor):
        view = take(input)
        input._become(view)
        move_history(input, view._edge)
        return input
    if input.grad_fn is None:
        if input.requires_grad and is_grad_enabled():
            raise RuntimeError(f"{op}(): a leaf Variable that requires grad is being used in an in-place operation")
        input.data = take(input.detach())
    else:
        with inference_mode(False):  # with grad mode on, else the history would be that of the old shape
            view = take(input)
        input._spec, input._offset, input._cached_ptr = view._spec, view._offset, view._cached_ptr
        move_history(input, view._edge)
    input._storage._version += 1
    return input


def _make_room(op: str, tensor: Tensor, spec: Spec, offset: int) -> None:
    if spec.numel and offset + spec.nbytes > tensor._storage._nbytes:
        resize_storage(op, tensor, offset + spec.nbytes)


@composite(tags={Tag.inplace_view}, overloads="default; dim; dims")
def squeeze_(input: Tensor, dim: Dims | None = None) -> Tensor:
    """`squeeze`, in place."""
    return _become("squeeze_", input, lambda x: x.squeeze(dim))


@composite(tags={Tag.inplace_view})
def unsqueeze_(input: Tensor, dim: int) -> Tensor:
    """`unsqueeze`, in place."""
    return _become("unsqueeze_", input, lambda x: x.unsqueeze(dim))


@composite(tags={Tag.inplace_view})
def t_(input: Tensor) -> Tensor:
    """`t`, in place."""
    return _become("t_", input, lambda x: x.t())


@composite(aliases=("swapaxes_", "swapdims_"), tags={Tag.inplace_view})
def transpose_(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """`transpose`, in place."""
    return _become("transpose_", input, lambda x: x.transpose(dim0, dim1))


@composite(function=True, tags={Tag.inplace_view})
def as_strided_(input: Tensor, size: Dims, stride: Dims, storage_offset: int | None = None) -> Tensor:
    """`as_strided`, in place."""
    return _become("as_strided_", input, lambda x: x.as_strided(size, stride, storage_offset))


@composite(
    tags={Tag.inplace_view},
    overloads="default; source_Tensor; source_Storage; source_Tensor_storage_offset; source_Storage_storage_offset",
)
def set_(
    input: Tensor,
    source: Any = None,
    storage_offset: int | None = None,
    size: Dims | None = None,
    stride: Dims | None = None,
) -> Tensor:
    """Share the memory of a tensor or a storage, whole or as `size` and `stride` say. With no source, become empty."""
    if source is None:
        source = input.new_empty(0)
    elif isinstance(source, Storage | TypedStorage):
        if getattr(source, "dtype", input.dtype) is not input.dtype:
            raise RuntimeError(f"set_(): expected a storage of {input.dtype}, or an untyped one")
        source = source.untyped()  # type: ignore[union-attr]
        spec = input._spec.reshaped([source.nbytes() // input.itemsize]).like(device=source.device)
        source = wrap_at(spec, source, 0)
    elif not isinstance(source, Tensor):
        raise TypeError(f"set_(): 'source' must be a Tensor or a storage, not {type(source).__name__}")
    if is_grad_enabled() and (input.requires_grad or source.requires_grad):
        raise RuntimeError("set_(): has no derivative, but a tensor requires grad. Call it under no_grad().")
    check_same_device("set_", input._spec, source._spec)
    check_same_dtype("set_", input._spec, source._spec)
    if size is not None:
        start = source.storage_offset() + (storage_offset or 0)
        strides = stride or input._spec.reshaped(size).strides
        keeps_shape = size == input.shape and stride in (None, input.stride())  # then PyTorch never grows the storage
        if len(strides) == len(size) and start >= 0 and not keeps_shape:
            _make_room("set_", source, source._spec.restrided(size, strides), start * source.itemsize)
        source = source.as_strided(size, strides, start)
    elif storage_offset is not None or stride is not None:
        raise TypeError("set_(): 'storage_offset' and 'stride' need 'size'")
    input.data = source
    input._storage._version += 1
    return input


@composite(function=False)
def is_set_to(input: Tensor, tensor: Tensor) -> bool:
    """Whether both see the same memory in the same way."""
    return input.untyped_storage() is tensor.untyped_storage() and (
        (input._offset, input.shape, input.stride()) == (tensor._offset, tensor.shape, tensor.stride())
    )


@composite(tags={Tag.inplace_view})
def resize_(input: Tensor, size: Sizes, *, memory_format: MemoryFormat | None = None) -> Tensor:
    """Give the tensor a new contiguous shape. New elements are uninitialised. Its storage grows if it must."""
    spec = input._spec.reshaped(size)
    if memory_format is preserve_format:
        raise RuntimeError("resize_(): preserve_format names no order to bring the tensor into")
    if memory_format is not None:
        spec = in_format(spec, memory_format)
    if spec.shape == input._spec.shape and (memory_format is None or spec.strides == input._spec.strides):
        _make_room("resize_", input, input._spec, input._offset)  # the storage itself may have been shrunk
        return input
    if input._keys & WRAPPERS:
        raise RuntimeError(f"resize_(): a {type(input).__name__} has no memory of its own to resize")
    if input.requires_grad:
        raise RuntimeError("resize_(): cannot resize a tensor that requires grad")
    _make_room("resize_", input, spec, input._offset)
    input._storage._version += 1
    input._spec = spec.with_math_bits(input._spec.math_bits)
    return input


@composite(function=False)
def resize(input: Tensor, size: Sizes) -> Tensor:
    """`reshape`, under an old name."""
    return input.reshape(size)


@composite(function=False)
def resize_as(input: Tensor, tensor: Tensor) -> Tensor:
    """`reshape_as`, under an old name."""
    return input.reshape(tensor.shape)


@composite(function=True, tags={Tag.inplace_view})
def resize_as_(input: Tensor, the_template: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
    """`resize_` to the shape of another tensor."""
    if memory_format is preserve_format:
        memory_format = suggested_format(the_template._spec)
    return resize_(input, the_template.shape, memory_format=memory_format)
