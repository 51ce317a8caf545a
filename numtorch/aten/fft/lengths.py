"""One transform of any length, on the CPU. The kernel takes those that fit its buffers and have no large prime factor.

A longer one is cut into rows and columns (the four-step algorithm), which also gives a lone signal lanes to fill. One
with a large factor becomes a convolution of a convenient length (Bluestein's algorithm).
"""

from __future__ import annotations

import math

from numtorch import dtypes
from numtorch.aten.define.mapping import mapped, positions_along
from numtorch.core import Spec, Tensor, planned
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Launch

FEW_SIGNALS, LONG = 4, 2048  # so few of such a length are cut too


@planned
def _plan(result: Spec, input: Spec, dim: int, length: int, is_inverse: bool) -> Launch | list[int]:
    """The kernel's launch; or else the length's factors."""
    loops = input.templates.fft
    primes, is_lone = loops.factors(int(length)), input.numel <= FEW_SIGNALS * input.shape[dim] and length > LONG
    if length > loops.MAX_LENGTH or is_lone or max(primes, default=1) > loops.MAX_FACTOR:
        return primes
    others = [each for each in range(input.ndim) if each != dim]
    to, source = (tuple(spec.strides[each] for each in (dim, *others)) for spec in (result, input))
    points, parts = zip(*((spec.shape[dim], 1 + spec.dtype.is_complex) for spec in (result, input)), strict=True)
    shape = tuple(input.shape[each] for each in others)
    return loops.plan_fourier(input.dtype.to_real(), length, is_inverse, shape, to, source, points, parts)


def transform(result: Tensor, input: Tensor, dim: int, length: int, is_inverse: bool, scale: float = 1.0) -> Tensor:
    """Fill `result`, which may be `input`. Where one of them is real, the other may hold only half of the spectrum."""
    plan = _plan(result._spec, input._spec, dim, length, is_inverse)
    if not isinstance(plan, list):
        plan(result._ptr, input._ptr, scale)
        return result
    target, signal = result.movedim(dim, -1), input.movedim(dim, -1)
    if not result.is_complex():
        signal = _whole_spectrum(signal, length)
    is_direct = result.is_complex() and target.shape[-1] == length
    whole = (
        target
        if is_direct
        else signal.new_empty(signal.shape, dtype=dtypes.promote_types(signal.dtype, dtypes.complex64))
    )
    if plan[-1] > input._spec.templates.fft.MAX_FACTOR:
        _by_convolution(whole, signal, is_inverse, scale)
    else:
        _in_four_steps(whole, signal, plan, is_inverse, scale)
    if not is_direct:
        target.copy_(whole[..., : target.shape[-1]] if result.is_complex() else whole.real)
    return result


def _whole_spectrum(half: Tensor, length: int) -> Tensor:
    whole, count = half.new_empty((*half.shape[:-1], length)), half.shape[-1]
    whole[..., :count] = half
    whole[..., count:] = half[..., 1 : length - count + 1].flip(-1).conj()
    return whole


def _turned(value: Scalar, turns: Scalar, angle: Scalar) -> Scalar:
    dtype, phase = dtypes.promote_types(value.dtype, dtypes.complex64), turns.to(dtypes.float64) * angle
    return value.to(dtype) * scalar.make_complex(scalar.cos(phase), scalar.sin(phase)).to(dtype)


def _twiddled(value: Scalar, row: Scalar, column: Scalar, angle: Scalar) -> Scalar:
    return _turned(value, row * column, angle)


def _in_four_steps(result: Tensor, signal: Tensor, primes: list[int], is_inverse: bool, scale: float) -> None:
    rows = columns = 1
    for prime in reversed(primes):
        rows, columns = sorted((rows * prime, columns))
    matrix, last = signal.unflatten(-1, (rows, columns)), signal.ndim
    first = transform(result.new_empty(matrix.shape), matrix, last - 1, rows, is_inverse)
    angle = (2 if is_inverse else -2) * math.pi / (rows * columns)
    first = mapped("fft", _twiddled, first, positions_along(first, last - 1), positions_along(first, last), angle)
    transform(result.unflatten(-1, (columns, rows)).mT, first, last, columns, is_inverse, scale)


def _chirped(value: Scalar, place: Scalar, period: Scalar, angle: Scalar) -> Scalar:
    return _turned(value, scalar.fmod(place * place, period), angle)


def _by_convolution(result: Tensor, signal: Tensor, is_inverse: bool, scale: float) -> None:
    length, last = signal.shape[-1], signal.ndim - 1
    size = min(odd << ((2 * length - 2) // odd).bit_length() for odd in (1, 3, 5))
    ones, angle = result.new_ones(length), (1 if is_inverse else -1) * math.pi / length
    chirp = mapped("fft", _chirped, ones, positions_along(ones, 0), 2 * length, angle)
    padded, filter = result.new_zeros((*signal.shape[:-1], size)), result.new_zeros(size)
    padded[..., :length], filter[:length], filter[size - length + 1 :] = (
        signal * chirp,
        chirp.conj(),
        chirp[1:].flip(0).conj(),
    )
    transform(padded, padded, last, size, False).mul_(transform(filter, filter, 0, size, False, scale / size))
    result.copy_(transform(padded, padded, last, size, True)[..., :length] * chirp)
