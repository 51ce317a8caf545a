"""Windows that slide over each plane alone: depthwise convolution, its gradients, and pooling.

A site is one place of the window, and the results are a grid of sites. A task packs what one box of sites needs in
blocked scratch, where each tap is a fixed distance from a site's corner, and computes a run of sites at a time. In the
adjoint of a strided window a site has several results, one for each phase of the stride, each with its own taps.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numtorch.dtypes import DType, compute_dtype
from numtorch.kernels import scalar
from numtorch.kernels.cpu.blocked import Frame, blocked_scratch, frame_of, pack_blocked, plane_at, unpack_blocked
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.rows import pointers
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import BLOCK, FLOAT, Scratch, pointer
from numtorch.kernels.jit.lang import (
    FOUR,
    Pointer,
    Static,
    Vector,
    add,
    address_of,
    elementwise,
    fma,
    fold,
    lanes,
    lesser,
    load,
    load_first,
    numbers,
    routine,
    splat,
    store,
    unrolled,
    where,
)
from numtorch.kernels.space import Launch, Planes, ceil_div, round_up

RUN = 8  # sites that are computed together
BLOCKED_PIXELS = 768  # of a box, so that it stays near the L1 cache
MAX_BLOCKED_PIXELS = 1 << 14
BLOCK_WORK = 20_000  # operations on vectors
ENOUGH_BLOCKS = 32
_RUN = Static(RUN)
_replaces = elementwise(lambda value, best: (value > best) | scalar.isnan(value))


class Slide(NamedTuple):
    """A window along one dimension."""

    taps: int
    stride: int
    padding: int
    dilation: int


class Line(NamedTuple):
    """The sites along one dimension."""

    sites: int
    box: int
    boxes: int
    start: int  # where the first site's corner is, in the planes that are read
    step: int
    phases: int


class Stencil(NamedTuple):
    results: Frame
    given: Frame
    weight: Frame
    down: Line
    across: Line
    groups: int  # of channels, a vector's worth each
    tap_count: int
    taps: Any  # for each: its offset in the blocked weight, and its distance
    phases: Any  # for each: where its taps start and stop in that table, and its offset in a site


class Box(NamedTuple):
    sample: int
    channel: int
    channels: int
    row: int  # its first site
    column: int
    rows: int
    columns: int


@routine
def _box(work: Stencil, plane: int, number: int, side: int) -> Box:
    (sample, group), (down, across) = divmod(plane, work.groups), divmod(number, work.across.boxes)
    row, column = down * work.down.box, across * work.across.box
    return Box(
        sample, group * side, work.given.planes.channels - group * side, row, column,
        lesser(work.down.box, work.down.sites - row), lesser(work.across.box, work.across.sites - column),
    )  # fmt: skip


@routine
def _pack_given(blocked: Pointer, given: Pointer, work: Stencil, box: Box, fill: float) -> None:
    top, left = work.down.start + box.row * work.down.step, work.across.start + box.column * work.across.step
    pack_blocked(
        blocked, work.given, plane_at(given, work.given, box.sample, box.channel), box.channels, top, left, fill
    )


@routine
def _unpack_results(blocked: Pointer, results: Pointer, work: Stencil, box: Box) -> None:
    planes = plane_at(results, work.results, box.sample, box.channel)
    unpack_blocked(
        blocked, work.results, planes, box.channels, box.row * work.down.phases, box.column * work.across.phases
    )


@routine
def _corners(work: Stencil, row: int, column: int, side: int) -> tuple[int, int]:
    """Of a site, in the scratch of the results and in that of what is read."""
    return (
        (row * work.down.phases * work.results.width + column * work.across.phases) * side,
        (row * work.down.step * work.given.width + column * work.across.step) * side,
    )


@routine
def _same(_: int, value: Vector) -> Vector:
    return value


@routine
def _load_site(site: int, start: Pointer, step: int) -> Vector:
    return load(start + site * step)


@routine
def _store_site(site: int, value: Vector, start: Pointer, step: int) -> None:
    store(start + site * step, value)


_divided = elementwise(lambda value, divisor: value / divisor)
_product_if = elementwise(lambda is_real, a, b: scalar.where(is_real, a * b, 0))


@routine
def _is_before(site: int, count: int, like: Pointer) -> Vector:
    return splat(site, like) < splat(count, like)


def weighted_sums(
    block: int, results: Pointer, given: Pointer, weight: Pointer, bias: Pointer, divisor: float,
    made: Pointer, blocked: Pointer, weights: Pointer, work: Stencil, each: int, tasks: int,
) -> None:  # fmt: skip
    """With a null weight, the plain sums over `divisor`."""
    side, sites, boxes = lanes(blocked), numbers(_RUN), work.down.boxes * work.across.boxes
    step, made_step = work.across.step * side, work.across.phases * side
    for tap in range(0 if address_of(weight) else work.weight.height * work.weight.width):
        store(weights + tap * side, splat(1, blocked))
    for task in range(block * each, lesser((block + 1) * each, tasks)):
        box = _box(work, task // boxes, task % boxes, side)
        if address_of(weight):
            pack_blocked(weights, work.weight, plane_at(weight, work.weight, 0, box.channel), box.channels, 0, 0, 0.0)
        start = load_first(bias + box.channel, box.channels, 0) if address_of(bias) else splat(0, blocked)
        _pack_given(blocked, given, work, box, 0.0)
        for phase in range(0, 3 * work.down.phases * work.across.phases, 3):
            first_tap, last_tap, offset = work.phases[phase], work.phases[phase + 1], work.phases[phase + 2]
            for row in range(box.rows):
                for column in range(0, box.columns, RUN):
                    (to, corner), sums = _corners(work, row, column, side), unrolled(_same, sites, start)
                    for tap in range(first_tap, last_tap, 2):
                        values = unrolled(_load_site, sites, blocked + (corner + work.taps[tap + 1]), step)
                        sums = unrolled(fma, values, load(weights + work.taps[tap]), sums)
                    if divisor != 1:
                        sums = unrolled(_divided, sums, splat(divisor, blocked))
                    unrolled(_store_site, sites, sums, made + (to + offset), made_step)
        _unpack_results(made, results, work, box)


def weight_gradient(
    block: int, parts: Pointer, given: Pointer, slopes: Pointer,
    packed_slopes: Pointer, blocked: Pointer, totals: Pointer, sums: Pointer, work: Stencil, each: int,
) -> None:  # fmt: skip
    """A block is one group of channels, over `each` samples. Their part of the gradient is the weight's next sample."""
    side, sites, (part, group) = lanes(blocked), numbers(_RUN), divmod(block, work.groups)
    size, step = work.tap_count * side, work.across.step * side
    for i in range(0, size, side):
        store(totals + i, splat(0, blocked))
        store(sums + i, splat(0, blocked))
    for sample in range(part * each, lesser((part + 1) * each, work.given.planes.samples)):
        for number in range(work.down.boxes * work.across.boxes):
            box = _box(work, sample * work.groups + group, number, side)
            _pack_given(blocked, given, work, box, 0.0)
            planes = plane_at(slopes, work.results, sample, box.channel)
            pack_blocked(packed_slopes, work.results, planes, box.channels, box.row, box.column, 0.0)
            for row in range(box.rows):
                for column in range(0, box.columns, RUN):
                    at, corner = _corners(work, row, column, side)
                    factors = unrolled(_load_site, sites, packed_slopes + at, side)
                    # Past the end a factor is zero, but an infinity times that would be NaN.
                    are_real = unrolled(_is_before, sites, box.columns - column, blocked)
                    for tap in range(work.tap_count):
                        values = unrolled(_load_site, sites, blocked + (corner + work.taps[2 * tap + 1]), step)
                        products = unrolled(_product_if, are_real, values, factors)
                        store(sums + tap * side, load(sums + tap * side) + fold(add, products))
            for i in range(0, size, side):  # a box is summed apart from the rest, so that a long sum stays accurate
                store(totals + i, load(totals + i) + load(sums + i))
                store(sums + i, splat(0, blocked))
    channels = work.given.planes.channels - group * side
    unpack_blocked(totals, work.weight, plane_at(parts, work.weight, part, group * side), channels, 0, 0)


