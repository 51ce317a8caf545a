"""Depthwise convolution on the CPU, a plane at a time: the tables for `kernels.cpu.stencil`.

A stride deals a plane's elements out into one grid for each remainder, where places are next to each other.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from numtorch.core import shapes
from numtorch.core.device import CPU
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.kernels.space import Launch, PlaneRows, Stencil
from numtorch.ops.fused import address
from numtorch.ops.nn import convolution_terms as terms
from numtorch.ops.nn.convolution_direct import fill_with_bias
from numtorch.ops.nn.convolution_terms import Phase, Sweep
from numtorch.ops.nn.windows import Window, offset_of

MAX_PLANE = 1 << 17  # elements
WIDE_ROW = 32  # channels that lie side by side, from which on a map loop along them is faster


class _Grid(NamedTuple):
    """Along one dimension."""

    extent: int
    taps: list[tuple[int, int]]  # for each: its remainder, and its distance
    sources: dict[int, list[tuple[int, int]]]  # by remainder: each index of the plane, with its index in the grid


def _grid(sweep: Sweep, size: int) -> _Grid:
    meetings = [divmod(sweep.start + tap * sweep.gap, sweep.step) for tap in range(len(sweep.taps))]
    lowest, highest = min(meetings)[0], max(meetings)[0]
    extent = len(sweep.places) + highest - lowest
    sources = {
        rest: [(at, i) for i in range(extent) if 0 <= (at := (i + lowest) * sweep.step + rest) < size]
        for _, rest in meetings
    }
    return _Grid(extent, [(rest, whole - lowest) for whole, rest in meetings], sources)


def _rows(by_dim: list[Any], spec: Spec, pitches: Iterable[int], start: int) -> list[int]:
    """The table, from each dimension's pairs of an index in the plane and one in the grid."""
    corners = [tuple(zip(*corner, strict=True)) for corner in itertools.product(*by_dim[:-1], by_dim[-1][:1])]
    rows = [
        (offset_of(at, spec.strides[2:]), start + offset_of(flat, pitches), len(by_dim[-1])) for at, flat in corners
    ]
    return list(itertools.chain(*rows))


def _plane_rows(spec: Spec, step: int, length: int, table: list[int]) -> PlaneRows:
    return PlaneRows(spec.strides[0], spec.strides[1], step * spec.strides[-1], length, len(table) // 3, table)


def _stencil(phase: Phase, places: Spec, given: Spec, weight: Spec) -> Stencil:
    grids = list(map(_grid, phase, given.shape[2:]))
    pitches, area = shapes.contiguous_strides([grid.extent for grid in grids]), math.prod(grid.extent for grid in grids)
    starts = {rests: n * area for n, rests in enumerate(itertools.product(*(grid.sources for grid in grids)))}
    given_rows, taps = [], []
    for rests, start in starts.items():
        given_rows += _rows(
            [grid.sources[rest] for grid, rest in zip(grids, rests, strict=True)], given, pitches, start
        )
    for tap in itertools.product(
        *(zip(sweep.taps, grid.taps, strict=True) for sweep, grid in zip(phase, grids, strict=True))
    ):
        numbers, meetings = zip(*tap, strict=True)
        rests, distances = zip(*meetings, strict=True)
        taps += [offset_of(numbers, weight.strides[2:]), starts[rests] + offset_of(distances, pitches)]
    place_rows = _rows([list(zip(sweep.places, itertools.count())) for sweep in phase], places, pitches, 0)
    length, last = offset_of([len(sweep.places) - 1 for sweep in phase], pitches) + 1, phase[-1]
    of_places = _plane_rows(places, last.places.step, length, place_rows)
    of_given = _plane_rows(given, last.step, len(starts) * area, given_rows)
    return Stencil(given.shape[0], given.shape[1], of_places, of_given, weight.strides[0], len(taps) // 2, taps)


def serves(images: Spec, weight: Spec, window: Window, groups: int) -> bool:
    is_across = images.strides[1] == 1 and groups >= WIDE_ROW
    area = math.prod(map(max, images.shape[2:], window.reach))
    return images.device is CPU and weight.shape[:2] == (groups, 1) and not is_across and area <= MAX_PLANE


@planned
def _plan(places: Spec, given: Spec, weight: Spec, window: Window, result: str) -> tuple[list[Launch], bool]:
    """The launches, and whether they write all of the result: the "maps", the "images" or the "weight"."""
    phases = (
        terms.over_maps(window, places.shape[2:]) if result == "images" else terms.over_images(window, given.shape[2:])
    )
    works = [_stencil(phase, places, given, weight) for phase in phases]
    launches = [given.templates.plan_stencil(given.dtype, work, result == "weight") for work in works]
    if result == "weight":
        return launches, sum(work.taps for work in works) == math.prod(window.kernel)
    return launches, terms.covers(phases, places.shape[2:])


def channels(
    spec: Spec, given: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int, made: int
) -> Tensor:
    launches, is_complete = _plan(spec, given._spec, weight._spec, window, "images" if made else "maps")
    result, bias = allocate(spec), bias if bias is None else bias.contiguous()
    if not is_complete:
        fill_with_bias(result, bias)
    for launch in launches:
        launch(result._ptr, given._ptr, weight._ptr, address(bias))
    return result


def weight(spec: Spec, maps: Tensor, images: Tensor, window: Window, groups: int) -> Tensor:
    launches, is_complete = _plan(maps._spec, images._spec, spec, window, "weight")
    result = allocate(spec) if is_complete else allocate(spec).zero_()
    for launch in launches:
        launch(result._ptr, images._ptr, maps._ptr)
    return result
