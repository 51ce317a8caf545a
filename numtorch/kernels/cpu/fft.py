"""Fourier transforms along one dimension, with a lane for each transform, so that no butterfly needs a shuffle.

A group of transforms is loaded into scratch, where a point is a vector of real parts and then one of imaginary parts.
Stockham's passes go back and forth between two such buffers. An inverse transform swaps the two parts. A real signal
of even length is taken for a complex one of half that length.
"""

from __future__ import annotations

import functools
import math
import struct
from typing import NamedTuple

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.cpu import pool, walk
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.register_transpose import transpose
from numtorch.kernels.cpu.walk import Dimensions, locate
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import BLOCK, FLOAT, Scratch, pointer
from numtorch.kernels.jit.lang import (
    Pointer,
    Static,
    Vector,
    address_of,
    as_pointer,
    deinterleaved,
    fma,
    interleaved,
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
from numtorch.kernels.space import Launch, Operand, ceil_div, coalesced

# Past the first, the buffers leave the L2 cache. A prime factor is summed directly, which stops paying at the second.
MAX_LENGTH, MAX_FACTOR = 4096, 512


class Side(NamedTuple):
    """The input or the output. Strides count real numbers."""

    points: int
    parts: int  # 1 for real numbers, and 2 for complex ones
    point_stride: int
    lane_stride: int


class Buffer(NamedTuple):
    real: Pointer
    imag: Pointer


class Complex(NamedTuple):
    real: Vector
    imag: Vector


@routine
def _get(buffer: Buffer, point: int) -> Complex:
    at = 2 * point * lanes(buffer.real)
    return Complex(load(buffer.real + at), load(buffer.imag + at))


@routine
def _put(buffer: Buffer, point: int, real: Vector, imag: Vector) -> None:
    at = 2 * point * lanes(buffer.real)
    store(buffer.real + at, real)
    store(buffer.imag + at, imag)


@routine
def _put_turned(buffer: Buffer, point: int, real: Vector, imag: Vector, root: Pointer) -> None:
    _put(buffer, point, fma(real, root[0], -(imag * root[1])), fma(real, root[1], imag * root[0]))


@outlined
def _load(to: Pointer, source: Pointer, side: Side, count: int) -> None:
    width, total = lanes(to), side.points * side.parts
    if side.point_stride == side.parts:
        for i in range(0, total, width):
            transpose(to + i * width, width, source + i, side.lane_stride, count, total - i)
        if count < width:  # idle lanes must hold no NaN or subnormal number, which may be slow
            for i in range(total):
                store(to + i * width, load_first(to + i * width, count, 0))
        return
    for point in range(side.points):
        at, row = source + point * side.point_stride, to + point * side.parts * width
        if side.lane_stride == side.parts == 1:
            store(row, load_first(at, count, 0))
        elif side.lane_stride == side.parts:
            pair = deinterleaved(load_first(at, 2 * count, 0), load_first(at + width, 2 * count - width, 0))
            store(row, pair[0])
            store(row + width, pair[1])
        else:
            for part in range(side.parts):
                for lane in range(width):
                    row[part * width + lane] = at[lesser(lane, count - 1) * side.lane_stride + part]


@outlined
def _store(to: Pointer, source: Pointer, side: Side, count: int) -> None:
    width, total = lanes(to), side.points * side.parts
    if side.point_stride == side.parts:
        for i in range(0, total, width):
            transpose(to + i, side.lane_stride, source + i * width, width, total - i, count)
        return
    for point in range(side.points):
        at, row = to + point * side.point_stride, source + point * side.parts * width
        if side.lane_stride == side.parts == 2:
            pair = interleaved(load(row), load(row + width))
            store_first(at, 2 * count, pair[0])
            store_first(at + width, 2 * count - width, pair[1])
        else:
            for part in range(side.parts):
                for lane in range(count):
                    at[lane * side.lane_stride + part] = row[part * width + lane]


@routine
def _pass_of_two(y: Buffer, x: Buffer, runs: int, run: int, roots: Pointer, step: int) -> None:
    for p in range(runs):
        for q in range(run):
            a, b = _get(x, q + run * p), _get(x, q + run * (p + runs))
            _put(y, q + run * 2 * p, a.real + b.real, a.imag + b.imag)
            _put_turned(y, q + run * (2 * p + 1), a.real - b.real, a.imag - b.imag, roots + p * step)


@routine
def _pass_of_four(y: Buffer, x: Buffer, runs: int, run: int, roots: Pointer, step: int) -> None:
    gap = run * runs
    for p in range(runs):
        for q in range(run):
            at, to = q + run * p, q + run * 4 * p
            a, b, c, d = _get(x, at), _get(x, at + gap), _get(x, at + 2 * gap), _get(x, at + 3 * gap)
            e, f = Complex(a.real + c.real, a.imag + c.imag), Complex(a.real - c.real, a.imag - c.imag)
            g, h = Complex(b.real + d.real, b.imag + d.imag), Complex(b.real - d.real, b.imag - d.imag)
            _put(y, to, e.real + g.real, e.imag + g.imag)
            _put_turned(y, to + run, f.real + h.imag, f.imag - h.real, roots + p * step)
            _put_turned(y, to + 2 * run, e.real - g.real, e.imag - g.imag, roots + 2 * p * step)
            _put_turned(y, to + 3 * run, f.real - h.imag, f.imag + h.real, roots + 3 * p * step)


@routine
def _add_terms(totals: tuple, even: Complex, odd: Complex, root: Pointer) -> tuple:
    return (
        fma(even.real, root[0], totals[0]), fma(even.imag, root[0], totals[1]),
        fma(odd.real, root[1], totals[2]), fma(odd.imag, root[1], totals[3]),
    )  # fmt: skip


@routine
def _put_mirrored(y: Buffer, to: int, run: int, k: int, radix: int, totals: tuple, roots: Pointer, step: int) -> None:
    _put_turned(y, to + k * run, totals[0] - totals[3], totals[1] + totals[2], roots + k * step)
    _put_turned(y, to + (radix - k) * run, totals[0] + totals[3], totals[1] - totals[2], roots + (radix - k) * step)


@routine
def _odd_pass(y: Buffer, x: Buffer, runs: int, run: int, roots: Pointer, step: int, radix: int, pairs: Buffer) -> None:
    """Points j and radix - j meet the same cosines and opposite sines, so their sum and difference halve the work."""
    gap, half, zero, turn = run * runs, radix // 2, splat(0, roots), runs * step
    for p in range(runs):
        for q in range(run):
            at, to = q + run * p, q + run * radix * p
            start = _get(x, at)
            real, imag = start
            for j in range(1, half + 1):
                a, b = _get(x, at + j * gap), _get(x, at + (radix - j) * gap)
                _put(pairs, 2 * j, a.real + b.real, a.imag + b.imag)
                _put(pairs, 2 * j + 1, a.real - b.real, a.imag - b.imag)
                real, imag = real + (a.real + b.real), imag + (a.imag + b.imag)
            _put(y, to, real, imag)
            for k in range(1, half + 1, 2):
                first = second = (start.real, start.imag, zero, zero)
                m = n = 0
                for j in range(1, half + 1):
                    m, n = m + k * turn, n + (k + 1) * turn
                    m, n = m if m < radix * turn else m - radix * turn, n if n < radix * turn else n - radix * turn
                    even, odd = _get(pairs, 2 * j), _get(pairs, 2 * j + 1)
                    first, second = _add_terms(first, even, odd, roots + m), _add_terms(second, even, odd, roots + n)
                _put_mirrored(y, to, run, k, radix, first, roots, p * step)
                if k < half:
                    _put_mirrored(y, to, run, k + 1, radix, second, roots, p * step)


@routine
def _untangle(y: Buffer, x: Buffer, half: int, roots: Pointer, sign: Vector, scale: Vector) -> None:
    """Between a real signal's half spectrum, and that of its points taken in pairs. `sign` is 1 to the first."""
    for k in range(half // 2 + 1):
        a, b = _get(x, k), _get(x, half - k)
        real, imag = (a.real + b.real) * scale, (a.imag - b.imag) * scale
        across, up = (a.imag + b.imag) * scale, (b.real - a.real) * scale
        cosine, sine = sign * roots[2 * k], splat(roots[2 * k + 1], roots)
        right, left = fma(across, cosine, -(up * sine)), fma(across, sine, up * cosine)
        _put(y, half - k, real - right, left - imag)
        _put(y, k, real + right, imag + left)


@routine
def _as_buffer(start: Pointer, is_swapped: int) -> Buffer:
    return Buffer(start + is_swapped * lanes(start), start + (1 - is_swapped) * lanes(start))


def fourier(
    block: int, results: Pointer, signals: Pointer, scale: float, first: Pointer, second: Pointer, pairs: Pointer,
    to: Side, source: Side, length: int, is_inverse: int, radices: Pointer, table: Pointer, dtype: Static,
    others: Dimensions, count: int, each: int, total: int,
) -> None:  # fmt: skip
    """`table` has the roots of unity for `length`. `count` transforms lie along the lanes."""
    width, roots, zero = lanes(first), as_pointer(address_of(table), dtype), splat(0, first)
    is_halved = length % 2 == 0 and source.parts != to.parts
    size, groups = length // 2 if is_halved else length, (count + width - 1) // width
    for number in range(block * each, lesser((block + 1) * each, total)):
        at, lane = locate((0, 0), others, number // groups)[0], number % groups * width
        x, y, left = first, second, lesser(width, count - lane)
        _load(x, signals + (at[1] + lane * source.lane_stride), source, left)
        held = _as_buffer(x, 0)
        if source.parts == 1 and not is_halved:
            for k in range(length - 1, -1, -1):
                _put(held, k, load(x + k * width), zero)
        elif to.parts == 1:
            store(held.imag, zero)  # a real signal's mean is real, and so is its highest frequency
            if is_halved:
                store(held.imag + 2 * size * width, zero)
                _untangle(held, held, size, roots, splat(-1, x), splat(1, x))
            else:
                for k in range(1, source.points):
                    _put(held, length - k, _get(held, k).real, -_get(held, k).imag)
        run, runs, stage = 1, size, radices
        while runs > 1:
            radix, step = stage[0], 2 * run * (length // size)
            runs, out, given = runs // radix, _as_buffer(y, is_inverse), _as_buffer(x, is_inverse)
            if radix == 4:
                _pass_of_four(out, given, runs, run, roots, step)
            elif radix == 2:
                _pass_of_two(out, given, runs, run, roots, step)
            else:
                _odd_pass(out, given, runs, run, roots, step, radix, _as_buffer(pairs, 0))
            x, y, run, stage = y, x, run * radix, stage + 1
        held = _as_buffer(x, 0)
        if source.parts == 1 and is_halved:
            _put(held, size, _get(held, 0).real, _get(held, 0).imag)
            _untangle(held, held, size, roots, splat(1, x), splat(0.5, x))
            for k in range(size + 1, to.points):
                _put(held, k, _get(held, length - k).real, -_get(held, length - k).imag)
        elif to.parts == 1 and not is_halved:
            for k in range(length):
                store(x + k * width, _get(held, k).real)
        for k in range(to.points * to.parts if scale != 1 else 0):
            store(x + k * width, load(x + k * width) * scale)
        _store(results + (at[0] + lane * to.lane_stride), x, to, left)


def factors(number: int) -> list[int]:
    """Its prime factors, rising."""
    found, divisor = [], 2
    while divisor * divisor <= number:
        if number % divisor:
            divisor += 1
        else:
            found.append(divisor)
            number //= divisor
    return found + [number] * (number > 1)


@functools.lru_cache(64)
def _roots(length: int, dtype: DType) -> list[int]:
    """As words. Quarter turns are taken out first, so that they are exact."""
    numbers: list[float] = []
    for k in range(length):
        quarters, rest = divmod(4 * k, length)
        angle = math.pi / 2 * rest / length
        root = complex(math.cos(angle), -math.sin(angle)) * (1, -1j, -1, 1j)[quarters]
        numbers += root.real, root.imag
    return (
        memoryview(struct.pack(f"{2 * length}{'f' if dtype is dtypes.float32 else 'd'}", *numbers)).cast("q").tolist()
    )


def plan_fourier(
    dtype: DType, length: int, is_inverse: bool, shape: tuple[int, ...], to: tuple[int, ...], source: tuple[int, ...],
    points: tuple[int, int], parts: tuple[int, int],
) -> Launch:  # fmt: skip
    """Launched with the result's address, the signal's, and a factor for the result. They may be the same memory.

    `shape` has the other dimensions, and the strides of both have the transformed one first. A real input goes forward,
    and a real result comes of an inverse transform.
    """
    length, width = int(length), target.host().lanes(dtype)
    operands = [
        Operand(dtypes.uint8, tuple(stride * part for stride in each[1:]))
        for each, part in zip((to, source), parts, strict=True)
    ]
    strided = source if source[0] != 1 else to  # its lanes had best be neighbours
    sizes, (out, given), _ = coalesced(shape, operands, sorted(range(len(shape)), key=strided[1:].__getitem__), 1)
    dim = max(range(len(sizes)), key=lambda dim: min(sizes[dim], width // 2))
    sides = [
        Side(count, part, strides[0] * part, operand.strides[dim])
        for count, part, strides, operand in zip(points, parts, (to, source), (out, given), strict=True)
    ]
    primes = factors(length // 2 if length % 2 == 0 and parts[0] != parts[1] else length)
    twos = primes.count(2)
    radices = [4] * (twos // 2) + [2] * (twos % 2) + primes[twos:]
    total = math.prod(sizes) // sizes[dim] * ceil_div(sizes[dim], width)
    work = total * width * length * (8 + sum(radices)) // 8
    each = ceil_div(total, walk.even_blocks(min(work // walk.BLOCK_WORK, 16 * pool.get_num_threads())))
    buffer = Scratch(dtype, (2 * length + 4 + width) * width)
    others = walk.dimensions(sizes, (out, given), [each for each in range(len(sizes)) if each != dim])
    return prepare(
        fourier,
        BLOCK,
        pointer(dtype),
        pointer(dtype),
        FLOAT,
        buffer,
        buffer,
        Scratch(dtype, 2 * width * (max(primes, default=0) + 2)),
        *sides,
        length,
        is_inverse,
        radices,
        _roots(length, dtype),
        Static(dtype),
        others,
        sizes[dim],
        each,
        total,
        blocks=ceil_div(total, each),
        work=work,
        writes=(0,),
    )
