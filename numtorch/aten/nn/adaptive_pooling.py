"""Pooling whose windows are chosen by the size of the result, adaptive and fractional; and unpooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from numtorch import dtypes
from numtorch.aten.define.decorators import composite
from numtorch.aten.define.tuned import FUNCTIONAL, require_floating, widened
from numtorch.aten.factories.ranges import arange
from numtorch.aten.nn.pooling import _max_pool, _sum_pool
from numtorch.aten.nn.upsample_filters import Filter, _resample
from numtorch.aten.nn.windows import Window, check_images, in_format_of, slide
from numtorch.core.device import Device
from numtorch.core.schema import Dims
from numtorch.core.shapes import Shape
from numtorch.core.spec import check_same_dtype
from numtorch.core.tensor import Tensor


def _check(op: str, input: Tensor, sizes: Shape, rank: int) -> None:
    if len(sizes) != rank or min(sizes) < 0:
        raise RuntimeError(f"{op}(): expected {rank} output sizes that are not negative, got {list(sizes)}")
    if input.ndim not in (rank + 1, rank + 2) or 0 in input.shape[-rank:]:
        check_images(op, input._spec, rank)
    require_floating(op, input._spec)


def _even_window(op: str, input: Tensor, sizes: Shape) -> Window | None:
    have = input._spec.shape[-len(sizes) :]
    if any(not count or size % count for size, count in zip(have, sizes, strict=True)):
        return None
    kernel = tuple(size // count for size, count in zip(have, sizes, strict=True))
    return slide(op, have, kernel, kernel, (0,), (1,))


def _adaptive_taps(size: int, count: int, device: Device) -> tuple[Tensor, Tensor, Tensor]:
    """For [window, tap]: the index, with a short window's last one repeated; whether it counts; the window's width."""
    parts, edges = max(count, 1), arange(count + 1, device=device).unsqueeze(1) * size
    starts, ends = edges[:-1] // parts, (edges[1:] + (parts - 1)) // parts
    indices = starts + arange(size // parts + 2 * (size % parts > 0), device=device)
    return indices.minimum(ends - 1), indices < ends, ends - starts


def _means(numbers: Tensor, size: int) -> tuple[Tensor, Tensor]:
    indices, counts, widths = _adaptive_taps(size, len(numbers), numbers.device)
    return indices.T, (counts.to(numbers.dtype) / widths).T


@composite(**FUNCTIONAL)
def adaptive_avg_pool(input: Tensor, output_size: Dims, rank: int) -> Tensor:
    """The means of windows that cover the input, and are as even as whole elements allow."""
    op = f"adaptive_avg_pool{rank}d"
    _check(op, input, output_size, rank)
    if set(output_size) == {1}:
        return input.mean(tuple(range(-rank, 0)), True)
    result = widened(input)
    if window := _even_window(op, input, output_size):
        result = _sum_pool(result, window, math.prod(window.kernel))
    else:
        for dim, count in enumerate(output_size, -rank):
            result = _resample(result, dim, Filter(input.shape[dim], count, _means), rank)
    return in_format_of(input, result.to(input.dtype), rank)


def _maxima_at(input: Tensor, taps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """`taps` has, for each spatial dimension, indices [..., window, tap] that broadcast over the planes."""
    rank, flat = len(taps), input.new_zeros((), dtype=dtypes.int64)
    for dim, indices in enumerate(taps):
        shape = [1] * (2 * rank)
        shape[dim], shape[rank + dim] = indices.shape[-2:]
        flat = flat * input.shape[dim - rank] + indices.reshape(*indices.shape[:-2], *shape)
    planes, flat = input.flatten(-rank), flat.flatten(-rank)
    if flat.ndim == rank + 1:
        windows = planes.detach()[..., flat]
    else:
        windows = planes.detach().gather(-1, flat.flatten(-rank - 1)).view(flat.shape)
    chosen = flat.expand(windows.shape).gather(-1, windows.argmax(-1, True)).squeeze(-1)
    values = planes.gather(-1, chosen.flatten(-rank)).view(chosen.shape)
    return values, chosen


@composite(**FUNCTIONAL)
def adaptive_max_pool(input: Tensor, output_size: Dims, rank: int) -> tuple[Tensor, Tensor]:
    """The maxima over the windows of `adaptive_avg_pool`, and their indices in their flattened planes."""
    op = f"adaptive_max_pool{rank}d"
    _check(op, input, output_size, rank)
    if window := _even_window(op, input, output_size):
        return _max_pool(input, window)
    values, indices = _maxima_at(
        input, [_adaptive_taps(*each, input.device)[0] for each in zip(input.shape[-rank:], output_size, strict=True)]
    )
    return in_format_of(input, values, rank), in_format_of(input, indices, rank)


@composite(method=False)
def adaptive_avg_pool1d(input: Tensor, output_size: Dims) -> Tensor:
    """The means of `output_size` windows that cover the last dimension."""
    return adaptive_avg_pool(input, output_size, 1)


@composite(method=False)
def adaptive_max_pool1d(input: Tensor, output_size: Dims) -> tuple[Tensor, Tensor]:
    """The maxima of `output_size` windows that cover the last dimension, and their indices."""
    return adaptive_max_pool(input, output_size, 1)


@composite(**FUNCTIONAL)
def fractional_max_pool(
    input: Tensor, kernel_size: Dims, output_size: Dims, random_samples: Tensor
) -> tuple[Tensor, Tensor]:
    """Graham's pooling: windows a fractional stride apart, shifted by a sample in [0, 1) per plane and dimension."""
    rank = len(kernel_size)
    op = f"fractional_max_pool{rank}d"
    _check(op, input, output_size, rank)
    check_same_dtype(op, input._spec, random_samples._spec)
    batch, channels = (1, *input.shape[:-rank])[-2:]
    have = random_samples.shape
    if len(have) != 3 or have[0] < batch or have[1:] != (channels, rank):
        raise RuntimeError(f"{op}(): expected random samples of shape {[batch, channels, rank]}, got {list(have)}")
    samples = random_samples.detach()[:batch].reshape(*input.shape[:-rank], rank, 1)
    taps = []
    for dim, (size, kernel, count) in enumerate(zip(input.shape[-rank:], kernel_size, output_size, strict=True)):
        if kernel < 1 or count + kernel - 1 > size:
            raise RuntimeError(f"{op}(): {count} windows of {kernel} do not fit in a size of {size}")
        sample: Any = samples[..., 1 - dim if rank == 2 else dim, :]  # an image's samples come width first
        room, numbers = size - kernel, arange(count, device=input.device)
        stride = input.new_full((), room) / max(count - 1, 1)
        starts = ((numbers + sample) * stride).long() - (sample * stride).long()
        starts = starts.masked_fill(numbers == count - 1, room).clamp(0, room)
        taps.append(starts.unsqueeze(-1) + arange(kernel, device=input.device))
    return _maxima_at(input, taps)


@composite(**FUNCTIONAL)
def max_unpool(input: Tensor, indices: Tensor, output_size: Dims) -> Tensor:
    """Zeros, with each element of `input` at its index in its flattened plane."""
    rank = len(output_size)
    op = f"max_unpool{rank}d"
    check_images(op, input._spec, rank)
    require_floating(op, input._spec)
    if indices.shape != input.shape or indices.dtype is not dtypes.int64:
        raise RuntimeError(f"{op}(): expected int64 indices of shape {list(input.shape)}, got {indices._spec}")
    planes = input.new_zeros((*input.shape[:-rank], math.prod(output_size)))
    planes.scatter_(-1, indices.flatten(-rank), input.flatten(-rank))
    return in_format_of(input, planes.unflatten(-1, output_size), rank)
