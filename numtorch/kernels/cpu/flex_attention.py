"""Attention with a loop body applied to its scores, over only those blocks of keys that a list names.

Scores lie as in `attention.py`, a row per key and a lane per query, so the body runs along the queries. Its first two
operands are the scores, and the others are tensors that broadcast to [sample, head, query, key].
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.dtypes import DType, compute_dtype
from numtorch.kernels.cpu import pool, walk
from numtorch.kernels.cpu.attention import Factors, Padded, _copy_rows, _dot_panel, _multiply
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.pairs import factor_type
from numtorch.kernels.cpu.rows import exp_of_nonpositive
from numtorch.kernels.cpu.tile import pack_panel
from numtorch.kernels.cpu.walk import run_row
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import BLOCK, FLOAT, Fixed, Scratch, pointer
from numtorch.kernels.jit.body import Body
from numtorch.kernels.jit.lang import (
    TWO,
    Pointer,
    address_of,
    advance,
    at_least,
    lanes,
    lesser,
    load,
    log,
    mask_bits,
    routine,
    splat,
    store,
    store_first,
    where,
)
from numtorch.kernels.scalar import Program
from numtorch.kernels.space import Launch, Operand, ceil_div, round_up

SKIPPED, PARTIAL, FULL = range(3)  # the kinds of a block. The mask need not be asked about a full one.
RUN = 12  # keys of a partial block that are skipped together, if the mask hides them from all of a panel


class Problem(NamedTuple):
    heads: int
    group: int  # of heads that share keys and values
    queries: int
    keys: int
    features: int
    value_features: int
    block_queries: int
    block_keys: int


class Strides(NamedTuple):
    sample: int
    head: int
    row: int


class Steps(NamedTuple):
    """The operands' strides in bytes. That of the scores is 1 in `unit`, and all others' 0."""

    query: tuple
    key: tuple
    head: tuple
    sample: tuple
    unit: tuple


class Bodies(NamedTuple):
    wide: Body
    rest: Body


@routine
def _modify(
    bodies: Bodies, at: tuple, steps: Steps, scores: Pointer, first: int, count: int, key: int, keys: int
) -> int:
    status = 0
    for n in range(keys):
        row = advance(
            advance(at, steps.key, key + n), steps.unit, address_of(scores + (n * lanes(scores, TWO) - first))
        )
        status |= run_row(bodies.wide, bodies.rest, row, steps.query, first, first + count)
    return status


@routine
def _is_hidden(
    mask: Bodies, at: tuple, steps: Steps, scores: Pointer, first: int, count: int, key: int, keys: int
) -> bool:
    """The mask's body writes -inf for a hidden score."""
    panel, peak = lanes(scores, TWO), splat(-math.inf, scores, TWO)
    for n in range(keys):
        store(scores + n * panel, peak)
    if _modify(mask, at, steps, scores, first, count, key, keys):
        return False
    for n in range(keys):
        peak = at_least(peak, load(scores + n * panel, TWO))
    return mask_bits(peak > -math.inf) == 0


