"""Attention for a few queries, as in decoding. A query at a time reads its keys and values where they lie."""

from __future__ import annotations

from typing import NamedTuple

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.cpu import pool
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.rows import gradual_exp_of_nonpositive
from numtorch.kernels.cpu.walk import BLOCK_WORK
from numtorch.kernels.jit.arguments import BLOCK, FLOAT, Scratch, pointer
from numtorch.kernels.jit.lang import (
    FOUR,
    SINGLE,
    Pointer,
    Static,
    add,
    address_of,
    as_pointer,
    at_least,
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
    where,
)
from numtorch.kernels.space import Launch, ceil_div

KEYS = 256  # whose scores are held at a time
# The words that describe a growing cache. They are read at each launch, so that one plan serves any length.
KEYS_AT, VALUES_AT, LENGTH, MASK_AT, MASK_SAMPLE, MASK_HEAD, CACHE_WORDS = range(7)


class Heads(NamedTuple):
    """Strides are for a sample, a head and a position, in elements."""

    heads: int
    group: int  # neighbouring heads that share their keys and values
    queries: int
    features: int
    value_features: int
    result: tuple[int, ...]
    query: tuple[int, ...]
    key: tuple[int, ...]
    value: tuple[int, ...]


class Past(NamedTuple):
    keys: Pointer
    key_row: int
    values: Pointer
    value_row: int
    length: int
    mask: Pointer  # or null


@routine
def _attend(result: Pointer, query: Pointer, past: Past, shape: Heads, scale: float, scores: Pointer) -> None:
    wide, sums = lanes(scores, FOUR), scores + KEYS
    scaled = sums + (shape.value_features + wide)
    for i in range(0, shape.features, wide):
        store(scaled + i, load_first(query + i, shape.features - i, 0, FOUR) * scale)
    for i in range(0, shape.value_features, wide):
        store(sums + i, splat(0, sums, FOUR))
    peak, total = splat(-1e999, scores, SINGLE), splat(0, scores, SINGLE)
    for start in range(0, past.length, KEYS):
        count, keys = lesser(KEYS, past.length - start), past.keys + start * past.key_row
        for j in range(count):
            dot = load_first(keys, shape.features, 0, FOUR) * load(scaled, FOUR)
            for i in range(wide, shape.features, wide):
                dot = fma(load_first(keys + i, shape.features - i, 0, FOUR), load(scaled + i, FOUR), dot)
            scores[j], keys = first(fold(add, dot)), keys + past.key_row
        peaks, terms = splat(first(peak), scores), splat(0, scores)
        for j in range(0, count, lanes(scores)):
            some = load_first(scores + j, count - j, -1e999)
            if address_of(past.mask):
                some += load_first(past.mask + (start + j), count - j, 0)
            store(scores + j, some)
            peaks = at_least(peaks, some)
        former, peak = peak, fold(at_least, peaks)
        shift = where(peak == -1e999, 0, peak)  # a query that sees no key gives zeros
        fading = gradual_exp_of_nonpositive(former - shift)
        for j in range(0, count, lanes(scores)):
            store(scores + j, gradual_exp_of_nonpositive(load(scores + j) - shift))
            terms += load(scores + j)
        total = fma(total, fading, fold(add, terms))
        for i in range(0, shape.value_features, wide):
            part, values = splat(0, sums, FOUR), past.values + (start * past.value_row + i)
            for j in range(count):
                part = fma(load_first(values + j * past.value_row, shape.value_features - i, 0, FOUR), scores[j], part)
            store(sums + i, fma(load(sums + i, FOUR), fading, part))
    inverse = where(total == 0, total, 1 / total)
    for i in range(0, shape.value_features, lanes(sums)):
        store_first(result + i, shape.value_features - i, load(sums + i) * inverse)


@routine
def _at(start: Pointer, strides: tuple, sample: int, head: int, position: int) -> Pointer:
    return start + (sample * strides[0] + head * strides[1] + position * strides[2])


