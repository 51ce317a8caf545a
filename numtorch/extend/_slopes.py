"""Differentiating a traced scalar program.

It goes forwards, one real input at a time. So a `where` selects between slopes, and an infinity on the side that it
does not take never reaches the result.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from numtorch.kernels import scalar
from numtorch.kernels.scalar import Program, Scalar, cos, exp, log, sin, sqrt, where

_sinh, _cosh = map(scalar.floating_function, ("sinh", "cosh"))


def _sign(x: Scalar) -> Scalar:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


# For each instruction, from its result and its operands, the slope along each operand. None stands for zero.
_PARTIALS: dict[str, Callable[..., Sequence[Any]]] = {
    "add": lambda y, a, b: (1, 1),
    "sub": lambda y, a, b: (1, -1),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (1 / b, -y / b),
    "neg": lambda y, x: (-1,),
    "abs": lambda y, x: (_sign(x),),
    **dict.fromkeys(("fma", "fmuladd"), lambda y, a, b, c: (b, a, 1)),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint"), lambda y, x: (None,)),
    "exp": lambda y, x: (y,),
    "expm1": lambda y, x: (y + 1,),
    "log": lambda y, x: (1 / x,),
    "log1p": lambda y, x: (1 / (1 + x),),
    "sqrt": lambda y, x: (0.5 / y,),
    "sin": lambda y, x: (cos(x),),
    "cos": lambda y, x: (-sin(x),),
    "tan": lambda y, x: (1 + y * y,),
    "asin": lambda y, x: (1 / sqrt(1 - x * x),),
    "acos": lambda y, x: (-1 / sqrt(1 - x * x),),
    "atan": lambda y, x: (1 / (1 + x * x),),
    "sinh": lambda y, x: (_cosh(x),),
    "cosh": lambda y, x: (_sinh(x),),
    "tanh": lambda y, x: (1 - y * y,),
    "sigmoid": lambda y, x: (y * (1 - y),),
    "erf": lambda y, x: (exp(-x * x) * (2 / math.sqrt(math.pi)),),
    "erfc": lambda y, x: (exp(-x * x) * (-2 / math.sqrt(math.pi)),),
    "hypot": lambda y, a, b: (where(y == 0, 0, a / y), where(y == 0, 0, b / y)),
    "atan2": lambda y, a, b: (b / (a * a + b * b), -a / (a * a + b * b)),
    "copysign": lambda y, a, b: (where(a == 0, 0, y / a), None),
    "fmod": lambda y, a, b: (1, -scalar.trunc(a / b)),
    "pow": lambda y, a, b: (where(b == 0, 0, b * scalar.power(a, b - 1)), where((a == 0) & (b >= 0), 0, y * log(a))),
}


def _slope(value: Scalar, slopes: list[Any]) -> Scalar | None:
    if not value.dtype.is_floating_point or all(each is None for each in slopes):
        return None
    if value.op == "cast":
        return slopes[0].to(value.dtype)
    if value.op == "select":
        return where(value.operands[0], *(0 if each is None else each for each in slopes[1:]))
    if value.op not in _PARTIALS:
        raise NotImplementedError(f"a pointwise function cannot be differentiated through {value.op}")
    pairs = zip(slopes, _PARTIALS[value.op](value, *value.operands), strict=True)
    terms = [slope * partial for slope, partial in pairs if slope is not None and partial is not None]
    return functools.reduce(operator.add, terms) if terms else None


def _along(program: Program, inputs: Sequence[Scalar], moved: tuple[int, int], weights: Sequence[Scalar]) -> Scalar:
    """How the result's parts, weighted and summed, change with one part of one input."""
    values: list[Scalar] = []
    slopes: list[Any] = []
    for op, dtype, places, detail in program.instructions:
        if op == "input":
            values.append(inputs[detail[0]].parts[detail[1]])
            slopes.append(scalar.constant(1, dtype) if detail == moved else None)
        else:
            values.append(Scalar(op, dtype, tuple(values[place] for place in places), detail))
            slopes.append(_slope(values[-1], [slopes[place] for place in places]))
    pairs = zip(program.outputs[0], weights, strict=False)
    terms = [slopes[place] * weight for place, weight in pairs if slopes[place] is not None]
    return functools.reduce(operator.add, terms) if terms else scalar.constant(0, weights[0].dtype)


def gradient(body: Callable[..., Scalar], number: int, grad: Scalar, *inputs: Scalar) -> Scalar:
    """For input `number`. A complex one gets the slopes along its two parts, as the parts of its gradient."""
    program = scalar.trace(body, [each.dtype for each in inputs])
    parts = [_along(program, inputs, (number, part), grad.parts) for part in range(len(inputs[number].parts))]
    return scalar.make_complex(*parts) if len(parts) == 2 else parts[0]
