"""What the CPU printer puts in the place of an op: the functions of `maths`, and those that follow from them.

All are branch-free and within 4 ulp. An op with no expansion calls the C library, a lane at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from numtorch.dtypes import MANTISSA_BITS, exponent_bias, float64
from numtorch.kernels.scalar import coefficients, maths
from numtorch.kernels.scalar.expression import Scalar, apply, constant, rarely, where
from numtorch.kernels.scalar.functions import copysign, floor, fma, isinf, rint, sqrt

_ONE_SIDED = 80  # from here on exp(-x) is negligible, and exp(x) may overflow before its half does
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_HUGE = 2.0**30  # from here on, x**2 + 1 is x**2


def log1p(x: Scalar) -> Scalar:
    """What the sum with 1 lost is put back, to first order."""
    total = 1 + x
    lost = where((total > 0) & (total < math.inf), (x - (total - 1)) / total, 0)
    return where(x == 0, x, maths.log(total) + lost)


def tan(x: Scalar) -> Scalar:
    return maths.sin(x) / maths.cos(x)


def sinh(x: Scalar) -> Scalar:
    is_large = abs(x) > _ONE_SIDED
    t = maths.expm1(where(is_large, 0.5 * abs(x), abs(x)))
    return copysign(where(is_large, (0.5 * t) * t, 0.5 * (t + t / (t + 1))), x)


def cosh(x: Scalar) -> Scalar:
    is_large = abs(x) > _ONE_SIDED
    t = maths.exp(where(is_large, 0.5 * abs(x), abs(x)))
    return where(is_large, (0.5 * t) * t, fma(t, 0.5, 0.5 / t))


def _log_of_sum(x: Scalar, sum_less_one: Scalar) -> Scalar:
    """For the logarithm of x + sqrt(x**2 +- 1), which is that of 2 x where the square would overflow."""
    is_huge = x > _HUGE
    return log1p(where(is_huge, x - 1, sum_less_one)) + where(is_huge, constant(math.log(2), x.dtype), 0)


def asinh(x: Scalar) -> Scalar:
    return copysign(_log_of_sum(abs(x), abs(x) + x * x / (1 + sqrt(fma(x, x, 1)))), x)


def acosh(x: Scalar) -> Scalar:
    t = x - 1
    return where(x < 1, math.nan, _log_of_sum(x, t + sqrt(fma(t, t, 2 * t))))


def atanh(x: Scalar) -> Scalar:
    return copysign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x)


def atan2(y: Scalar, x: Scalar) -> Scalar:
    """The angle in the first octant, reflected into the point's own."""
    is_steep = abs(y) > abs(x)
    short, long = where(is_steep, abs(x), abs(y)), where(is_steep, abs(y), abs(x))
    t = where(short == long, (long != 0).to(x.dtype), short / long)
    angle = fma(maths.polynomial(t * t, coefficients.ATAN) * (t * t), t, t)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    return copysign(where(copysign(1, x) < 0, math.pi - angle, angle), y)


def atan(x: Scalar) -> Scalar:
    return atan2(x, constant(1, x.dtype))


def asin(x: Scalar) -> Scalar:
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: Scalar) -> Scalar:
    return atan2(sqrt((1 - x) * (1 + x)), x)


def hypot(x: Scalar, y: Scalar) -> Scalar:
    """Scaled by a power of two where the squares would leave the range, so that 3 and 4 give exactly 5."""
    bias, size, one = exponent_bias(x.dtype), abs(x) + abs(y), constant(1, x.dtype)
    limit, down, up = (2.0 ** int(bias * share) for share in (0.4, -0.55, 0.79))
    is_large, is_small = size > limit, size < 1 / limit
    scale = where(is_large, down, where(is_small, up, one))
    length = sqrt(fma(x * scale, x * scale, (y * scale) * (y * scale)))
    return where(isinf(x) | isinf(y), math.inf, length * where(is_large, 1 / down, where(is_small, 1 / up, one)))


def pow(x: Scalar, y: Scalar) -> Scalar:
    """Of float32s, through float64, which has the digits that y * log(x) needs."""
    size = maths.exp2(y.to(float64) * maths.log2(abs(x).to(float64))).to(x.dtype)
    is_whole = floor(y) == y
    signed = where(is_whole & (floor(0.5 * y) != 0.5 * y), copysign(size, x), size)
    is_one = (y == 0) | (x == 1) | ((x == -1) & isinf(y))
    return where(is_one, 1, where((x < 0) & ~isinf(x) & ~is_whole, math.nan, signed))


def fmod(x: Scalar, y: Scalar) -> Scalar:
    """Exact. A rounded quotient that is not huge is at most one too great, and a fused product loses nothing."""
    quotient = floor(abs(x) / abs(y))
    rest = apply("fma", -quotient, abs(y), abs(x))
    is_plain = (quotient < 2.0 ** MANTISSA_BITS[x.dtype]) & ~isinf(y)
    return rarely(~is_plain, "fmod", (x, y), copysign(where(rest < 0, rest + abs(y), rest), x))


def log10(x: Scalar) -> Scalar:
    """Of float32s, through float64, so that powers of ten give whole numbers."""
    return (maths.log(x.to(float64)) * (1 / math.log(10))).to(x.dtype)


def lgamma(x: Scalar) -> Scalar:
    """Of float32s, through float64: Stirling's series at 8 or more, and the reflection formula below zero."""
    wide = x.to(float64)
    z = where(wide < 0, 1 - wide, wide)
    u = z * (z + 7)  # the eight factors from z on pair up in it
    far, steps = where(z < 8, z + 8, z), where(z < 8, u * (u + 6) * (u + 10) * (u + 12), 1)
    inverse, series = 1 / far, constant(0, float64)
    for term in reversed(_STIRLING):
        series = fma(series, inverse * inverse, term)
    stirling = fma(far - 0.5, maths.log(far) - 1, fma(series, inverse, 0.5 * math.log(2 * math.pi) - 0.5))
    sine = abs(maths.turned_sine(math.pi * (wide - rint(wide)), 0))
    rest = maths.log(where(wide < 0, math.pi * steps / sine, 1 / steps))
    value = (where(wide < 0, -stirling, stirling) + rest).to(x.dtype)
    return where(isinf(x) | (x == 0), math.inf, where((x == 1) | (x == 2), 0, value))


_FUNCTIONS: tuple[Callable[..., Scalar], ...] = (
    maths.exp, maths.exp2, maths.expm1, maths.log, maths.log2, maths.tanh, maths.sigmoid, maths.erf, maths.normal_cdf,
    maths.gaussian, maths.sin, maths.cos, maths.small_quotient, maths.high_product,
    log1p, tan, sinh, cosh, asinh, acosh, atanh, atan2, atan, asin, acos, hypot, pow, fmod, log10, lgamma,
)  # fmt: skip
EXPANSIONS = {function.__name__: function for function in _FUNCTIONS}


THROUGH_FLOAT64 = ("pow", "log10", "lgamma")  # the C library serves float64 itself
