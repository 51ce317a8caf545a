"""Fused batch normalisation of a contiguous [outer, channels, inner], and its gradients.

A block takes some channels through all passes, while they are in its cache. Where `inner` is long, that is one channel.
Otherwise a vector spans several, and each per-channel number is repeated in scratch memory to line up with them.
A null weight, bias or running statistic is an absent one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.rescaling import is_finite, is_sound, rescaled_moments, rescaled_product
from numtorch.kernels.cpu.rows import distance, moment, pointers, row_sum, squared_distance
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import BLOCK, FLOAT, INT, Scratch
from numtorch.kernels.jit.lang import (
    SINGLE,
    TWO,
    Pointer,
    address_of,
    elementwise,
    first,
    fma,
    lanes,
    lesser,
    load,
    load_first,
    outlined,
    routine,
    splat,
    store,
    store_first,
)
from numtorch.kernels.space import Launch, ceil_div, round_up

LONG = 256  # elements
BLOCK_ELEMENTS = 32_768
RUN = 128  # rows that are summed apart from the rest, so that a long sum stays accurate

_other = elementwise(lambda _, other, __: other)


class Channels(NamedTuple):
    outer: int
    channels: int
    inner: int
    per_block: int


class Lined(NamedTuple):
    """A number for each element of a block's part of a row; or where `inner` is long, for each lane of one vector."""

    centre: Pointer
    slope: Pointer
    shift: Pointer
    gain: Pointer


@outlined
def _line_up(lined: Pointer, channel: int, value: float, layout: Channels) -> None:
    for i in range(lanes(lined, TWO) if layout.inner >= LONG else layout.inner):
        lined[channel * layout.inner + i] = value


@routine
def _sum(totals: Pointer, term: Any, x: Pointer, other: Pointer, count: int, lined: Lined, layout: Channels) -> None:
    """Of `term(x, other, centre)`, for each of `count` channels."""
    row, span, width, running = layout.channels * layout.inner, count * layout.inner, lanes(x, TWO), lined.gain
    for channel in range(count):
        totals[channel] = 0
    if layout.inner >= LONG:
        for at in range(0, layout.outer * row, row):
            totals[0] += first(row_sum(term, x + at, other + at, span, load(lined.centre, SINGLE)))
        return
    for start in range(0, layout.outer, RUN):
        for i in range(0, span, width):
            store(running + i, splat(0, x, TWO))
        for at in range(start * row, lesser(start + RUN, layout.outer) * row, row):
            for i in range(0, span, width):
                given = load_first(x + (at + i), span - i, 0, TWO), load_first(other + (at + i), span - i, 0, TWO)
                store(running + i, load(running + i, TWO) + term(given[0], given[1], load(lined.centre + i, TWO)))
        for channel in range(count):
            for i in range(layout.inner):
                totals[channel] += running[channel * layout.inner + i]


@routine
def _combine(y: Pointer, x: Pointer, other: Pointer, count: int, lined: Lined, layout: Channels) -> None:
    """y = ((x - centre) * slope + shift + other) * gain. Without `other` there is no gain, and without `x` no slope.

    The gain comes last, because its product with the slope may underflow.
    """
    row, span, step = layout.channels * layout.inner, count * layout.inner, int(layout.inner < LONG)
    for at in range(0, layout.outer * row, row):
        for i in range(0, span, lanes(y, TWO)):
            j, left = i * step, span - i
            value = load(lined.shift + j, TWO)
            if address_of(x):
                centred = load_first(x + (at + i), left, 0, TWO) - load(lined.centre + j, TWO)
                value = fma(centred, load(lined.slope + j, TWO), value)
            if address_of(other):
                value = (load_first(other + (at + i), left, 0, TWO) + value) * load(lined.gain + j, TWO)
            store_first(y + (at + i), left, value)


