"""Deformable convolution (Dai and others, 2017), with the masks of its second version. It takes an image at a time."""

from __future__ import annotations

from typing import NamedTuple

from numtorch.aten.define import require_floating, widened
from numtorch.aten.factories.ranges import arange
from numtorch.aten.indexing.weighted_rows import add_weighted_rows, weighted_rows
from numtorch.aten.nn.windows import Window, slide
from numtorch.aten.shape.cat import stack
from numtorch.aten.shape.padding import constant_pad_nd
from numtorch.core import Tensor
from numtorch.core.spec import check_same_device, check_same_dtype

_OP = "deform_conv2d"


class Samples(NamedTuple):
    """An image's bilinear samples, in the order [window, tap, offset group]."""

    rows: Tensor  # a row for each pixel and offset group, after one of zeros for the outside
    sources: Tensor  # [sample, 4]
    shares: Tensor  # [axis, sample, 2]
    mask: Tensor | float  # [sample, 1]

    @property
    def weights(self) -> Tensor:
        return (self.shares[0].unsqueeze(2) * self.shares[1].unsqueeze(1)).flatten(1)

    def columns(self, window: Window, groups: int) -> Tensor:
        """The sampled values, as [group, window, tap and channel]."""
        values = weighted_rows(self.rows, self.sources, self.weights * self.mask)
        return _by_group(values, window, groups).movedim(2, 0).flatten(2)


def _by_group(values: Tensor, window: Window, groups: int) -> Tensor:
    return values.view(window.counts[0] * window.counts[1], window.kernel[0] * window.kernel[1], groups, -1)


