"""Convolution as matrix products over copies of its windows, some at a time. It serves every device and dtype."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from numtorch.aten.define.tuned import widened
from numtorch.aten.nn.windows import Window, add_windows, blank_canvas, padded, windows_of
from numtorch.core.tensor import Tensor

CPU_TILE, GPU_TILE = 1 << 21, 1 << 26  # elements in a temporary; on a GPU, enough to hide the launches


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


def fill_maps(
    result: Tensor, images: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int
) -> Tensor:
    filters = _filters(weight, groups)
    for windows, maps, _ in _tiles(windows_of(padded(images, window), window), result, window):
        product = filters @ _matrices(windows, groups, len(window.kernel))
        if bias is not None:
            product += bias.reshape(groups, -1, 1)
        maps.copy_(product.view(maps.shape))
    return result


def fill_images(
    result: Tensor, maps: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int
) -> Tensor:
    rank, filters = len(window.kernel), _filters(weight, groups).mT
    canvas, inside = blank_canvas(filters, result.shape, window)
    for windows, part, tile in _tiles(windows_of(canvas, window), maps, window):
        product = (filters @ _matrices(part, groups, rank)).view(windows.shape)
        add_windows(windows.movedim(rank + 1, 0), product.movedim(rank + 1, 0), tile)
    if bias is not None:
        inside += bias.reshape(len(bias), *[1] * rank)
    return result.copy_(inside)


def fill_weight(result: Tensor, maps: Tensor, images: Tensor, window: Window, groups: int) -> Tensor:
    rank, total = len(window.kernel), _filters(maps.new_zeros(result.shape), groups)
    for windows, part, _ in _tiles(windows_of(padded(images, window), window), maps, window):
        total += _matrices(part, groups, rank) @ _matrices(windows, groups, rank).mT
    return result.copy_(total.view(result.shape))
