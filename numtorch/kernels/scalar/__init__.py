"""Typed scalar expressions: the one place where an op's arithmetic is written."""

from numtorch.kernels.scalar import complex_rules as complex_rules
from numtorch.kernels.scalar.expression import Scalar, UnsupportedDType, constant, make_complex, require, where
from numtorch.kernels.scalar.functions import (
    add_stored,
    at_least,
    at_most,
    atan2,
    ceil,
    copysign,
    cos,
    erf,
    exp,
    expm1,
    floating_function,
    floor,
    floor_divide,
    fma,
    fmod,
    gaussian,
    high_product,
    hypot,
    isinf,
    isnan,
    log,
    log1p,
    maximum,
    minimum,
    normal_cdf,
    power,
    remainder,
    rint,
    shift_right_logical,
    sigmoid,
    sin,
    small_divmod,
    sqrt,
    tanh,
    trunc,
    trunc_divide,
)
from numtorch.kernels.scalar.program import Program, trace

__all__ = [
    "Program", "Scalar", "UnsupportedDType", "constant", "make_complex", "require", "trace", "where",
    "at_least", "at_most", "atan2", "ceil", "copysign", "cos", "erf", "exp", "expm1", "floating_function", "floor",
    "floor_divide", "fma", "fmod", "gaussian", "hypot", "isinf", "isnan", "log", "log1p", "maximum", "minimum",
    "normal_cdf", "power", "remainder", "rint", "shift_right_logical", "sigmoid", "sin", "small_divmod", "sqrt", "tanh",
    "trunc", "trunc_divide", "high_product", "add_stored",
]  # fmt: skip
