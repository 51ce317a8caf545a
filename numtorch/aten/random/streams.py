"""From a generator's stream to the elements of a tensor.

A `Source` puts the next draws in a buffer, and a map turns each draw into an element. Large tensors are filled a piece
at a time, so the buffer stays in the cache. As in PyTorch, elements get their draws in the order of their addresses.
A GPU needs no buffer: see `philox`.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from numtorch.aten.define import RANDOM, primitive
from numtorch.aten.random import philox
from numtorch.core import CPU, META, Generator, Positions, Shape, Tensor, TensorIterator, allocate, overlap, shapes
from numtorch.core.spec import Spec, contiguous_spec, planned
from numtorch.dtypes import DType, float32, float64, int32, int64
from numtorch.kernels import recording, scalar
from numtorch.kernels.scalar import Scalar, maths, shift_right_logical, where
from numtorch.kernels.space import Launch

PIECE = 1 << 16  # elements
NORMAL_GROUP = 16


class Source(NamedTuple):
    dtype: DType
    draw: Callable[[Generator, int], Tensor]  # a buffer that starts with so many draws; the caller holds the lock
    on_gpu: philox.FromCounter


def _vector(count: int, dtype: DType) -> Spec:
    return contiguous_spec((count,), dtype, CPU)


@planned
def _plan_bits(dtype: DType, count: int, margin: int) -> tuple[Spec, Launch]:
    buffer = _vector(count + 2 * margin, dtype)
    return buffer, buffer.templates.plan_words(count * dtype.itemsize // 4)


def _bits(dtype: DType, generator: Generator, count: int, margin: int = 0) -> Tensor:
    """`margin` unset elements lie on either side of the draws."""
    spec, launch = _plan_bits(dtype, count, margin)
    buffer = allocate(spec)
    launch(buffer._ptr + margin * dtype.itemsize, generator._address)
    return buffer


BITS_32 = Source(int32, lambda generator, count: _bits(int32, generator, count), philox.bits_32)
BITS_64 = Source(int64, lambda generator, count: _bits(int64, generator, count), philox.bits_64)


def bits_for(dtype: DType) -> Source:
    return BITS_64 if dtype.itemsize == 8 else BITS_32


def fine_bits(target: Spec) -> Source:
    """The bits for draws that PyTorch's CPU makes in double precision. A GPU keeps to single if it can."""
    return BITS_64 if target.device is CPU or target.dtype is float64 else BITS_32


def _itself(dtype: DType, bits: Scalar) -> Scalar:
    return bits


@primitive(**RANDOM)
def _draw_key_(key: Tensor, generator: Generator) -> Tensor:
    """Fill a key with 64 bits of the stream."""
    return fill("dropout", key, generator, BITS_64, _itself)


def as_integer(bits: Scalar) -> Scalar:
    """The 64 bits of a draw's unsigned value. Of two words, the earlier is the high one."""
    return bits.to(int64) & 0xFFFFFFFF if bits.dtype is int32 else (bits << 32) | shift_right_logical(bits, 32)


def as_fraction(bits: Scalar) -> Scalar:
    """A draw as a number in [0, 1): float32 from 32 bits, float64 from 64."""
    if bits.dtype is int32:
        return (bits & (2**24 - 1)).to(float32) * 2.0**-24
    return (as_integer(bits) & (2**53 - 1)).to(float64) * 2.0**-53


def as_remainder(bits: Scalar, span: Scalar) -> Scalar:
    """A draw modulo `span`, which is read as unsigned; 0 stands for 2**64."""
    value = as_integer(bits)
    if bits.dtype is int32:
        return scalar.small_divmod(value, span)[1]
    # Unsigned division from signed: divide half the value, double the quotient, and be at most one short.
    quotient = where(span > 0, (shift_right_logical(value, 1) / where(span > 0, span, 1)) << 1, 0)
    rest = value - quotient * span
    return where((rest ^ -(2**63)) >= (span ^ -(2**63)), rest - span, rest)


@planned
def _plan_box_muller(dtype: DType, count: int, distance: int, angle_first: bool) -> tuple[Spec, Launch]:
    """Two draws `distance` apart give two normals. Each element reads on both sides, so that all loads are vectors."""

    def normal(before: Scalar, own: Scalar, after: Scalar, place: Scalar) -> Scalar:
        is_first = (place.to(own.dtype) & distance) == 0
        pair = as_fraction(where(is_first, own, before)), as_fraction(where(is_first, after, own))
        for_radius, for_angle = reversed(pair) if angle_first else pair
        cosine_or_sine = maths.turned_sine(for_angle * math.tau, is_first.to(own.dtype))
        return scalar.sqrt(-2 * scalar.log(1 - for_radius)) * cosine_or_sine

    bits = _vector(count, bits_for(dtype).dtype)
    iterator = TensorIterator("normal_", bits, bits, bits, Positions((count,), (1,)))
    return _vector(count + 1, dtype), iterator.plan_map(normal, _vector(count, dtype))


