"""Convolution on cuDNN, which takes dense operands in one memory format, over 2 or 3 dimensions."""

from __future__ import annotations

from collections.abc import Callable

from numtorch.aten.define.tuned import can_fuse
from numtorch.aten.nn.windows import Window
from numtorch.core.formats import MemoryFormat, contiguous_format
from numtorch.core.shapes import Shape
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.kernels.recording import needs_values

_ROLES = ("images", "weight", "maps")


@planned
def _plan(
    result: Spec, made: str, shapes: tuple[Shape, ...], memory_format: MemoryFormat, window: Window
) -> Callable[..., bool]:
    stride, padding, dilation = window.stride, window.padding, window.dilation
    # A transposed convolution's output padding may leave room for more windows. To cuDNN the shapes then disagree.
    for size, reach, margin, step in zip(shapes[0][2:], window.reach, padding, stride, strict=True):
        if size + 2 * margin - reach >= step:
            return lambda *addresses: False
    if len(stride) == 1:
        shapes = tuple((*shape[:2], 1, shape[2]) for shape in shapes)
        stride, padding, dilation = (1, *stride), (0, *padding), (1, *dilation)
    is_channels_last = memory_format is not contiguous_format
    return result.templates.plan_convolution(made, result.dtype, shapes, is_channels_last, stride, padding, dilation)


def product(spec: Spec, memory_format: MemoryFormat, window: Window, **given: Tensor) -> Tensor | None:
    """Given two of `images`, `weight` and `maps`, the third. None where cuDNN is absent or off, or declines."""
    if spec.device.type != "cuda" or not (can_fuse(spec) and spec.templates.uses_cudnn()):
        return None
    if not all(each.numel() for each in given.values()):
        return None
    needs_values("choosing an engine of cuDNN")
    (made,), result = _ROLES - given.keys(), allocate(spec)
    operands = [result if role == made else given[role].contiguous(memory_format=memory_format) for role in _ROLES]
    launch = _plan(spec, made, tuple(each._spec.shape for each in operands), memory_format, window)
    return result if launch(*(each._ptr for each in operands)) else None
