"""Sliding windows over the trailing dimensions: what convolution, pooling, `fold` and `unfold` share."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.aten.define.decorators import composite, primitive
from numtorch.aten.define.tuned import FUNCTIONAL, widened
from numtorch.aten.memory.copying import copied
from numtorch.aten.shape.padding import constant_pad_nd
from numtorch.core.formats import in_format, suggested_format
from numtorch.core.schema import Dims
from numtorch.core.shapes import Shape
from numtorch.core.spec import Spec
from numtorch.core.tensor import Tensor
from numtorch.dtypes import Number
from numtorch.kernels.cpu.stencil import Slide
from numtorch.kernels.space import Planes


class Window(NamedTuple):
    """Each field has a number for each spatial dimension."""

    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    counts: Shape  # of places where it stops

    @property
    def reach(self) -> Shape:
        """How many elements all its stops span, padding included."""
        return tuple(
            (count - 1) * stride + (kernel - 1) * dilation + 1
            for kernel, stride, _, dilation, count in zip(*self, strict=True)
        )


def offset_of(indices: Iterable[int], strides: Iterable[int]) -> int:
    return sum(map(operator.mul, indices, strides))


def per_dim(op: str, name: str, values: Shape, rank: int, least: int) -> Shape:
    """One number stands for all dimensions."""
    if len(values) not in (1, rank):
        raise RuntimeError(f"{op}(): expected one number or {rank} for '{name}', got {list(values)}")
    if min(values) < least:
        raise RuntimeError(f"{op}(): '{name}' must be at least {least}, got {list(values)}")
    return values * (rank // len(values))


def slide(
    op: str, sizes: Shape, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil_mode: bool = False
) -> Window:
    """With `ceil_mode` the last window may hang over the end, but must start before the padding there."""
    rank, counts = len(sizes), []
    kernel, stride = per_dim(op, "kernel_size", kernel, rank, 1), per_dim(op, "stride", stride, rank, 1)
    padding, dilation = per_dim(op, "padding", padding, rank, 0), per_dim(op, "dilation", dilation, rank, 1)
    for size, taps, step, margin, gap in zip(sizes, kernel, stride, padding, dilation, strict=True):
        count = (size + 2 * margin - (taps - 1) * gap - 1 + (step - 1) * ceil_mode) // step + 1
        counts.append(count - (ceil_mode and (count - 1) * step >= size + margin))
    if min(counts) < 1:
        raise RuntimeError(
            f"{op}(): a kernel of {list(kernel)} with dilation {list(dilation)} does not fit in sizes {list(sizes)} "
            f"with padding {list(padding)}"
        )
    return Window(kernel, stride, padding, dilation, tuple(counts))


def check_images(op: str, input: Spec, rank: int) -> None:
    if input.ndim not in (rank + 1, rank + 2) or 0 in input.shape[-rank - 1 :]:
        raise RuntimeError(
            f"{op}(): expected {rank + 1} dimensions that are not empty, or a batch of those, got {list(input.shape)}"
        )


def resized(input: Spec, sizes: Sequence[int]) -> Spec:
    """A result with other spatial sizes. A batch of images or volumes keeps its memory format."""
    spec = input.reshaped((*input.shape[: input.ndim - len(sizes)], *sizes))
    return in_format(spec, suggested_format(input)) if input.ndim == len(sizes) + 2 else spec


def in_format_of(input: Tensor, result: Tensor, rank: int) -> Tensor:
    """`result` in the memory format that `resized` gives."""
    spec = input._spec
    return result.contiguous(suggested_format(spec)) if spec.ndim == rank + 2 else result.contiguous()


def with_adjacent_lanes(images: Tensor) -> Tensor:
    """With its rows or its channels contiguous, as a canvas needs."""
    spec = images._spec
    return images if spec.strides[-1] == 1 or spec.strides[1] == 1 else copied(images, spec.reshaped(spec.shape))


def as_planes(spec: Spec) -> Planes:
    """Of a batch with one or two spatial dimensions. A stride that is never taken gets the value that suits best."""
    samples, channels, height, width = (*spec.shape[:2], 1, *spec.shape[2:]) if spec.ndim == 3 else spec.shape
    column_stride = spec.strides[-1] if width > 1 or spec.strides[1] == 1 else 1
    row_stride = spec.strides[-2] if height > 1 else width * column_stride
    return Planes(samples, channels, height, width, spec.strides[0], spec.strides[1], row_stride, column_stride)


def as_slides(window: Window) -> tuple[Slide, Slide]:
    """Of one or two dimensions."""
    *_, down, across = Slide(1, 1, 0, 1), *map(Slide, *window[:4])
    return down, across


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """A vector that broadcasts along one of `rank` trailing dimensions."""
    return vector.view(vector.shape[0], *[1] * (rank - 1 - dim))


def padded(input: Tensor, window: Window, value: Number = 0) -> Tensor:
    sizes, amounts = input.shape[-len(window.kernel) :], []
    for size, margin, reach in zip(sizes, window.padding, window.reach, strict=True):
        amounts += [max(reach - margin - size, 0), margin]
    return constant_pad_nd(input, amounts[::-1], value) if any(amounts) else input


def windows_of(canvas: Tensor, window: Window) -> Tensor:
    """A view [..., *kernel, *counts] of a tensor that has its padding."""
    rank, spec = len(window.kernel), canvas._spec
    steps = map(math.prod, zip(spec.strides[-rank:] * 2, window.dilation + window.stride, strict=True))
    return canvas.as_strided((*spec.shape[:-rank], *window.kernel, *window.counts), (*spec.strides[:-rank], *steps))


def blank_canvas(like: Tensor, shape: Shape, window: Window) -> tuple[Tensor, Tensor]:
    """Zeros with room for the padding, and the view of them that has `shape`."""
    rank = len(window.kernel)
    spans = [slice(margin, margin + size) for margin, size in zip(window.padding, shape[-rank:], strict=True)]
    sizes = [max(span.stop, reach) for span, reach in zip(spans, window.reach, strict=True)]
    canvas = like.new_zeros((*shape[:-rank], *sizes))
    return canvas, canvas[(..., *spans)]


def add_windows(windows: Tensor, values: Tensor, window: Window) -> None:
    """`windows += values`, in steps whose taps never meet, so that the order of each sum is fixed."""
    cuts = []
    for kernel, stride, _, dilation, count in zip(*window, strict=True):
        apart = kernel if count == 1 else max(stride // dilation, 1)
        cuts.append([slice(start, start + apart) for start in range(0, kernel, apart)])
    for taps in itertools.product(*cuts):
        part: Any = (..., *taps, *[slice(None)] * len(cuts))
        windows[part].add_(values[part])


@primitive(lambda grad, input_spec, window: _col2im(grad, input_spec.shape, window), node="Im2ColBackward0")
def _im2col(input: Tensor, window: Window) -> Tensor:
    windows = windows_of(padded(input, window), window)
    return input.new_empty(windows.shape).copy_(windows)


@primitive(lambda grad, window: _im2col(grad, window), node="Col2ImBackward0")
def _col2im(input: Tensor, shape: Dims, window: Window) -> Tensor:
    wide = widened(input)
    canvas, inside = blank_canvas(wide, shape, window)
    add_windows(windows_of(canvas, window), wide, window)
    return input.new_empty(shape).copy_(inside)


def _refuse_integers(op: str, input: Tensor) -> None:
    if not input._spec.is_differentiable and input.dtype is not dtypes.bool:
        raise NotImplementedError(f"{op}() is not implemented for {input.dtype}")


@composite(name="im2col", **FUNCTIONAL)
def unfold(
    input: Tensor, kernel_size: Dims, dilation: Dims = (1,), padding: Dims = (0,), stride: Dims = (1,)
) -> Tensor:
    """Each window of an image as a column: [N, C, H, W] gives [N, C * taps, windows]."""
    _refuse_integers("unfold", input)
    check_images("unfold", input._spec, 2)
    window = slide("unfold", input._spec.shape[-2:], kernel_size, stride, padding, dilation)
    return _im2col(input, window).flatten(-2).flatten(-4, -2)


@composite(name="col2im", **FUNCTIONAL)
def fold(
    input: Tensor,
    output_size: Dims,
    kernel_size: Dims,
    dilation: Dims = (1,),
    padding: Dims = (0,),
    stride: Dims = (1,),
) -> Tensor:
    """The adjoint of `unfold`: each column is added to its window of an image."""
    _refuse_integers("fold", input)
    check_images("fold", input._spec, 1)
    sizes = per_dim("fold", "output_size", output_size, 2, 0)
    window = slide("fold", sizes, kernel_size, stride, padding, dilation)
    taps, count = math.prod(window.kernel), math.prod(window.counts)
    if input.shape[-2] % taps or input.shape[-1] != count:
        raise RuntimeError(f"fold(): expected {count} columns of a multiple of {taps}, got shape {list(input.shape)}")
    planes = (*input.shape[:-2], input.shape[-2] // taps)
    return _col2im(input.reshape(*planes, *window.kernel, *window.counts), (*planes, *sizes), window)
