"""The Mersenne Twister, MT19937 (Matsumoto and Nishimura, 1998), a vector at a time, and shuffles that use its words.

A state is `STATE_WORDS` int32s: the generator's 624, as many again to work in, and then the two counts below.
"""

from __future__ import annotations

from typing import Any

from numtorch import dtypes
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.jit.arguments import INT, pointer
from numtorch.kernels.jit.lang import (
    SINGLE,
    Pointer,
    Vector,
    elementwise,
    lanes,
    lesser,
    load,
    load_first,
    outlined,
    routine,
    store,
    store_first,
)
from numtorch.kernels.scalar import Scalar, shift_right_logical, where
from numtorch.kernels.space import Launch

WORDS, MIDDLE = 624, 397  # 624 is a multiple of every vector width
NEXT, UNREAD, STATE_WORDS = range(2 * WORDS, 2 * WORDS + 3)  # kernels rely on NEXT + UNREAD <= WORDS


def initial_words(seed: int) -> list[int]:
    words = [seed & 0xFFFFFFFF]
    for i in range(1, WORDS):
        words.append((1812433253 * (words[-1] ^ words[-1] >> 30) + i) & 0xFFFFFFFF)
    return words


@elementwise
def _successor(word: Scalar, following: Scalar, middle: Scalar) -> Scalar:
    mixed = middle ^ shift_right_logical((word & 0x80000000) | (following & 0x7FFFFFFF), 1)
    return where((following & 1) != 0, mixed ^ 0x9908B0DF, mixed)


def tempered(word: Scalar) -> Scalar:
    """What the generator gives for a word of its state."""
    word ^= shift_right_logical(word, 11)
    word ^= (word << 7) & 0x9D2C5680
    word ^= (word << 15) & 0xEFC60000
    return word ^ shift_right_logical(word, 18)


def fraction_bits(earlier: Scalar, later: Scalar) -> Scalar:
    """The 53 bits of a float64 in [0, 1), from two words of the state."""
    high, low = tempered(earlier) & (2**21 - 1), tempered(later)
    return (high.to(dtypes.int64) << 32) | (low.to(dtypes.int64) & 0xFFFFFFFF)


_tempered = elementwise(tempered)
_fraction = elementwise(lambda earlier, later: fraction_bits(earlier, later).to(dtypes.float64) * 2.0**-53)


@outlined
def _twist(state: Pointer) -> None:
    """A copy of the new words after the old ones spares the recurrence any wrapping round."""
    for i in range(0, WORDS, lanes(state)):
        words = _successor(load(state + i), load(state + i + 1), load(state + i + MIDDLE))
        store(state + i, words)
        store(state + WORDS + i, words)


@routine
def take_words(words: Pointer, state: Pointer, count: int, finish: Any) -> None:
    """words = finish(the next words of the state)"""
    start, unread = state[NEXT] + 0, state[UNREAD] + 0
    while count > 0:
        if unread == 0:
            _twist(state)
            start, unread = 0, WORDS
        run = lesser(count, unread)
        whole = run - run % lanes(state)
        for i in range(0, whole, lanes(state)):
            store(words + i, finish(load(state + start + i)))
        store_first(words + whole, run - whole, finish(load_first(state + start + whole, run - whole, 0)))
        words, count, start, unread = words + run, count - run, start + run, unread - run
    state[NEXT], state[UNREAD] = start, unread


@routine
def _next_word(state: Pointer) -> Vector:
    if state[UNREAD] == 0:
        _twist(state)
        state[NEXT], state[UNREAD] = 0, WORDS
    state[NEXT], state[UNREAD] = state[NEXT] + 1, state[UNREAD] - 1
    return load(state + (state[NEXT] - 1), SINGLE)


@routine
def next_fraction(state: Pointer) -> Vector:
    """One lane of float64, in [0, 1)."""
    earlier = _next_word(state)
    return _fraction(earlier, _next_word(state))


def draw_words(words: Pointer, state: Pointer, count: int) -> None:
    take_words(words, state, count, _tempered)


def plan_words(count: int) -> Launch:
    """Launched with (words, state): the next `count` 32-bit words of the stream."""
    return prepare(draw_words, pointer(dtypes.int32), pointer(dtypes.int32), count, blocks=1, work=count)


def swap_in_turn(items: Pointer, partners: Pointer, start: int, count: int) -> None:
    for i in range(count):
        items[start + i], items[partners[i]] = items[partners[i]], items[start + i]


def plan_swaps(count: int) -> Launch:
    """Launched with (items, partners, start): swap int64 item `start + i` with item `partners[i]`, for each i in turn.

    The caller vouches that the partners are in range.
    """
    return prepare(swap_in_turn, pointer(dtypes.int64), pointer(dtypes.int64), INT, count, blocks=1, work=4 * count)
