"""A convolution and its two gradients as contractions: which strides run together, and what must be padded.

The input is [N, C, *sizes], the output [N, O, *counts], and the weight [O, C / groups, *kernel]. In each case A is the
operand that windows slide over, with zeros around it. Taps that never meet it are left out.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from numtorch.aten.nn.windows import Window
from numtorch.core import Shape, Spec
from numtorch.kernels.space import Axis, Contraction, ceil_div


class Convolution(NamedTuple):
    """What a call's kernels choose by. For a weight's gradient, `result` is the weight, and `given` the input."""

    result: Spec
    given: Spec
    weight: Spec
    window: Window
    groups: int
    transposed: bool = False


class Places(NamedTuple):
    """A range whose length may be a traced size."""

    first: int
    size: int
    step: int


class Sweep(NamedTuple):
    """A window's path along one dimension: place i and tap j meet A at `start + i * step + j * gap`."""

    places: Places
    taps: range
    start: int
    step: int
    gap: int

    def margins(self, size: int) -> tuple[int, int]:
        reach, last = (len(self.taps) - 1) * self.gap, self.start + (self.places.size - 1) * self.step
        return max(-self.start - min(reach, 0), 0), max(last + max(reach, 0) - size + 1, 0)


class Term(NamedTuple):
    work: Contraction
    offsets: tuple[int, int, int]  # of C, A and B, in elements


Phase = Sequence[Sweep]


def _trimmed(sweep: Sweep, size: int) -> Sweep:
    def meets(tap: int) -> bool:
        first = sweep.start + tap * sweep.gap
        skipped = max(-(first // sweep.step), 0)
        return skipped < sweep.places.size and first + skipped * sweep.step < size

    useful = [tap for tap in range(len(sweep.taps)) if meets(tap)] or [0, -1]
    return sweep._replace(taps=sweep.taps[useful[0] : useful[-1] + 1], start=sweep.start + useful[0] * sweep.gap)


def forward_phases(window: Window, sizes: Shape) -> list[Phase]:
    """The phases of the forward pass: one, or none if the windows cover only padding."""
    sweeps = [
        _trimmed(Sweep(Places(0, count, 1), range(taps), -margin, stride, gap), size)
        for taps, stride, margin, gap, count, size in zip(*window, sizes, strict=True)
    ]
    return [sweeps] if all(sweep.taps for sweep in sweeps) else []


def adjoint_phases(window: Window, sizes: Shape) -> list[Phase]:
    """The input's pixels fall into phases by their remainders after the stride. All in a phase meet the same taps."""
    by_dim = []
    for taps, stride, margin, gap, count, size in zip(*window, sizes, strict=True):
        period, sweeps = stride // math.gcd(stride, gap), []
        for tap in range(min(taps, period)):
            start, first = divmod(tap * gap - margin, stride)
            places = Places(first, max(ceil_div(size - first, stride), 0), stride)
            sweep = Sweep(places, range(tap, taps, period), -start, 1, -(period * gap // stride))
            sweeps.append(_trimmed(sweep, count))
        by_dim.append([sweep for sweep in sweeps if sweep.taps])
    return list(itertools.product(*by_dim))


def covers(phases: Sequence[Phase], sizes: Shape) -> bool:
    """Whether every place meets some tap."""
    return sum(math.prod(sweep.places.size for sweep in phase) for phase in phases) == math.prod(sizes)


def margins(phases: Sequence[Phase], sizes: Shape) -> list[tuple[int, int]]:
    """The zeros that A needs before and after it."""
    needs = [[phase[dim].margins(size) for phase in phases] for dim, size in enumerate(sizes)]
    return [(max(before for before, _ in each), max(after for _, after in each)) for each in needs]


def _spatial(phase: Phase, padded: Spec, of_places: Spec, weight: Spec) -> tuple[list[Axis], list[Axis], Shape]:
    """The places and the taps, as if C had the places and B the taps; and the three offsets."""
    dims = list(zip(phase, of_places.strides[2:], padded.strides[2:], weight.strides[2:], strict=True))
    places = [Axis(sweep.places.size, sweep.places.step * c, sweep.step * a, 0) for sweep, c, a, _ in dims]
    taps = [Axis(len(sweep.taps), 0, sweep.gap * a, sweep.taps.step * b) for sweep, _, a, b in dims]
    offsets = [(sweep.places.first * c, sweep.start * a, sweep.taps[0] * b) for sweep, c, a, b in dims]
    return places, taps, tuple(map(sum, zip(*offsets, strict=True)))


def of_channels(phase: Phase, result: Spec, padded: Spec, weight: Spec, groups: int, transposed: int) -> Term:
    """The output from the input; or if `transposed`, the reverse. That is the weight's dimension of results."""
    places, taps, (c, a, b) = _spatial(phase, padded, result, weight)
    outputs, inputs = result.shape[1] // groups, padded.shape[1] // groups
    group = Axis(groups, outputs * result.strides[1], inputs * padded.strides[1], _group_stride(weight, groups))
    samples = Axis(result.shape[0], result.strides[0], padded.strides[0], 0)
    summed = Axis(inputs, 0, padded.strides[1], weight.strides[1 - transposed])
    columns = Axis(outputs, result.strides[1], 0, weight.strides[transposed])
    return Term(Contraction((group,), (samples, *places), columns, (summed, *taps)), (c, a, b))


def of_weight(phase: Phase, result: Spec, padded: Spec, output: Spec, groups: int, parts: int) -> Term:
    """The samples are summed in so many parts, whose results follow each other."""
    places, taps, (b, a, c) = _spatial(phase, padded, output, result)
    places, taps = ([axis._replace(c=axis.b, b=axis.c) for axis in each] for each in (places, taps))
    outputs, inputs, count = output.shape[1] // groups, padded.shape[1] // groups, output.shape[0] // parts
    group = Axis(groups, _group_stride(result, groups), inputs * padded.strides[1], outputs * output.strides[1])
    part = Axis(parts, result.numel, count * padded.strides[0], count * output.strides[0])
    rows = Axis(inputs, result.strides[1], padded.strides[1], 0), *taps
    depth = Axis(count, 0, padded.strides[0], output.strides[0]), *places
    return Term(
        Contraction((part, group), rows, Axis(outputs, result.strides[0], 0, output.strides[1]), depth), (c, a, b)
    )


def _group_stride(weight: Spec, groups: int) -> int:
    return weight.shape[0] // groups * weight.strides[0]
