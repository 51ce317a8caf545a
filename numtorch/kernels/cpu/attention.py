"""Fused scaled dot-product attention, and its gradients, in memory linear in the sequence length.

Scores are held transposed: a row per key, and a vector lane per query. Softmax then runs down the rows, with no sums
across lanes and no ragged ends, and a causal mask skips the keys that a whole panel of queries cannot see. The forward
pass keeps only each query's logsumexp, from which the backward pass computes the probabilities again.

Halves are widened into scratch. Where the processor multiplies pairs of bfloat16s, the factors of each product are then
joined along its depth (`pairs.py`), which rounds the probabilities and their gradients to bfloat16.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from numtorch.dtypes import DType, compute_dtype
from numtorch.kernels.cpu import pool, walk
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.pairs import factor_type, join_columns, join_rows, takes_pairs
from numtorch.kernels.cpu.rows import exp_of_nonpositive
from numtorch.kernels.cpu.tile import ROWS, multiply_rows, pack_panel
from numtorch.kernels.cpu.walk import Dimensions, locate
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import BLOCK, FLOAT, Fixed, Scratch, pointer
from numtorch.kernels.jit.lang import (
    TWO,
    Pointer,
    Static,
    address_of,
    as_pointer,
    at_least,
    fma,
    greater,
    lane_numbers,
    lanes,
    lesser,
    load,
    load_first,
    log,
    outlined,
    routine,
    splat,
    store,
    store_first,
    where,
)
from numtorch.kernels.space import Launch, ceil_div, round_up

GROUP = 64  # queries whose gradients for the keys and values are summed in registers


class Problem(NamedTuple):
    queries: int
    keys: int
    features: int
    value_features: int
    is_causal: int
    mask_row: int
    mask_column: int


class Padded(NamedTuple):
    """Row lengths rounded up to whole panels."""

    features: int
    value_features: int


class Factors(NamedTuple):
    joins: int  # 1 for pairs
    dtype: Static


@outlined
def _copy_rows(to: Pointer, padded: int, source: Pointer, step: int, rows: int, columns: int) -> None:
    for row in range(rows):
        for i in range(0, padded, lanes(to, TWO)):
            store(to + row * padded + i, load_first(source + row * step + i, columns - i, 0, TWO))


@outlined
def _multiply(
    c: Pointer, c_row: int, rows: int, columns: int, a: Pointer, a_row: int, a_step: int, b: Pointer, b_step: int,
    depth: int, adds: bool, factors: Factors,
) -> None:  # fmt: skip
    """`depth` counts elements, even if they are in pairs."""
    right, steps = as_pointer(address_of(b), factors.dtype), (depth + factors.joins) >> factors.joins
    for row in range(0, rows, ROWS):
        to, left = c + row * c_row, as_pointer(address_of(a + row * a_row), factors.dtype)
        multiply_rows(
            to, c_row, lesser(ROWS, rows - row), columns, left, a_row, a_step, right, b_step, lanes(c, TWO), steps, to,
            c_row, adds, 0, TWO,
        )  # fmt: skip


@routine
def _is_half(pointer: Pointer) -> bool:
    return address_of(pointer + 1) - address_of(pointer) == 2


@routine
def _summed_in(result: Pointer, step: int, scratch: Pointer, padded: int, wide: Static) -> tuple[Pointer, int]:
    """Where a result's rows are summed, and their stride: in place, unless they are halves."""
    return (scratch, padded) if _is_half(result) else (as_pointer(address_of(result), wide), step)


@outlined
def _round_rows(to: Pointer, step: int, sums: Pointer, padded: int, rows: int, columns: int) -> None:
    for row in range(rows if _is_half(to) else 0):
        for i in range(0, columns, lanes(sums)):
            store_first(to + (row * step + i), columns - i, load(sums + (row * padded + i)))


@routine
def _dot_panel(
    to: Pointer, step: int, rows: Pointer, padded: int, seen: int, panel: Pointer, depth: int, factors: Factors
) -> None:
    """to[key] = rows[key] @ panel"""
    width = lanes(panel, TWO)
    if factors.joins:
        join_rows(panel, width, panel, width, depth, width)
    _multiply(to, step, seen, width, rows, padded, 1, panel, width, depth, False, factors)


