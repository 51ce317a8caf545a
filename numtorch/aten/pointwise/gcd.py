"""Greatest common divisors and least common multiples."""

from __future__ import annotations

import math

from numtorch.aten.define import mapped, primitive
from numtorch.aten.pointwise.arithmetic import result_type, where
from numtorch.core import Tag, Tensor
from numtorch.dtypes import Category
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar

_STEPS = 6  # in one pass over the tensors
_BITS_PER_STEP = math.log2((1 + math.sqrt(5)) / 2)  # at worst, which is for Fibonacci numbers


def _euclid(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    for _ in range(_STEPS):
        is_done = b == 0
        a, b = scalar.where(is_done, a, b), scalar.fmod(a, scalar.where(is_done, 1, b))
    return abs(a), b


@primitive(out=True, tags={Tag.pointwise}, in_place="function")
def gcd(input: Tensor, other: Tensor) -> Tensor:
    """The greatest common divisor of integers. That of two zeros is 0."""
    dtype = result_type(input, other)
    if dtype._category is not Category.INTEGER:
        raise NotImplementedError(f"gcd() is not implemented for {dtype}")
    divisor, rest = input.to(dtype), other.to(dtype)
    for _ in range(math.ceil((8 * dtype.itemsize / _BITS_PER_STEP + 2) / _STEPS)):
        divisor, rest = mapped("gcd", _euclid, divisor, rest)
        if rest.is_cpu and not rest.any():  # a GPU does all the passes, and so need not be waited for
            break
    return divisor


@primitive(out=True, tags={Tag.pointwise}, in_place="function")
def lcm(input: Tensor, other: Tensor) -> Tensor:
    """The least common multiple of integers. It is 0 if either is."""
    divisor = gcd(input, other)
    return (input // where(divisor == 0, 1, divisor) * other).abs_()
