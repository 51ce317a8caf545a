"""When a float32 convolution on the CPU goes by `kernels.cpu.winograd`.

The results that the kernel has doubts about are then summed directly: whole channels, or else tiles. If most were in
doubt, the next kernel takes the call.
"""

from __future__ import annotations

import ctypes
import math
from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.aten.cpu import convolution as tile
from numtorch.aten.cpu.planes import as_planes, with_adjacent_lanes
from numtorch.aten.define.tuned import Runner, address, can_fuse, laid_out, tuned
from numtorch.aten.nn import convolution_direct as direct
from numtorch.aten.nn import convolution_terms as terms
from numtorch.aten.nn.convolution import _convolution_weight, convolution
from numtorch.aten.nn.convolution_terms import Convolution
from numtorch.aten.nn.windows import Window
from numtorch.aten.shape.padding import constant_pad_nd
from numtorch.core import DispatchKey, Spec, Tensor, allocate
from numtorch.kernels.cpu import winograd
from numtorch.kernels.cpu.winograd_bounds import SAMPLED
from numtorch.kernels.jit import target
from numtorch.kernels.recording import needs_values
from numtorch.kernels.space import Launch, ceil_div, round_up

enabled = True  # `backends.mkldnn.enabled`
LEAST_WORK = 200_000  # multiply-adds of vectors. Below it, little time would be won for the digit that is lost.
LEAST_GAIN = 1.1
PACKING = 8  # what the direct way spends on each weight, in multiply-adds
FEWEST_SAMPLED = 96  # tiles. The weight's gradient is checked by a product from each, and fewer could all be zero.
PROBES = 64
MOST_REDONE = 0.7  # of the results


class Plan(NamedTuple):
    launch: Launch
    doubts: Spec
    padding: tuple[int, int]  # around the operand that tiles are cut from
    step: int  # from one tile to the next


def _serves(weight: Spec, window: Window, groups: int) -> bool:
    is_plain = groups == 1 and set(window.stride + window.dilation) == {1}
    return is_plain and weight.dtype is dtypes.float32 and window.kernel in ((3, 3), (5, 5))


def _plan(result: Spec, given: Spec, weight: Spec, window: Window, transposed: int | None) -> Plan | None:
    """The cheapest tiling, if it pays. For a weight's gradient, `transposed` is None and `result` is the output."""
    taps, filters = window.kernel[0], as_planes(weight.reshaped(weight.shape))
    if not transposed:
        filters = filters._replace(
            samples=filters.channels, channels=filters.samples,
            sample_stride=filters.channel_stride, channel_stride=filters.sample_stride,
        )  # fmt: skip
    top, left = (taps - 1 - margin if transposed else margin for margin in window.padding)
    work = winograd.Work(as_planes(given), as_planes(result), filters, (top, left), bool(transposed))
    phases = (
        terms.adjoint_phases(window, result.shape[2:]) if transposed else terms.forward_phases(window, given.shape[2:])
    )
    products = sum(math.prod(sweep.places.size * len(sweep.taps) for sweep in phase) for phase in phases)
    pairs = given.shape[1] * ceil_div(result.shape[1], target.host().lanes(result.dtype))
    if products * given.shape[0] * pairs < LEAST_WORK:
        return None
    packed = sum(math.prod(len(sweep.taps) for sweep in phase) for phase in phases)
    is_gradient, direct_cost = transposed is None, (products * given.shape[0] + PACKING * packed) * pairs
    cost, side = min(
        (winograd.cost(result.dtype, work, side, is_gradient), side) for side in winograd.POINTS if side > taps
    )
    counts, step = winograd.tile_counts(work, side), side - taps + 1
    # Tiles whose sampled window lies in the input.
    inner = [
        sum(0 <= first + SAMPLED - margin <= size - taps for first in range(0, count * step, step))
        for count, margin, size in zip(counts[1:], work.padding, given.shape[2:], strict=True)
    ]
    if cost * LEAST_GAIN >= direct_cost or (is_gradient and counts[0] * math.prod(inner) < FEWEST_SAMPLED):
        return None
    parts, launch = winograd.plan_winograd(result.dtype, work, side, is_gradient)
    rows = (parts, given.shape[1]) if is_gradient else counts
    return Plan(launch, result.reshaped((*rows, result.shape[1])), work.padding, step)


def _would_be_doubted(tensor: Tensor, most_zeros: float) -> bool:
    """A guess from a few elements, which only saves time: too many are zero, or all are whole."""
    flat = tensor if tensor._spec.is_dense else tensor[0].contiguous()
    step = flat._spec.numel // PROBES // 30 * 30 + 1  # shares no factor with a kernel's taps, or with most sizes
    some = (ctypes.c_float * flat._spec.numel).from_address(flat._ptr)[::step]
    return some.count(0) > most_zeros * len(some) or all(map(float.is_integer, some))


def _worst(counts: Tensor, least: float) -> Tensor:
    """The places of the counts above `least`, and a few more, so that their number has few values to plan for."""
    wanted = int((counts > least).sum())
    return counts.topk(min(round_up(wanted, max(4, 1 << wanted.bit_length() >> 2)), len(counts)))[1]


def _to_redo(doubts: Tensor) -> tuple[Tensor, Tensor] | None:
    """Rows and columns that cover all the ones of a matrix, unless that takes most of it."""
    height, width = doubts.shape
    columns = _worst(doubts.sum(0), height / 4)
    rows = _worst(doubts.index_fill_(1, columns, 0).sum(1), 0)
    return (rows, columns) if len(rows) / height + len(columns) / width < MOST_REDONE else None