def attend(
    block: int, result: Pointer, query: Pointer, key: Pointer, value: Pointer, mask: Pointer, scale: float,
    scratch: Pointer, shape: Heads, length: int, mask_strides: tuple, each: int, total: int,
) -> None:  # fmt: skip
    for task in range(block * each, lesser((block + 1) * each, total)):
        rest, i = divmod(task, shape.queries)
        sample, head = divmod(rest, shape.heads)
        keys, values = (
            _at(key, shape.key, sample, head // shape.group, 0),
            _at(value, shape.value, sample, head // shape.group, 0),
        )
        past = Past(keys, shape.key[2], values, shape.value[2], length, _at(mask, mask_strides, sample, head, i))
        _attend(
            _at(result, shape.result, sample, head, i),
            _at(query, shape.query, sample, head, i),
            past,
            shape,
            scale,
            scratch,
        )


@routine
def _append(to: Pointer, source: Pointer, count: int) -> None:
    for i in range(0, count, lanes(to)):
        store_first(to + i, count - i, load_first(source + i, count - i, 0))


def append_and_attend(
    block: int, result: Pointer, query: Pointer, key: Pointer, value: Pointer, cache: Pointer, scale: float,
    scratch: Pointer, shape: Heads, blocks: int, dtype: Static,
) -> None:  # fmt: skip
    """A block is one head of the cache, which lies as [position, sample, head, feature]."""
    sample, shared = divmod(block, shape.heads // shape.group)
    keys, key_row = as_pointer(cache[KEYS_AT], dtype) + block * shape.features, blocks * shape.features
    values = as_pointer(cache[VALUES_AT], dtype) + block * shape.value_features
    length, value_row = cache[LENGTH], blocks * shape.value_features
    _append(keys + length * key_row, _at(key, shape.key, sample, shared, 0), shape.features)
    _append(values + length * value_row, _at(value, shape.value, sample, shared, 0), shape.value_features)
    for head in range(shared * shape.group, (shared + 1) * shape.group):
        mask = as_pointer(cache[MASK_AT], dtype) + (sample * cache[MASK_SAMPLE] + head * cache[MASK_HEAD])
        past = Past(keys, key_row, values, value_row, length + 1, mask)
        _attend(
            _at(result, shape.result, sample, head, 0),
            _at(query, shape.query, sample, head, 0),
            past,
            shape,
            scale,
            scratch,
        )


def _scratch(dtype: DType, shape: Heads) -> Scratch:
    return Scratch(dtypes.compute_dtype(dtype), KEYS + shape.features + shape.value_features + 192)


def plan_attend(dtype: DType, samples: int, shape: Heads, length: int, mask_strides: tuple[int, ...]) -> Launch:
    """Launched with the result, the query, key and value, an additive mask or 0, and the scale."""
    total, work = samples * shape.heads * shape.queries, (length + 8) * (shape.features + shape.value_features) // 4
    each = ceil_div(total, max(min(total * work // BLOCK_WORK, 4 * pool.get_num_threads()), 1))
    return prepare(
        attend, BLOCK, *[pointer(dtype)] * 5, FLOAT, _scratch(dtype, shape), shape, length, mask_strides, each, total,
        blocks=ceil_div(total, each), work=total * work, writes=(0,),
    )  # fmt: skip


def plan_append_and_attend(dtype: DType, samples: int, shape: Heads) -> Launch:
    """Launched with the result, one query, one more key and value, the cache's words, and the scale."""
    blocks = samples * shape.heads // shape.group
    return prepare(
        append_and_attend, BLOCK, *[pointer(dtype)] * 4, pointer(dtypes.int64), FLOAT, _scratch(dtype, shape), shape,
        blocks, Static(dtype), blocks=blocks, work=1 << 20, writes=(0,),
    )  # fmt: skip
