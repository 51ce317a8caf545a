"""Elementary functions as branch-free scalar expressions, so that they vectorise.

Each reduces its argument to a short interval and evaluates a polynomial from `coefficients`. All are within 4 ulp in
float32 and float64, and right at NaN, infinities, signed zeros and subnormals.
"""

from __future__ import annotations

import math

from numtorch import dtypes
from numtorch.dtypes import MANTISSA_BITS, DType, exponent_bias, float32
from numtorch.kernels.scalar import coefficients
from numtorch.kernels.scalar.expression import Scalar, apply, constant, rarely, where
from numtorch.kernels.scalar.functions import at_least, at_most, copysign, fma

Table = dict[str, tuple[float, ...]]


def _integer_like(dtype: DType) -> DType:
    return dtypes.int32 if dtype is float32 else dtypes.int64


def polynomial(x: Scalar, table: Table) -> Scalar:
    *lower, leading = table[x.dtype._name]
    result = constant(leading, x.dtype)
    for coefficient in reversed(lower):
        result = fma(result, x, coefficient)
    return result


def _round_product(x: Scalar, factor: float, offset: int = 0) -> tuple[Scalar, Scalar]:
    """n = round(x * factor) as a float, and an integer whose low bits are n + offset.

    Adding a large constant pushes the fraction out of the mantissa, and leaves n in its low bits.
    """
    shifter = 1.5 * 2.0 ** MANTISSA_BITS[x.dtype] + offset
    shifted = fma(x, factor, shifter)
    return shifted - shifter, shifted.view(_integer_like(x.dtype))


def _power_of_two(biased_exponent: Scalar, dtype: DType) -> Scalar:
    return (biased_exponent << MANTISSA_BITS[dtype]).view(dtype)


def _split_exp(x: Scalar, offset: int) -> tuple[Scalar, Scalar, Scalar]:
    """With x = n ln 2 + r: the bits of n + offset, r, and (exp(r) - 1) / r."""
    n, bits = _round_product(x, 1 / math.log(2), offset)
    high, low = coefficients.LN2[x.dtype._name]
    r = fma(n, -low, fma(n, -high, x))
    return bits, r, fma(polynomial(r, coefficients.EXP), r, 1)


def _scaled(value: Scalar, twice_biased: Scalar) -> Scalar:
    """2**n is applied in two halves, each in range, so the result overflows and underflows by itself."""
    half = (twice_biased & 0xFFFF) >> 1
    return value * _power_of_two(half, value.dtype) * _power_of_two(twice_biased - half, value.dtype)


def exp(x: Scalar) -> Scalar:
    bias = exponent_bias(x.dtype)
    limit = (bias + MANTISSA_BITS[x.dtype] + 3) * math.log(2)
    bits, r, slope = _split_exp(at_most(at_least(x, -limit), limit), 2 * bias)
    return _scaled(fma(slope, r, 1), bits)


def exp2(x: Scalar) -> Scalar:
    bias = exponent_bias(x.dtype)
    limit = bias + MANTISSA_BITS[x.dtype] + 3
    x = at_most(at_least(x, -limit), limit)
    n, bits = _round_product(x, 1, 2 * bias)
    r = (x - n) * math.log(2)
    return _scaled(fma(fma(polynomial(r, coefficients.EXP), r, 1), r, 1), bits)


def expm1(x: Scalar) -> Scalar:
    """Half of it is computed, because 2**n itself may overflow."""
    bias = exponent_bias(x.dtype)
    bits, r, slope = _split_exp(at_most(at_least(x, -40), (bias + 1.25) * math.log(2)), bias - 1)
    scale = _power_of_two(bits, x.dtype)
    return where(abs(x) < 2.0**-60, x, 2 * fma(scale * r, slope, scale - 0.5))


def exp_of_nonpositive(x: Scalar) -> Scalar:
    """A cheaper `exp` for softmax and its kin. Results below the normal range become zero."""
    bias = exponent_bias(x.dtype)
    bits, r, slope = _split_exp(at_least(x, -bias * math.log(2)), bias)
    return fma(slope, r, 1) * _power_of_two(bits, x.dtype)


def gradual_exp_of_nonpositive(x: Scalar) -> Scalar:
    """With subnormal results, for one more product. Far below them the scale is zero, so nothing slow underflows."""
    lift = MANTISSA_BITS[x.dtype] + 3
    bias = exponent_bias(x.dtype) + lift
    bits, r, slope = _split_exp(at_least(x, -bias * math.log(2)), bias)
    return (fma(slope, r, 1) * 2.0**-lift) * _power_of_two(bits, x.dtype)


def _split_log(x: Scalar) -> tuple[Scalar, Scalar]:
    """n and the rest, with log(x) = n ln 2 + rest."""
    dtype, integer, mantissa_bits = x.dtype, _integer_like(x.dtype), MANTISSA_BITS[x.dtype]
    subnormal = x < dtypes.finfo(dtype).tiny
    bits = where(subnormal, x * 2.0**mantissa_bits, x).view(integer)
    # x = 2**n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    exponent = (bits - constant(math.sqrt(0.5), dtype).view(integer)) >> mantissa_bits
    f = (bits - (exponent << mantissa_bits)).view(dtype) - 1
    n = exponent.to(dtypes.int32).to(dtype) - where(subnormal, constant(mantissa_bits, dtype), 0)
    s = f / (2 + f)
    return n, fma(s, fma(s * s, polynomial(s * s, coefficients.LOG), -f), f)


