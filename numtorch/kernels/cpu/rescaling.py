"""The slow way of the norm layers' kernels, for a row or channel whose sums left the range: one element at a time, in
float64, and in units that suit the greatest. Its elements are `runs` runs of `length`, which start `stride` apart."""

from __future__ import annotations

import math

from numtorch.kernels.jit.lang import Pointer, outlined, routine

GREATEST_SCALE = 2.0**50  # beyond it, float32 squares that underflowed would matter
HUGE, UNIT = 2.0**200, 2.0**600


@routine
def is_sound(scale: float) -> bool:
    """Whether a reciprocal deviation came from sums that stayed in range."""
    return scale > 0 and scale < GREATEST_SCALE


@routine
def is_finite(total: float) -> bool:
    return total - total == 0


@outlined
def rescaled_moments(
    x: Pointer, runs: int, stride: int, length: int, eps: float, centres: int
) -> tuple[float, float, float]:
    """The mean, or zero unless it `centres`; the mean square distance from that; and 1 / sqrt(the latter + eps)."""
    peak, count = math.sqrt(eps) if eps > 0 else 0.0, runs * length
    for run in range(runs):
        for i in range(run * stride, run * stride + length):
            peak = x[i] if x[i] > peak else -x[i] if -x[i] > peak else peak
    factor = 1 / UNIT if peak > HUGE else UNIT if peak < 1 / HUGE else 1.0
    mean = total = squares = 0.0
    if centres:
        for run in range(runs):
            for i in range(run * stride, run * stride + length):
                total += x[i] * factor - x[0] * factor
        mean = x[0] * factor + total / count
    for run in range(runs):
        for i in range(run * stride, run * stride + length):
            squares += (x[i] * factor - mean) * (x[i] * factor - mean)
    scale = factor / math.sqrt(squares / count + eps * factor * factor) if squares != 0 else 1 / math.sqrt(eps)
    return mean / factor, squares / count / factor / factor, scale


@outlined
def rescaled_product(
    x: Pointer, other: Pointer, runs: int, stride: int, length: int, mean: float, scale: float
) -> float:
    """The sum of (x - mean) * scale * other."""
    total = 0.0
    for run in range(runs):
        for i in range(run * stride, run * stride + length):
            total += (x[i] - mean) * scale * other[i]
    return total