@routine
def _weigh_rows(
    to: Pointer, to_row: int, count: int, columns: int, weights: Pointer, step: int, rows: Pointer, padded: int,
    seen: int, spare: Pointer, factors: Factors,
) -> None:  # fmt: skip
    """to[query] = the sum over the keys of weights[key, query] * rows[key]"""
    if factors.joins:
        join_rows(spare, lanes(spare, TWO), weights, step, seen, lanes(spare, TWO))
        weights, step = spare, lanes(spare, TWO)
    _multiply(to, to_row, count, columns, weights, 1, step, rows, padded, seen, False, factors)


@routine
def _scores(
    scores: Pointer, step: int, spare: Pointer, q: Pointer, q_row: int, keys: Pointer, key_row: int,
    mask: Pointer, has_mask: bool, first: int, scale: float, shape: Problem, factors: Factors,
) -> int:  # fmt: skip
    """Masked scores for the panel of queries from `first` on. Returns how many keys any of them sees."""
    panel = lanes(q, TWO)
    count = lesser(panel, shape.queries - first)
    seen = lesser(shape.keys, first + count) if shape.is_causal else shape.keys
    pack_panel(spare, q + first * q_row, 1, q_row, shape.features, count, TWO)
    for i in range(0 if factors.joins else shape.features):
        store(spare + i * panel, load(spare + i * panel, TWO) * scale)
    _dot_panel(scores, step, keys, key_row, seen, spare, shape.features, factors)
    for key in range(seen if factors.joins else 0):  # a scaled query would have been rounded again
        store(scores + key * step, load(scores + key * step, TWO) * scale)
    if has_mask:
        pack_panel(spare, mask + first * shape.mask_row, shape.mask_column, shape.mask_row, seen, count, TWO)
        for key in range(seen):
            store(scores + key * step, load(scores + key * step, TWO) + load(spare + key * panel, TWO))
    if shape.is_causal:
        for key in range(first + 1, seen):
            store(
                scores + key * step,
                where(lane_numbers(q, TWO) < key - first, -math.inf, load(scores + key * step, TWO)),
            )
    return seen


def attention(
    block: int, out: Pointer, q: Pointer, k: Pointer, v: Pointer, mask: Pointer, logsumexp: Pointer, scale: float,
    keys: Pointer, values: Pointer, scores: Pointer, spare: Pointer, sums: Pointer,
    shape: Problem, padded: Padded, steps: tuple, heads: Dimensions, factors: Factors, wide: Static, chunks: int,
) -> None:  # fmt: skip
    head, chunk = divmod(block, chunks)
    at, panel = locate((0, 0, 0, 0, 0), heads, head)[0], lanes(q, TWO)
    out_row, q_row, k_row, v_row = steps
    _copy_rows(keys, padded.features, k + at[2], k_row, shape.keys, shape.features)
    _copy_rows(values, padded.value_features, v + at[3], v_row, shape.keys, shape.value_features)
    if factors.joins:
        join_columns(keys, padded.features, shape.keys, padded.features)
        join_rows(values, padded.value_features, values, padded.value_features, shape.keys, padded.value_features)
    logsumexp += head * shape.queries
    first = chunk * panel
    while first < shape.queries:  # chunks take turns, so that causal ones have equal work
        count = lesser(panel, shape.queries - first)
        seen = _scores(
            scores, panel, spare, q + at[1], q_row, keys, padded.features, mask + at[4], address_of(mask) != 0, first,
            scale, shape, factors,
        )  # fmt: skip
        peak, total = splat(-math.inf, q, TWO), splat(0, q, TWO)
        for key in range(seen):
            peak = at_least(peak, load(scores + key * panel, TWO))
        peak = where(peak == -math.inf, 0, peak)
        for key in range(seen):
            weight = exp_of_nonpositive(load(scores + key * panel, TWO) - peak)
            store(scores + key * panel, weight)
            total += weight
        share = where(total == 0, 0, 1 / total)  # a query that sees no key gives zeros
        for key in range(seen):
            store(scores + key * panel, load(scores + key * panel, TWO) * share)
        store_first(logsumexp + first, count, peak + log(at_least(total, splat(1, q, TWO))))
        results = out + (at[0] + first * out_row)
        to, to_row = _summed_in(results, out_row, sums, padded.value_features, wide)
        _weigh_rows(
            to, to_row, count, shape.value_features, scores, panel, values, padded.value_features, seen, spare, factors
        )
        _round_rows(results, out_row, to, to_row, count, shape.value_features)
        first += chunks * panel


