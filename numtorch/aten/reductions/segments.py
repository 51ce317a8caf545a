"""Reducing runs of neighbouring elements, whose lengths vary."""

from __future__ import annotations

import math

from numtorch import dtypes
from numtorch.aten.define.decorators import FUNCTIONS, composite
from numtorch.aten.factories.ranges import arange
from numtorch.aten.indexing.searchsorted import searchsorted
from numtorch.aten.pointwise.arithmetic import where
from numtorch.aten.shape.cat import cat
from numtorch.core import Number, Tensor, wrap_dim

# What `scatter_reduce` calls each reduction, and its result for an empty segment.
_REDUCTIONS = {
    "sum": ("sum", 0.0), "mean": ("sum", 0.0), "prod": ("prod", 1.0), "max": ("amax", -math.inf),
    "min": ("amin", math.inf), "amax": ("amax", -math.inf), "amin": ("amin", math.inf),
}  # fmt: skip


@composite(method=False)
def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Number | None = None,
) -> Tensor:
    """The "sum", "mean", "prod", "max" or "min" of each segment along `axis`, starting from `initial`.

    Segments are given by their `lengths`, or by the `offsets` of their starts and of the last one's end. Either has
    the dimensions of `data` up to `axis`.
    """
    bounds, axis = lengths if offsets is None else offsets, wrap_dim("segment_reduce", axis, data.dim())
    if bounds is None or indices is not None:
        raise RuntimeError("segment_reduce(): segments must be given by 'lengths' or 'offsets'")
    if reduce not in _REDUCTIONS or not data.dtype.is_floating_point:
        raise RuntimeError(f"segment_reduce(): cannot take the {reduce!r} of {data.dtype}")
    if bounds.shape[:-1] != data.shape[:axis] or bounds.dtype not in (dtypes.int32, dtypes.int64) or not bounds.dim():
        raise RuntimeError(f"segment_reduce(): segments of {bounds._spec} do not fit axis {axis} of {data._spec}")
    size, bounds = data.shape[axis], bounds.long()
    if offsets is None:
        if not (unsafe or data.is_meta) and ((bounds < 0).any() or (bounds.sum(-1) != size).any()):
            raise RuntimeError(f"segment_reduce(): the lengths must not be negative, and must add up to {size}")
        bounds = cat([bounds.new_zeros(*bounds.shape[:-1], 1), bounds.cumsum(-1)], -1)
    # What lies before the first segment or after the last goes to an extra one at that end.
    places = arange(size, device=data.device).expand(data.shape[: axis + 1]).contiguous()
    trailing, count = (..., *[None] * (data.dim() - axis - 1)), bounds.shape[-1] - 1
    index = searchsorted(bounds.contiguous(), places, right=True)[trailing].expand_as(data)
    name, empty = _REDUCTIONS[reduce]
    wide = data.float() if data.dtype in dtypes.HALVES else data
    start = wide.new_full(
        (*data.shape[:axis], count + 2, *data.shape[axis + 1 :]), empty if initial is None else initial
    )
    result = start.scatter_reduce(axis, index, wide, name).narrow(axis, 1, count)
    if reduce == "mean":
        sizes = (bounds[..., 1:] - bounds[..., :-1])[trailing]
        result = where(sizes > 0, result / sizes.clamp_min(1), math.nan if initial is None else initial)
    return result.to(data.dtype).contiguous()


FUNCTIONS["_segment_reduce"] = segment_reduce
