"""Convolution with no copy of its windows: on the CPU's register tile, or depthwise, in map loops on any device."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.aten.define import widened
from numtorch.aten.define.tuned import Runner, address, can_fuse, laid_out
from numtorch.aten.nn import convolution_terms as terms
from numtorch.aten.nn.convolution import _convolution_weight, convolution
from numtorch.aten.nn.convolution_terms import Convolution, Phase, Term
from numtorch.aten.nn.windows import Window
from numtorch.core import DType, Reduction, Spec, Tensor, TensorIterator, allocate, make_spec, planned, shapes, wrap
from numtorch.core.formats import in_format
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Axis, Contraction, Launch

TAPS_PER_PASS = 9
SMALL_WEIGHT = 1 << 18  # elements, which threads divide badly; so parts of the batch get a gradient each, up to this
FEWEST_TRANSPOSED = 12  # channels
MAX_PARTS = 64
PART_WORK = 1 << 22  # multiply-adds


class Padded(NamedTuple):
    """The operand that windows slide over, with zeros around it."""

    whole: Spec
    inside: Spec
    offset: int  # of the inside, in bytes

    def holding(self, tensor: Tensor) -> Tensor:
        """The inside, with the tensor's values."""
        if tensor._spec is self.whole:
            return tensor
        whole = allocate(self.whole).zero_()
        return wrap(self.inside, whole._storage, whole._ptr + self.offset).copy_(tensor)


class Plan(NamedTuple):
    padded: Padded
    launches: list[tuple[Launch, int, int, int]]  # each with its offsets in C, A and B, in bytes
    is_complete: bool  # whether they write every element
    parts: int = 1


def _padded(spec: Spec, phases: Sequence[Phase]) -> Padded:
    margins = terms.margins(phases, spec.shape[2:]) if phases else []
    if not any(map(any, margins)):
        return Padded(spec, spec, 0)
    shape = (*spec.shape[:2], *(size + sum(each) for size, each in zip(spec.shape[2:], margins, strict=True)))
    strides = shapes.dense_strides(shape, shapes.memory_order(spec.shape, [spec.strides]))
    offset = sum(before * stride for (before, _), stride in zip(margins, strides[2:], strict=True))
    return Padded(spec.restrided(shape, strides), spec.restrided(spec.shape, strides), offset * spec.dtype.itemsize)


def is_depthwise(weight: Spec, groups: int) -> bool:
    """Whether a group has too few channels to fill a register tile."""
    return weight.shape[1] == 1 and weight.shape[0] <= 2 * groups


def _specs(like: Spec, axes: Sequence[Axis]) -> list[Spec]:
    """The specs of C, A and B, over these axes."""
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
    """A contraction of short depth, in which each pass of a map loop adds some of its products."""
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


