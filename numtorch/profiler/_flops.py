"""Floating-point operations, counted at the ops that launch them. A multiplication with its addition is two."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

Shape = Sequence[int]


def _product(result: Shape, left: Shape, *_: Shape) -> int:
    return 2 * math.prod(result) * left[-1]


def _convolution(maps: Shape, weight: Shape) -> int:
    return 2 * math.prod(maps) * math.prod(weight[1:])


def _elementwise(result: Shape, *_: Shape) -> int:
    return math.prod(result)


# From the shapes of the result and of the arguments.
FLOPS: dict[str, Callable[..., int]] = {
    "_mm": _product,
    "_bmm": _product,
    "_mv": _product,
    "_dot": _product,
    "_linear": _product,
    "_convolution": lambda result, input, weight, *_: _convolution(result, weight),
    "_convolution_transposed": lambda result, input, weight, *_: _convolution(input, weight),
    "_convolution_weight": lambda result, maps, *_: _convolution(maps, result),
    "add": _elementwise,
    "mul": _elementwise,
}
