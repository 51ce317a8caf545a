"""Convolution with no copy of its windows: on the CPU's register tile, or depthwise, in map loops on any device."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numtorch.aten.cpu import convolution_terms as terms
from numtorch.aten.cpu.convolution_terms import Phase, Term
from numtorch.aten.define.tuned import address, laid_out
from numtorch.aten.nn.windows import Window
from numtorch.core import shapes
from numtorch.core.iterator import Reduction, TensorIterator
from numtorch.core.spec import Spec, make_spec, planned
from numtorch.core.tensor import Tensor, allocate, wrap
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Axis, Contraction, Launch

TAPS_PER_PASS = 9
SMALL_WEIGHT = 1 << 18  # elements, which threads divide badly; so parts of the batch get a gradient each, up to this
FEWEST_TRANSPOSED = 12  # channels
MAX_PARTS = 64
PART_WORK = 1 << 22  # multiply-adds


class Canvas(NamedTuple):
    """The operand that windows slide over, with zeros around it."""

    whole: Spec
    inside: Spec
    offset: int  # of the inside, in bytes

    def holding(self, tensor: Tensor) -> Tensor:
        """The inside."""
        if tensor._spec is self.whole:
            return tensor
        whole = allocate(self.whole).zero_()
        return wrap(self.inside, whole._storage, whole._ptr + self.offset).copy_(tensor)


class Plan(NamedTuple):
    canvas: Canvas
    launches: list[tuple[Launch, int, int, int]]  # each with its offsets in C, A and B, in bytes
    is_complete: bool  # whether they write every element
    parts: int = 1


def _canvas(spec: Spec, phases: Sequence[Phase]) -> Canvas:
    margins = terms.margins(phases, spec.shape[2:]) if phases else []
    if not any(map(any, margins)):
        return Canvas(spec, spec, 0)
    shape = (*spec.shape[:2], *(size + sum(each) for size, each in zip(spec.shape[2:], margins, strict=True)))
    strides = shapes.dense_strides(shape, shapes.memory_order(spec.shape, [spec.strides]))
    offset = sum(before * stride for (before, _), stride in zip(margins, strides[2:], strict=True))
    return Canvas(spec.restrided(shape, strides), spec.restrided(spec.shape, strides), offset * spec.dtype.itemsize)


def is_depthwise(weight: Spec, groups: int) -> bool:
    """Whether a group has too few channels to fill a register tile."""
    return weight.shape[1] == 1 and weight.shape[0] <= 2 * groups


def _specs(like: Spec, axes: Sequence[Axis]) -> list[Spec]:
    """C, A and B, over these axes."""
    sizes, *strides = zip(*axes, strict=True)
    return [make_spec(sizes, each, like.dtype, like.device) for each in strides]


def _offsets(axes: Sequence[Axis]) -> list[tuple[int, ...]]:
    steps = [[(i * axis.c, i * axis.a, i * axis.b) for i in range(axis.size)] for axis in axes]
    return [tuple(map(sum, zip(*each, strict=True))) for each in itertools.product(*steps)]


def _sum_of_products(total: Scalar, *factors: Scalar) -> Scalar:
    for a, b in zip(factors[::2], factors[1::2], strict=True):
        total = scalar.fma(a, b, total)
    return total


def _in_passes(like: Spec, has_bias: bool, work: Contraction) -> Launch:
    """For a short depth: each pass of a map loop adds some of its products."""
    (group,), itemsize = work.batches, like.dtype.itemsize
    c, a, b = _specs(like, (group, work.columns, *work.rows))
    bias = c.restrided(c.shape, (work.columns.size, 1, *[0] * len(work.rows)))
    taps, passes = _offsets(work.depth), []
    for first in range(0, len(taps), TAPS_PER_PASS):
        some = taps[first : first + TAPS_PER_PASS]
        start = c if first else bias if has_bias else float
        launch = TensorIterator("convolution", start, *[a, b] * len(some)).plan_map(
            lambda total, *factors: _sum_of_products(total.to(like.dtype), *factors), c
        )
        passes.append((launch, [(a_at * itemsize, b_at * itemsize) for _, a_at, b_at in some]))

    def run(c: int, a: int, b: int, start: Any) -> int:
        for launch, offsets in passes:
            launch(c, start, *[each for a_at, b_at in offsets for each in (a + a_at, b + b_at)])
            start = c
        return 0

    return run


def _launches(found: list[Term], b: Spec, in_loops: Callable[[Contraction], Launch] | None) -> list[Any]:
    itemsize = b.dtype.itemsize

    def launch(work: Contraction, b_offset: int) -> Launch:
        if in_loops:
            return in_loops(work)
        return b.templates.plan_contraction(b.dtype, work, b.nbytes // itemsize - b_offset)

    return [(launch(work, offsets[2]), *(each * itemsize for each in offsets)) for work, offsets in found]


@planned
def _plan_channels(
    result: Spec, given: Spec, weight: Spec, has_bias: bool, window: Window, groups: int, made: int
) -> Plan:
    phases = terms.over_maps(window, result.shape[2:]) if made else terms.over_images(window, given.shape[2:])
    canvas = _canvas(given, phases)
    found = [terms.of_channels(phase, result, canvas.inside, weight, groups, made) for phase in phases]
    launches = _launches(
        found, weight, functools.partial(_in_passes, result, has_bias) if is_depthwise(weight, groups) else None
    )
    return Plan(canvas, launches, terms.covers(phases, result.shape[2:]))


@planned
def _layouts_for_phases(result: Spec, weight: Spec, window: Window, groups: int) -> list[Spec] | None:
    """Each phase of a stride would pick its taps and write its pixels an element at a time. With channels last it moves
    whole vectors, which is worth two transpositions."""
    if (
        is_depthwise(weight, groups)
        or not 1 < window.stride[-1] <= window.kernel[-1]
        or weight.shape[1] < FEWEST_TRANSPOSED
    ):
        return None
    order = (1, *range(result.ndim)[:1:-1], 0)
    return [spec.restrided(spec.shape, shapes.dense_strides(spec.shape, order)) for spec in (result, weight)]


def fill_with_bias(result: Tensor, bias: Tensor | None) -> None:
    """For the places that meet no tap."""
    result.zero_() if bias is None else result.copy_(bias.view(-1, *[1] * (result.ndim - 2)))


def _run(plan: Plan, result: Tensor, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    a = plan.canvas.holding(a)
    for launch, c_at, a_at, b_at in plan.launches:
        launch(result._ptr + c_at, a._ptr + a_at, b._ptr + b_at, address(bias))
    return result


def channels(
    spec: Spec, given: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int, made: int
) -> Tensor:
    """Maps from images, if the result's channels are the weight's dimension 0; or if its dimension 1, the reverse.

    It has the spec's shape and dtype, and perhaps other strides.
    """
    if made and (layouts := _layouts_for_phases(spec, weight._spec, window, groups)):
        spec, weight = layouts[0], laid_out(weight, layouts[1])
    plan = _plan_channels(spec, given._spec, weight._spec, bias is not None, window, groups, made)
    result = allocate(spec)
    if not plan.is_complete:
        fill_with_bias(result, bias)
    return _run(plan, result, given, weight, bias if bias is None else bias.contiguous())


@planned
def _plan_weight(result: Spec, images: Spec, maps: Spec, window: Window, groups: int) -> Plan:
    phases, samples = terms.over_images(window, images.shape[2:]), images.shape[0]
    canvas, work = _canvas(images, phases), maps.numel * math.prod(result.shape[1:])
    in_loops = functools.partial(_by_reductions, result) if is_depthwise(result, groups) else None
    most = 1 if in_loops else min(samples, SMALL_WEIGHT // result.numel, work // PART_WORK, MAX_PARTS)
    parts = max((count for count in range(1, most + 1) if samples % count == 0), default=1)
    found = [terms.of_weight(phase, result, canvas.inside, maps, groups, parts) for phase in phases]
    is_complete = [tuple(len(sweep.taps) for sweep in phase) for phase in phases] == [window.kernel]
    return Plan(canvas, _launches(found, maps, in_loops), is_complete, parts)


def _by_reductions(like: Spec, work: Contraction) -> Launch:
    """For few rows: each is one reduction, into its own contiguous vector of the groups' columns."""
    _, a, b = _specs(like, (work.batches[1], work.columns, *work.depth))
    wide, itemsize = like.accumulator(like.dtype), like.dtype.itemsize
    total = Reduction(
        lambda: scalar.constant(0, wide), lambda a, b: (a * b).to(wide), operator.add, lambda x: x.to(like.dtype)
    )
    launch = TensorIterator("convolution", a, b).plan_reduce(total, tuple(range(2, a.ndim)), False)[1]
    taps = [(c_at * itemsize, a_at * itemsize) for c_at, a_at, _ in _offsets(work.rows)]
    return lambda c, a, b, _: sum(launch(c + c_at, a + a_at, b) for c_at, a_at in taps)


def weight(spec: Spec, maps: Tensor, images: Tensor, window: Window, groups: int) -> Tensor:
    """Of the spec's shape and dtype. If it is depthwise, its outputs lie side by side, whatever the spec says."""
    if is_depthwise(spec, groups):
        spec = spec.restrided(spec.shape, shapes.dense_strides(spec.shape, (0, *range(spec.ndim)[:0:-1])))
    plan = _plan_weight(spec, images._spec, maps._spec, window, groups)
    parts = allocate(spec.reshaped((plan.parts, spec.numel)))
    _run(plan, parts if plan.is_complete else parts.zero_(), images, maps, None)
    total = parts if plan.parts == 1 else parts.sum(0)
    return wrap(spec, total._storage, total._ptr)