def batch_norm(
    block: int, layout: Channels, lined: Lined, sums: Pointer, squares: Pointer,
    result: Pointer, mean: Pointer, scale: Pointer, input: Pointer, weight: Pointer, bias: Pointer,
    running_mean: Pointer, running_var: Pointer, null: Pointer, is_training: int, momentum: float, eps: float,
) -> None:  # fmt: skip
    """Keeps the mean and the reciprocal standard deviation that it used."""
    start, n = block * layout.per_block, layout.outer * layout.inner
    count, x = lesser(layout.per_block, layout.channels - start), input + start * layout.inner
    if is_training:
        # Summing distances from the first element keeps the digits that a large mean would take.
        for i in range(count):
            _line_up(lined.centre, i, first(load(x + i * layout.inner, SINGLE)), layout)
        _sum(sums, distance, x, x, count, lined, layout)
    for i in range(count):
        mean[start + i] = x[i * layout.inner] + sums[i] / n if is_training else running_mean[start + i]
        _line_up(lined.centre, i, mean[start + i], layout)
    if is_training:
        _sum(squares, squared_distance, x, x, count, lined, layout)
    for i in range(count):
        c = start + i
        variance = squares[i] / n if is_training else running_var[c]
        scale[c] = 1 / math.sqrt(variance + eps)
        if is_training and not is_sound(scale[c]):
            own, row = x + i * layout.inner, layout.channels * layout.inner
            mean[c], variance, scale[c] = rescaled_moments(own, layout.outer, row, layout.inner, eps, 1)
            _line_up(lined.centre, i, mean[c], layout)
        _line_up(lined.slope, i, scale[c] * weight[c] if address_of(weight) else scale[c], layout)
        _line_up(lined.shift, i, bias[c] if address_of(bias) else 0.0, layout)
        if is_training and address_of(running_mean):
            running_mean[c] = running_mean[c] * (1 - momentum) + mean[c] * momentum
            running_var[c] = running_var[c] * (1 - momentum) + variance * momentum * n / (n - 1)
    _combine(result + start * layout.inner, x, null, count, lined, layout)


def batch_norm_gradient(
    block: int, layout: Channels, lined: Lined, sums: Pointer, moments: Pointer,
    input_grad: Pointer, weight_grad: Pointer, bias_grad: Pointer, grad: Pointer, input: Pointer,
    mean: Pointer, scale: Pointer, weight: Pointer, null: Pointer, is_training: int,
) -> None:  # fmt: skip
    start, n = block * layout.per_block, layout.outer * layout.inner
    count, at = lesser(layout.per_block, layout.channels - start), start * layout.inner
    for i in range(count):
        _line_up(lined.centre, i, mean[start + i], layout)
    _sum(sums, _other, input + at, grad + at, count, lined, layout)
    _sum(moments, moment, input + at, grad + at, count, lined, layout)
    for i in range(count):
        c = start + i
        along = moments[i] * scale[c]
        if not is_finite(along):
            x, g, row = input + c * layout.inner, grad + c * layout.inner, layout.channels * layout.inner
            along = rescaled_product(x, g, layout.outer, row, layout.inner, mean[c], scale[c])
        weight_grad[c], bias_grad[c] = along, sums[i]
        gain = scale[c] * weight[c] if address_of(weight) else scale[c]
        _line_up(lined.gain, i, gain, layout)
        _line_up(lined.slope, i, -along * scale[c] / n, layout)
        _line_up(lined.shift, i, -sums[i] / n if is_training else 0.0, layout)
    if address_of(input_grad):
        _combine(input_grad + at, input + at if is_training else null, grad + at, count, lined, layout)


def _plan(
    kernel: Callable[..., Any],
    writes: tuple[int, ...],
    pattern: str,
    dtype: DType,
    outer: int,
    channels: int,
    inner: int,
    *rest: Any,
) -> Launch:
    wide = dtypes.compute_dtype(dtype)
    width = 2 * target.host().lanes(wide)
    span = min(round_up(ceil_div(BLOCK_ELEMENTS, outer), width), 4 * LONG)
    per_block = 1 if inner >= LONG else min(round_up(ceil_div(span, inner), width // math.gcd(width, inner)), channels)
    lined = Scratch(wide, width if inner >= LONG else round_up(per_block * inner, width))
    return prepare(
        kernel, BLOCK, Channels(outer, channels, inner, per_block), Lined(*[lined] * 4),
        *[Scratch(dtypes.float64, per_block)] * 2, *pointers(pattern, dtype), INT, *rest,
        blocks=ceil_div(channels, per_block), work=4 * outer * channels * inner, writes=writes,
    )  # fmt: skip


def plan_batch_norm(dtype: DType, outer: int, channels: int, inner: int, is_training: bool) -> Launch:
    """Like the next, its launch takes the kernel's arguments from the first result on."""
    return _plan(
        batch_norm,
        (0, 1, 2, 6, 7) if is_training else (0, 1, 2),
        "xwwxwwwwx",
        dtype,
        outer,
        channels,
        inner,
        FLOAT,
        FLOAT,
    )


def plan_batch_norm_gradient(dtype: DType, outer: int, channels: int, inner: int) -> Launch:
    return _plan(batch_norm_gradient, (0, 1, 2), "xwwxxwwwx", dtype, outer, channels, inner)
