"""Floating-point operations, counted at the ops that launch them. A multiplication with its addition is two."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

Shape = Sequence[int]


def _product(result: Shape, left: Shape, *_: Shape) -> int:
    return 2 * math.prod(result) * left[-1]


def _convolution(output: Shape, weight: Shape) -> int:
    return 2 * math.prod(output) * math.prod(weight[1:])


def _elementwise(result: Shape, *_: Shape) -> int:
    return math.prod(result)


# From the shapes of the result and of the arguments. A bool, such as `transposed`, stands for itself.
FLOPS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "_matmul", "_linear"), _product),
    "addmm": lambda result, input, mat1, *_: _product(result, mat1),
    "convolution": lambda result, input, weight, *rest: _convolution(input if rest[4] else result, weight),
    "_convolution_weight": lambda result, output, *_: _convolution(output, result),
    "add": _elementwise,
    "mul": _elementwise,
}
