"""Pooling regions of interest into a fixed number of bins.

The input becomes a matrix with a row for each pixel, and one more of zeros for all that lies outside. A bin's taps are
the products of its taps along each axis. In the position-sensitive ops, each bin has channels of its own.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from numtorch import dtypes
from numtorch.aten.define import require_floating, widened
from numtorch.aten.factories.ranges import arange
from numtorch.aten.indexing.weighted_rows import add_weighted_rows, weighted_rows
from numtorch.aten.shape.cat import cat
from numtorch.core import Tensor
from numtorch.core.spec import check_same_device, check_same_dtype

MOST_TAPS = 1 << 21  # at once
MOST_SAMPLES = 1 << 12  # along one side of a bin
# From (starts, ends, size, bins) along one axis: each region's number of samples in a bin; and a function that gives
# the pixels and the weights of [region, bin, tap] for some regions, with room for so many samples.
Axis = Callable[[Tensor, Tensor, int, int], tuple[Tensor, Callable[[Tensor, int], tuple[Tensor, Tensor]]]]


def _bilinear(ratio: int, is_aligned: bool) -> Axis:
    def axis(starts: Tensor, ends: Tensor, size: int, bins: int) -> tuple[Tensor, Callable[..., tuple[Tensor, Tensor]]]:
        starts, ends = (starts - 0.5, ends - 0.5) if is_aligned else (starts, ends)
        steps = (ends - starts if is_aligned else (ends - starts).clamp(min=1)) / bins
        counts = steps.new_full(steps.shape, ratio) if ratio > 0 else steps.ceil().nan_to_num(0).clamp(min=0)

        def taps(chosen: Tensor, room: int) -> tuple[Tensor, Tensor]:
            start, step, count = (each[chosen].view(-1, 1, 1) for each in (starts, steps, counts))
            numbers = arange(room, dtype=step.dtype, device=step.device)
            places = start + arange(bins, device=step.device).unsqueeze(1) * step + (numbers + 0.5) * step / count
            is_used = (numbers < count) & (places >= -1) & (places <= size)
            places = places.clamp(0, size - 1).where(is_used, 0)
            low, shares = places.long(), (1 / count).where(is_used, 0)
            return cat([low, (low + 1).clamp(max=size - 1)], 2), cat(
                [(1 - (places - low)) * shares, (places - low) * shares], 2
            )

        return counts, taps

    return axis


def _whole_pixels(includes_end: bool) -> Axis:
    """torchvision's position-sensitive pooling leaves out the region's end, and the image's last pixel."""

    def axis(starts: Tensor, ends: Tensor, size: int, bins: int) -> tuple[Tensor, Callable[..., tuple[Tensor, Tensor]]]:
        starts, ends = ((each + 0.5 * each.sign()).trunc().unsqueeze(1) for each in (starts, ends))
        edges = arange(bins + 1, device=starts.device) * ((ends - starts + includes_end).clamp(min=1) / bins)
        firsts, stops = (
            (each + starts).nan_to_num(0).clamp(0, size if includes_end else size - 1).long()
            for each in (edges[:, :-1].floor(), edges[:, 1:].ceil())
        )

        def taps(chosen: Tensor, room: int) -> tuple[Tensor, Tensor]:
            first, stop = firsts[chosen].unsqueeze(2), stops[chosen].unsqueeze(2)
            pixels = first + arange(room, device=first.device)
            return pixels, (1 / (stop - first).to(edges.dtype)).where(pixels < stop, 0)

        return (stops - firsts).amax(1), taps

    return axis