def _redo_tiles(
    result: Tensor, given: Tensor, weight: Tensor, bias: Tensor | None, transposed: int, plan: Plan, tiles: Tensor
) -> None:
    """Sum these tiles directly, as a batch of small images. A ragged tile moves back until it is whole."""
    (_, rows, columns, _), taps, (top, left) = plan.doubts.shape, weight.shape[2], plan.padding
    height, width = (min(plan.step, size) for size in result.shape[2:])
    places = (
        tiles // (rows * columns),
        slice(None),
        (tiles // columns % rows * plan.step).clamp(max=result.shape[2] - height),
        (tiles % columns * plan.step).clamp(max=result.shape[3] - width),
    )
    bottom, right = (result.shape[d] + taps - 1 - given.shape[d] - before for d, before in ((2, top), (3, left)))
    whole = constant_pad_nd(given, (left, right, top, bottom))
    patches = whole.unfold(2, height + taps - 1, 1).unfold(3, width + taps - 1, 1)[places]
    spec = result._spec.reshaped((len(tiles), result.shape[1], height, width))
    window = Window(
        (taps, taps), (1, 1), ((taps - 1) * transposed,) * 2, (1, 1), (patches if transposed else spec).shape[2:]
    )
    redone = direct.channels(spec, patches, weight, bias, window, 1, transposed)
    result.unfold(2, height, 1).unfold(3, width, 1)[places] = redone


def _repaired(
    result: Tensor, doubts: Tensor, given: Tensor, weight: Tensor, bias: Any, work: Convolution, plan: Plan
) -> bool:
    if (redone := _to_redo(doubts.flatten(0, 2))) is None:
        return False
    (tiles, outputs), (spec, _, _, window, _, transposed) = redone, work
    if len(outputs):
        some = spec.reshaped((spec.shape[0], len(outputs), *spec.shape[2:]))
        filters, shifts = weight.index_select(int(transposed), outputs), bias if bias is None else bias[outputs]
        result.index_copy_(1, outputs, direct.channels(some, given, filters, shifts, window, 1, transposed))
    if len(tiles):
        _redo_tiles(result, given, weight, bias, transposed, plan, tiles)
    return True


@tuned(convolution, DispatchKey.CPU, before=tile.direct)
def by_winograd(checked: Convolution, fallback: Runner) -> Runner | None:
    spec, layout, filters, window, groups, transposed = checked
    layout = with_adjacent_lanes(layout)
    if not (
        _serves(filters, window, groups)
        and can_fuse(layout)
        and (plan := _plan(spec, layout, filters, window, transposed))
    ):
        return None

    def run(input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
        if enabled:
            needs_values("choosing Winograd's algorithm")
        if enabled and not _would_be_doubted(weight, 0.1):
            operands = laid_out(input, layout), weight.contiguous(), bias if bias is None else bias.contiguous()
            result, doubts = allocate(spec), allocate(plan.doubts)
            is_doubted = plan.launch(result._ptr, *map(address, operands), doubts._ptr)
            if not is_doubted or _repaired(result, doubts, *operands, checked, plan):
                return result
        return fallback(input, weight, bias, *settings)

    return run


def _repaired_weight(result: Tensor, doubts: Tensor, output: Tensor, input: Tensor, window: Window) -> bool:
    if (redone := _to_redo(doubts.amax(0))) is None:
        return False
    (inputs, outputs), spec = redone, result._spec
    if len(inputs):
        some = spec.reshaped((spec.shape[0], len(inputs), *spec.shape[2:]))
        result.index_copy_(1, inputs, direct.weight(some, output, input.index_select(1, inputs), window, 1))
    if len(outputs):
        some = spec.reshaped((len(outputs), *spec.shape[1:]))
        result.index_copy_(0, outputs, direct.weight(some, output.index_select(1, outputs), input, window, 1))
    return True


@tuned(_convolution_weight, DispatchKey.CPU, before=tile.direct_weight)
def weight_by_winograd(checked: Convolution, output: Spec, fallback: Runner) -> Runner | None:
    spec, layouts = checked.result, (with_adjacent_lanes(output), with_adjacent_lanes(checked.given))
    if not (
        _serves(spec, checked.window, checked.groups)
        and can_fuse(checked.given)
        and (plan := _plan(*layouts, spec, checked.window, None))
    ):
        return None
    count = plan.doubts.shape[0]

    def run(output: Tensor, input: Tensor, window: Window, groups: int) -> Tensor:
        if enabled:
            needs_values("choosing Winograd's algorithm")
        if enabled and not (_would_be_doubted(output, 0.3) or _would_be_doubted(input, 0.7)):
            slopes, given = map(laid_out, (output, input), layouts)
            parts, doubts = (
                allocate(spec.reshaped((count, *spec.shape) if count > 1 else spec.shape)),
                allocate(plan.doubts),
            )
            is_doubted = plan.launch(parts._ptr, given._ptr, slopes._ptr, 0, doubts._ptr)
            result = parts.sum(0) if count > 1 else parts
            if not is_doubted or _repaired_weight(result, doubts, slopes, given, window):
                return laid_out(result, spec)
        return fallback(output, input, window, groups)

    return run
