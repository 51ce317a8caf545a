"""Batch and group normalisation with channels last: of a contiguous [samples, rows, channels]. A batch is one sample.

Threads share the rows, so it takes three launches. The first sums each part of the rows, the second combines those
sums in order into each channel's coefficients, and the third applies them. That one is a map, which the compiler
fuses with what follows. A null operand is an absent one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels import scalar
from numtorch.kernels.cpu import heap
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.map import plan_map
from numtorch.kernels.cpu.rescaling import is_finite, is_sound, rescaled_moments, rescaled_product
from numtorch.kernels.cpu.rows import pointers
from numtorch.kernels.cpu.walk import BLOCK_WORK
from numtorch.kernels.jit.arguments import BLOCK, FLOAT, INT, Fixed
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
from numtorch.kernels.recording import Map, described
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Launch, Operand, ceil_div, coalesced

PART_ELEMENTS = 32_768  # which stay in the L2 cache for a second pass
MAX_PART_ROWS, MIN_PART_ROWS = 512, 64


class Columns(NamedTuple):
    rows: int
    channels: int
    members: int  # the channels of a group
    part: int
    parts: int
    span: int  # the groups whose sums one block combines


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


@routine
def _span(block: int, layout: Columns) -> tuple[int, int, int]:
    """Its sample, its first group, and the one past its last."""
    groups = layout.channels // layout.members
    sample, number = divmod(block, (groups + layout.span - 1) // layout.span)
    return sample, number * layout.span, lesser((number + 1) * layout.span, groups)


def combine(
    block: int, buffer: Pointer, sums: Pointer, input: Pointer, means: Pointer, scales: Pointer, weight: Pointer,
    bias: Pointer, running_mean: Pointer, running_var: Pointer, is_training: int, momentum: float, eps: float,
    layout: Columns,
) -> None:  # fmt: skip
    sample, first_group, stop = _span(block, layout)
    own, groups, count = (
        _coefficients(buffer, sample, layout),
        layout.channels // layout.members,
        layout.rows * layout.members,
    )
    for group in range(first_group, stop):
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
    block: int, buffer: Pointer, sums: Pointer, weight_grads: Pointer, bias_grads: Pointer, input: Pointer,
    grad: Pointer, means: Pointer, scales: Pointer, weight: Pointer, is_training: int, layout: Columns,
) -> None:  # fmt: skip
    sample, first_group, stop = _span(block, layout)
    n, own, count = layout.channels, _coefficients(buffer, sample, layout), layout.rows * layout.members
    for first in range(first_group * layout.members, stop * layout.members, layout.members):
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


def _normalised(x: Scalar, centre: Scalar, slope: Scalar, shift: Scalar) -> Scalar:
    return scalar.fma(x - centre, slope, shift)


def _gradient(
    x: Scalar, grad: Scalar, centre: Scalar, slope: Scalar, shift: Scalar, gain: Scalar, scale: Scalar
) -> Scalar:
    return scalar.fma(grad, gain, _normalised(x, centre, slope, shift)) * scale


def _plain_gradient(grad: Scalar, gain: Scalar, scale: Scalar) -> Scalar:
    return grad * gain * scale


@functools.cache
def _program(body: Callable[..., Scalar], dtype: DType, tensors: int) -> scalar.Program:
    wide = dtypes.compute_dtype(dtype)
    kinds = [dtype] * tensors + [wide] * (body.__code__.co_argcount - tensors)
    return scalar.trace(lambda *values: body(*(each.to(wide) for each in values)).to(dtype), kinds)


def _plan_applying(body: Callable[..., Scalar], dtype: DType, tensors: int, sizes: tuple[int, int, int, int]) -> Launch:
    """Over [inner, channels, rows, samples], fastest first. Launched with the result, tensors and coefficients."""
    program, wide, strides = _program(body, dtype, tensors), dtypes.compute_dtype(dtype), [dtype.itemsize]
    for size in sizes[:-1]:
        strides.append(strides[-1] * size)
    coefficient = Operand(wide, (0, wide.itemsize, 0, 5 * sizes[1] * wide.itemsize))
    operands = [Operand(dtype, tuple(strides))] * (1 + tensors) + [coefficient] * (body.__code__.co_argcount - tensors)
    space = coalesced(sizes, operands, range(4), 1)
    return described(plan_map(program, space), "normalise", 1, Map(program, space))


def _plan_combining(dtype: DType, samples: int, layout: Columns, is_gradient: bool, is_training: bool = True) -> Launch:
    arguments = *pointers("wwwwxxwww" if is_gradient else "wwxwwwwww", dtype), INT, *[FLOAT] * (2 * (not is_gradient))
    return prepare(
        combine_gradients if is_gradient else combine, BLOCK, *arguments, layout,
        blocks=samples * ceil_div(layout.channels // layout.members, layout.span),
        work=8 * samples * layout.parts * layout.channels,
        writes=(0, 2, 3) if is_gradient else (0, 3, 4, 7, 8) if is_training else (0, 3, 4),
    )  # fmt: skip


def plan_inference(dtype: DType, outer: int, channels: int, inner: int) -> Launch:
    """Batch normalisation of a contiguous [outer, channels, inner] by running statistics, which needs no sums."""
    combining = _plan_combining(dtype, 1, Columns(1, channels, 1, 1, 1, channels), False, False)
    applying = _plan_applying(_normalised, dtype, 1, (inner, channels, outer, 1))
    allocate, step = heap.allocator(), channels * dtypes.compute_dtype(dtype).itemsize

    def forward(result: int, means: int, scales: int, input: int, weight: int, bias: int, *rest: float) -> int:
        _owner, buffer = allocate(3 * step)
        combining(buffer, 0, 0, means, scales, weight, bias, *rest[:2], 0, *rest[4:])
        return applying(result, input, buffer, buffer + step, buffer + 2 * step)

    return forward


def plan_column_norm(dtype: DType, samples: int, rows: int, channels: int, members: int, is_gradient: bool) -> Launch:
    """The launch takes what that of `batch_norm` in training does, or that of `group_norm`."""
    part = min(max(PART_ELEMENTS // channels, MIN_PART_ROWS), MAX_PART_ROWS)
    parts, sizes = ceil_div(rows, part), (1, channels, rows, samples)
    layout = Columns(rows, channels, members, part, parts, ceil_div(BLOCK_WORK // 16, parts * members))
    summing = prepare(
        sum_parts, BLOCK, *pointers("wxx", dtype), layout, Fixed(is_gradient),
        blocks=samples * parts, work=2 * samples * rows * channels, writes=(0,),
    )  # fmt: skip
    combining, allocate = _plan_combining(dtype, samples, layout, is_gradient), heap.allocator()
    step = channels * dtypes.compute_dtype(dtype).itemsize
    applying = _plan_applying(_gradient if is_gradient else _normalised, dtype, 1 + is_gradient, sizes)

    def forward(result: int, means: int, scales: int, input: int, weight: int, bias: int, *rest: float) -> int:
        running_mean, running_var, _, _, momentum, eps = rest if len(rest) > 1 else (0, 0, 0, 1, 0, *rest)
        (_owner, buffer), (_other, sums) = allocate(5 * samples * step), allocate(3 * samples * parts * step)
        summing(sums, input, 0)
        combining(buffer, sums, input, means, scales, weight, bias, running_mean, running_var, 1, momentum, eps)
        return applying(result, input, buffer, buffer + step, buffer + 2 * step)

    if not is_gradient:
        return forward
    scaling = _plan_applying(_plain_gradient, dtype, 1, sizes)

    def backward(
        input_grad: int, weight_grad: int, bias_grad: int, grad: int, input: int, means: int, scales: int, weight: int,
        _: int = 0, is_training: int = 1,
    ) -> int:  # fmt: skip
        (_owner, buffer), (_other, sums) = allocate(5 * samples * step), allocate(3 * samples * parts * step)
        summing(sums, input, grad)
        combining(buffer, sums, weight_grad, bias_grad, input, grad, means, scales, weight, is_training)
        coefficients = range(buffer, buffer + 5 * step, step)
        if input_grad and is_training:
            return applying(input_grad, input, grad, *coefficients)
        return input_grad and scaling(input_grad, grad, *coefficients[3:])

    return backward