def _launches(
    found: list[Term], b: Spec, in_loops: Callable[[Contraction], Launch] | None, c: DType, is_paired: bool
) -> list[Any]:
    itemsize = b.dtype.itemsize

    def launch(work: Contraction, b_offset: int) -> Launch:
        if in_loops:
            return in_loops(work)
        return b.templates.plan_contraction(b.dtype, work, b.nbytes // itemsize - b_offset, c if is_paired else None)

    return [
        (launch(work, offsets[2]), offsets[0] * c.itemsize, offsets[1] * itemsize, offsets[2] * itemsize)
        for work, offsets in found
    ]


@planned
def _plan_channels(
    result: Spec, given: Spec, weight: Spec, has_bias: bool, window: Window, groups: int, transposed: int
) -> Plan:
    phases = (
        terms.adjoint_phases(window, result.shape[2:]) if transposed else terms.forward_phases(window, given.shape[2:])
    )
    padded = _padded(given, phases)
    found = [terms.of_channels(phase, result, padded.inside, weight, groups, transposed) for phase in phases]
    is_paired = result.dtype is not weight.dtype
    in_loops = (
        functools.partial(_in_passes, result, has_bias) if is_depthwise(weight, groups) and not is_paired else None
    )
    launches = _launches(found, weight, in_loops, result.dtype, is_paired)
    return Plan(padded, launches, terms.covers(phases, result.shape[2:]))


@planned
def _layouts_for_phases(result: Spec, weight: Spec, window: Window, groups: int) -> list[Spec] | None:
    """Channels-last layouts, where a stride's phases would else move an element at a time. That pays two transposes."""
    if (
        is_depthwise(weight, groups)
        or not 1 < window.stride[-1] <= window.kernel[-1]
        or weight.shape[1] < FEWEST_TRANSPOSED
    ):
        return None
    order = (1, *range(result.ndim)[:1:-1], 0)
    return [spec.restrided(spec.shape, shapes.dense_strides(spec.shape, order)) for spec in (result, weight)]


def fill_with_bias(result: Tensor, bias: Tensor | None) -> None:
    """Set what the places that meet no tap are to hold."""
    result.zero_() if bias is None else result.copy_(bias.view(-1, *[1] * (result.ndim - 2)))


def _run(plan: Plan, result: Tensor, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    a = plan.padded.holding(a)
    for launch, c_at, a_at, b_at in plan.launches:
        launch(result._ptr + c_at, a._ptr + a_at, b._ptr + b_at, address(bias))
    return result


def channels(
    spec: Spec, given: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int, transposed: int
) -> Tensor:
    """The output from the input; or if `transposed`, the reverse. Its strides may differ from the spec's.

    For a result of bfloat16, the operands are float32s that stand for pairs of channels.
    """
    if transposed and (layouts := _layouts_for_phases(spec, weight._spec, window, groups)):
        spec, weight = layouts[0], laid_out(weight, layouts[1])
    plan = _plan_channels(spec, given._spec, weight._spec, bias is not None, window, groups, transposed)
    result = allocate(spec)
    if not plan.is_complete:
        fill_with_bias(result, bias)
    return _run(plan, result, given, weight, bias if bias is None else bias.contiguous())


@planned
def _plan_weight(result: Spec, input: Spec, output: Spec, window: Window, groups: int, is_paired: bool) -> Plan:
    phases, samples = terms.forward_phases(window, input.shape[2:]), input.shape[0]
    padded, work = _padded(input, phases), output.numel * math.prod(result.shape[1:])
    in_loops = functools.partial(_by_reductions, result) if is_depthwise(result, groups) else None
    most = 1 if in_loops else min(samples, SMALL_WEIGHT // result.numel, work // PART_WORK, MAX_PARTS)
    parts = max((count for count in range(1, most + 1) if samples % count == 0), default=1)
    found = [terms.of_weight(phase, result, padded.inside, output, groups, parts) for phase in phases]
    is_complete = [tuple(len(sweep.taps) for sweep in phase) for phase in phases] == [window.kernel]
    return Plan(padded, _launches(found, output, in_loops, result.dtype, is_paired), is_complete, parts)


def _by_reductions(like: Spec, work: Contraction) -> Launch:
    """A contraction of few rows. Each is one reduction, into its own contiguous vector of the groups' columns."""
    _, a, b = _specs(like, (work.batches[1], work.columns, *work.depth))
    wide, itemsize = like.accumulator(like.dtype), like.dtype.itemsize
    total = Reduction(
        lambda: scalar.constant(0, wide), lambda a, b: (a * b).to(wide), operator.add, lambda x: x.to(like.dtype)
    )
    launch = TensorIterator("convolution", a, b).plan_reduce(total, tuple(range(2, a.ndim)), False)[1]
    taps = [(c_at * itemsize, a_at * itemsize) for c_at, a_at, _ in _offsets(work.rows)]
    return lambda c, a, b, _: sum(launch(c + c_at, a + a_at, b) for c_at, a_at in taps)


def weight(spec: Spec, output: Tensor, input: Tensor, window: Window, groups: int, is_paired: bool = False) -> Tensor:
    """The weight's gradient, of the spec's shape and dtype. If it is depthwise, its outputs lie side by side.

    If it `is_paired`, the operands' elements are pairs of bfloat16s from two samples.
    """
    if is_depthwise(spec, groups):
        spec = spec.restrided(spec.shape, shapes.dense_strides(spec.shape, (0, *range(spec.ndim)[:0:-1])))
    plan = _plan_weight(spec, input._spec, output._spec, window, groups, is_paired)
    parts = allocate(spec.reshaped((plan.parts, spec.numel)))
    _run(plan, parts if plan.is_complete else parts.zero_(), input, output, None)
    total = parts if plan.parts == 1 else parts.sum(0)
    return wrap(spec, total._storage, total._ptr)


def _serves(work: Convolution) -> bool:
    return work.given.numel > 0 and can_fuse(in_format(work.result, None, dtypes.compute_dtype(work.result.dtype)))


def direct_runner(work: Convolution) -> Runner | None:
    """The runner for `convolution`. Halves are widened and dispatched again, to float32's kernels."""
    spec, _, _, window, groups, transposed = work
    if not _serves(work):
        return None
    if spec.dtype in dtypes.HALVES:
        return lambda *given: laid_out(convolution(*map(widened, given[:3]), *given[3:]), spec)

    def run(input: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
        if spec.strides[1] == 1 and is_depthwise(weight._spec, groups):
            weight = weight.movedim(0, -1).contiguous().movedim(-1, 0)  # so that a loop can run along the channels
        return laid_out(channels(spec, input, weight, bias, window, groups, transposed), spec)

    return run


def direct_weight_runner(work: Convolution) -> Runner | None:
    """The runner for `_convolution_weight`."""
    if not _serves(work):
        return None
    if work.result.dtype in dtypes.HALVES:
        return lambda output, input, *rest: laid_out(
            _convolution_weight(output.float(), input.float(), *rest), work.result
        )
    return lambda *given: laid_out(weight(work.result, *given), work.result)
