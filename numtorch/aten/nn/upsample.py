"""Resizing: the filters, which are applied along each dimension in turn."""

from __future__ import annotations

import math
from typing import Any

from numtorch import dtypes
from numtorch.aten.cpu import pooling
from numtorch.aten.define.decorators import composite
from numtorch.aten.define.tuned import FUNCTIONAL, can_fuse, require_floating
from numtorch.aten.factories.ranges import arange
from numtorch.aten.nn.pooling import _to_all_taps
from numtorch.aten.nn.upsample_filters import Filter, _resample
from numtorch.aten.nn.windows import Window, along, in_format_of
from numtorch.core.device import CPU
from numtorch.core.schema import Dims
from numtorch.core.shapes import Shape
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor


def tent(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def cubic(distance: Tensor, slope: float = -0.75) -> Tensor:
    """Keys's kernel, which has `slope` at a distance of 1."""
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    far = ((slope * distance - 5 * slope) * distance + 8 * slope) * distance - 4 * slope
    return near.where(distance <= 1, far.masked_fill(distance >= 2, 0))


def _lanczos(distance: Tensor) -> Tensor:
    angle = distance * math.pi
    lobes = 3 * angle.sin() * (angle / 3).sin() / (angle * angle)
    return lobes.masked_fill(distance == 0, 1).masked_fill(distance >= 3, 0)


# The radius and shape of each filter.
_FILTERS: dict[str, tuple[int, Any]] = {"linear": (1, tent), "cubic": (2, cubic)}
_ANTIALIASED: dict[str, tuple[int, Any]] = {
    "linear": (1, tent),
    "cubic": (2, lambda distance: cubic(distance, -0.5)),
    "lanczos": (3, _lanczos),
}


def _interpolating(numbers: Tensor, size: int, step: float, kind: str, align_corners: bool) -> tuple[Tensor, Tensor]:
    """Taps beyond an edge read the element at that edge."""
    radius, shape = _FILTERS[kind]
    places = numbers * step if align_corners else (numbers + 0.5) * step - 0.5
    places = places.clamp(0, size - 1) if kind == "linear" else places
    below = places.floor()
    shifts = arange(1 - radius, radius + 1, device=numbers.device).unsqueeze(1)
    return (below.long() + shifts).clamp(0, size - 1), shape((places - below - shifts).abs())


def _averaging(numbers: Tensor, size: int, step: float, kind: str) -> tuple[Tensor, Tensor]:
    """The filter widens with the step. Taps beyond an edge are left out, and the others scaled to sum to one."""
    (radius, shape), stretch = _ANTIALIASED[kind], max(step, 1)
    centres, reach = (numbers + 0.5) * step, radius * stretch
    shifts = arange(min(2 * math.ceil(reach) + 1, size), device=numbers.device).unsqueeze(1)
    indices = (centres - reach + 0.5).long().clamp(min=0) + shifts
    weights = shape((indices - centres + 0.5).abs() / stretch).masked_fill(indices >= size, 0)
    return indices.clamp(max=size - 1), weights / weights.sum(0)


def _nearest(numbers: Tensor, size: int, step: float, shift: float) -> tuple[Tensor, Tensor]:
    """The places are found in float32 whatever the dtype, since their rounding decides which element is taken."""
    places = ((numbers.float() + shift) * step).long().clamp(max=size - 1).unsqueeze(0)
    return places, numbers.new_ones(places.shape)


def _in_fixed_point(numbers: Tensor, size: int, make: Any, *settings: Any) -> tuple[Tensor, Tensor]:
    """For bytes, PyTorch rounds the weights of each old element to 16 bits, with one scale for all."""
    indices, weights = make(numbers.double(), size, *settings)
    if make is _interpolating:  # the taps beyond an edge are one weight, which the first of them takes
        are_same = indices.unsqueeze(1) == indices
        is_first = are_same.cumsum(1).diagonal().T == 1
        weights = (are_same * weights).sum(1) * is_first
    unit = ((2**15 - 0.5) / weights.max()).log2().floor().clamp(max=22).exp2()
    return indices, ((weights * unit + 0.5 * weights.sign()).trunc() / unit).to(numbers.dtype)


@planned
def _plan(
    input: Spec, sizes: Shape, scales: tuple[float, ...] | None, kind: str, align_corners: bool, antialias: bool
) -> tuple[Filter, ...]:
    have = input.shape[2:]
    if min(*sizes, *input.shape[1:]) < 1:
        raise RuntimeError(f"interpolate(): cannot resize shape {list(input.shape)} to sizes {list(sizes)}")
    if not (input.dtype is dtypes.uint8 and (kind.startswith("nearest") or len(sizes) == 2)):
        require_floating("interpolate", input)
    if align_corners:
        steps = [(size - 1) / (count - 1) if count > 1 else 0.0 for size, count in zip(have, sizes, strict=True)]
    else:
        steps = [1 / scale for scale in scales] if scales else [a / b for a, b in zip(have, sizes, strict=True)]
    make: Any = _nearest if kind.startswith("nearest") else _averaging if antialias else _interpolating
    settings = {_nearest: (0.5 * (kind == "nearest-exact"),), _averaging: (kind,)}.get(make, (kind, align_corners))
    filters = [Filter(a, b, make, (step, *settings)) for a, b, step in zip(have, sizes, steps, strict=True)]
    if input.dtype is dtypes.uint8 and make is not _nearest:
        return tuple(each._replace(make=_in_fixed_point, settings=(make, *each.settings)) for each in filters)
    return tuple(filters)


@planned
def _repeats(input: Spec, filters: tuple[Filter, ...]) -> Window | None:
    """The window that each element fills, if they are all repeated by powers of two, whose places are exact."""
    factors = tuple(each.new_size // each.size for each in filters)
    for each, factor in zip(filters, factors, strict=True):
        if (
            each.make is not _nearest
            or each.new_size % each.size
            or factor.bit_count() != 1
            or each.settings[0] != 1 / factor
        ):
            return None
    return Window(factors, factors, (0,) * len(factors), (1,) * len(factors), input.shape[2:])


@composite(**FUNCTIONAL)
def upsample(
    input: Tensor, sizes: Dims, scales: tuple[float, ...] | None, kind: str, align_corners: bool, antialias: bool
) -> Tensor:
    """Resize a batch. `kind` is "nearest", "nearest-exact", "linear", "cubic" or "lanczos".

    `scales` stand in for the ratios of the sizes, unless the corners are aligned.
    """
    spec, rank = input._spec, len(sizes)
    filters = _plan(spec, sizes, scales, kind, align_corners, antialias)
    if not input.is_meta and (window := _repeats(spec, filters)) and pooling.spreads(spec, sizes, window):
        return in_format_of(input, _to_all_taps(input, sizes, window, 1), rank)
    if filters[0].make is _nearest and not (input.is_meta or (spec.device is CPU and can_fuse(spec))):
        places = (along(each.tables(dtypes.float32, input.device)[0][0], dim, rank) for dim, each in enumerate(filters))
        return in_format_of(input, input[(..., *places)], rank)
    has_fine_weights = spec.dtype is dtypes.uint8 and antialias  # whose sums float32 would round
    result = input.double() if spec.dtype is dtypes.float64 or has_fine_weights else input.float()
    for dim in range(-1, -rank - 1, -1):
        if sizes[dim] == spec.shape[dim] and (kind == "linear" or antialias):
            continue
        result = _resample(result, dim, filters[dim], rank)
        result = (result + 0.5).floor().clamp(0, 255) if spec.dtype is dtypes.uint8 else result
    return in_format_of(input, result.clone() if result is input else result.to(spec.dtype), rank)
