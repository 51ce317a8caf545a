"""What the CPU printer puts in the place of an op: the functions of `maths`, and those that follow from them.

All are branch-free and within 4 ulp. An op with no expansion calls the C library, a lane at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from numtorch.dtypes import exponent_bias, float64
from numtorch.kernels.scalar import coefficients, maths
from numtorch.kernels.scalar.expression import Scalar, constant, where
from numtorch.kernels.scalar.functions import copysign, floor, fma, isinf, sqrt

_ONE_SIDED = 80  # from here on exp(-x) is negligible, and exp(x) may overflow before its half does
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
    """Of float32s, through float64, which has the digits that y * log(x) needs. The C library serves float64 itself."""
    size = maths.exp2(y.to(float64) * maths.log2(abs(x).to(float64))).to(x.dtype)
    is_whole = floor(y) == y
    signed = where(is_whole & (floor(0.5 * y) != 0.5 * y), copysign(size, x), size)
    is_one = (y == 0) | (x == 1) | ((x == -1) & isinf(y))
    return where(is_one, 1, where((x < 0) & ~isinf(x) & ~is_whole, math.nan, signed))


_FUNCTIONS: tuple[Callable[..., Scalar], ...] = (
    maths.exp, maths.exp2, maths.expm1, maths.log, maths.log2, maths.tanh, maths.sigmoid, maths.erf, maths.normal_cdf,
    maths.gaussian, maths.sin, maths.cos, maths.small_quotient, maths.high_product,
    log1p, tan, sinh, cosh, asinh, acosh, atanh, atan2, atan, asin, acos, hypot, pow,
)  # fmt: skip
EXPANSIONS = {function.__name__: function for function in _FUNCTIONS}
