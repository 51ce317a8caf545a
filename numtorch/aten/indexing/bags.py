"""Weighted sums of bags of a matrix's rows, and their gradients, on the CPU. None makes a copy of the rows.

Bag j has the *taps* from `starts[j]` to `starts[j + 1]`, and tap t is `rows[sources[t]] * scales[t]`. The three ops are
the derivatives of one form that is linear in the bags, the rows and the scales, so each one's gradients are the others.
"""

from __future__ import annotations

from numtorch import dtypes
from numtorch.aten.define import primitive
from numtorch.aten.indexing.weighted_rows import plan_row_sums
from numtorch.aten.memory.checks import expect
from numtorch.core import Spec, Tensor, planned
from numtorch.kernels.space import Launch


def can_sum(rows: Tensor) -> bool:
    return rows.is_cpu and rows.dtype in (dtypes.float32, dtypes.float64) and rows.numel() > 0


def _checked(count: int, sources: Tensor, starts: Tensor, *floats: tuple[Tensor, tuple[int, ...]]) -> list[Tensor]:
    """All the tensors, contiguous. Each of the floats comes with the shape that it must have."""
    dtype = floats[0][0].dtype
    are_words = all(each.dtype is dtypes.int64 and each.ndim == 1 for each in (sources, starts)) and len(starts) > 1
    if not are_words or any(each.shape != shape or each.dtype is not dtype for each, shape in floats):
        raise RuntimeError("embedding_bag(): the indices, offsets and weights do not fit each other")
    tensors = [each.contiguous() for each in (sources, starts, *(each for each, _ in floats))]
    if not all(each.is_meta for each in tensors):
        if not all(each.is_cpu for each in tensors) or not can_sum(tensors[2]):
            raise RuntimeError("embedding_bag(): expected all tensors to be on the CPU")
        expect((sources >= 0) & (sources < count), "embedding_bag(): an index is out of bounds for the rows", sources)
        expect((starts >= 0) & (starts <= len(sources)), "embedding_bag(): an offset is outside the indices", starts)
    return tensors


@planned
def _plan_spread(bags: Spec, taps: int, count: int) -> Launch:
    return bags.templates.bags.plan_spread(bags.dtype, *bags.shape, taps, count)


@planned
def _plan_dots(bags: Spec, taps: int) -> Launch:
    return bags.templates.bags.plan_dots(bags.dtype, *bags.shape, taps)


@primitive(
    {
        "rows": lambda grad, rows_spec, sources, starts, scales: _bag_spread(
            grad, sources, starts, scales, rows_spec.shape[0]
        ),
        "scales": lambda grad, rows, sources, starts: _bag_dots(grad, rows, sources, starts),
    },
    name="_bag_sums",
)
def bag_sums(rows: Tensor, sources: Tensor, starts: Tensor, scales: Tensor) -> Tensor:
    """The sum of each bag's taps."""
    count, width = rows.shape
    sources, starts, rows, scales = _checked(count, sources, starts, (rows, rows.shape), (scales, sources.shape))
    if rows.is_meta:
        return rows.new_empty((len(starts) - 1, width))
    return plan_row_sums(rows._spec)(rows, starts, sources, scales)


@primitive(
    {
        "bags": lambda grad, sources, starts, scales: bag_sums(grad, sources, starts, scales),
        "scales": lambda grad, bags, sources, starts: _bag_dots(bags, grad, sources, starts),
    }
)
def _bag_spread(bags: Tensor, sources: Tensor, starts: Tensor, scales: Tensor, count: int) -> Tensor:
    """`count` rows, to each of which its taps add their bag's values."""
    shape = len(starts) - 1, bags.shape[-1]
    sources, starts, bags, scales = _checked(count, sources, starts, (bags, shape), (scales, sources.shape))
    rows = bags.new_zeros((count, shape[1]))
    if not rows.is_meta:
        launch = _plan_spread(bags._spec, len(sources), count)
        launch(rows._ptr, bags._ptr, starts._ptr, sources._ptr, scales._ptr)
    return rows


@primitive(
    {
        "bags": lambda grad, rows, sources, starts: bag_sums(rows, sources, starts, grad),
        "rows": lambda grad, bags, rows_spec, sources, starts: _bag_spread(
            bags, sources, starts, grad, rows_spec.shape[0]
        ),
    }
)
def _bag_dots(bags: Tensor, rows: Tensor, sources: Tensor, starts: Tensor) -> Tensor:
    """For each tap, the product of its row with its bag's values. It is zero for one that is in no bag."""
    shape = len(starts) - 1, rows.shape[-1]
    sources, starts, bags, rows = _checked(len(rows), sources, starts, (bags, shape), (rows, (len(rows), shape[1])))
    dots = rows.new_zeros(len(sources))
    if not dots.is_meta:
        launch = _plan_dots(bags._spec, len(sources))
        launch(dots._ptr, bags._ptr, starts._ptr, sources._ptr, rows._ptr)
    return dots
