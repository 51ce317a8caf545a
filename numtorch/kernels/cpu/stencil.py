"""Depthwise convolution of planes that fit in the cache.

A plane's rows are copied into scratch memory, with zeros between them. Each tap is then one fixed distance from each
place, so a vector can run on across rows, however short they are. Its lanes that fall between rows are thrown away.
"""

from __future__ import annotations

from numtorch.dtypes import DType
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import BLOCK, Scratch, pointer
from numtorch.kernels.jit.lang import (
    FOUR,
    Pointer,
    add,
    address_of,
    first,
    fma,
    fold,
    lanes,
    lesser,
    load,
    load_first,
    routine,
    splat,
    store,
    store_first,
)
from numtorch.kernels.space import Launch, PlaneRows, Stencil, ceil_div

BLOCK_WORK = 200_000  # multiply-adds


@routine
def _clear(flat: Pointer, length: int) -> None:
    for i in range(0, length + lanes(flat, FOUR), lanes(flat, FOUR)):
        store(flat + i, splat(0, flat, FOUR))


@routine
def _copy(target: Pointer, target_step: int, source: Pointer, source_step: int, count: int) -> None:
    if target_step == 1 and source_step == 1:
        for i in range(0, count, lanes(source)):
            store_first(target + i, count - i, load_first(source + i, count - i, 0))
    else:
        for i in range(count):
            target[i * target_step] = source[i * source_step]


@routine
def _flatten(flat: Pointer, tensor: Pointer, sample: int, channel: int, rows: PlaneRows) -> None:
    plane = tensor + (sample * rows.sample_stride + channel * rows.channel_stride)
    for row in range(0, 3 * rows.total, 3):
        _copy(flat + rows.table[row + 1], 1, plane + rows.table[row], rows.step, rows.table[row + 2])


def apply_stencil(
    block: int, places: Pointer, given: Pointer, weight: Pointer, bias: Pointer,
    flat_places: Pointer, flat_given: Pointer, work: Stencil, per_block: int,
) -> None:  # fmt: skip
    _clear(flat_given, work.given.length)
    rows = work.places
    for number in range(block * per_block, lesser((block + 1) * per_block, work.samples * work.channels)):
        sample, channel = divmod(number, work.channels)
        _flatten(flat_given, given, sample, channel, work.given)
        own, start = weight + channel * work.weight_stride, splat(0, given, FOUR)
        if address_of(bias):
            start += bias[channel]
        for i in range(0, rows.length, lanes(given, FOUR)):
            total = start
            for tap in range(0, 2 * work.taps, 2):
                total = fma(own[work.tap_table[tap]], load(flat_given + (i + work.tap_table[tap + 1]), FOUR), total)
            store(flat_places + i, total)
        plane = places + (sample * rows.sample_stride + channel * rows.channel_stride)
        for row in range(0, 3 * rows.total, 3):
            _copy(plane + rows.table[row], rows.step, flat_places + rows.table[row + 1], 1, rows.table[row + 2])


def stencil_gradient(
    block: int, weight: Pointer, given: Pointer, places: Pointer, totals: Pointer,
    flat_places: Pointer, flat_given: Pointer, work: Stencil, per_block: int,
) -> None:  # fmt: skip
    """Of the weight, from that of the places."""
    wide = lanes(given, FOUR)
    _clear(flat_given, work.given.length)
    _clear(flat_places, work.places.length)
    for channel in range(block * per_block, lesser((block + 1) * per_block, work.channels)):
        _clear(totals, work.taps * wide)
        for sample in range(work.samples):
            _flatten(flat_given, given, sample, channel, work.given)
            _flatten(flat_places, places, sample, channel, work.places)
            for tap in range(work.taps):
                total, shifted = splat(0, given, FOUR), flat_given + work.tap_table[2 * tap + 1]
                for i in range(0, work.places.length, wide):
                    total = fma(load(flat_places + i, FOUR), load(shifted + i, FOUR), total)
                store(totals + tap * wide, load(totals + tap * wide, FOUR) + total)
        for tap in range(work.taps):
            weight[channel * work.weight_stride + work.tap_table[2 * tap]] = first(
                fold(add, load(totals + tap * wide, FOUR))
            )


def plan_stencil(dtype: DType, work: Stencil, is_gradient: bool) -> Launch:
    """The launch takes the kernel's first arguments, up to its scratch memory. A bias is contiguous, or null."""
    wide, planes = 4 * target.host().lanes(dtype), work.samples * work.channels
    total, count = planes * work.taps * (work.places.length + wide), work.channels if is_gradient else planes
    per_block = ceil_div(count, ceil_div(total, BLOCK_WORK))
    return prepare(
        stencil_gradient if is_gradient else apply_stencil, BLOCK, *[pointer(dtype)] * 3,
        Scratch(dtype, (work.taps + 1) * wide) if is_gradient else pointer(dtype),
        *(Scratch(dtype, rows.length + 2 * wide) for rows in (work.places, work.given)), work, per_block,
        blocks=ceil_div(count, per_block), work=total // 4,
    )  # fmt: skip
