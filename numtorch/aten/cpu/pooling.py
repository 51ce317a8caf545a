"""Pooling on the CPU, by `kernels.cpu.stencil`."""

from __future__ import annotations

import math
from typing import Any

from numtorch import dtypes
from numtorch.aten.cpu.planes import as_planes, as_slides
from numtorch.aten.define.tuned import Runner, can_fuse, contiguous_like, launcher, tuned
from numtorch.aten.nn.pooling import plan_maxima, plan_sums
from numtorch.aten.nn.windows import Window, resized
from numtorch.core import DispatchKey, Shape, Spec, Tensor
from numtorch.core.formats import in_format, suggested_format
from numtorch.kernels.cpu import stencil


def _as_one_sample(spec: Spec, rank: int) -> Spec:
    """A contiguous batch as the channels of one sample, since no plane meets another."""
    return spec.reshaped((1, math.prod(spec.shape[:-rank]), *spec.shape[-rank:]))


def _layouts(input: Spec, sizes: Shape, window: Window) -> tuple[Spec, Spec, Any] | None:
    """The layouts of the result and of what the kernel reads, and its first arguments; None if it does not serve."""
    if (rank := len(sizes)) > 2 or not can_fuse(input):
        return None
    given = in_format(input, suggested_format(input)) if input.ndim == rank + 2 else contiguous_like(input)
    result = resized(given, sizes)
    is_flat = given.is_contiguous and result.is_contiguous
    planes = [as_planes(_as_one_sample(spec, rank) if is_flat else spec) for spec in (result, given)]
    fits = stencil.fits(input.dtype, planes[1], as_slides(window))
    return (result, given, (input.dtype, *planes, as_slides(window))) if fits else None


@tuned(plan_sums, DispatchKey.CPU)
def sums(input: Spec, window: Window, adjoint_sizes: Shape | None) -> Runner | None:
    if not (found := _layouts(input, adjoint_sizes or window.counts, window)):
        return None
    arguments: Any = *found[2], bool(adjoint_sizes)
    run = launcher(stencil.plan_sums(*arguments), found[:1], [found[1], None, None])
    return lambda input, divisor: run(input, None, None, divisor)  # with no weights, and no bias


@tuned(plan_maxima, DispatchKey.CPU)
def maxima(input: Spec, window: Window, with_indices: bool) -> Runner | None:
    """The kernel counts places in the input's own dtype."""
    found = _layouts(input, window.counts, window)
    if not found or math.prod(input.shape[-len(window.kernel) :]) * dtypes.finfo(input.dtype).eps >= 1:
        return None
    kernel = launcher(stencil.plan_maxima(*found[2]), [found[0], found[0] if with_indices else None], [found[1]])

    def run(input: Tensor) -> Any:
        values, places = kernel(input)
        return values, places.long() if with_indices else None

    return run
