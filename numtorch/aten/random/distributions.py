"""Filling a tensor from a distribution. On the CPU each op takes from the stream what PyTorch's does."""

from __future__ import annotations

import math

from numtorch import dtypes
from numtorch.aten.define import RANDOM, primitive
from numtorch.aten.memory.checks import expect
from numtorch.aten.memory.views import view_as_real
from numtorch.aten.pointwise.arithmetic import zero_gradient
from numtorch.aten.random import streams
from numtorch.aten.random.streams import BITS_32, BITS_64, NORMAL_GROUP, as_fraction, fill
from numtorch.core import CPU, Out, overlap
from numtorch.core.generator import Generator, generator_or_default
from numtorch.core.spec import check_same_device, planned
from numtorch.core.tensor import Tensor, allocate, tensor_method, wrap
from numtorch.core.warning import warn
from numtorch.dtypes import MANTISSA_BITS, Category, DType, Number
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar

_LARGEST = {dtype: dtypes.finfo(dtype).max for dtype in MANTISSA_BITS}
_INT64_MIN, _INT64_MAX = dtypes.integer_range(dtypes.int64)
_HOLD_ANY_INT64 = (dtypes.int64, dtypes.bfloat16, dtypes.float32, dtypes.float64)
_WIDE_SPAN = 2**28  # from here on, an integer takes 64 bits of the stream


def _real_parts(op: str, input: Tensor) -> Tensor:
    """The floating-point numbers that make up the tensor, unseen by autograd."""
    spec = input._spec
    if spec.dtype in MANTISSA_BITS:
        return input
    if not spec.dtype.is_complex:
        raise NotImplementedError(f"{op}() is not implemented for {spec.dtype}")
    return view_as_real(input.detach())


def _uniform(dtype: DType, bits: Scalar, low: Scalar, high: Scalar) -> Scalar:
    fraction = as_fraction(bits)
    low, high = low.to(fraction.dtype), high.to(fraction.dtype)
    value = scalar.fma(fraction, high - low, low)
    rounds_up_to_end = value.to(dtype).to(fraction.dtype) == high.to(dtype).to(fraction.dtype)
    return scalar.where(rounds_up_to_end, low, value)


