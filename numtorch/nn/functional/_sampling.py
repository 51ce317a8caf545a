"""Resizing and sampling images."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

from numtorch.aten.nn import grid_sampling
from numtorch.aten.nn import upsample as resampling
from numtorch.aten.nn.adaptive_pooling import adaptive_avg_pool
from numtorch.core import Tensor

# For each mode: its filter, and the numbers of spatial dimensions that it takes.
_MODES = {
    "nearest": ("nearest", (1, 2, 3)),
    "nearest-exact": ("nearest-exact", (1, 2, 3)),
    "area": ("area", (1, 2, 3)),
    "linear": ("linear", (1,)),
    "bilinear": ("linear", (2,)),
    "trilinear": ("linear", (3,)),
    "bicubic": ("cubic", (2,)),
    "lanczos": ("lanczos", (2,)),
}


def _for_each_dim(name: str, value: Any, input: Tensor) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, list | tuple) else (value,) * (input.ndim - 2)
    if len(values) != input.ndim - 2:
        raise ValueError(
            f"interpolate(): {name}={value} does not match the space of [N, C, *space], {list(input.shape)}"
        )
    return values


def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize [N, C, *space] to `size`, or by `scale_factor`.

    `align_corners` maps the centres of the corner elements onto each other, rather than their outer edges.
    `recompute_scale_factor` samples at the ratio of the rounded sizes. `antialias` widens the filter when shrinking.
    """
    if align_corners is not None and mode in ("nearest", "nearest-exact", "area"):
        raise ValueError(f"interpolate(): align_corners has no meaning in the mode {mode!r}")
    if (size is None) == (scale_factor is None) or (size is not None and recompute_scale_factor):
        raise ValueError("interpolate(): give either size, or scale_factor with or without recompute_scale_factor")
    scales = None
    if size is None:
        scales = tuple(map(float, _for_each_dim("scale_factor", scale_factor, input)))
        pairs = zip(input.shape[2:], scales, strict=True)  # a whole factor keeps a symbolic size simple
        size = [have * int(scale) if scale.is_integer() else math.floor(have * scale) for have, scale in pairs]
    sizes, (kind, ranks) = _for_each_dim("size", size, input), _MODES.get(mode, ("", ()))
    if antialias and (input.ndim != 4 or mode not in ("bilinear", "bicubic", "lanczos")):
        raise ValueError(f"interpolate(): antialias is for images in 'bilinear', 'bicubic' and 'lanczos', got {mode!r}")
    if len(sizes) not in ranks:
        raise NotImplementedError(f"interpolate(): there is no mode {mode!r} for shape {list(input.shape)}")
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError("interpolate(): the mode 'lanczos' needs antialias=True, and corners that are not aligned")
    if mode == "area":
        return adaptive_avg_pool(input, sizes, len(sizes))
    return resampling.upsample(
        input, sizes, None if recompute_scale_factor else scales, kind, bool(align_corners), antialias
    )


def _deprecated(name: str) -> None:
    warnings.warn(f"{name}() is deprecated; use interpolate()", stacklevel=3)


def upsample(
    input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: bool | None = None
) -> Tensor:
    """An old name of `interpolate`."""
    _deprecated("upsample")
    return interpolate(input, size, scale_factor, mode, align_corners)


def upsample_nearest(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    """An old name of `interpolate` in the mode "nearest"."""
    _deprecated("upsample_nearest")
    return interpolate(input, size, scale_factor)


def upsample_bilinear(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    """An old name of `interpolate` in the mode "bilinear", with aligned corners."""
    _deprecated("upsample_bilinear")
    return interpolate(input, size, scale_factor, "bilinear", True)


def _aligned(op: str, align_corners: bool | None) -> bool:
    if align_corners is None:
        warnings.warn(f"{op}(): align_corners was not given, and is taken to be False", stacklevel=3)
    return bool(align_corners)


def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """The input at the places in `grid`, which are (x, y) or (x, y, z), from -1 at one edge to 1 at the other."""
    modes, paddings = grid_sampling.MODES, grid_sampling.PADDINGS
    if mode not in modes or padding_mode not in paddings:
        raise ValueError(
            f"grid_sample(): expected one of {modes} and one of {paddings}, got {mode!r}, {padding_mode!r}"
        )
    numbers = modes.index(mode), paddings.index(padding_mode)
    return grid_sampling.grid_sampler(input, grid, *numbers, _aligned("grid_sample", align_corners))


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid with which `grid_sample` applies the affine maps `theta`, to give a batch of shape `size`."""
    rank = len(size) - 2
    if rank not in (2, 3):
        raise NotImplementedError(f"affine_grid(): expected the size of a batch of images or volumes, got {list(size)}")
    if not theta.is_floating_point() or theta.shape[1:] != (rank, rank + 1) or min(size) < 1:
        raise ValueError(
            f"affine_grid(): expected positive sizes and floating point matrices [N, {rank}, {rank + 1}], "
            f"got {list(size)} and {theta.dtype} {list(theta.shape)}"
        )
    if align_corners and min(size[2:]) == 1:
        warnings.warn("affine_grid(): with align_corners=True, a dimension of size 1 is at coordinate 0", stacklevel=2)
    return grid_sampling.affine_grid_generator(theta, size, _aligned("affine_grid", align_corners))
