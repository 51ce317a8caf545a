"""The functions that scalar bodies call."""

from __future__ import annotations

import math
from collections.abc import Callable

from numtorch import dtypes
from numtorch.dtypes import Number
from numtorch.kernels.scalar.expression import Scalar, UnsupportedDType, apply, require, unify, where


def floating_function(name: str) -> Callable[..., Scalar]:
    """A function of floating-point values. Unless a printer has its own version, it is the C library's."""

    def function(*operands: Scalar | Number) -> Scalar:
        result = apply(name, *operands)
        if result.dtype._category < dtypes.Category.FLOATING:
            raise UnsupportedDType(name)
        return result

    return function


exp, log, tanh, erf, sigmoid = map(floating_function, ("exp", "log", "tanh", "erf", "sigmoid"))
sin, cos, sqrt, copysign = map(floating_function, ("sin", "cos", "sqrt", "copysign"))
floor, ceil, trunc, rint = map(floating_function, ("floor", "ceil", "trunc", "rint"))
expm1, log1p, hypot, atan2 = map(floating_function, ("expm1", "log1p", "hypot", "atan2"))
asin, acos, atan, exp2 = map(floating_function, ("asin", "acos", "atan", "exp2"))
sinh, cosh, asinh, acosh, atanh = map(floating_function, ("sinh", "cosh", "asinh", "acosh", "atanh"))
normal_cdf, gaussian = map(floating_function, ("normal_cdf", "gaussian"))  # the second is exp(-x * x / 2)


def fma(a: Scalar | Number, b: Scalar | Number, c: Scalar | Number) -> Scalar:
    """a * b + c, rounded once where the processor can."""
    a, b, c = unify(a, b, c)
    return apply("fmuladd", a, b, c) if a.dtype.is_floating_point else a * b + c


def add_stored(a: Scalar, b: Scalar) -> Scalar:
    """The sum in the dtype of both, which may be a half."""
    compute = dtypes.compute_dtype(a.dtype)
    return (a.to(compute) + b.to(compute)).to(a.dtype)


def isnan(x: Scalar) -> Scalar:
    return x != x


def isinf(x: Scalar) -> Scalar:
    if x.dtype.is_complex:
        return isinf(x.real) | isinf(x.imag)
    return abs(x) == math.inf if x.dtype.is_floating_point else x != x


def maximum(a: Scalar, b: Scalar | Number) -> Scalar:
    """The greater value; NaN if either is."""
    return where((a > b) | isnan(a), a, b)


def minimum(a: Scalar, b: Scalar | Number) -> Scalar:
    """The lesser value; NaN if either is."""
    return where((a < b) | isnan(a), a, b)


def at_least(x: Scalar, bound: Scalar | Number) -> Scalar:
    """Raise `x` to a bound. Keeps a NaN in `x`, ignores one in `bound`, and is a single instruction."""
    return where(x < bound, bound, x)


def at_most(x: Scalar, bound: Scalar | Number) -> Scalar:
    return where(x > bound, bound, x)


def _truncating_divmod(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """C's integer division, without its two traps: a zero divisor, and the least integer over -1."""
    negates = (b == -1) if b.dtype.is_signed else (b != b)
    quotient = a / require(b != 0, where((b == 0) | negates, 1, b))
    quotient = where(negates, -a, quotient)
    return quotient, a - quotient * b


def small_divmod(a: Scalar, b: Scalar | int) -> tuple[Scalar, Scalar]:
    """`divmod` of integers in [0, 2**53)."""
    quotient = apply("small_quotient", a, b)
    return quotient, a - quotient * b


def high_product(a: Scalar, b: Scalar | int) -> Scalar:
    """The high half of the product of two int32s, read as unsigned."""
    return apply("high_product", a, b)


def shift_right_logical(x: Scalar, count: int) -> Scalar:
    """`x >> count`, with zeros shifted in whatever the sign."""
    return (x >> count) & (2 ** (8 * x.dtype.itemsize - count) - 1)


def trunc_divide(a: Scalar, b: Scalar) -> Scalar:
    return trunc(a / b) if a.dtype.is_floating_point else _truncating_divmod(a, b)[0]


def fmod(a: Scalar, b: Scalar) -> Scalar:
    """The remainder that has the sign of `a`."""
    return apply("fmod", a, b) if a.dtype.is_floating_point else _truncating_divmod(a, b)[1]


def _signs_differ(rest: Scalar, divisor: Scalar) -> Scalar:
    return (rest != 0) & ((rest < 0) ^ (divisor < 0))


def remainder(a: Scalar, b: Scalar) -> Scalar:
    """The remainder that has the sign of `b`."""
    rest = fmod(a, b)
    return where(_signs_differ(rest, b), rest + b, rest)


def floor_divide(a: Scalar, b: Scalar) -> Scalar:
    rest = fmod(a, b)
    overshoot = _signs_differ(rest, b).to(a.dtype)
    if not a.dtype.is_floating_point:
        return trunc_divide(a, b) - overshoot
    # floor(a / b) would be wrong where the quotient rounds up to a whole number, as in 1 // 0.1.
    whole = rint((a - rest) / b - overshoot)
    return where(b == 0, a / b, where(whole == 0, copysign(whole, a / b), whole))


def power(base: Scalar, exponent: Scalar) -> Scalar:
    if base.dtype._category >= dtypes.Category.FLOATING:
        return apply("pow", base, exponent)
    result, square = where((exponent & 1) != 0, base, 1), base
    # Modulo 2**n, any number to the power 2**n is 0 or 1, so the exponent's own bits are enough.
    for bit in range(1, 8 * base.dtype.itemsize):
        square = square * square
        result = where(((exponent >> bit) & 1) != 0, result * square, result)
    return where((exponent < 0) & (abs(base) != 1), 0, result)
