"""A line search for the strong Wolfe conditions (Nocedal and Wright, 2006, algorithms 3.5 and 3.6)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from numtorch.core import Tensor

_DECREASE, _CURVATURE = 1e-4, 0.9
_NARROWEST = 1e-9  # of a bracket, in the units of the parameters
_MARGIN = 0.1  # the share of a bracket, at each end, that is too near to it


class Point(NamedTuple):
    step: float
    loss: float
    slope: float
    grad: Tensor


def _cubic_minimum(a: Point, b: Point, low: float, high: float) -> float:
    """Within [low, high], of the cubic that has both points' losses and slopes. If it has none, the middle."""
    a, b = sorted((a, b), key=lambda point: point.step)
    try:
        bend = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.step - b.step)
        root = math.sqrt(bend * bend - a.slope * b.slope)
        step = b.step - (b.step - a.step) * ((b.slope + root - bend) / (b.slope - a.slope + 2 * root))
    except (ValueError, ZeroDivisionError):
        step = math.nan
    return (low + high) / 2 if math.isnan(step) else min(max(step, low), high)


def strong_wolfe(probe: Callable[[float], Point], start: Point, step: float, reach: float, budget: int) -> Point:
    """The best of one probe at `step` and at most `budget` more. `reach` is the direction's largest part."""

    def falls_short(point: Point) -> bool:
        return point.loss > start.loss + _DECREASE * point.step * start.slope

    def is_flat(point: Point) -> bool:
        return abs(point.slope) <= -_CURVATURE * start.slope

    previous, point, spent = start, probe(step), 0
    while spent < budget:  # go further, until the last two points bracket a minimum
        if falls_short(point) or (spent > 1 and point.loss >= previous.loss):
            break
        if is_flat(point):
            return point
        if point.slope >= 0:
            break
        step = _cubic_minimum(previous, point, point.step + 0.01 * (point.step - previous.step), 10 * point.step)
        previous, point, spent = point, probe(step), spent + 1
    else:
        previous = start
    best, other = (previous, point) if previous.loss <= point.loss else (point, previous)
    was_near = False
    for _ in range(budget - spent):
        low, high = sorted((best.step, other.step))
        if (high - low) * reach < _NARROWEST:
            break
        step, margin = _cubic_minimum(best, other, low, high), _MARGIN * (high - low)
        is_near = min(high - step, step - low) < margin
        if is_near and (was_near or not low < step < high):  # once is allowed; more would hardly narrow the bracket
            step, is_near = min(max(step, low + margin), high - margin), False
        point, was_near = probe(step), is_near
        if falls_short(point) or point.loss >= best.loss:
            best, other = (best, point) if best.loss <= point.loss else (point, best)
        elif is_flat(point):
            return point
        else:
            best, other = point, best if point.slope * (other.step - best.step) >= 0 else other
    return best
