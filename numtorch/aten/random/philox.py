"""Random numbers on a GPU: Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), inside the map that uses them.

The key is the seed. The counter is the element's row-major position and the generator's offset. Neighbours share a
counter and take different words of its result, which the compiler then computes once for a thread's vector.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numtorch.core import Positions, Spec, Tensor, TensorIterator, planned, shapes
from numtorch.dtypes import DType, float32, int32, int64
from numtorch.kernels import scalar
from numtorch.kernels.recording import needs_values
from numtorch.kernels.scalar import Scalar, shift_right_logical, where
from numtorch.kernels.space import Launch

ROUNDS = 10
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_sinpi, _cospi = map(scalar.floating_function, ("sinpi", "cospi"))

Words = tuple[Scalar, ...]
# From the function that gives the four words of a counter, and an element's position, to its draw.
FromCounter = Callable[[Callable[[Scalar], Words], Scalar], Scalar]


def _halves(value: Scalar) -> Words:
    return value.to(int32), (value >> 32).to(int32)


def philox(counter: Words, key: Words) -> Words:
    """Four int32s from four and two."""
    for _ in range(ROUNDS):
        a, b, c, d = counter
        high = [scalar.high_product(word, factor) for word, factor in zip((a, c), _MULTIPLIERS, strict=True)]
        counter = high[1] ^ b ^ key[0], c * _MULTIPLIERS[1], high[0] ^ d ^ key[1], a * _MULTIPLIERS[0]
        key = key[0] + _KEY_STEPS[0], key[1] + _KEY_STEPS[1]
    return counter


def _pair(words: Words, is_second: Scalar) -> Words:
    return where(is_second, words[2], words[0]), where(is_second, words[3], words[1])


def _joined(low: Scalar, high: Scalar) -> Scalar:
    return (high.to(int64) << 32) | (low.to(int64) & 0xFFFFFFFF)


def bits_32(words_of: Callable[[Scalar], Words], position: Scalar) -> Scalar:
    first, second = _pair(words_of(position >> 2), (position & 2) != 0)
    return where((position & 1) != 0, second, first)


def bits_64(words_of: Callable[[Scalar], Words], position: Scalar) -> Scalar:
    return _joined(*_pair(words_of(position >> 1), (position & 1) != 0))


def normals(dtype: DType) -> FromCounter:
    """Box and Muller's pair, for two neighbours."""

    def normal(words_of: Callable[[Scalar], Words], position: Scalar) -> Scalar:
        if dtype is float32:
            bits, draws = 24, _pair(words_of(position >> 2), (position & 2) != 0)
        else:
            words = words_of(position >> 1)
            bits, draws = 53, (_joined(*words[:2]), _joined(*words[2:]))
        radius, turn = (shift_right_logical(draw, 8 * dtype.itemsize - bits).to(dtype) * 2.0**-bits for draw in draws)
        return scalar.sqrt(-2 * scalar.log(1 - radius)) * where((position & 1) != 0, _sinpi(2 * turn), _cospi(2 * turn))

    return normal


@planned
def _plan_fill(op: str, target: Spec, draw: FromCounter, body: Callable[..., Scalar], *inputs: Spec | type) -> Launch:
    def element(position: Scalar, seed: Scalar, base: Scalar, offset: Scalar, *rest: Scalar) -> Scalar:
        def words_of(number: Scalar) -> Words:
            return philox((*_halves(number), *_halves(base + offset)), _halves(seed))

        return body(target.dtype, draw(words_of, position), *rest).to(target.dtype)

    positions = Positions(target.shape, shapes.contiguous_strides(target.shape))
    return TensorIterator(op, positions, *inputs).plan_map(element, target)


def fill(
    op: str, target: Tensor, generator: Any, draw: FromCounter, body: Callable[..., Scalar], rest: Sequence[Any]
) -> None:
    """target = body(target's dtype, draw, *rest), where `rest` has tensors and numbers."""
    needs_values("a GPU's generator")
    inputs = (*generator._next_call(), *rest)
    launch = _plan_fill(op, target._spec, draw, body, *[x._spec if isinstance(x, Tensor) else type(x) for x in inputs])
    launch(target._ptr, *[x._ptr if isinstance(x, Tensor) else x for x in inputs])
