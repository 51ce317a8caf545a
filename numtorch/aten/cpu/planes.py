"""Batches and windows, as the CPU's kernels over planes take them."""

from __future__ import annotations

from numtorch.aten.nn.windows import Window
from numtorch.core import Spec
from numtorch.kernels.cpu.stencil import Slide
from numtorch.kernels.space import Planes


def with_adjacent_lanes(batch: Spec) -> Spec:
    """A layout with contiguous rows or channels, as packing into channel-blocked scratch needs."""
    return batch if batch.strides[-1] == 1 or batch.strides[1] == 1 else batch.reshaped(batch.shape)


def as_planes(spec: Spec) -> Planes:
    """A batch with one or two spatial dimensions. A stride that is never taken gets the value that suits best."""
    samples, channels, height, width = (*spec.shape[:2], 1, *spec.shape[2:]) if spec.ndim == 3 else spec.shape
    column_stride = spec.strides[-1] if width > 1 or spec.strides[1] == 1 else 1
    row_stride = spec.strides[-2] if height > 1 else width * column_stride
    return Planes(samples, channels, height, width, spec.strides[0], spec.strides[1], row_stride, column_stride)


def as_slides(window: Window) -> tuple[Slide, Slide]:
    """A window over one or two dimensions."""
    *_, down, across = Slide(1, 1, 0, 1), *map(Slide, *window[:4])
    return down, across