def flex_attention(
    block: int, out: Pointer, logsumexp: Pointer, peaks: Pointer, q: Pointer, k: Pointer, v: Pointer, kinds: Pointer,
    scale: float, origin: tuple, keys: Pointer, values: Pointer, scores: Pointer, queries: Pointer, sums: Pointer,
    spans: Pointer, shape: Problem, padded: Padded, of_out: Strides, of_q: Strides, of_k: Strides, of_v: Strides,
    of_kinds: Strides, steps: Steps, mask: Bodies, partial: Bodies, full: Bodies, factors: Factors, chunks: int,
) -> int:  # fmt: skip
    (number, chunk), panel, status = divmod(block, chunks), lanes(scores, TWO), 0
    sample, head = divmod(number, shape.heads)
    out, q = out + (sample * of_out.sample + head * of_out.head), q + (sample * of_q.sample + head * of_q.head)
    k, v = (
        k + (sample * of_k.sample + head // shape.group * of_k.head),
        v + (sample * of_v.sample + head // shape.group * of_v.head),
    )
    kinds += sample * of_kinds.sample + head * of_kinds.head
    at = advance(advance(origin, steps.sample, sample), steps.head, head)
    _copy_rows(keys, padded.features, k, of_k.row, shape.keys, shape.features)
    _copy_rows(values, padded.value_features, v, of_v.row, shape.keys, shape.value_features)
    for top in range(chunk * shape.block_queries, shape.queries, chunks * shape.block_queries):
        bottom, row = (
            lesser(top + shape.block_queries, shape.queries),
            kinds + top // shape.block_queries * of_kinds.row,
        )
        for first in range(top, bottom, panel):
            count, seen, runs = lesser(panel, bottom - first), 0, 0
            pack_panel(queries, q + first * of_q.row, 1, of_q.row, shape.features, count, TWO)
            for i in range(shape.features):
                store(queries + i * panel, load(queries + i * panel, TWO) * scale)
            for left in range(0, shape.keys, shape.block_keys):
                kind, right = row[left // shape.block_keys], lesser(left + shape.block_keys, shape.keys)
                if kind == SKIPPED:
                    continue
                to = scores + seen * panel
                while (
                    kind == PARTIAL
                    and left < right
                    and _is_hidden(mask, at, steps, to, first, count, left, lesser(RUN, right - left))
                ):
                    left += RUN
                while (
                    kind == PARTIAL
                    and right - left > RUN
                    and _is_hidden(mask, at, steps, to, first, count, right - RUN, RUN)
                ):
                    right -= RUN
                if left >= right:
                    continue
                _dot_panel(
                    to,
                    panel,
                    keys + left * padded.features,
                    padded.features,
                    right - left,
                    queries,
                    shape.features,
                    factors,
                )
                if kind == PARTIAL:
                    status |= _modify(partial, at, steps, to, first, count, left, right - left)
                else:
                    status |= _modify(full, at, steps, to, first, count, left, right - left)
                if runs == 0 or spans[2 * runs - 1] != left:
                    spans[2 * runs], runs = left, runs + 1
                spans[2 * runs - 1], seen = right, seen + right - left
            peak, total = splat(-math.inf, scores, TWO), splat(0, scores, TWO)
            for key in range(seen):
                peak = at_least(peak, load(scores + key * panel, TWO))
            store_first(peaks + (number * shape.queries + first), count, peak)
            peak = where(peak == -math.inf, 0, peak)
            for key in range(seen):
                weight = exp_of_nonpositive(load(scores + key * panel, TWO) - peak)
                store(scores + key * panel, weight)
                total += weight
            store_first(logsumexp + (number * shape.queries + first), count, peak + log(total))
            for i in range(0, 0 if runs else panel * padded.value_features, panel):
                store(sums + i, splat(0, scores, TWO))
            seen = 0
            for run in range(runs):
                left, depth = spans[2 * run], spans[2 * run + 1] - spans[2 * run]
                _multiply(
                    sums, padded.value_features, count, padded.value_features, scores + seen * panel, 1, panel,
                    values + left * padded.value_features, padded.value_features, depth, run > 0, factors,
                )  # fmt: skip
                seen += depth
            store(queries, where(total == 0, 0, 1 / total))  # a query that sees no key gives zeros
            for n in range(count):
                for i in range(0, shape.value_features, panel):
                    weighted = load(sums + (n * padded.value_features + i), TWO) * queries[n]
                    store_first(out + ((first + n) * of_out.row + i), shape.value_features - i, weighted)
    return status


def plan_flex_attention(
    dtype: DType, samples: int, shape: Problem, strides: Sequence[tuple[int, ...]], programs: Sequence[Program],
    operands: Sequence[Operand],
) -> Launch:  # fmt: skip
    """Launched with the result, each query's logsumexp and greatest score, the query, key and value, a byte for the
    kind of each block, the scale, two zeros, and the operands.

    `strides` has those of the result, query, key, value and kinds. The operands' go from the queries' to the samples'.
    Each program takes a score and the operands. The first gives 0 or -inf for the mask alone, the second is for partial
    blocks, and the third for full ones.
    """
    wide = compute_dtype(dtype)
    panel, count = 2 * target.host().lanes(wide), samples * shape.heads
    padded = Padded(round_up(shape.features, panel), round_up(shape.value_features, panel))
    operands = [*[Operand(wide, (wide.itemsize, 0, 0, 0))] * 2, *operands]
    streams = walk.streams_along(operands, 0)
    statements = (walk.statement(streams[:1], each, streams[1:], registers=2) for each in programs)
    bodies = [
        Bodies(*walk.row_bodies(len(operands), each._replace(lanes=min(each.lanes, panel)))) for each in statements
    ]
    steps: Any = (*zip(*(each.strides for each in operands), strict=True), (1, 1, *[0] * (len(operands) - 2)))
    lengths = [shape.keys * length for length in (*padded, panel)] + [panel * length for length in padded]
    chunks = min(ceil_div(2 * pool.get_num_threads(), count), ceil_div(shape.queries, shape.block_queries))
    factors = Factors(Fixed(False), factor_type(dtype, False))  # type: ignore[arg-type]
    return prepare(
        flex_attention, BLOCK, pointer(dtype), pointer(wide), pointer(wide), *[pointer(dtype)] * 3,
        pointer(dtypes.int8), FLOAT, walk.origins(operands), *(Scratch(wide, each) for each in lengths),
        Scratch(dtypes.int64, 2 * ceil_div(shape.keys, shape.block_keys)), shape, padded,
        *(Strides(*each[:3]) for each in strides), Steps(*steps), *bodies, factors,
        chunks, blocks=count * chunks, work=count * shape.queries * shape.keys * shape.features, writes=(0, 1, 2),
    )  # fmt: skip