@routine
def _first_inside(start: int, dilation: int) -> int:
    return start if start >= 0 else start % dilation


@routine
def _start_places(site: int, row_place: int, left: int, step: int, dilation: int, like: Pointer) -> Vector:
    """Each window's first tap that is not padding, from the window's corner."""
    return splat(row_place + _first_inside(left + site * step, dilation) - (left + site * step), like)


@routine
def _store_place(site: int, place: Vector, start: Pointer, corner: int, step: int) -> None:
    store(start + site * lanes(start), place + (corner + site * step))


def maxima(
    block: int, results: Pointer, places: Pointer, given: Pointer, made: Pointer, made_places: Pointer,
    blocked: Pointer, work: Stencil, shifts: Pointer, dilation: tuple, each: int, tasks: int,
) -> None:  # fmt: skip
    """`places`, unless null, gets each maximum's index in its plane. The first of equals wins, and the last NaN."""
    side, sites, boxes, width = (
        lanes(blocked),
        numbers(FOUR),
        work.down.boxes * work.across.boxes,
        work.given.planes.width,
    )
    for task in range(block * each, lesser((block + 1) * each, tasks)):
        box = _box(work, task // boxes, task % boxes, side)
        _pack_given(blocked, given, work, box, -math.inf)
        for row in range(box.rows):
            top = work.down.start + (box.row + row) * work.down.step
            row_place = (_first_inside(top, dilation[0]) - top) * width
            for column in range(0, box.columns, 4):
                to, corner = _corners(work, row, column, side)
                left = work.across.start + (box.column + column) * work.across.step
                best = unrolled(_same, sites, splat(-math.inf, blocked))
                chosen = unrolled(_start_places, sites, row_place, left, work.across.step, dilation[1], blocked)
                for tap in range(work.tap_count):
                    values = unrolled(
                        _load_site, sites, blocked + (corner + work.taps[2 * tap + 1]), work.across.step * side
                    )
                    wins = unrolled(_replaces, values, best)
                    best, chosen = (
                        unrolled(where, wins, values, best),
                        unrolled(where, wins, splat(shifts[tap], blocked), chosen),
                    )
                unrolled(_store_site, sites, best, made + to, side)
                unrolled(_store_place, sites, chosen, made_places + to, top * width + left, work.across.step)
        _unpack_results(made, results, work, box)
        if address_of(places):
            _unpack_results(made_places, places, work, box)


Slides = tuple[Slide, Slide]
Taps = list[list[tuple[int, int]]]  # for each phase: its taps' numbers, and their distances


def _meetings(slide: Slide, is_adjoint: bool) -> tuple[Taps, int, int]:
    """The taps, where the first site's corner is, and how many elements a site reads."""
    shifts = [tap * slide.dilation - slide.padding for tap in range(slide.taps)]
    phases = [list(enumerate(shifts))]
    if is_adjoint:
        phases = [
            [
                (tap, (rest - shift) // slide.stride)
                for tap, shift in enumerate(shifts)
                if (rest - shift) % slide.stride == 0
            ]
            for rest in range(slide.stride)
        ]
    start, last = (extreme(place for _, place in itertools.chain(*phases)) for extreme in (min, max))
    return [[(tap, place - start) for tap, place in phase] for phase in phases], start, last - start + 1


def fits(dtype: DType, planes: Planes, slides: Slides) -> bool:
    """Whether there are channels enough to fill most of a vector, and a run of windows fits in blocked scratch."""
    down, across = (
        (slide.taps - 1) * slide.dilation + slide.stride * count for slide, count in zip(slides, (1, RUN), strict=True)
    )
    return 2 * planes.channels >= target.host().lanes(compute_dtype(dtype)) and down * across <= MAX_BLOCKED_PIXELS


def _stencil(dtype: DType, results: Planes, given: Planes, slides: Slides, is_adjoint: bool) -> Stencil:
    side, taps = target.host().lanes(compute_dtype(dtype)), slides[0].taps * slides[1].taps
    (row_taps, top, high), (column_taps, left, wide) = (_meetings(slide, is_adjoint) for slide in slides)
    row_step, column_step = (1 if is_adjoint else slide.stride for slide in slides)
    rows, columns = ceil_div(results.height, len(row_taps)), ceil_div(results.width, len(column_taps))
    site = slides[0].stride * slides[1].stride
    most = max(4 * BLOCKED_PIXELS // site // min(rows, 2 * high), RUN)
    box_columns = round_up(ceil_div(columns, ceil_div(columns, most)), RUN)
    box_rows = ceil_div(
        rows, ceil_div(rows, max(BLOCKED_PIXELS // (site * box_columns), 2 * (high - 1) // row_step, 1))
    )
    down = Line(rows, box_rows, ceil_div(rows, box_rows), top, row_step, len(row_taps))
    across = Line(columns, box_columns, ceil_div(columns, box_columns), left, column_step, len(column_taps))
    width, is_whole = (box_columns - 1) * column_step + wide, across.boxes == 1
    read = frame_of(
        dtype, given, (box_rows - 1) * row_step + high, width, is_whole and left <= 0 and left + width >= given.width
    )
    made = frame_of(dtype, results, box_rows * down.phases, box_columns * across.phases, is_whole)
    filters = Planes(1, given.channels, 1, taps, given.channels * taps, taps, taps, 1)
    table: list[int] = []
    phases: list[int] = []
    for (y, of_row), (x, of_column) in itertools.product(enumerate(row_taps), enumerate(column_taps)):
        start = len(table)
        for (i, row), (j, column) in itertools.product(of_row, of_column):
            table += [(i * slides[1].taps + j) * side, (row * width + column) * side]
        phases += [start, len(table), (y * made.width + x) * side]
    weight = frame_of(dtype, filters, 1, taps, True)
    return Stencil(made, read, weight, down, across, ceil_div(given.channels, side), taps, table, phases)


def _box_work(work: Stencil) -> int:
    pixels = sum(frame.height * frame.width for frame in (work.results, work.given))
    return work.down.box * work.across.box * work.tap_count + 5 * pixels + 200


def _plan_boxes(kernel: Callable[..., Any], work: Stencil, *arguments: Any) -> Launch:
    tasks = work.given.planes.samples * work.groups * work.down.boxes * work.across.boxes
    each = ceil_div(BLOCK_WORK, _box_work(work))
    return prepare(
        kernel, BLOCK, *arguments, each, tasks, blocks=ceil_div(tasks, each), work=4 * tasks * _box_work(work)
    )


def plan_sums(dtype: DType, results: Planes, given: Planes, slides: Slides, is_adjoint: bool) -> Launch:
    """Like the next two, its launch takes the kernel's arguments up to its scratch memory. Weights are contiguous."""
    work = _stencil(dtype, results, given, slides, is_adjoint)
    blockedes = (blocked_scratch(dtype, frame) for frame in work[:3])
    return _plan_boxes(weighted_sums, work, *[pointer(dtype)] * 4, FLOAT, *blockedes, work)


def plan_maxima(dtype: DType, results: Planes, given: Planes, slides: Slides) -> Launch:
    """The places are of the dtype that `dtype` is computed in, so a plane must be small enough for it to count."""
    work, (down, across) = _stencil(dtype, results, given, slides, False), slides
    shifts = [
        i * down.dilation * given.width + j * across.dilation for i in range(down.taps) for j in range(across.taps)
    ]
    blockedes = (blocked_scratch(dtype, frame) for frame in (work.results, work.results, work.given))
    return _plan_boxes(
        maxima, work, *pointers("xwx", dtype), *blockedes, work, shifts, (down.dilation, across.dilation)
    )


def plan_weight_gradient(dtype: DType, slopes: Planes, given: Planes, slides: Slides) -> tuple[int, Launch]:
    """Also how many parts the gradient comes in. They are of the dtype that `dtype` is computed in."""
    work = _stencil(dtype, slopes, given, slides, False)
    per_sample = work.down.boxes * work.across.boxes * _box_work(work)
    each = max(ceil_div(given.samples, ceil_div(ENOUGH_BLOCKS, work.groups)), ceil_div(BLOCK_WORK, per_sample))
    parts, blockedes = ceil_div(given.samples, each), [blocked_scratch(dtype, frame) for frame in work[:3]]
    sums = Scratch(compute_dtype(dtype), work.tap_count * target.host().lanes(compute_dtype(dtype)))
    return parts, prepare(
        weight_gradient, BLOCK, *pointers("wxx", dtype), *blockedes, sums, work, each,
        blocks=parts * work.groups, work=4 * given.samples * work.groups * per_sample,
    )  # fmt: skip