@routine
def _add_key_gradients(
    to: Pointer, to_row: int, columns: int, weights: Pointer, step: int, rows: Pointer, padded: int,
    start: int, count: int, is_first: bool, shape: Problem, factors: Factors,
) -> None:  # fmt: skip
    """to[key] += sum over the group's queries of weights[key, query] * rows[query]"""
    seen = shape.keys if is_first or not shape.is_causal else lesser(shape.keys, start + count)
    if factors.joins:
        join_rows(rows, padded, rows, padded, count, padded)
        join_columns(weights, step, lesser(seen + ROWS, shape.keys), count)
    for key in range(0, seen, ROWS):
        skipped = lesser(count, greater(0, key - start)) >> factors.joins if shape.is_causal else 0
        depth = count - (skipped << factors.joins) if key < start + count or not shape.is_causal else 0
        _multiply(
            to + key * to_row,
            to_row,
            lesser(ROWS, shape.keys - key),
            columns,
            weights + (key * step + skipped),
            step,
            1,
            rows + skipped * padded,
            padded,
            depth,
            not is_first,
            factors,
        )


def attention_gradient(
    head: int, dq: Pointer, dk: Pointer, dv: Pointer, grad: Pointer, q: Pointer, k: Pointer, v: Pointer, mask: Pointer,
    logsumexp: Pointer, scale: float,
    keys: Pointer, values: Pointer, probabilities: Pointer, slopes: Pointer, spare: Pointer, group_rows: Pointer,
    key_sums: Pointer, value_sums: Pointer, joined_keys: Pointer,
    shape: Problem, padded: Padded, steps: tuple, heads: Dimensions, factors: Factors, wide: Static,
) -> None:  # fmt: skip
    at, panel = locate((0, 0, 0, 0, 0, 0, 0, 0), heads, head)[0], lanes(q, TWO)
    dq, dk, dv, grad, q = dq + at[0], dk + at[1], dv + at[2], grad + at[3], q + at[4]
    dq_row, dk_row, dv_row, grad_row, q_row, k_row, v_row = steps
    _copy_rows(keys, padded.features, k + at[5], k_row, shape.keys, shape.features)
    _copy_rows(values, padded.value_features, v + at[6], v_row, shape.keys, shape.value_features)
    if factors.joins:
        join_rows(joined_keys, padded.features, keys, padded.features, shape.keys, padded.features)
        join_columns(keys, padded.features, shape.keys, padded.features)
        join_columns(values, padded.value_features, shape.keys, padded.value_features)
    key_sums, key_row = _summed_in(dk, dk_row, key_sums, padded.features, wide)
    value_sums, value_row = _summed_in(dv, dv_row, value_sums, padded.value_features, wide)
    logsumexp += head * shape.queries
    step = GROUP + panel  # not a power of two, or a column would fall into a few cache sets
    last_start = (shape.queries - 1) // GROUP * GROUP
    for start in range(last_start, -1, -GROUP):
        in_group = lesser(GROUP, shape.queries - start)
        for first in range(start, start + in_group, panel):
            count, p, ds = (
                lesser(panel, shape.queries - first),
                probabilities + (first - start),
                slopes + (first - start),
            )
            seen = _scores(
                p, step, spare, q, q_row, keys, padded.features, mask + at[7], address_of(mask) != 0, first, scale,
                shape, factors,
            )  # fmt: skip
            pack_panel(spare, grad + first * grad_row, 1, grad_row, shape.value_features, count, TWO)
            _dot_panel(ds, step, values, padded.value_features, seen, spare, shape.value_features, factors)
            shift = load_first(logsumexp + first, count, 0, TWO)
            total = mean = splat(0, q, TWO)
            for key in range(seen):
                weight = exp_of_nonpositive(load(p + key * step, TWO) - shift)
                store(p + key * step, weight)
                total, mean = total + weight, fma(weight, load(ds + key * step, TWO), mean)
            share = where(total == 0, 0, 1 / total)  # the logsumexp of large scores has lost the sum's digits
            mean *= share
            for key in range(seen):
                probability = load(p + key * step, TWO) * share
                store(p + key * step, probability)
                store(ds + key * step, (load(ds + key * step, TWO) - mean) * probability * scale)
            for key in range(seen, lesser(seen + ROWS, shape.keys)):  # a tile of keys may straddle the diagonal
                store(p + key * step, splat(0, q, TWO))
                store(ds + key * step, splat(0, q, TWO))
            to, to_row = _summed_in(dq + first * dq_row, dq_row, group_rows, padded.features, wide)
            rows = joined_keys if factors.joins else keys
            _weigh_rows(to, to_row, count, shape.features, ds, step, rows, padded.features, seen, spare, factors)
            _round_rows(dq + first * dq_row, dq_row, to, to_row, count, shape.features)
        is_first = start == last_start
        _copy_rows(group_rows, padded.value_features, grad + start * grad_row, grad_row, in_group, shape.value_features)
        _add_key_gradients(
            value_sums,
            value_row,
            shape.value_features,
            probabilities,
            step,
            group_rows,
            padded.value_features,
            start,
            in_group,
            is_first,
            shape,
            factors,
        )
        _copy_rows(group_rows, padded.features, q + start * q_row, q_row, in_group, shape.features)
        _add_key_gradients(
            key_sums,
            key_row,
            shape.features,
            slopes,
            step,
            group_rows,
            padded.features,
            start,
            in_group,
            is_first,
            shape,
            factors,
        )
    _round_rows(dk, dk_row, key_sums, key_row, shape.keys, shape.features)
    _round_rows(dv, dv_row, value_sums, value_row, shape.keys, shape.value_features)


