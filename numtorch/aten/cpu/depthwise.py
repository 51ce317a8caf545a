"""Depthwise convolution on the CPU, by `kernels.cpu.stencil`. Each function returns None if it declines."""

from __future__ import annotations

from numtorch.aten.define.tuned import address
from numtorch.aten.nn.windows import Window, as_planes, as_slides, with_adjacent_lanes
from numtorch.core.device import CPU
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.kernels.cpu import stencil
from numtorch.kernels.space import Launch


@planned
def _serves(given: Spec, weight: Spec, window: Window, groups: int) -> bool:
    is_depthwise = given.device is CPU and weight.shape[:2] == (groups, 1) and weight.ndim <= 4
    return is_depthwise and stencil.fits(given.dtype, as_planes(given), as_slides(window))


@planned
def _plan_channels(result: Spec, given: Spec, window: Window, made: int) -> Launch:
    return stencil.plan_sums(result.dtype, as_planes(result), as_planes(given), as_slides(window), made == 1)


def channels(
    spec: Spec, given: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int, made: int
) -> Tensor | None:
    if not _serves(given._spec, weight._spec, window, groups):
        return None
    given, weight, bias = with_adjacent_lanes(given), weight.contiguous(), bias if bias is None else bias.contiguous()
    result = allocate(spec)
    _plan_channels(spec, given._spec, window, made)(result._ptr, given._ptr, weight._ptr, address(bias), 1.0)
    return result


@planned
def _plan_weight(maps: Spec, images: Spec, window: Window) -> tuple[int, Launch]:
    return stencil.plan_weight_gradient(maps.dtype, as_planes(maps), as_planes(images), as_slides(window))


def weight(spec: Spec, maps: Tensor, images: Tensor, window: Window, groups: int) -> Tensor | None:
    """Contiguous, whatever the spec says."""
    if not _serves(images._spec, spec, window, groups):
        return None
    maps, images = with_adjacent_lanes(maps), with_adjacent_lanes(images)
    count, launch = _plan_weight(maps._spec, images._spec, window)
    parts = allocate(spec.reshaped((count, *spec.shape) if count > 1 else spec.shape))
    launch(parts._ptr, images._ptr, maps._ptr)
    return parts.sum(0) if count > 1 else parts
