"""The options that all factories take: `dtype`, `layout`, `device`, `requires_grad`, `pin_memory`, `memory_format`.

A factory gets its result's spec from one of the three plans, fills a tensor, and returns it through `as_leaf`.
"""

from __future__ import annotations

from numtorch import dtypes
from numtorch.aten.memory.buffers import memory_of
from numtorch.aten.memory.copying import allocate_pinned
from numtorch.core.device import CPU, Device, defaults, get_default_device
from numtorch.core.formats import Layout, MemoryFormat, in_format, preserve_format, strided
from numtorch.core.shapes import Shape
from numtorch.core.spec import Spec, contiguous_spec, planned
from numtorch.core.tensor import Tensor
from numtorch.dtypes import DType


def check_layout(op: str, layout: Layout | None) -> None:
    if layout is not None and layout is not strided:
        raise TypeError(f"{op}(): argument 'layout' must be a layout, not {type(layout).__name__}")


def fresh_spec(
    op: str,
    size: Shape,
    dtype: DType | None,
    layout: Layout | None,
    device: Device | None,
    memory_format: MemoryFormat | None = None,
) -> Spec:
    """For `zeros` and its kin: of the default dtype and on the default device, unless the options say otherwise."""
    return _fresh_spec(op, size, dtype, layout, device or (defaults.device and get_default_device()), memory_format)


@planned
def _fresh_spec(
    op: str,
    size: Shape,
    dtype: DType | None,
    layout: Layout | None,
    device: Device | None,
    memory_format: MemoryFormat | None,
) -> Spec:
    check_layout(op, layout)
    if memory_format is preserve_format:
        raise RuntimeError(f"{op}(): there is no input whose memory format could be preserved")
    spec = contiguous_spec(size, dtype or dtypes.get_default_dtype(), device or CPU)
    return spec if memory_format is None else in_format(spec, memory_format)


@planned
def new_spec(
    op: str,
    input: Spec,
    size: Shape,
    dtype: DType | None,
    layout: Layout | None,
    device: Device | None,
) -> Spec:
    """For `new_zeros` and its kin: the input's dtype and device are the defaults."""
    return fresh_spec(op, size, dtype or input.dtype, layout, device or input.device)


@planned
def like_spec(
    op: str,
    input: Spec,
    dtype: DType | None,
    layout: Layout | None,
    device: Device | None,
    memory_format: MemoryFormat | None,
) -> Spec:
    """For `zeros_like` and its kin: the input's shape, and by default its order of dimensions too."""
    check_layout(op, layout)
    return in_format(input, memory_format, dtype, device)


def pinned(source: Tensor) -> Tensor:
    """A copy in page-locked memory, with the same strides."""
    result = allocate_pinned(source._spec)
    memory_of(result)[:] = memory_of(source)
    return result


def as_leaf(result: Tensor, requires_grad: bool, pin_memory: bool = False) -> Tensor:
    if pin_memory:
        result = pinned(result)
    return result.requires_grad_() if requires_grad else result