def plan_attention(
    dtype: DType, shape: Problem, heads: tuple[int, ...], strides: list[tuple[int, ...]], gradient: bool
) -> Launch:
    """`strides` has those of each tensor up to the mask, in the kernel's order. Features lie side by side."""
    wide, joins = compute_dtype(dtype), takes_pairs(dtype)
    panel, count = 2 * target.host().lanes(wide), math.prod(heads)
    padded = Padded(round_up(shape.features, panel), round_up(shape.value_features, panel))
    tensors = [*[pointer(dtype)] * len(strides), pointer(wide)]
    copies = [Scratch(wide, shape.keys * length) for length in padded]
    spare = Scratch(wide, panel * max(shape.keys, *padded))
    geometry: tuple[object, ...] = (
        shape,
        padded,
        tuple(each[-2] for each in strides[:-1]),
        walk.batch_dimensions(heads, *strides),
    )
    geometry += Factors(Fixed(joins), factor_type(dtype, joins)), Static(wide)  # type: ignore[arg-type]
    work = count * shape.queries * shape.keys * shape.features
    if gradient:
        scores, group_rows = Scratch(wide, shape.keys * (GROUP + panel)), Scratch(wide, GROUP * max(padded))
        for_halves = [Scratch(wide, each.count * (dtype is not wide)) for each in (*copies, copies[0])]
        return prepare(
            attention_gradient,
            BLOCK,
            *tensors,
            FLOAT,
            *copies,
            scores,
            scores,
            spare,
            group_rows,
            *for_halves,
            *geometry,
            blocks=count,
            work=work,
            writes=(0, 1, 2),
        )
    chunks = min(ceil_div(2 * pool.get_num_threads(), count), ceil_div(shape.queries, 4 * panel))
    return prepare(
        attention,
        BLOCK,
        *tensors,
        FLOAT,
        *copies,
        Scratch(wide, shape.keys * panel),
        spare,
        Scratch(wide, panel * padded[1]),
        *geometry,
        chunks,
        blocks=count * chunks,
        work=work,
        writes=(0, 5),
    )