@primitive(zero_gradient, **RANDOM)
def uniform_(input: Tensor, from_: float = 0.0, to: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with numbers spread evenly over [from_, to); for complex dtypes, each part."""
    target = _real_parts("uniform_", input)
    dtype = target._spec.dtype
    largest = _LARGEST[dtype]
    if not (-largest <= from_ <= to <= largest and to - from_ <= largest):
        raise RuntimeError(f"uniform_(): [{from_}, {to}) is not a range that {dtype} can hold")
    generator = generator_or_default("uniform_", generator, target._spec.device)
    fill("uniform_", target, generator, streams.bits_for(dtype), _uniform, (from_, to))
    return input


def _normal(dtype: DType, standard: Scalar, mean: Scalar, std: Scalar) -> Scalar:
    return scalar.fma(standard, std.to(standard.dtype), mean.to(standard.dtype))


def _normal_in_groups(target: Tensor, generator: Generator, mean: float, std: float) -> None:
    """Whole groups first. If that leaves some elements over, one more group overwrites the tensor's end."""
    spec = target._spec
    source, extra = streams.GROUPED_NORMALS[dtypes.compute_dtype(spec.dtype)], spec.numel % NORMAL_GROUP

    def fill_run(start: int, count: int) -> None:
        run = wrap(spec.reshaped((count,)), target._storage, target._ptr + start * spec.dtype.itemsize)
        fill("normal_", run, generator, source, _normal, (mean, std))

    with generator._lock:
        fill_run(0, spec.numel - extra)  # as a vector, so that no piece ends inside a group
        if not extra:
            return
        if spec.dtype not in dtypes.HALVES:  # PyTorch draws for those elements too, and never uses the draws
            streams.bits_for(spec.dtype).draw(generator, extra)
        fill_run(spec.numel - NORMAL_GROUP, NORMAL_GROUP)


@primitive(zero_gradient, **RANDOM)
def normal_(input: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with normally distributed numbers. The two parts of a complex one share the variance."""
    if not std >= 0:
        raise RuntimeError(f"normal_(): expected std >= 0, got {std}")
    target, generator = _real_parts("normal_", input), generator_or_default("normal_", generator, input._spec.device)
    spec, std = target._spec, std if target is input else std / math.sqrt(2)
    if spec.device is not CPU:
        source = streams.GROUPED_NORMALS[dtypes.compute_dtype(spec.dtype)]
        fill("normal_", target, generator, source, _normal, (mean, std))
    elif spec.is_contiguous and spec.numel >= NORMAL_GROUP:
        _normal_in_groups(target, generator, mean, std)
    else:
        fill("normal_", target, generator, streams.PAIRED_NORMALS, _normal, (mean, std))
    return input


def _exponential(dtype: DType, bits: Scalar, mean: Scalar) -> Scalar:
    if bits.dtype is dtypes.int64:
        return abs(scalar.log(1 - as_fraction(bits))) * mean
    # All 32 bits, and never zero: in `multinomial`, a wait of zero would win whatever its weight.
    fraction = scalar.at_most((streams.as_integer(bits).to(dtypes.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -scalar.log1p(-fraction) * mean.to(dtypes.float32)


@primitive(zero_gradient, is_flat=True, **RANDOM)
def exponential_(input: Tensor, lambd: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with exponentially distributed numbers, of mean 1 / lambd."""
    if not input._spec.dtype.is_floating_point:
        raise RuntimeError(f"exponential_(): expected a floating-point tensor, got {input.dtype}")
    if not lambd > 0:
        raise RuntimeError(f"exponential_(): expected lambd > 0, got {lambd}")
    generator = generator_or_default("exponential_", generator, input._spec.device)
    return fill("exponential_", input, generator, streams.fine_bits(input._spec), _exponential, (1 / lambd,))


def _cauchy(dtype: DType, bits: Scalar, median: Scalar, sigma: Scalar) -> Scalar:
    fraction = as_fraction(bits)
    slope = scalar.floating_function("tan")(math.pi * (fraction - 0.5))
    return median.to(slope.dtype) + sigma.to(slope.dtype) * slope


@primitive(zero_gradient, is_flat=True, **RANDOM)
def cauchy_(input: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with Cauchy-distributed numbers, half of which lie within `sigma` of the median."""
    if not input._spec.dtype.is_floating_point:
        raise RuntimeError(f"cauchy_(): expected a floating-point tensor, got {input.dtype}")
    if not sigma > 0:
        raise RuntimeError(f"cauchy_(): expected sigma > 0, got {sigma}")
    generator = generator_or_default("cauchy_", generator, input._spec.device)
    return fill("cauchy_", input, generator, streams.fine_bits(input._spec), _cauchy, (median, sigma))


def _geometric(dtype: DType, bits: Scalar, log_of_failure: Scalar) -> Scalar:
    fraction = as_fraction(bits)
    fraction = scalar.where(fraction == 0, dtypes.finfo(fraction.dtype).eps / 4, fraction)
    return scalar.ceil(scalar.log(fraction) / log_of_failure.to(fraction.dtype))


@primitive(zero_gradient, is_flat=True, **RANDOM)
def geometric_(input: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
    """Fill with the numbers of trials up to and including the first success, which has probability `p`."""
    if input._spec.dtype._category not in (Category.INTEGER, Category.FLOATING):
        raise NotImplementedError(f"geometric_() is not implemented for {input.dtype}")
    if not 0 < p < 1:
        raise RuntimeError(f"geometric_(): expected p in (0, 1), got {p}")
    generator = generator_or_default("geometric_", generator, input._spec.device)
    return fill("geometric_", input, generator, streams.fine_bits(input._spec), _geometric, (math.log1p(-p),))


def _log_normal(dtype: DType, standard: Scalar, mean: Scalar, std: Scalar) -> Scalar:
    return scalar.exp(_normal(dtype, standard, mean, std))


@primitive(zero_gradient, is_flat=True, **RANDOM)
def log_normal_(input: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with numbers whose logarithms are normally distributed, with this mean and standard deviation."""
    spec = input._spec
    if not spec.dtype.is_floating_point:
        raise NotImplementedError(f"log_normal_() is not implemented for {spec.dtype}")
    if not std > 0:
        raise RuntimeError(f"log_normal_(): expected std > 0, got {std}")
    generator = generator_or_default("log_normal_", generator, spec.device)
    source = streams.PAIRED_NORMALS if spec.device is CPU else streams.GROUPED_NORMALS[dtypes.compute_dtype(spec.dtype)]
    return fill("log_normal_", input, generator, source, _log_normal, (mean, std))


def _integer(dtype: DType, bits: Scalar, low: Scalar, span: Scalar) -> Scalar:
    return streams.as_remainder(bits, span) + low


def _spacing(value: int, dtype: DType) -> int:
    """The distance between the whole numbers that a floating-point dtype holds, around `value`."""
    return 1 << max(abs(value).bit_length() - MANTISSA_BITS[dtype] - 1, 0)


def _rounded(value: int, dtype: DType) -> int:
    spacing = _spacing(value, dtype)
    steps, rest = divmod(value, spacing)
    return (steps + (2 * rest + steps % 2 > spacing)) * spacing  # ties go to even


def last_exact_integer(dtype: DType) -> int:
    """The end of the unbroken run of whole numbers that the dtype holds."""
    return 2 ** (MANTISSA_BITS[dtype] + 1) if dtype.is_floating_point else dtypes.integer_range(dtype)[1]


def _integer_bounds(dtype: DType, low: int, high: int | None) -> tuple[int, int]:
    """The checked range. Its ends move inwards where rounding to a floating-point dtype would cross them."""
    given = f"[{low}, {high})"
    if not all(_INT64_MIN <= end <= _INT64_MAX for end in (low, high or 0)):
        raise ValueError(f"random_(): the ends of {given} do not fit in int64")
    high = last_exact_integer(dtype) + 1 if high is None else high
    least, greatest = (-_LARGEST[dtype], _LARGEST[dtype]) if dtype.is_floating_point else dtypes.integer_range(dtype)
    if low < least or high - 1 > greatest:
        raise RuntimeError(f"random_(): the range {given} is out of bounds for {dtype}")
    if dtype.is_floating_point:
        if (rounded := _rounded(low + 1, dtype)) < low:
            low = rounded + _spacing(low + 1, dtype)
        if (rounded := _rounded(high - 1, dtype)) >= high:
            high = rounded - _spacing(high - 1, dtype)
    if low >= high:
        raise RuntimeError(f"random_(): the range {given} holds no value of {dtype}")
    return low, high


@planned
def _plan_integers(dtype: DType, low: int | None, high: int | None) -> tuple[streams.Source, tuple[int, int], bool]:
    """The source, the numbers that `_integer` takes, and whether the dtype has gaps in the range that was asked for."""
    if dtype.is_complex:
        raise NotImplementedError(f"random_() is not implemented for {dtype}")
    has_gaps = False
    if low is None:
        source, low, span = streams.bits_for(dtype), 0, last_exact_integer(dtype) + 1
    elif low == _INT64_MIN and high is None and dtype in _HOLD_ANY_INT64:
        source, low, span = BITS_64, 0, 2**64
    else:
        low, high = _integer_bounds(dtype, low, high)
        source, span = BITS_64 if high - low >= _WIDE_SPAN else BITS_32, high - low
        has_gaps = dtype.is_floating_point and max(-low, high - 1) > last_exact_integer(dtype)
    return source, (low, span - 2**64 if span > _INT64_MAX else span), has_gaps


@primitive(
    zero_gradient,
    is_flat=True,
    name="random_.from",
    overloads="default(self, *, generator); to(self, to: int, *, generator); "
    "from(self, from_ as from: int, to: int | None, ...)",
    **RANDOM,
)
def _random_(
    input: Tensor, from_: int | None = None, to: int | None = None, *, generator: Generator | None = None
) -> Tensor:
    low, high = 0 if from_ is None and to is not None else from_, to
    source, numbers, has_gaps = _plan_integers(input._spec.dtype, low, high)
    if has_gaps:
        warn(f"random_(): {input.dtype} does not hold every whole number in [{low}, {high})", stacklevel=4)
    generator = generator_or_default("random_", generator, input._spec.device)
    return fill("random_", input, generator, source, _integer, numbers)


@tensor_method
def random_(self: Tensor, *bounds: int | None, generator: Generator | None = None, **named: int | None) -> Tensor:
    """`random_(to)` or `random_(from, to)`: fill with whole numbers spread evenly over [from, to).

    With no upper end, they go as far as the dtype holds every whole number.
    """
    bounds += tuple(named.pop(name) for name in ("from", "to")[len(bounds) :] if name in named)
    if named or len(bounds) > 2 or bounds[:1] == (None,):
        raise TypeError(f"random_(): expected (), (to) or (from, to), got {(*bounds, *named)}")
    return _random_(self, *(None, None, *bounds)[-2:], generator=generator)


def _bernoulli(dtype: DType, bits: Scalar, p: Scalar) -> Scalar:
    fraction = as_fraction(bits)
    return fraction < p.to(fraction.dtype)


def _fill_bernoulli(op: str, target: Tensor, p: Tensor | Number, generator: Generator | None) -> Tensor:
    generator = generator_or_default(op, generator, target._spec.device)
    if target._spec.dtype._category is Category.COMPLEX:
        raise NotImplementedError(f"{op}() is not implemented for {target.dtype}")
    if not isinstance(p, Tensor):
        if isinstance(p, complex) or not 0 <= p <= 1:
            raise RuntimeError(f"{op}(): expected a probability in [0, 1], got {p}")
        return fill(op, target, generator, streams.fine_bits(target._spec), _bernoulli, (float(p),))
    if not p.dtype.is_floating_point:
        raise NotImplementedError(f"{op}() is not implemented for probabilities of {p.dtype}")
    check_same_device(op, target._spec, p._spec if p.ndim or not p.is_cpu else None)
    expect((p >= 0) & (p <= 1), f"{op}(): expected probabilities in [0, 1]", p)
    p = p.to(target.device, copy=overlap.shares_memory(target, p))
    return fill(op, target, generator, streams.bits_for(p.dtype), _bernoulli, (), p.expand(target.shape))


@primitive(
    {"input": zero_gradient, "p": zero_gradient},
    overloads="float(self, p: float = 0.5, ...); Tensor(self, p: Tensor, ...)",
    **RANDOM,
)
def bernoulli_(input: Tensor, p: Tensor | Number = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fill with ones, with probability `p`, and zeros."""
    return _fill_bernoulli("bernoulli_", input, p, generator)


@primitive(zero_gradient, out=Out.ANY_DTYPE, overloads="default(self, *, generator); p(self, p: float, ...)", **RANDOM)
def bernoulli(input: Tensor, p: float | None = None, *, generator: Generator | None = None) -> Tensor:
    """Ones and zeros. The probability of each one is the element of `input` at its place, or else `p`."""
    result = allocate(input._spec.reshaped(input._spec.shape))
    return _fill_bernoulli("bernoulli", result, input if p is None else p, generator)
