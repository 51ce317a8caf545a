"""Seeing one loop's elements from another's, given a view in each of the same buffer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from numtorch.compiler._steps import View


class Dimension(NamedTuple):
    """A dimension of the reading loop, or a part of one, and how it moves through the other loop."""

    size: int
    own: int
    own_step: int
    other: int
    other_step: int  # 0 where it stands still


class Correspondence(NamedTuple):
    dimensions: tuple[Dimension, ...]
    start: tuple[int, ...]  # the other loop's index at the first element
    is_one_to_one: bool

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(each.size for each in self.dimensions)

    def own_view(self, view: View) -> View:
        return view._replace(strides=tuple(view.strides[each.own] * each.own_step for each in self.dimensions))

    def other_view(self, view: View) -> View:
        strides = tuple(each.other_step and view.strides[each.other] * each.other_step for each in self.dimensions)
        offset = sum(index * stride for index, stride in zip(self.start, view.strides, strict=True))
        return view._replace(offset=view.offset + offset, strides=strides)


def correspondence(sizes: Sequence[int], view: View, other_sizes: Sequence[int], other: View) -> Correspondence | None:
    """For each element that `view` touches, where `other` does. None unless strides can say that, for all of them."""
    slowest_first = sorted(range(len(other_sizes)), key=lambda dim: -other.strides[dim])
    reach = other.dtype.itemsize
    for dim in reversed(slowest_first):
        if other.strides[dim] < reach:  # it would touch an element twice
            return None
        reach += (other_sizes[dim] - 1) * other.strides[dim]
    start, left = [0] * len(other_sizes), view.offset - other.offset
    for dim in slowest_first:
        start[dim], left = divmod(left, other.strides[dim])
    if left or view.dtype.itemsize != other.dtype.itemsize:
        return None

    dimensions = []
    for own, (size, stride) in enumerate(zip(sizes, view.strides, strict=True)):
        step = 1
        while size > 1:
            if not stride:
                dimensions.append(Dimension(size, own, 1, 0, 0))
                break
            along = next((dim for dim in slowest_first if other.strides[dim] <= abs(stride * step)), None)
            if along is None or stride * step % other.strides[along]:
                return None
            other_step = stride * step // other.strides[along]
            fits = abs(other_step) * (size - 1) < other_sizes[along]
            part = size if fits else other_sizes[along] // abs(other_step)
            if part < 2 or size % part:
                return None
            dimensions.append(Dimension(part, own, step, along, other_step))
            size, step = size // part, step * part

    is_distinct = all(each.other_step for each in dimensions)
    for dim, size in enumerate(other_sizes):
        moving = sorted((each for each in dimensions if each.other == dim), key=lambda each: abs(each.other_step))
        low = high = start[dim]
        for each in moving:
            is_distinct &= abs(each.other_step) > high - low
            distance = each.other_step * (each.size - 1)
            low, high = low + min(distance, 0), high + max(distance, 0)
        if low < 0 or high >= size:  # it would carry into the next dimension
            return None
    return Correspondence(tuple(dimensions), tuple(start), is_distinct and math.prod(sizes) == math.prod(other_sizes))
