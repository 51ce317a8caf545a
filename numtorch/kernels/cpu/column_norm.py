"""Batch and group normalisation with channels last: of a contiguous [samples, rows, channels]. A batch is one sample.

Threads share the rows, so it takes three launches. The first sums each part of the rows, the second combines those
sums in order into each channel's coefficients, and the third applies them. A null operand is an absent one.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from numtorch.dtypes import DType
from numtorch.kernels.cpu import heap
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.rescaling import is_finite, is_sound, rescaled_moments, rescaled_product
from numtorch.kernels.jit.arguments import BLOCK, FLOAT, INT, Fixed, pointer
from numtorch.kernels.jit.lang import (
    TWO,
    Pointer,
    address_of,
    fma,
    lanes,
    lesser,
    load_first,
    routine,
    splat,
    store_first,
)
from numtorch.kernels.space import Launch, ceil_div

PART_ELEMENTS = 32_768  # which stay in the L2 cache for a second pass
MAX_PART_ROWS, MIN_PART_ROWS = 512, 64


class Columns(NamedTuple):
    rows: int
    channels: int
    members: int  # the channels of a group
    part: int
    parts: int


class Coefficients(NamedTuple):
    """result = ((x - centre) * slope + shift + grad * gain) * scale, with one of each for a sample's every channel.

    Only a gradient has the last two. Its scale comes last, because the product with the slope may underflow.
    """

    centre: Pointer
    slope: Pointer
    shift: Pointer
    gain: Pointer
    scale: Pointer


@routine
def _part(block: int, layout: Columns) -> tuple[int, int, int]:
    """Its sample, and the offsets of its first row and of the one past its last."""
    sample, part = divmod(block, layout.parts)
    first, last = part * layout.part, lesser((part + 1) * layout.part, layout.rows)
    return sample, (sample * layout.rows + first) * layout.channels, (sample * layout.rows + last) * layout.channels


@routine
def _coefficients(buffer: Pointer, sample: int, layout: Columns) -> Coefficients:
    n, own = layout.channels, buffer + 5 * sample * layout.channels
    return Coefficients(own, own + n, own + 2 * n, own + 3 * n, own + 4 * n)


def sum_parts(block: int, sums: Pointer, input: Pointer, grad: Pointer, layout: Columns, is_gradient: int) -> None:
    """For each channel: the part's mean, and the sums of f (x - mean) and of f, which is the gradient or x - mean."""
    _, start, stop = _part(block, layout)
    n, own = layout.channels, sums + 3 * block * layout.channels
    for i in range(0, n, lanes(input, TWO)):
        # Summing distances from the first element keeps the digits that a large mean would take.
        origin, distance = load_first(input + (start + i), n - i, 0, TWO), splat(0, input, TWO)
        for at in range(start + i, stop, n):
            distance += load_first(input + at, n - i, 0, TWO) - origin
        mean, moment, total = origin + distance / ((stop - start) // n), splat(0, input, TWO), splat(0, input, TWO)
        for at in range(start + i, stop, n):
            centred = load_first(input + at, n - i, 0, TWO) - mean
            factor = load_first(grad + at, n - i, 0, TWO) if is_gradient else centred
            moment, total = fma(centred, factor, moment), total + factor
        store_first(own + i, n - i, mean)
        store_first(own + (n + i), n - i, moment)
        store_first(own + (2 * n + i), n - i, total)


@routine
def _rows_in(part: int, layout: Columns) -> int:
    return lesser(layout.part, layout.rows - part * layout.part)


@routine
def _moments(sums: Pointer, first: int, layout: Columns) -> tuple[float, float]:
    """The mean of the group that starts at this channel, and the sum of the squared distances from it."""
    n, mean, squares = layout.channels, 0.0, 0.0
    for part in range(layout.parts):
        for c in range(3 * part * n + first, 3 * part * n + first + layout.members):
            mean += sums[c] * float(_rows_in(part, layout)) + sums[c + 2 * n]
    mean /= layout.rows * layout.members
    for part in range(layout.parts):
        for c in range(3 * part * n + first, 3 * part * n + first + layout.members):
            apart = sums[c] - mean
            squares += sums[c + n] + apart * (2 * sums[c + 2 * n] + apart * _rows_in(part, layout))
    return mean, squares


def combine(
    sample: int, buffer: Pointer, sums: Pointer, input: Pointer, means: Pointer, scales: Pointer, weight: Pointer,
    bias: Pointer, running_mean: Pointer, running_var: Pointer, is_training: int, momentum: float, eps: float,
    layout: Columns,
) -> None:  # fmt: skip
    own, groups, count = (
        _coefficients(buffer, sample, layout),
        layout.channels // layout.members,
        layout.rows * layout.members,
    )
    for group in range(groups):
        first = group * layout.members
        if is_training:
            mean, squares = _moments(sums + 3 * sample * layout.parts * layout.channels, first, layout)
            variance = squares / count
            scale = 1 / math.sqrt(variance + eps)
            if not is_sound(scale):
                x = input + (sample * layout.rows * layout.channels + first)
                mean, variance, scale = rescaled_moments(x, layout.rows, layout.channels, layout.members, eps, 1)
            if address_of(running_mean):
                running_mean[group] = running_mean[group] * (1 - momentum) + mean * momentum
                running_var[group] = running_var[group] * (1 - momentum) + variance * momentum * count / (count - 1)
        else:
            mean, scale = running_mean[group], 1 / math.sqrt(running_var[group] + eps)
        means[sample * groups + group], scales[sample * groups + group] = mean, scale
        for c in range(first, first + layout.members):
            own.centre[c], own.slope[c] = mean, scale * weight[c] if address_of(weight) else scale
            own.shift[c] = bias[c] if address_of(bias) else 0.0


def combine_gradients(
    sample: int, buffer: Pointer, sums: Pointer, weight_grads: Pointer, bias_grads: Pointer, input: Pointer,
    grad: Pointer, means: Pointer, scales: Pointer, weight: Pointer, is_training: int, layout: Columns,
) -> None:  # fmt: skip
    n, own, count = layout.channels, _coefficients(buffer, sample, layout), layout.rows * layout.members
    for first in range(0, n, layout.members):
        group = (sample * n + first) // layout.members
        mean, scale, shift, slope = float(means[group]), float(scales[group]), 0.0, 0.0
        for c in range(first, first + layout.members):
            moment = total = 0.0
            for at in range(3 * sample * layout.parts * n + c, 3 * (sample + 1) * layout.parts * n, 3 * n):
                moment, total = moment + sums[at + n] + (sums[at] - mean) * sums[at + 2 * n], total + sums[at + 2 * n]
            along, start = moment * scale, sample * layout.rows * n + c
            if not is_finite(along):
                along = rescaled_product(input + start, grad + start, layout.rows, n, 1, mean, scale)
            weight_grads[sample * n + c], bias_grads[sample * n + c] = along, total
            gain = weight[c] if address_of(weight) else 1.0
            own.centre[c], own.gain[c], own.scale[c] = mean, gain, scale
            shift, slope = shift - gain * total / count, slope - gain * along * scale / count
        for c in range(first, first + layout.members):
            own.shift[c], own.slope[c] = (shift, slope) if is_training else (0.0, 0.0)


def apply(block: int, result: Pointer, input: Pointer, grad: Pointer, buffer: Pointer, layout: Columns) -> None:
    sample, start, stop = _part(block, layout)
    n, own = layout.channels, _coefficients(buffer, sample, layout)
    for row in range(start, stop, n):
        for i in range(0, n, lanes(result, TWO)):
            left = n - i
            value = load_first(own.shift + i, left, 0, TWO)
            if address_of(input):
                centred = load_first(input + (row + i), left, 0, TWO) - load_first(own.centre + i, left, 0, TWO)
                value = fma(centred, load_first(own.slope + i, left, 0, TWO), value)
            if address_of(grad):
                value = fma(load_first(grad + (row + i), left, 0, TWO), load_first(own.gain + i, left, 0, TWO), value)
                value *= load_first(own.scale + i, left, 0, TWO)
            store_first(result + (row + i), left, value)


def plan_column_norm(dtype: DType, samples: int, rows: int, channels: int, members: int, is_gradient: bool) -> Launch:
    """The launch takes what that of `batch_norm` or `group_norm` does."""
    part = min(max(PART_ELEMENTS // channels, MIN_PART_ROWS), MAX_PART_ROWS)
    layout, real = Columns(rows, channels, members, part, ceil_div(rows, part)), pointer(dtype)
    blocks, work = samples * layout.parts, samples * rows * channels
    summing = prepare(sum_parts, BLOCK, real, real, real, layout, Fixed(is_gradient), blocks=blocks, work=2 * work)
    arguments = (*[real] * 9, INT, *(() if is_gradient else (FLOAT, FLOAT)))
    combining = prepare(
        combine_gradients if is_gradient else combine,
        BLOCK,
        *arguments,
        layout,
        blocks=samples,
        work=8 * blocks * channels,
    )
    applying = prepare(apply, BLOCK, *[real] * 4, layout, blocks=blocks, work=work)
    allocate, sums_at = heap.allocator(), 5 * samples * channels * dtype.itemsize
    nbytes = sums_at + 3 * blocks * channels * dtype.itemsize

    def forward(result: int, means: int, scales: int, input: int, weight: int, bias: int, *rest: float) -> int:
        running_mean, running_var, _, is_training, momentum, eps = rest if len(rest) > 1 else (0, 0, 0, 1, 0, *rest)
        _owner, buffer = allocate(nbytes)
        if is_training:
            summing(buffer + sums_at, input, 0)
        running = running_mean, running_var
        combining(buffer, buffer + sums_at, input, means, scales, weight, bias, *running, is_training, momentum, eps)
        return applying(result, input, 0, buffer)

    def backward(
        input_grad: int, weight_grad: int, bias_grad: int, grad: int, input: int, means: int, scales: int, weight: int,
        _: int = 0, is_training: int = 1,
    ) -> int:  # fmt: skip
        _owner, buffer = allocate(nbytes)
        summing(buffer + sums_at, input, grad)
        combining(buffer, buffer + sums_at, weight_grad, bias_grad, input, grad, means, scales, weight, is_training)
        return input_grad and applying(input_grad, input if is_training else 0, grad, buffer)

    return backward if is_gradient else forward
