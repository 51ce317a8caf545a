"""Resizing: along each dimension in turn, every new element is a weighted sum of a few old ones."""

from __future__ import annotations

import math
from typing import Any

from numtorch import dtypes
from numtorch.core.iterator import Displaced, Input, TensorIterator
from numtorch.core.schema import Dims
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Launch
from numtorch.ops.define import composite, primitive
from numtorch.ops.fused import FUNCTIONAL, require_floating
from numtorch.ops.nn.windows import along, in_format_of, resized
from numtorch.ops.ranges import arange

TAPS_PER_PASS = 4


@planned
def _plan(result: Spec, input: Spec, dim: int, count: int, goes_on: bool) -> Launch:
    def body(*values: Scalar) -> Scalar:
        total = values[-1] if goes_on else scalar.constant(0, result.dtype)
        for tap in range(count):
            value, _, weight = values[3 * tap : 3 * tap + 3]
            total = scalar.where(weight == 0, total, scalar.fma(value, weight, total))  # whatever an unused tap holds
        return total

    strides = [0 if each == input.ndim + dim else stride for each, stride in enumerate(input.strides)]
    weights = result.reshaped((result.shape[dim], *[1] * (-1 - dim)))
    operands: list[Input] = []
    for tap in range(count):
        operands += [
            Displaced(input.restrided(result.shape, strides), 3 * tap + 1),
            weights.like(dtypes.int64),
            weights,
        ]
    return TensorIterator("interpolate", *operands, *[result] * goes_on).plan_map(body, result)


@primitive(
    lambda grad, input_spec, dim, indices, weights, rank: _resample_adjoint(
        grad, dim, indices, weights, rank, input_spec.shape[dim]
    )
)
def _resample(input: Tensor, dim: int, indices: Tensor, weights: Tensor, rank: int) -> Tensor:
    """`dim` is negative. The tables are [tap, new element], and their indices are trusted to be in range."""
    (taps, count), sizes = indices.shape, list(input.shape[-rank:])
    sizes[dim] = count
    result, weights = allocate(resized(input._spec, sizes)), weights.contiguous()
    offsets = (indices * (input.stride(dim) * input.itemsize)).contiguous()
    for first in range(0, taps, TAPS_PER_PASS):
        rows = range(first, min(first + TAPS_PER_PASS, taps))
        addresses = [at for row in rows for at in (input._ptr, offsets[row]._ptr, weights[row]._ptr)]
        launch = _plan(result._spec, input._spec, dim, len(rows), first > 0)
        launch(result._ptr, *addresses, *[result._ptr] * (first > 0))
    return result


@primitive(lambda grad, dim, indices, weights, rank: _resample(grad, dim, indices, weights, rank))
def _resample_adjoint(input: Tensor, dim: int, indices: Tensor, weights: Tensor, rank: int, size: int) -> Tensor:
    sizes = list(input.shape[-rank:])
    sizes[dim] = size
    result = allocate(resized(input._spec, sizes)).zero_()
    for index, weight in zip(indices, weights, strict=True):
        result.index_add_(dim, index, input * along(weight, 0, -dim))
    return result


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


def _nearest(input: Tensor, sizes: Dims, steps: list[float], shift: float) -> Tensor:
    """The places are found in float32 whatever the dtype, since their rounding decides which element is taken."""
    indices = []
    for dim, (count, step) in enumerate(zip(sizes, steps, strict=True)):
        places = (arange(count, dtype=dtypes.float32, device=input.device) + shift) * step
        indices.append(along(places.long().clamp(max=input.shape[2 + dim] - 1), dim, len(sizes)))
    return input[(..., *indices)]


@composite(**FUNCTIONAL)
def upsample(
    input: Tensor, sizes: Dims, scales: tuple[float, ...] | None, kind: str, align_corners: bool, antialias: bool
) -> Tensor:
    """Resize a batch. `kind` is "nearest", "nearest-exact", "linear", "cubic" or "lanczos".

    `scales` stand in for the ratios of the sizes, unless the corners are aligned.
    """
    have, rank = input.shape[2:], len(sizes)
    if min(*sizes, *input.shape[1:]) < 1:
        raise RuntimeError(f"interpolate(): cannot resize shape {list(input.shape)} to sizes {list(sizes)}")
    is_bytes = input.dtype is dtypes.uint8 and (kind.startswith("nearest") or rank == 2)
    if not is_bytes:
        require_floating("interpolate", input._spec)
    if align_corners:
        steps = [(size - 1) / (count - 1) if count > 1 else 0.0 for size, count in zip(have, sizes, strict=True)]
    else:
        steps = [1 / scale for scale in scales] if scales else [a / b for a, b in zip(have, sizes, strict=True)]
    if kind.startswith("nearest"):
        return in_format_of(input, _nearest(input, sizes, steps, 0.5 * (kind == "nearest-exact")), rank)
    result = input if input.dtype is dtypes.float64 else input.float()
    for dim in range(-1, -rank - 1, -1):
        if sizes[dim] == have[dim] and (kind == "linear" or antialias):
            continue
        given = arange(sizes[dim], dtype=result.dtype, device=input.device), have[dim], steps[dim], kind
        result = _resample(
            result, dim, *(_averaging(*given) if antialias else _interpolating(*given, align_corners)), rank
        )
        result = (result + 0.5).floor().clamp(0, 255) if is_bytes else result
    return in_format_of(input, result.clone() if result is input else result.to(input.dtype), rank)
