"""Complex arithmetic in terms of real and imaginary parts."""

from __future__ import annotations

import math

from numtorch.kernels.scalar.expression import COMPLEX_RULES, Scalar, make_complex, where
from numtorch.kernels.scalar.functions import (
    asinh,
    atan2,
    copysign,
    cos,
    cosh,
    exp,
    expm1,
    floating_function,
    hypot,
    log,
    log1p,
    sin,
    sinh,
    sqrt,
    tanh,
)

_tan = floating_function("tan")


def _divide(a: Scalar, b: Scalar) -> Scalar:
    """Smith's method: scale by the larger part of the divisor, so that nothing overflows on the way."""
    real_leads = abs(b.real) >= abs(b.imag)
    large, small = where(real_leads, b.real, b.imag), where(real_leads, b.imag, b.real)
    first, second = where(real_leads, a.real, a.imag), where(real_leads, a.imag, a.real)
    ratio = where(large == 0, 0, small / large)
    scale = large + small * ratio
    imag = (second - first * ratio) / scale
    return make_complex((first + second * ratio) / scale, where(real_leads, imag, -imag))


def _exp(z: Scalar) -> Scalar:
    length = exp(z.real)
    return make_complex(length * cos(z.imag), where(z.imag == 0, z.imag, length * sin(z.imag)))


def _expm1(z: Scalar) -> Scalar:
    half_sine = sin(0.5 * z.imag)
    return make_complex(expm1(z.real) * cos(z.imag) - 2 * half_sine * half_sine, _exp(z).imag)


def _log1p(z: Scalar) -> Scalar:
    near_zero = 0.5 * log1p(z.real * (2 + z.real) + z.imag * z.imag)
    return make_complex(where(abs(z) < 0.5, near_zero, log(abs(1 + z))), atan2(z.imag, 1 + z.real))


def _log_to_base(z: Scalar, base: int) -> Scalar:
    return make_complex(*(part / math.log(base) for part in log(z).parts))


def _swapped(z: Scalar) -> Scalar:
    return make_complex(z.imag, z.real)


def _sqrt(z: Scalar) -> Scalar:
    large = sqrt(0.5 * abs(z) + 0.5 * abs(z.real))
    small = where(large == 0, 0, abs(z.imag) / (2 * large))
    return make_complex(where(z.real >= 0, large, small), copysign(where(z.real >= 0, small, large), z.imag))


def _tanh(z: Scalar) -> Scalar:
    """Kahan's form, which stays finite for a large real part."""
    slope, hyperbolic, secant = _tan(z.imag), tanh(z.real), 1 / cosh(z.real)
    scale = 1 + (slope * hyperbolic) * (slope * hyperbolic)
    return make_complex(hyperbolic * (1 + slope * slope) / scale, slope * secant * secant / scale)


def _roots(z: Scalar) -> tuple[Scalar, Scalar]:
    """sqrt(1 - z) and sqrt(1 + z). Kahan's inverse functions use them, so the sign of a zero picks a cut's side."""
    return sqrt(make_complex(1 - z.real, -z.imag)), sqrt(make_complex(1 + z.real, z.imag))


def _asin(z: Scalar) -> Scalar:
    below, above = _roots(z)
    return make_complex(atan2(z.real, (below * above).real), asinh((below.conj() * above).imag))


def _acos(z: Scalar) -> Scalar:
    below, above = _roots(z)
    return make_complex(2 * atan2(below.real, above.real), -_asin(z).imag)


def _acosh(z: Scalar) -> Scalar:
    angle = _acos(z)
    return make_complex(abs(angle.imag), copysign(angle.real, z.imag))


def _atanh(z: Scalar) -> Scalar:
    x, y = abs(z.real), z.imag
    distance = hypot(1 - x, y)
    real = 0.25 * log1p(4 * (x / distance) / distance)
    return make_complex(copysign(real, z.real), 0.5 * atan2(y, 0.5 * ((1 - x) * (1 + x) - y * y)))


COMPLEX_RULES.update(
    add=lambda a, b: make_complex(a.real + b.real, a.imag + b.imag),
    sub=lambda a, b: make_complex(a.real - b.real, a.imag - b.imag),
    mul=lambda a, b: make_complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real),
    div=_divide,
    neg=lambda z: make_complex(-z.real, -z.imag),
    abs=lambda z: hypot(z.real, z.imag),
    eq=lambda a, b: (a.real == b.real) & (a.imag == b.imag),
    ne=lambda a, b: (a.real != b.real) | (a.imag != b.imag),
    exp=_exp,
    log=lambda z: make_complex(log(abs(z)), atan2(z.imag, z.real)),
    expm1=_expm1,
    log1p=_log1p,
    log2=lambda z: _log_to_base(z, 2),
    log10=lambda z: _log_to_base(z, 10),
    sqrt=_sqrt,
    pow=lambda a, b: where(b == 0, 1, where((a == 0) & (b.real > 0), 0, exp(b * log(a)))),
    sin=lambda z: make_complex(sin(z.real) * cosh(z.imag), cos(z.real) * sinh(z.imag)),
    cos=lambda z: make_complex(cos(z.real) * cosh(z.imag), -sin(z.real) * sinh(z.imag)),
    tan=lambda z: _swapped(_tanh(_swapped(z))),
    tanh=_tanh,
    sinh=lambda z: _swapped(sin(_swapped(z))),
    cosh=lambda z: cos(_swapped(z)).conj(),
    exp2=lambda z: _exp(make_complex(z.real * math.log(2), z.imag * math.log(2))),
    asin=_asin,
    acos=_acos,
    atan=lambda z: _swapped(_atanh(_swapped(z))),
    asinh=lambda z: _swapped(_asin(_swapped(z))),
    acosh=_acosh,
    atanh=_atanh,
    sigmoid=lambda z: 1 / (1 + exp(-z)),
)
