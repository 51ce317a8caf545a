"""Dropout's mask, a bit for each element, and its product with a tensor.

An element is kept if the next float64 of the stream is below the chance of that, as in `bernoulli_`.
"""

from __future__ import annotations

from numtorch import dtypes
from numtorch.dtypes import DType, int32
from numtorch.kernels.cpu import walk
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.mt19937 import fraction_bits, take_words, tempered
from numtorch.kernels.jit.arguments import BLOCK, FLOAT, INT, Scratch, pointer
from numtorch.kernels.jit.lang import (
    WORDS,
    Pointer,
    address_of,
    as_pointer,
    elementwise,
    exactly,
    lane_numbers,
    lesser,
    load,
    load_first,
    mask_bits,
    splat,
    store_first,
    where,
)
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Launch, ceil_div, round_up

BITS = 32  # of a word of the mask
RUN = 32 * BITS  # elements whose draws are made together, and stay in the L1 cache
_A_WORD = exactly(BITS)
_untempered = elementwise(lambda word: word)


@elementwise
def _leading_excess(pair: Scalar, limit: Scalar) -> Scalar:
    """The first 21 bits of a draw, less those of the limit. Unless it is zero, the other bits do not matter."""
    return (tempered(pair.to(int32)) & (2**21 - 1)) - (limit >> 32).to(int32)


@elementwise
def _is_below(pair: Scalar, limit: Scalar) -> Scalar:
    return fraction_bits(pair.to(int32), (pair >> 32).to(int32)) < limit


def draw_mask(mask: Pointer, state: Pointer, limit: int, words: Pointer, count: int) -> None:
    pairs = as_pointer(address_of(words), WORDS)
    for start in range(0, count, RUN):
        run = lesser(RUN, count - start)
        take_words(words, state, 2 * run, _untempered)
        for i in range(0, run, BITS):
            draws = load(pairs + i, _A_WORD)
            excess = _leading_excess(draws, limit)
            mask[(start + i) // BITS] = mask_bits(_is_below(draws, limit) if mask_bits(excess == 0) else excess < 0)


def plan_mask(count: int) -> Launch:
    """Launched with (mask, generator's state, limit). A bit is set with probability limit / 2**53."""
    words = Scratch(int32, 2 * RUN)
    return prepare(draw_mask, pointer(int32), pointer(int32), INT, words, count, blocks=1, work=count, writes=(0, 1))


def masked_scale(
    block: int, result: Pointer, input: Pointer, mask: Pointer, scale: float, block_size: int, count: int
) -> None:
    bits, factor = 1 << lane_numbers(mask, _A_WORD), splat(scale, input, _A_WORD)
    for i in range(block * block_size, lesser((block + 1) * block_size, count), BITS):
        kept = where((bits & mask[i // BITS]) != 0, factor, 0)
        store_first(result + i, count - i, load_first(input + i, count - i, 0, _A_WORD) * kept)


def plan_masked_scale(dtype: DType, count: int) -> Launch:
    """Launched with (result, input, mask, scale). Where a bit is clear the factor is 0, so that a NaN stays."""
    block_size = round_up(ceil_div(count, walk.even_blocks(min(count // walk.BLOCK_WORK, 64))), 2 * BITS)
    return prepare(
        masked_scale, BLOCK, pointer(dtype), pointer(dtype), pointer(dtypes.int32), FLOAT, block_size, count,
        blocks=ceil_div(count, block_size), work=count, writes=(0,),
    )  # fmt: skip
