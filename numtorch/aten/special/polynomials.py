"""Orthogonal polynomials, each element with a degree of its own. They have no derivatives, as in PyTorch.

A kernel takes some steps of the three-term recurrence, and is launched until the greatest degree is reached.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from numtorch import dtypes
from numtorch.aten.define import FUNCTIONAL, mapped, primitive
from numtorch.aten.pointwise.arithmetic import result_type
from numtorch.aten.pointwise.flags import is_any_set
from numtorch.core import Tag, Tensor
from numtorch.dtypes import Category, DType, Number
from numtorch.kernels.scalar import Scalar, acos, constant, cos, sin, trunc, where

_STEPS = 8  # per launch


class Family(NamedTuple):
    first: Callable[[Scalar], Scalar]  # the polynomial of degree 1
    step: Callable[[Scalar, Scalar, Scalar, Scalar], Scalar]  # (x, k, P(k), P(k - 1)) -> P(k + 1)
    # (n, acos(x)) -> P(n), which serves high degrees inside (-1, 1)
    by_angle: Callable[[Scalar, Scalar], Scalar] | None = None
    is_shifted: bool = False  # to [0, 1]


def _chebyshev(x: Scalar, k: Scalar, current: Scalar, previous: Scalar) -> Scalar:
    return 2 * x * current - previous


_CHEBYSHEV = {
    "t": Family(lambda x: x, _chebyshev, lambda n, t: cos(n * t)),
    "u": Family(lambda x: 2 * x, _chebyshev, lambda n, t: sin((n + 1) * t) / sin(t)),
    "v": Family(lambda x: 2 * x - 1, _chebyshev, lambda n, t: cos((n + 0.5) * t) / cos(0.5 * t)),
    "w": Family(lambda x: 2 * x + 1, _chebyshev, lambda n, t: sin((n + 0.5) * t) / sin(0.5 * t)),
}
FAMILIES = {
    **{f"chebyshev_polynomial_{kind}": family for kind, family in _CHEBYSHEV.items()},
    **{f"shifted_chebyshev_polynomial_{kind}": family._replace(is_shifted=True) for kind, family in _CHEBYSHEV.items()},
    "hermite_polynomial_h": Family(lambda x: 2 * x, lambda x, k, p, q: 2 * (x * p - k * q)),
    "hermite_polynomial_he": Family(lambda x: x, lambda x, k, p, q: x * p - k * q),
    "laguerre_polynomial_l": Family(lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1)),
    "legendre_polynomial_p": Family(lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1)),
}


def _start(family: Family, dtype: DType, x: Scalar, n: Scalar) -> tuple[Scalar, ...]:
    """The argument, the degree to which the recurrence must go, P(1) or else the result, and P(0)."""
    x, n = x.to(dtype), trunc(n.to(dtype))
    x, one = 2 * x - 1 if family.is_shifted else x, constant(1, dtype)
    value = where(n >= 1, family.first(x), (n == 0).to(dtype))
    if family.by_angle:
        is_direct = (n > _STEPS) & (abs(x) < 1)
        value, n = where(is_direct, family.by_angle(n, acos(x)), value), where(is_direct, 0, n)
    return x, where(n == math.inf, 0, n), value, one


def _advance(family: Family, x: Scalar, n: Scalar, current: Scalar, previous: Scalar, k: Scalar) -> tuple[Scalar, ...]:
    k = k.to(x.dtype)
    for _ in range(_STEPS):
        current, previous, k = where(k < n, family.step(x, k, current, previous), current), current, k + 1
    return current, previous, (k < n) & (current == current)


def _define(name: str, family: Family) -> None:
    def polynomial(x: Tensor | Number, n: Tensor | Number) -> Tensor:
        if not isinstance(x, Tensor) and not isinstance(n, Tensor):
            raise TypeError(f"{name}(): expected at least one Tensor, got {type(x).__name__} and {type(n).__name__}")
        dtype = result_type(x, n)
        if dtype.is_complex:
            raise NotImplementedError(f"{name}() is not implemented for {dtype}")
        dtype = dtype if dtype._category is Category.FLOATING else dtypes.get_default_dtype()
        x, n, current, previous = mapped(name, _start, x, n, settings=(family, dtypes.compute_dtype(dtype)))
        degree, goes_on = 1, not current.is_meta
        while goes_on:
            current, previous, unfinished = mapped(name, _advance, x, n, current, previous, degree, settings=(family,))
            degree, goes_on = degree + _STEPS, is_any_set(unfinished)
        return current.to(dtype)

    polynomial.__doc__ = (
        "The polynomial of degree `n` at `x`. A fraction of `n` is dropped, and a negative one gives 0."
    )
    overloads = "n_scalar(x, n: Number); x_scalar(x: Number, n); default"
    primitive(name=f"special_{name}", out=True, tags={Tag.pointwise}, overloads=overloads, **FUNCTIONAL)(polynomial)


for _name, _family in FAMILIES.items():
    _define(_name, _family)
