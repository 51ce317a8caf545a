"""Pooling on the CPU, by `kernels.cpu.stencil`. Each function returns None if it declines."""

from __future__ import annotations

import math

from numtorch import dtypes
from numtorch.aten.define.tuned import address, can_fuse, laid_out
from numtorch.aten.nn.windows import Window, as_planes, as_slides, resized
from numtorch.core.device import CPU
from numtorch.core.formats import in_format, suggested_format
from numtorch.core.shapes import Shape
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.kernels.cpu import stencil
from numtorch.kernels.space import Launch


def _as_one_sample(spec: Spec, rank: int) -> Spec:
    """No plane meets another, so where they follow each other they are all channels of one sample."""
    return spec.reshaped((1, math.prod(spec.shape[:-rank]), *spec.shape[-rank:]))


@planned
def _plan(input: Spec, sizes: Shape, window: Window, kind: str) -> tuple[Spec, Spec, Launch] | None:
    """The layout that the kernel reads, the result's, and the launch."""
    rank = len(sizes)
    if input.device is not CPU or rank > 2:
        return None
    given = in_format(input, suggested_format(input)) if input.ndim == rank + 2 else input.reshaped(input.shape)
    result = resized(given, sizes)
    is_flat = given.is_contiguous and result.is_contiguous
    planes = [as_planes(_as_one_sample(spec, rank) if is_flat else spec) for spec in (result, given)]
    counts_exactly = math.prod(input.shape[-rank:]) * dtypes.finfo(input.dtype).eps < 1
    if not stencil.fits(input.dtype, planes[1], as_slides(window)) or (kind == "maxima" and not counts_exactly):
        return None
    if kind == "maxima":
        return given, result, stencil.plan_maxima(input.dtype, planes[0], planes[1], as_slides(window))
    return given, result, stencil.plan_sums(input.dtype, planes[0], planes[1], as_slides(window), kind == "adjoint")


def sums(input: Tensor, sizes: Shape, window: Window, divisor: int, is_adjoint: bool) -> Tensor | None:
    plan = can_fuse(input._spec) and _plan(input._spec, sizes, window, "adjoint" if is_adjoint else "sums")
    if not plan:
        return None
    given, result = laid_out(input, plan[0]), allocate(plan[1])
    plan[2](result._ptr, given._ptr, 0, 0, divisor)
    return result


def spreads(input: Spec, sizes: Shape, window: Window) -> bool:
    """Whether `sums` serves this adjoint."""
    return can_fuse(input) and _plan(input, sizes, window, "adjoint") is not None


def maxima(input: Tensor, window: Window, with_places: bool) -> tuple[Tensor, Tensor | None] | None:
    plan = can_fuse(input._spec) and _plan(input._spec, window.counts, window, "maxima")
    if not plan:
        return None
    given, result, places = laid_out(input, plan[0]), allocate(plan[1]), allocate(plan[1]) if with_places else None
    plan[2](result._ptr, address(places), given._ptr)
    return result, None if places is None else places.long()
