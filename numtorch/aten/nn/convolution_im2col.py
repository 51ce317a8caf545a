"""Convolution as matrix products over copies of its windows, some at a time. It serves every device and dtype."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from numtorch.aten.define import widened
from numtorch.aten.nn.convolution_terms import Convolution
from numtorch.aten.nn.windows import Window, add_windows, padded, padded_zeros, windows_of
from numtorch.core import CPU, Tensor, allocate, wrap

LONG_PLANE = 128  # elements
CPU_TILE, GPU_TILE = 1 << 21, 1 << 26  # elements in a temporary; on a GPU, enough to hide the launches


def _tiles(windows: Tensor, output: Tensor, window: Window) -> Iterator[tuple[Tensor, Tensor, Window]]:
    """Matching parts, as [C, *kernel, n, *counts] and [O, n, *counts]: some whole samples, or some rows of one."""
    rank, (batch, channels, rows, *rest) = len(window.kernel), output.shape
    if not windows.numel() or not channels:
        return
    per_row = max(windows.shape[1] * math.prod(window.kernel), channels) * math.prod(rest)
    fitting = max((CPU_TILE if output.is_cpu else GPU_TILE) // per_row, 1)
    samples, windows, output = max(fitting // rows, 1), windows.movedim(0, rank + 1), output.transpose(0, 1)
    for first in range(0, batch, samples):
        for top in range(0, rows, fitting):
            part: Any = (..., slice(first, first + samples), slice(top, top + fitting), *[slice(None)] * (rank - 1))
            yield windows[part], output[part], window._replace(counts=(min(fitting, rows - top), *rest))


def _matrices(tile: Tensor, groups: int, rank: int) -> Tensor:
    return widened(tile.reshape(groups, -1, math.prod(tile.shape[-rank - 1 :])))


def _filters(weight: Tensor, groups: int) -> Tensor:
    return widened(weight.reshape(groups, len(weight) // groups, math.prod(weight.shape[1:])))


def fill_output(
    result: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int
) -> Tensor:
    filters = _filters(weight, groups)
    for windows, output, _ in _tiles(windows_of(padded(input, window), window), result, window):
        product = filters @ _matrices(windows, groups, len(window.kernel))
        if bias is not None:
            product += bias.reshape(groups, -1, 1)
        output.copy_(product.view(output.shape))
    return result


def fill_input(
    result: Tensor, output: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int
) -> Tensor:
    rank, filters = len(window.kernel), _filters(weight, groups).mT
    whole, inside = padded_zeros(filters, result.shape, window)
    for windows, part, tile in _tiles(windows_of(whole, window), output, window):
        product = (filters @ _matrices(part, groups, rank)).view(windows.shape)
        add_windows(windows.movedim(rank + 1, 0), product.movedim(rank + 1, 0), tile)
    if bias is not None:
        inside += bias.reshape(len(bias), *[1] * rank)
    return result.copy_(inside)


def fill_weight(result: Tensor, output: Tensor, input: Tensor, window: Window, groups: int) -> Tensor:
    rank, total = len(window.kernel), _filters(output.new_zeros(result.shape), groups)
    for windows, part, _ in _tiles(windows_of(padded(input, window), window), output, window):
        total += _matrices(part, groups, rank) @ _matrices(windows, groups, rank).mT
    return result.copy_(total.view(result.shape))


def is_one_product(work: Convolution) -> bool:
    """Whether the kernel is 1x1, over planes that are contiguous and long enough for a tile's columns."""
    result, given, weight, window, *_ = work
    is_pointwise = set(window.kernel + window.stride) == {1} and not any(window.padding) and weight.shape[1] > 1
    is_long = math.prod(window.counts) >= LONG_PLANE or result.device is not CPU
    return is_pointwise and is_long and result.is_contiguous and given.is_contiguous and result.numel > 0


def convolved(work: Convolution, given: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    spec, _, _, window, groups, transposed = work
    if not is_one_product(work):
        return (fill_input if transposed else fill_output)(allocate(spec), given, weight, bias, window, groups)
    filters = weight.reshape(groups, -1, weight.shape[1])
    product = (filters.mT if transposed else filters) @ given.view(len(given), groups, -1, math.prod(window.counts))
    return with_bias(wrap(spec, product._storage, product._ptr), bias)


def with_bias(result: Tensor, bias: Tensor | None) -> Tensor:
    return result if bias is None else result.add_(bias.view(-1, *[1] * (result.ndim - 2)))
