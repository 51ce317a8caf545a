"""Moving elements between channels and space."""

from __future__ import annotations

from numtorch.aten.define import composite
from numtorch.core import Tensor
from numtorch.core.formats import contiguous_format, suggested_format


def _check(op: str, input: Tensor, factor: int, *divided: tuple[int, int]) -> None:
    """Check the shape. `divided` pairs a dimension with the power of `factor` that must divide it."""
    if input.ndim < 3 or factor < 1 or any(input.shape[dim] % factor**power for dim, power in divided):
        raise RuntimeError(f"{op}(): shape {list(input.shape)} needs 3 dimensions or more, that divide by {factor}")


def _merged(input: Tensor, parts: Tensor, *shape: int) -> Tensor:
    """A copy of the parts in this shape, and in the input's memory format."""
    return parts.clone(memory_format=contiguous_format).view(shape).contiguous(suggested_format(input._spec))


@composite(method=False, node=True)
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """[..., C * r * r, H, W] as [..., C, H * r, W * r]."""
    _check("pixel_shuffle", input, upscale_factor, (-3, 2))
    (*batch, channels, height, width), r = input.shape, upscale_factor
    parts = input.unflatten(-3, (channels // r**2, r, r)).movedim((-4, -3), (-3, -1))
    return _merged(input, parts, *batch, channels // r**2, height * r, width * r)


@composite(method=False, node=True)
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    _check("pixel_unshuffle", input, downscale_factor, (-2, 1), (-1, 1))
    (*batch, channels, height, width), r = input.shape, downscale_factor
    parts = input.unflatten(-2, (height // r, r)).unflatten(-1, (width // r, r)).movedim((-3, -1), (-4, -3))
    return _merged(input, parts, *batch, channels * r**2, height // r, width // r)


@composite(method=False, aliases=("native_channel_shuffle",), node=True)
def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Cut the channels into `groups`, and take one from each in turn."""
    _check("channel_shuffle", input, groups, (1, 1))
    return _merged(input, input.unflatten(1, (groups, input.shape[1] // groups)).transpose(1, 2), *input.shape)
