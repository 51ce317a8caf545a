"""Sampling images and volumes at arbitrary places, and the grids of such places that an affine map gives."""

from __future__ import annotations

import math

from numtorch.aten.define import Op, composite, require_floating, widened
from numtorch.aten.factories.ranges import arange, counting
from numtorch.aten.indexing.csr import csr_matmul, has_kernels
from numtorch.aten.nn.upsample import cubic
from numtorch.aten.nn.windows import along
from numtorch.aten.shape.cat import stack
from numtorch.aten.shape.padding import constant_pad_nd
from numtorch.core import Dims, Tensor
from numtorch.core.spec import check_same_device, check_same_dtype

MODES, PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


def _brought_inside(places: Tensor, size: int, padding: str, align_corners: bool) -> Tensor:
    if padding == "zeros":
        return places
    if padding == "reflection" and size > 1:
        edge, span = (0, size - 1) if align_corners else (-0.5, size)
        folded = (places - edge).abs() % (2 * span)
        places = folded.where(folded < span, 2 * span - folded) + edge
    # A place on the border has no slope, and NaN counts as the start.
    return places.masked_fill(~(places > 0), 0).masked_fill(places >= size - 1, size - 1)


def _taps(places: Tensor, size: int, mode: str, padding: str, align_corners: bool) -> tuple[Tensor, Tensor | None]:
    """The whole coordinates and the weights of [N, tap, points], from [N, points] in [-1, 1]."""
    places = (places.unsqueeze(1) + 1) * ((size - align_corners) / 2) - (0 if align_corners else 0.5)
    if mode != "bicubic":
        places = _brought_inside(places, size, padding, align_corners)
    if mode == "nearest":
        return places.detach().round(), None
    below = places.detach().floor()
    rest = places - below
    if mode == "bilinear":
        return below + arange(2, device=places.device).unsqueeze(1), stack([1 - rest, rest], 1).squeeze(2)
    weights = cubic(stack([1 + rest, rest, 1 - rest, 2 - rest], 1).squeeze(2))
    whole = below + arange(-1, 3, device=places.device).unsqueeze(1)
    return _brought_inside(whole, size, padding, align_corners), weights


def _check(input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int) -> None:
    op, rank = "grid_sample", input.ndim - 2
    check_same_device(op, input._spec, grid._spec)
    check_same_dtype(op, input._spec, grid._spec)
    require_floating(op, input._spec)
    if rank not in (2, 3) or grid.ndim != input.ndim or (grid.shape[0], grid.shape[-1]) != (input.shape[0], rank):
        raise RuntimeError(
            f"{op}(): expected shapes [N, C, H, W] and [N, h, w, 2], or [N, C, D, H, W] and [N, d, h, w, 3], "
            f"got {list(input.shape)} and {list(grid.shape)}"
        )
    if 0 in input.shape[2:]:
        raise RuntimeError(f"{op}(): there is nothing to sample in shape {list(input.shape)}")
    if interpolation_mode not in range(3 if rank == 2 else 2) or padding_mode not in range(3):
        raise RuntimeError(
            f"{op}(): no mode {interpolation_mode} with padding {padding_mode} in {rank} dimensions; "
            f"the modes are {MODES}, the last for images only, and the paddings are {PADDINGS}"
        )


@composite(
    method=False,
    recomputes=True,
    node=lambda input: f"GridSampler{input.ndim - 2}DBackward0",
    overloads="default(input, ...)",
)
def grid_sampler(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    """`nn.functional.grid_sample`, with its modes given by number."""
    _check(input, grid, interpolation_mode, padding_mode)
    (batch, channels, *sizes), points = input.shape, widened(grid).flatten(1, -2)
    flat, is_inside, weights = None, None, None
    for size, places in zip(sizes, reversed(points.unbind(-1)), strict=True):
        whole, more = _taps(places, size, MODES[interpolation_mode], PADDINGS[padding_mode], align_corners)
        fits, index = (whole >= 0) & (whole < size), whole.long()
        if flat is None or is_inside is None:
            flat, is_inside, weights = index, fits, more
        else:
            flat = (flat.unsqueeze(2) * size + index.unsqueeze(1)).flatten(1, 2)
            is_inside = (is_inside.unsqueeze(2) & fits.unsqueeze(1)).flatten(1, 2)
            weights = (
                None if weights is None or more is None else (weights.unsqueeze(2) * more.unsqueeze(1)).flatten(1, 2)
            )
    assert flat is not None and is_inside is not None
    pixels = constant_pad_nd(widened(input).flatten(2).mT, (0, 0, 0, 1))  # one more, of zeros, stands for the outside
    samples = counting(0, batch, device=input.device).view(batch, 1, 1)
    rows, sources = pixels.flatten(0, 1), flat.masked_fill(~is_inside, math.prod(sizes)) + samples * pixels.shape[1]
    if weights is None:  # the grid's gradient is zero, rather than missing
        result = rows[sources.squeeze(1)] + points[..., :0].sum(-1, True)
    else:
        if len(sizes) == 3:  # as in PyTorch, only an image passes on a place that is not finite, as NaN
            weights = weights.masked_fill(~is_inside, 0)
        if rows.is_cpu and has_kernels(rows) and sources.numel():
            starts = counting(0, batch * points.shape[1] + 1, device=input.device) * sources.shape[1]
            result = csr_matmul(starts, sources.mT.flatten(), weights.mT.flatten(), rows).view(batch, -1, channels)
        else:
            result = (rows[sources] * weights.unsqueeze(-1)).sum(1)
    return result.mT.contiguous().view(batch, channels, *grid.shape[1:-1]).to(input.dtype)


def _define(rank: int) -> Op:
    @composite(name=f"grid_sampler_{rank}d", method=False, overloads="default(input, ...)")
    def sampler(input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Tensor:
        """`grid_sampler` for one number of spatial dimensions."""
        if input.ndim != rank + 2:
            raise RuntimeError(f"grid_sampler_{rank}d(): expected {rank + 2} dimensions, got {list(input.shape)}")
        return grid_sampler(input, grid, interpolation_mode, padding_mode, align_corners)

    return sampler


grid_sampler_2d, grid_sampler_3d = map(_define, (2, 3))


@composite(method=False, is_linear=True)
def affine_grid_generator(theta: Tensor, size: Dims, align_corners: bool) -> Tensor:
    """The places, x first, to which the matrices `theta` send the elements of a batch of shape `size`."""
    rank = len(size) - 2
    if rank not in (2, 3) or theta.shape != (size[0], rank, rank + 1):
        raise RuntimeError(f"affine_grid(): theta of shape {list(theta.shape)} does not go with size {list(size)}")
    wide, axes = widened(theta), []
    for dim, count in enumerate(size[2:]):
        doubled = arange(1 - count, count, 2, dtype=wide.dtype, device=theta.device)
        axes.append(along(doubled / max(count - align_corners, 1), dim, rank).expand(size[2:]))
    base = stack([*reversed(axes), wide.new_ones(size[2:])], -1)
    return (base.flatten(0, -2) @ wide.mT).unflatten(1, size[2:]).to(theta.dtype)