def _logarithm(x: Scalar, result: Scalar) -> Scalar:
    special = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


def log(x: Scalar) -> Scalar:
    (n, rest), (high, low) = _split_log(x), coefficients.LN2[x.dtype._name]
    return _logarithm(x, fma(n, high, fma(n, low, rest)))


def log2(x: Scalar) -> Scalar:
    n, rest = _split_log(x)
    return _logarithm(x, fma(rest, 1 / math.log(2), n))


def tanh(x: Scalar) -> Scalar:
    """t / (t + 2) with t = exp(2|x|) - 1, which has no cancellation near zero."""
    bits, r, slope = _split_exp(2 * at_most(abs(x), 20), exponent_bias(x.dtype))
    scale = _power_of_two(bits, x.dtype)
    t = fma(scale * r, slope, scale - 1)
    return copysign(t / (t + 2), x)


def sigmoid(x: Scalar) -> Scalar:
    decay = exp(-abs(x))
    return where(x < 0, decay, 1) / (1 + decay)


def erf(x: Scalar) -> Scalar:
    near_zero = fma(polynomial(x * x, coefficients.ERF_NEAR_ZERO), x, x)
    beyond_one = at_most(abs(x), 4 if x.dtype is float32 else 6) - 1
    tail = 1 - exp_of_nonpositive(polynomial(beyond_one, coefficients.LOG_ERFC))
    return where(abs(x) < 1, near_zero, copysign(tail, x))


def normal_cdf(x: Scalar) -> Scalar:
    """The standard normal distribution function, with an absolute error of a few units of 1's last place."""
    if x.dtype is not float32:
        return fma(erf(x * math.sqrt(0.5)), 0.5, 0.5)
    # One polynomial gives log2 of the tail. It keeps falling past the fitted range, so the tail ends at zero.
    tail = _exp2_of_nonpositive(polynomial(abs(x), coefficients.LOG2_NORMAL_TAIL))
    return where(x > 0, 1 - tail, tail)


def gaussian(x: Scalar) -> Scalar:
    if x.dtype is not float32:
        return exp_of_nonpositive(x * x * -0.5)
    return _exp2_of_nonpositive(x * x * (-0.5 / math.log(2)))


def _exp2_of_nonpositive(x: Scalar) -> Scalar:
    x = at_least(x, -exponent_bias(float32))
    n, bits = _round_product(x, 1, exponent_bias(float32))
    return fma(polynomial(x - n, coefficients.EXP2), x - n, 1) * _power_of_two(bits, float32)


def turned_sine(x: Scalar, quarter_turns: Scalar | int) -> Scalar:
    """sin(x + quarter_turns * pi / 2), for an `x` that is not huge."""
    n, quadrant = _round_product(x, 2 / math.pi)
    r, quadrant = x, quadrant + quarter_turns
    for piece in coefficients.HALF_PI[x.dtype._name]:
        r = apply("fma", n, -piece, r)  # must be fused: the product is exact only inside an FMA
    square = r * r
    sine = fma(polynomial(square, coefficients.SIN) * square, r, r)
    cosine = fma(polynomial(square, coefficients.COS), square, 1)
    value = where((quadrant & 1) == 0, sine, cosine)
    return where((quadrant & 2) == 0, value, -value)


def _sine_of_quadrant(x: Scalar, name: str, quarter_turns: int) -> Scalar:
    # Three pieces of pi are too few for huge arguments.
    return rarely(abs(x) > (4e4 if x.dtype is float32 else 1e9), name, (x,), turned_sine(x, quarter_turns))


def sin(x: Scalar) -> Scalar:
    return where(x == 0, x, _sine_of_quadrant(x, "sin", 0))


def cos(x: Scalar) -> Scalar:
    return _sine_of_quadrant(x, "cos", 1)


def small_quotient(a: Scalar, b: Scalar) -> Scalar:
    """Through float64, which is exact below 2**53. No vector unit divides integers."""
    return (a.to(dtypes.float64) / b.to(dtypes.float64)).to(a.dtype)


def high_product(a: Scalar, b: Scalar) -> Scalar:
    return (((a.to(dtypes.int64) & 0xFFFFFFFF) * (b.to(dtypes.int64) & 0xFFFFFFFF)) >> 32).to(dtypes.int32)


def widen_bfloat16(x: Scalar) -> Scalar:
    return (x.view(dtypes.int16).to(dtypes.int32) << 16).view(float32)


def round_to_bfloat16(x: Scalar) -> Scalar:
    """Round to nearest, ties to even."""
    bits = x.view(dtypes.int32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return where(x != x, 0x7FC0, rounded).to(dtypes.int16).view(dtypes.bfloat16)
