"""Weighted sums of a matrix's rows, which is what sampling a channels-last image comes to; and their adjoint.

These are steps for other ops' kernels. The row numbers are trusted to be in range.
"""

from __future__ import annotations

from numtorch.aten.define.tuned import Runner, tunable
from numtorch.aten.factories.ranges import arange
from numtorch.aten.shape.padding import constant_pad_nd
from numtorch.core import Spec, Tensor

CHUNK = 1 << 24  # elements in a temporary


def _in_ops(rows: Tensor, starts: Tensor, sources: Tensor, weights: Tensor) -> Tensor:
    result, step = rows.new_zeros(len(starts) - 1, rows.shape[1]), max(CHUNK // max(rows.shape[1], 1), 1)
    targets = starts.diff().repeat_interleave(output_size=len(sources))
    for to, picks, factors in zip(*(each.split(step) for each in (targets, sources, weights)), strict=True):
        result.index_add_(0, to, rows[picks] * factors.unsqueeze(1))
    return result


@tunable
def plan_row_sums(rows: Spec) -> Runner:
    """`run(rows, starts, sources, weights)` gives row j from the taps `starts[j]` to `starts[j + 1]`."""
    return _in_ops


def weighted_rows(rows: Tensor, sources: Tensor, weights: Tensor) -> Tensor:
    """Row j of the result is the sum of `rows[sources[j, t]] * weights[j, t]` over the taps t."""
    starts = arange(len(sources) + 1, device=rows.device) * sources.shape[1]
    return plan_row_sums(rows._spec)(rows, starts, sources.flatten(), weights.flatten())


def add_weighted_rows(total: Tensor, rows: Tensor, sources: Tensor, weights: Tensor) -> None:
    """Add the adjoint of `weighted_rows` to `total`. Sorting the taps fixes the order of each sum."""
    ordered, order = sources.flatten().sort()
    touched, counts = ordered.unique_consecutive(return_counts=True)
    starts, targets = constant_pad_nd(counts.cumsum(0), (1, 0)), order // max(sources.shape[1], 1)
    total.index_add_(0, touched, plan_row_sums(rows._spec)(rows, starts, targets, weights.flatten()[order]))