def _taps(
    rois: Tensor, scale: float, shape: Sequence[int], bins: Sequence[int], axis: Axis, by_position: bool, width: int = 1
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield regions of like sizes: their numbers, and the rows and the weights of [region and bin, tap]."""
    images, (left, top, right, bottom) = rois[:, 0].long(), widened(rois)[:, 1:].T * scale
    if not ((images >= 0) & (images < shape[0])).all():
        raise RuntimeError(f"a region's first number must name one of the {shape[0]} images")
    (down, rows), (across, columns) = axis(top, bottom, shape[2], bins[0]), axis(left, right, shape[3], bins[1])
    groups: dict[tuple[int, ...], list[int]] = {}
    for number, counts in enumerate(zip(down.tolist(), across.tolist(), strict=True)):
        if max(counts) > max(MOST_SAMPLES, *shape[2:]):
            raise RuntimeError(f"region {number} is too large: a bin would have {max(counts)} samples along a side")
        groups.setdefault(tuple(1 << max(int(each) - 1, 0).bit_length() for each in counts), []).append(number)
    planes = math.prod(bins) if by_position else 1
    own_plane = arange(planes, device=rois.device).view(*(bins if by_position else (1, 1)), 1, 1)
    for room, numbers in groups.items():
        step = max(MOST_TAPS // (4 * width * math.prod(room) * math.prod(bins)), 1)
        for chosen in images.new_tensor(numbers).split(step):
            y, of_y = (each[:, :, None, :, None] for each in rows(chosen, room[0]))
            x, of_x = (each[:, None, :, None, :] for each in columns(chosen, room[1]))
            sources = ((images[chosen].view(-1, 1, 1, 1, 1) * planes + own_plane) * shape[2] + y) * shape[3] + x
            weights = (of_y * of_x).flatten(3).flatten(0, 2)
            yield chosen, sources.view(weights.shape).masked_fill_(weights == 0, -1), weights


def _zero_rows(like: Tensor, shape: Sequence[int], planes: int) -> tuple[Tensor, Tensor]:
    """The matrix of pixels, whose first row stands for the outside; and the rest as [N, C / planes, planes, H, W]."""
    batch, channels, height, width = shape
    if channels % planes:
        raise RuntimeError(f"the {channels} channels must be a multiple of the {planes} bins")
    rows = like.new_zeros(
        1 + batch * planes * height * width, channels // planes, dtype=dtypes.compute_dtype(like.dtype)
    )
    return rows, rows[1:].view(batch, planes, height, width, channels // planes).movedim(4, 1)


def _check(op: str, input: Tensor, rois: Tensor, bins: Sequence[int]) -> None:
    require_floating(op, input._spec)
    check_same_dtype(op, input._spec, rois._spec)
    check_same_device(op, input._spec, rois._spec)
    if input.ndim != 4 or rois.shape[1:] != (5,) or min(bins) < 1:
        raise RuntimeError(
            f"{op}(): expected shapes [N, C, H, W] and [K, 5] and a positive output size, "
            f"got {[*input.shape]}, {[*rois.shape]} and {[*bins]}"
        )


def _as_rows(op: str, input: Tensor, rois: Tensor, bins: Sequence[int], by_position: bool) -> tuple[Tensor, Tensor]:
    """The input's matrix, and room for the result."""
    _check(op, input, rois, bins)
    rows, images = _zero_rows(input, input.shape, math.prod(bins) if by_position else 1)
    images.copy_(input.reshape(images.shape))
    return rows, input.new_empty(len(rois), rows.shape[1], *bins)


def _averaged(op: str, axis: Axis, input: Tensor, rois: Tensor, scale: float, *bins: int) -> Tensor:
    rows, result = _as_rows(op, input, rois, bins, by_position := op.startswith("ps_"))
    for chosen, sources, weights in (
        _taps(rois, scale, input.shape, bins, axis, by_position) if rows[1:].numel() else ()
    ):
        sums = weighted_rows(rows, sources + 1, weights).view(len(chosen), *bins, -1).movedim(3, 1)
        result[chosen] = sums.to(result.dtype)
    return result if rows[1:].numel() else result.zero_()


def _spread(op: str, axis: Axis, grad: Tensor, rois: Tensor, scale: float, *shape: int) -> Tensor:
    bins, by_position = grad.shape[2:], op.startswith("ps_")
    _check(op, grad, rois, bins)
    rows, images = _zero_rows(grad, shape, math.prod(bins) if by_position else 1)
    if grad.shape[:2] != (len(rois), rows.shape[1]):
        raise RuntimeError(f"{op}(): a gradient of shape {[*grad.shape]} does not go with {len(rois)} regions")
    for chosen, sources, weights in _taps(rois, scale, shape, bins, axis, by_position) if images.numel() else ():
        add_weighted_rows(rows, widened(grad[chosen]).movedim(1, 3).flatten(0, 2), sources + 1, weights)
    return grad.new_empty(images.shape).copy_(images).view(shape)


def _with_channels(result: Tensor) -> tuple[Tensor, Tensor]:
    """The result, and the input channel that each of its elements came from."""
    numbers = arange(math.prod(result.shape[1:]), dtype=dtypes.int32, device=result.device)
    return result, numbers.view(result.shape[1:]).expand(result.shape).contiguous()


def roi_align(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int, sampling_ratio: int,
    aligned: bool,
) -> Tensor:  # fmt: skip
    axis = _bilinear(sampling_ratio, aligned)
    return _averaged("roi_align", axis, input, rois, spatial_scale, pooled_height, pooled_width)


def _roi_align_backward(
    grad: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int, batch_size: int,
    channels: int, height: int, width: int, sampling_ratio: int, aligned: bool,
) -> Tensor:  # fmt: skip
    axis = _bilinear(sampling_ratio, aligned)
    return _spread("roi_align", axis, grad, rois, spatial_scale, batch_size, channels, height, width)


def ps_roi_align(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int, sampling_ratio: int
) -> tuple[Tensor, Tensor]:
    axis = _bilinear(sampling_ratio, True)
    return _with_channels(_averaged("ps_roi_align", axis, input, rois, spatial_scale, pooled_height, pooled_width))


def _ps_roi_align_backward(
    grad: Tensor, rois: Tensor, channel_mapping: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int,
    sampling_ratio: int, batch_size: int, channels: int, height: int, width: int,
) -> Tensor:  # fmt: skip
    axis = _bilinear(sampling_ratio, True)
    return _spread("ps_roi_align", axis, grad, rois, spatial_scale, batch_size, channels, height, width)


def ps_roi_pool(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int
) -> tuple[Tensor, Tensor]:
    axis = _whole_pixels(False)
    return _with_channels(_averaged("ps_roi_pool", axis, input, rois, spatial_scale, pooled_height, pooled_width))


def _ps_roi_pool_backward(
    grad: Tensor, rois: Tensor, channel_mapping: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int,
    batch_size: int, channels: int, height: int, width: int,
) -> Tensor:  # fmt: skip
    return _spread("ps_roi_pool", _whole_pixels(False), grad, rois, spatial_scale, batch_size, channels, height, width)


def roi_pool(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int
) -> tuple[Tensor, Tensor]:
    """Each bin's greatest value, and its place in its plane. An empty bin has 0 and -1."""
    bins, area = (pooled_height, pooled_width), math.prod(input.shape[2:])
    rows, result = _as_rows("roi_pool", input, rois, bins, False)
    places = result.zero_().new_full(result.shape, -1, dtype=dtypes.int32)
    rows[0] = -math.inf
    taps = functools.partial(_taps, rois, spatial_scale, input.shape, bins, _whole_pixels(True), False)
    for chosen, sources, _ in taps(-(-rows.shape[1] // 8)) if input.numel() else ():
        values, best = rows[sources + 1].max(1)
        pixels = sources.gather(1, best)
        for whole, part in (result, values.where(pixels >= 0, 0)), (places, (pixels % area).where(pixels >= 0, -1)):
            whole[chosen] = part.view(len(chosen), *bins, -1).movedim(3, 1).to(whole.dtype)
    return result, places


def _roi_pool_backward(
    grad: Tensor, rois: Tensor, argmax: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int,
    batch_size: int, channels: int, height: int, width: int,
) -> Tensor:  # fmt: skip
    totals = widened(grad).new_zeros(batch_size, channels, 1 + height * width)  # the first takes the empty bins'
    places = rois[:, 0].long().view(-1, 1, 1, 1), arange(channels, device=grad.device).view(-1, 1, 1), argmax.long() + 1
    totals.index_put_(places, widened(grad), accumulate=True)
    return totals[..., 1:].reshape(batch_size, channels, height, width).to(grad.dtype).contiguous()


OPS = (
    roi_align, _roi_align_backward, ps_roi_align, _ps_roi_align_backward, roi_pool, _roi_pool_backward, ps_roi_pool,
    _ps_roi_pool_backward,
)  # fmt: skip
