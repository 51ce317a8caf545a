"""When a float32 convolution on the CPU goes by `kernels.cpu.winograd`.

Each function returns None if it declines, or if a result was not finite: the direct way then puts NaN and infinity
in just the places where PyTorch has them.
"""

from __future__ import annotations

import ctypes
import math

from numtorch import dtypes
from numtorch.core.device import CPU
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.kernels.cpu import winograd
from numtorch.kernels.jit import target
from numtorch.kernels.recording import needs_values
from numtorch.kernels.space import Launch, ceil_div
from numtorch.ops.fused import address
from numtorch.ops.nn import convolution_terms as terms
from numtorch.ops.nn.windows import Window, as_planes, with_adjacent_lanes

enabled = True  # `backends.mkldnn.enabled`
LEAST_WORK = 200_000  # multiply-adds of vectors. Below it, little time would be won for the digit that is lost.
LEAST_GAIN = 1.1
PACKING = 8  # what the direct way spends on each weight, in multiply-adds


@planned
def _serves(weight: Spec, window: Window, groups: int) -> bool:
    is_plain = groups == 1 and set(window.stride + window.dilation) == {1}
    return is_plain and weight.device is CPU and weight.dtype is dtypes.float32 and window.kernel in ((3, 3), (5, 5))


@planned
def _plan(result: Spec, given: Spec, weight: Spec, window: Window, made: int | None) -> tuple[int, Launch] | None:
    """`made` is the weight's dimension that has the result's channels. For its own gradient, `result` is the maps."""
    taps, filters = window.kernel[0], as_planes(weight.reshaped(weight.shape))
    if not made:
        filters = filters._replace(
            samples=filters.channels, channels=filters.samples,
            sample_stride=filters.channel_stride, channel_stride=filters.sample_stride,
        )  # fmt: skip
    top, left = (taps - 1 - margin if made else margin for margin in window.padding)
    work = winograd.Work(as_planes(given), as_planes(result), filters, (top, left), bool(made))
    phases = terms.over_maps(window, result.shape[2:]) if made else terms.over_images(window, given.shape[2:])
    products = sum(math.prod(len(sweep.places) * len(sweep.taps) for sweep in phase) for phase in phases)
    pairs = given.shape[1] * ceil_div(result.shape[1], target.host().lanes(result.dtype))
    if products * given.shape[0] * pairs < LEAST_WORK:
        return None
    direct = (
        products * given.shape[0] + PACKING * sum(math.prod(len(sweep.taps) for sweep in phase) for phase in phases)
    ) * pairs
    cost, side = min((winograd.cost(result.dtype, work, side), side) for side in winograd.POINTS if side > taps)
    return winograd.plan_winograd(result.dtype, work, side, made is None) if cost * LEAST_GAIN < direct else None


def _seems_masked(weight: Tensor, taps: int) -> bool:
    """Whether a tap is zero in the first filter and the last. A causal mask must hide its pixels to the last bit."""
    values = (ctypes.c_float * weight._spec.numel).from_address(weight._ptr)
    return (0, 0) in zip(values[:taps], values[-taps:], strict=True)


def channels(
    spec: Spec, given: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int, made: int
) -> Tensor | None:
    if not (enabled and _serves(weight._spec, window, groups)):
        return None
    given = with_adjacent_lanes(given)
    if (plan := _plan(spec, given._spec, weight._spec, window, made)) is None:
        return None
    needs_values("choosing Winograd's algorithm")
    weight = weight.contiguous()
    if _seems_masked(weight, math.prod(window.kernel)):
        return None
    result, bias = allocate(spec), bias if bias is None else bias.contiguous()
    return None if plan[1](result._ptr, given._ptr, weight._ptr, address(bias)) else result


def weight(spec: Spec, maps: Tensor, images: Tensor, window: Window, groups: int) -> Tensor | None:
    """Contiguous, whatever the spec says."""
    if not (enabled and _serves(spec, window, groups)):
        return None
    maps, images = with_adjacent_lanes(maps), with_adjacent_lanes(images)
    if (plan := _plan(maps._spec, images._spec, spec, window, None)) is None:
        return None
    needs_values("choosing Winograd's algorithm")
    count, launch = plan
    parts = allocate(spec.reshaped((count, *spec.shape) if count > 1 else spec.shape))
    if launch(parts._ptr, images._ptr, maps._ptr, 0):
        return None
    return parts.sum(0) if count > 1 else parts
