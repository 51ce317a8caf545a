"""Windows for spectral analysis: the `*_window` functions, and the shapes that `signal.windows` shares with them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

from numtorch import dtypes
from numtorch.aten.define.factory import factory, fresh_spec
from numtorch.aten.factories.ranges import arange
from numtorch.aten.special.bessel import special_i0e
from numtorch.core import Device, DType, Spec, Tensor

# From the samples' numbers, and the number at which a symmetric window ends, to the window.
WindowFunction = Callable[[Tensor, int], Tensor]


_PERIODIC = "default; periodic"


def cosines(weights: Sequence[float]) -> WindowFunction:
    """weights[0] - weights[1] cos(t) + weights[2] cos(2 t) - ..., over one turn."""

    def function(n: Tensor, last: int) -> Tensor:
        terms = ((-1) ** k * weight * (n * (k * math.tau / last)).cos() for k, weight in enumerate(weights))
        return functools.reduce(operator.add, terms)

    return function


def kaiser(beta: float) -> WindowFunction:
    def function(n: Tensor, last: int) -> Tensor:
        argument = (n * (last - n)).sqrt() * (2 * abs(beta) / last)
        return special_i0e(argument) / special_i0e(n.new_full((), beta)) * (argument - abs(beta)).exp()

    return function


def triangle(n: Tensor, last: int) -> Tensor:
    return 1 - (n * (2 / last) - 1).abs()


HANN, BLACKMAN = cosines((0.5, 0.5)), cosines((0.42, 0.5, 0.08))


def sampled(function: WindowFunction, spec: Spec, is_periodic: bool) -> Tensor:
    """A periodic window is a symmetric one that is one sample longer, less its last."""
    n = arange(spec.numel, dtype=dtypes.float64, device=spec.device)
    return (n + 1 if spec.numel <= 1 else function(n, spec.numel - (not is_periodic))).to(spec.dtype)


def _window(
    op: str, function: WindowFunction, length: int, periodic: bool, dtype: DType | None, device: Device | None
) -> Tensor:
    spec = fresh_spec(op, (length,), dtype, device)
    if spec.dtype._category < dtypes.Category.FLOATING:
        raise RuntimeError(f"{op}(): expected a floating-point dtype, got {spec.dtype}")
    return sampled(function, spec, periodic)


def _define_fixed(name: str, function: WindowFunction) -> None:
    def window(window_length: int, periodic: bool = True, *, dtype: DType | None, device: Device | None) -> Tensor:
        return _window(f"{name}_window", function, window_length, periodic, dtype, device)

    window.__doc__ = f"{name.capitalize()}'s window."
    factory(name=f"{name}_window", is_composite=True, overloads=_PERIODIC)(window)


for _name, _function in {"bartlett": triangle, "blackman": BLACKMAN, "hann": HANN}.items():
    _define_fixed(_name, _function)


@factory(is_composite=True, overloads=f"{_PERIODIC}; periodic_alpha; periodic_alpha_beta")
def hamming_window(
    window_length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    *,
    dtype: DType | None,
    device: Device | None,
) -> Tensor:
    """alpha - beta cos(t), over one turn."""
    return _window("hamming_window", cosines((alpha, beta)), window_length, periodic, dtype, device)


@factory(is_composite=True, overloads=f"{_PERIODIC}; beta")
def kaiser_window(
    window_length: int, periodic: bool = True, beta: float = 12.0, *, dtype: DType | None, device: Device | None
) -> Tensor:
    """Kaiser's window. A greater `beta` narrows it."""
    return _window("kaiser_window", kaiser(beta), window_length, periodic, dtype, device)
