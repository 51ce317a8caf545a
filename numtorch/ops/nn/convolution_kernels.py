"""The three products of a convolution, as matrix products over copies of its windows.

Images are [N, C, *sizes], maps are [N, O, *counts], and weights are [O, C / groups, *kernel]. Each function takes two
of these and gives the third. Nothing is conjugated, and autograd is off.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from numtorch.core.formats import MemoryFormat, contiguous_format, in_format, suggested_format
from numtorch.core.shapes import Shape
from numtorch.core.tensor import Tensor, allocate
from numtorch.ops.fused import widened
from numtorch.ops.nn.windows import Window, add_windows, blank_canvas, padded, windows_of

CPU_TILE, GPU_TILE = 1 << 21, 1 << 26  # elements in a temporary; on a GPU, enough to hide the launches


def _result(shape: Shape, first: Tensor, second: Tensor) -> Tensor:
    """Channels last if either operand is."""
    chosen: MemoryFormat = suggested_format(first._spec)
    chosen = suggested_format(second._spec) if chosen is contiguous_format else chosen
    return allocate(in_format(first._spec.reshaped(shape), chosen))


def _tiles(windows: Tensor, maps: Tensor, window: Window) -> Iterator[tuple[Tensor, Tensor, Window]]:
    """Matching parts, as [C, *kernel, n, *counts] and [O, n, *counts]: some whole samples, or some rows of one."""
    rank, (batch, channels, rows, *rest) = len(window.kernel), maps.shape
    if not windows.numel() or not channels:
        return
    per_row = max(windows.shape[1] * math.prod(window.kernel), channels) * math.prod(rest)
    fitting = max((CPU_TILE if maps.is_cpu else GPU_TILE) // per_row, 1)
    samples, windows, maps = max(fitting // rows, 1), windows.movedim(0, rank + 1), maps.transpose(0, 1)
    for first in range(0, batch, samples):
        for top in range(0, rows, fitting):
            part: Any = (..., slice(first, first + samples), slice(top, top + fitting), *[slice(None)] * (rank - 1))
            yield windows[part], maps[part], window._replace(counts=(min(fitting, rows - top), *rest))


def _matrices(tile: Tensor, groups: int, rank: int) -> Tensor:
    return widened(tile.reshape(groups, -1, math.prod(tile.shape[-rank - 1 :])))


def _filters(weight: Tensor, groups: int) -> Tensor:
    return widened(weight.reshape(groups, len(weight) // groups, math.prod(weight.shape[1:])))


def maps_from(images: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int) -> Tensor:
    result, filters = _result((len(images), len(weight), *window.counts), images, weight), _filters(weight, groups)
    for windows, maps, _ in _tiles(windows_of(padded(images, window), window), result, window):
        product = filters @ _matrices(windows, groups, len(window.kernel))
        if bias is not None:
            product += bias.reshape(groups, -1, 1)
        maps.copy_(product.view(maps.shape))
    return result


def images_from(maps: Tensor, weight: Tensor, bias: Tensor | None, sizes: Shape, window: Window, groups: int) -> Tensor:
    rank, shape = len(sizes), (len(maps), weight.shape[1] * groups, *sizes)
    filters = _filters(weight, groups).mT
    canvas, inside = blank_canvas(filters, shape, window)
    for windows, part, tile in _tiles(windows_of(canvas, window), maps, window):
        product = (filters @ _matrices(part, groups, rank)).view(windows.shape)
        add_windows(windows.movedim(rank + 1, 0), product.movedim(rank + 1, 0), tile)
    if bias is not None:
        inside += bias.reshape(len(bias), *[1] * rank)
    return _result(shape, maps, weight).copy_(inside)


def weight_from(maps: Tensor, images: Tensor, window: Window, groups: int) -> Tensor:
    rank, shape = len(window.kernel), (maps.shape[1], images.shape[1] // groups, *window.kernel)
    total = _filters(maps.new_zeros(shape), groups)
    for windows, part, _ in _tiles(windows_of(padded(images, window), window), maps, window):
        total += _matrices(part, groups, rank) @ _matrices(windows, groups, rank).mT
    return _result(shape, maps, images).copy_(total.view(shape))
