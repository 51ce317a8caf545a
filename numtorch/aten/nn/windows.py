"""Sliding windows over the trailing dimensions: what convolution, pooling, `fold` and `unfold` share."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.aten.define import FUNCTIONAL, BackwardCall, batching, primitive, widened
from numtorch.aten.define.batching import batching_rule
from numtorch.aten.shape.padding import constant_pad_nd
from numtorch.autograd import tangents
from numtorch.core import Dims, Number, Shape, Spec, Tensor
from numtorch.core.batching import Call
from numtorch.core.formats import in_format, suggested_format


class Window(NamedTuple):
    """A sliding window. Each field has a number for each spatial dimension."""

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
    """A checked setting for each dimension. One number stands for all."""
    if len(values) not in (1, rank):
        raise RuntimeError(f"{op}(): expected one number or {rank} for '{name}', got {list(values)}")
    if min(values) < least:
        raise RuntimeError(f"{op}(): '{name}' must be at least {least}, got {list(values)}")
    return values * (rank // len(values))


def slide(
    op: str, sizes: Shape, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil_mode: bool = False
) -> Window:
    """The checked window. With `ceil_mode` the last may hang over the end, but must start before the padding."""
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


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """A vector that broadcasts along one of `rank` trailing dimensions."""
    return vector.view(vector.shape[0], *[1] * (rank - 1 - dim))


def padded(input: Tensor, window: Window, value: Number = 0) -> Tensor:
    sizes, amounts = input.shape[-len(window.kernel) :], []
    for size, margin, reach in zip(sizes, window.padding, window.reach, strict=True):
        amounts += [max(reach - margin - size, 0), margin]
    return constant_pad_nd(input, amounts[::-1], value) if any(amounts) else input


def windows_of(whole: Tensor, window: Window) -> Tensor:
    """A view [..., *kernel, *counts] of a tensor that has its padding."""
    rank, spec = len(window.kernel), whole._spec
    steps = map(math.prod, zip(spec.strides[-rank:] * 2, window.dilation + window.stride, strict=True))
    return whole.as_strided((*spec.shape[:-rank], *window.kernel, *window.counts), (*spec.strides[:-rank], *steps))


def padded_zeros(like: Tensor, shape: Shape, window: Window) -> tuple[Tensor, Tensor]:
    """Zeros with room for the padding, and the view of them that has `shape`."""
    rank = len(window.kernel)
    spans = [slice(margin, margin + size) for margin, size in zip(window.padding, shape[-rank:], strict=True)]
    sizes = [max(span.stop, reach) for span, reach in zip(spans, window.reach, strict=True)]
    whole = like.new_zeros((*shape[:-rank], *sizes))
    return whole, whole[(..., *spans)]


def add_windows(windows: Tensor, values: Tensor, window: Window) -> None:
    """`windows += values`, in steps whose taps never meet, so that the order of each sum is fixed."""
    cuts = []
    for kernel, stride, _, dilation, count in zip(*window, strict=True):
        apart = kernel if count == 1 else max(stride // dilation, 1)
        cuts.append([slice(start, start + apart) for start in range(0, kernel, apart)])
    for taps in itertools.product(*cuts):
        part: Any = (..., *taps, *[slice(None)] * len(cuts))
        windows[part].add_(values[part])


def summed_windows(values: Tensor, shape: Shape, window: Window) -> Tensor:
    """The adjoint of `windows_of`: each of [..., *kernel, *counts] is added to its place in a tensor of `shape`."""
    wide = widened(values)
    whole, inside = padded_zeros(wide, shape, window)
    add_windows(windows_of(whole, window), wide, window)
    return values.new_empty(shape).copy_(inside)


def _refuse_integers(op: str, input: Tensor) -> None:
    if not input._spec.is_differentiable and input.dtype is not dtypes.bool:
        raise NotImplementedError(f"{op}() is not implemented for {input.dtype}")


_unfold_gradient = BackwardCall("col2im", output_size="input_spec.shape[-2:]")


_SETTINGS = "kernel_size, dilation: Dims, padding: Dims, stride: Dims"


@primitive(_unfold_gradient, name="im2col", overloads=f"default(self, {_SETTINGS})", **FUNCTIONAL, jvp=tangents.linear)
def unfold(
    input: Tensor, kernel_size: Dims, dilation: Dims = (1,), padding: Dims = (0,), stride: Dims = (1,)
) -> Tensor:
    """Each window of an image as a column: [N, C, H, W] gives [N, C * taps, windows]."""
    _refuse_integers("unfold", input)
    check_images("unfold", input._spec, 2)
    window = slide("unfold", input._spec.shape[-2:], kernel_size, stride, padding, dilation)
    windows = windows_of(padded(input, window), window)
    return input.new_empty(windows.shape).copy_(windows).flatten(-2).flatten(-4, -2)


@primitive(
    BackwardCall("im2col"),
    name="col2im",
    overloads=f"default(self, output_size, {_SETTINGS})",
    **FUNCTIONAL,
    jvp=tangents.linear,
)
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
    return summed_windows(input.reshape(*planes, *window.kernel, *window.counts), (*planes, *sizes), window)


@batching_rule(unfold, fold)
def _batched_columns(call: Call, input: Tensor, **_: Any) -> Any:
    unbatched_rank = 3 if call.op.name == "im2col" else 2
    return call.run() if input.ndim == unbatched_rank else batching.into_first_dim(call, **call.arguments)