def _normals(dtype: DType, generator: Generator, count: int, distance: int, angle_first: bool, start: int) -> Tensor:
    """A buffer of `count + 1` elements, with standard normals from `start` on."""
    spec, launch = _plan_box_muller(dtype, count, distance, angle_first)
    bits, normals = _bits(bits_for(dtype).dtype, generator, count, distance), allocate(spec)
    step = distance * dtype.itemsize
    launch(normals._ptr + start * dtype.itemsize, bits._ptr, bits._ptr + step, bits._ptr + 2 * step)
    return normals


def _grouped_normals(dtype: DType) -> Source:
    """The count must be a multiple of `NORMAL_GROUP`."""
    draw = functools.partial(_normals, dtype, distance=NORMAL_GROUP // 2, angle_first=False, start=0)
    return Source(dtype, draw, philox.normals(dtype))


def _paired_normals(generator: Generator, count: int) -> Tensor:
    recording.needs_values("keeping a spare normal")
    spare = generator._spare_normal
    start = int(spare is not None)
    left_over = (count - start) % 2
    normals = _normals(float64, generator, count - start + left_over, 1, True, start)
    values = (ctypes.c_double * (count + left_over)).from_address(normals._ptr)
    if spare is not None:
        values[0] = spare
    generator._spare_normal = values[count] if left_over else None
    return normals


GROUPED_NORMALS = {dtype: _grouped_normals(dtype) for dtype in (float32, float64)}
PAIRED_NORMALS = Source(float64, _paired_normals, philox.normals(float64))


class Piece(NamedTuple):
    size: int
    launch: Launch
    offset: int  # in bytes, into the target
    parameter_offset: int


def _cuts(shape: Shape) -> Iterator[tuple[Shape, Shape]]:
    """The first index and the shape of each of the boxes, of at most PIECE elements, that cover `shape` in order."""
    cut = next(dim for dim in range(len(shape)) if math.prod(shape[dim + 1 :]) <= PIECE)
    if math.prod(shape) <= PIECE:
        yield (0,), shape
        return
    step = PIECE // math.prod(shape[cut + 1 :])
    for *outer, start in itertools.product(*map(range, shape[:cut]), range(0, shape[cut], step)):
        yield (*outer, start), (min(step, shape[cut] - start), *shape[cut + 1 :])


@planned
def _plan_fill(
    op: str, target: Spec, source: DType, body: Callable[..., Scalar], parameter: Spec | None, *numbers: type
) -> list[Piece]:
    overlap.check_writable(op, target)
    if not target.numel or target.device is META:
        return []
    specs = [target] if parameter is None else [target, parameter]
    order = shapes.memory_order(target.shape, [spec.strides for spec in specs])[::-1]
    shape = tuple(target.shape[dim] for dim in order) or (1,)
    strides = [tuple(spec.strides[dim] for dim in order) or (1,) for spec in specs]
    launches: list[tuple[Shape, Launch]] = []
    pieces = []
    for index, box in _cuts(shape):
        if (launch := next((each for known, each in launches if known == box), None)) is None:
            output, *inputs = (spec.restrided(box, own[-len(box) :]) for spec, own in zip(specs, strides, strict=True))
            iterator = TensorIterator(op, target.reshaped(box, source), *inputs, *numbers)
            launch = iterator.plan_map(lambda *values: body(target.dtype, *values).to(target.dtype), output)
            launches.append((box, launch))
        offsets = [
            sum(map(operator.mul, index, own)) * spec.dtype.itemsize for spec, own in zip(specs, strides, strict=True)
        ]
        pieces.append(Piece(math.prod(box), launch, offsets[0], offsets[-1]))
    return pieces


def fill(
    op: str,
    target: Tensor,
    generator: Generator,
    source: Source,
    body: Callable[..., Scalar],
    numbers: Sequence[float] = (),
    parameter: Tensor | None = None,
) -> Tensor:
    """target = body(target's dtype, draw, parameter if there is one, *numbers). `parameter` has the target's shape."""
    if target._spec.device.type == "cuda":
        overlap.begin_write(op, target)
        philox.fill(op, target, generator, source.on_gpu, body, numbers if parameter is None else (parameter, *numbers))
        return target
    parameter_spec = None if parameter is None else parameter._spec
    pieces = _plan_fill(op, target._spec, source.dtype, body, parameter_spec, *map(type, numbers))
    overlap.begin_write(op, target)
    with generator._lock:
        for count, launch, offset, parameter_offset in pieces:
            draws = source.draw(generator, count)
            if parameter is None:
                launch(target._ptr + offset, draws._ptr, *numbers)
            else:
                launch(target._ptr + offset, draws._ptr, parameter._ptr + parameter_offset, *numbers)
    return target