def _sampled(image: Tensor, offset: Tensor, mask: Tensor | None, window: Window, groups: int) -> Samples:
    sizes, pixels, shares = image.shape[1:], [], []
    shifts = widened(offset).reshape(groups, *window.kernel, 2, *window.counts).permute(3, 4, 5, 1, 2, 0)
    for dim, (taps, stride, margin, gap, count) in enumerate(zip(*window, strict=True)):
        starts = (arange(count, device=image.device) * stride - margin).view(-1, *[1] * (4 - dim))
        places = shifts[dim] + (starts + (arange(taps, device=image.device) * gap).view(-1, *[1] * (2 - dim)))
        low = places.clamp(-2, sizes[dim]).floor()
        rest = (places.clamp(-2, sizes[dim]) - low).flatten()
        pixels.append(low.nan_to_num(-2).long().reshape(-1, 1) + arange(2, device=image.device))
        shares.append(stack([1 - rest, rest], 1))
    y, x = pixels[0].view(-1, groups, 2, 1), pixels[1].view(-1, groups, 1, 2)
    sources = 1 + (y * sizes[1] + x) * groups + arange(groups, device=image.device).view(-1, 1, 1)
    sources = sources.where((y >= 0) & (y < sizes[0]) & (x >= 0) & (x < sizes[1]), 0).reshape(-1, 4)
    rows = constant_pad_nd(widened(image).movedim(0, 2).reshape(-1, len(image) // groups), (0, 0, 1, 0))
    factors = 1.0 if mask is None else widened(mask).unflatten(0, (groups, -1)).permute(2, 3, 1, 0).reshape(-1, 1)
    return Samples(rows, sources, stack(shares), factors)


def _checked(tensors: tuple[Tensor, ...], settings: tuple[int, ...], groups: int, parts: int, use_mask: bool) -> Window:
    input, weight, offset, mask, bias = tensors
    require_floating(_OP, input._spec)
    check_same_dtype(_OP, *(each._spec for each in tensors))
    check_same_device(_OP, *(each._spec for each in tensors))
    if input.ndim != 4 or weight.ndim != 4 or min(groups, parts, *weight.shape) < 1:
        raise RuntimeError(f"{_OP}(): expected images and filters, got {[*input.shape]} and {[*weight.shape]}")
    if weight.shape[1] * groups != input.shape[1] or len(weight) % groups or input.shape[1] % parts:
        raise RuntimeError(f"{_OP}(): {[*input.shape]} and {[*weight.shape]} do not divide into their groups")
    window = slide(_OP, input.shape[2:], tuple(weight.shape[2:]), settings[:2], settings[2:4], settings[4:])
    taps = parts * window.kernel[0] * window.kernel[1]
    wanted = {"offset": (offset, (len(input), 2 * taps, *window.counts)), "bias": (bias, (len(weight),))}
    for name, (tensor, shape) in (wanted | {"mask": (mask, (len(input), taps, *window.counts))}).items():
        if tensor.shape != shape and (use_mask or name != "mask"):
            raise RuntimeError(f"{_OP}(): expected {name}.shape to be {[*shape]}, got {[*tensor.shape]}")
    return window


def _filters(weight: Tensor, groups: int) -> Tensor:
    """The weight as [group, output, tap and channel]."""
    return widened(weight).movedim(1, 3).reshape(groups, len(weight) // groups, -1)


def deform_conv2d(
    input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, stride_h: int, stride_w: int, pad_h: int,
    pad_w: int, dilation_h: int, dilation_w: int, groups: int, offset_groups: int, use_mask: bool,
) -> Tensor:  # fmt: skip
    settings = stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w
    window = _checked((input, weight, offset, mask, bias), settings, groups, offset_groups, use_mask)
    result, filters = input.new_empty(len(input), len(weight), *window.counts), _filters(weight, groups)
    for n, output in enumerate(result):
        samples = _sampled(input[n], offset[n], mask[n] if use_mask else None, window, offset_groups)
        output.copy_((filters @ samples.columns(window, groups).mT).view(output.shape) + bias.view(-1, 1, 1))
    return result


def _deform_conv2d_backward(
    grad: Tensor, input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, stride_h: int,
    stride_w: int, pad_h: int, pad_w: int, dilation_h: int, dilation_w: int, groups: int, offset_groups: int,
    use_mask: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    settings = stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w
    window = _checked((input, weight, offset, mask, bias), settings, groups, offset_groups, use_mask)
    filters, taps = _filters(weight, groups), window.kernel[0] * window.kernel[1]
    by_input, by_offset, by_mask, by_filters = (x.new_zeros(x.shape) for x in (input, offset, mask, filters))
    for n, slopes in enumerate(widened(grad).flatten(2).unflatten(1, (groups, -1))):
        samples = _sampled(input[n], offset[n], mask[n] if use_mask else None, window, offset_groups)
        (rows, sources, (down, across), factors), weights = samples, samples.weights
        by_filters += slopes @ samples.columns(window, groups)
        by_sample = (slopes.mT @ filters).unflatten(2, (taps, -1)).movedim(0, 2).reshape(len(sources), -1)
        add_weighted_rows(by_rows := rows.new_zeros(rows.shape), by_sample, sources, weights * factors)
        by_input[n] = by_rows[1:].view(*input.shape[2:], -1).movedim(2, 0)
        dots = stack([(rows[corner] * by_sample).sum(1) for corner in sources.T], 1)
        by_y, by_x = ((dots[:, 2:] - dots[:, :2]) * across).sum(1), ((dots[:, 1::2] - dots[:, ::2]) * down).sum(1)
        by_place = (stack([by_y, by_x], 1) * factors).view(-1, taps, offset_groups, 2)
        by_offset[n] = by_place.permute(2, 1, 3, 0).reshape(offset.shape[1:])
        if use_mask:
            by_mask[n] = (dots * weights).sum(1).view(-1, taps, offset_groups).permute(2, 1, 0).reshape(mask.shape[1:])
    by_weight = by_filters.view(len(weight), *window.kernel, -1).movedim(3, 1).to(weight.dtype).contiguous()
    return by_input, by_weight, by_offset, by_mask, grad.sum((0, 2, 3))


OPS = deform_conv2d, _deform_conv2d_backward
