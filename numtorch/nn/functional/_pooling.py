"""Pooling. Each function is written once, for 1, 2 and 3 dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from numtorch import dtypes
from numtorch.aten.nn import adaptive_pooling, pooling
from numtorch.aten.nn.windows import per_dim
from numtorch.core import Tensor
from numtorch.core.shapes import Shape, as_ints

Function = Callable[..., Any]
Size = int | Sequence[int]


def _named(name: str) -> Callable[[Function], Function]:
    """So that it reads, and pickles, as a function of the package."""

    def rename(function: Function) -> Function:
        function.__name__ = function.__qualname__ = name
        function.__module__ = __package__
        return function

    return rename


def _sizes(op: str, name: str, value: Size, rank: int, least: int = 1) -> Shape:
    return per_dim(op, name, as_ints(value if isinstance(value, Sequence) else [value]), rank, least)


def _max_pool(rank: int, suffix: str) -> Function:
    plain, with_indices = (getattr(pooling, f"max_pool{rank}d{each}") for each in ("", "_with_indices"))

    @_named(f"max_pool{rank}d{suffix}")
    def max_pool(
        input: Tensor,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """The greatest value in each window; with indices, also its index in its flattened plane."""
        op = with_indices if return_indices or suffix else plain
        return op(input, kernel_size, stride, padding, dilation, ceil_mode)

    return max_pool


def _output_size(op: str, input: Tensor, output_size: Any, rank: int) -> list[int]:
    """None keeps a size of the input."""
    if not isinstance(output_size, Sequence):
        return [output_size] * rank
    if rank > 1 and input.ndim <= len(output_size):
        raise ValueError(f"{op}(): shape {list(input.shape)} has too few dimensions for sizes {list(output_size)}")
    return [input.shape[dim] if size is None else size for dim, size in enumerate(output_size, -len(output_size))]


def _adaptive_avg_pool(rank: int) -> Function:
    name = f"adaptive_avg_pool{rank}d"

    @_named(name)
    def adaptive_avg_pool(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
        """The means of windows that cover the input, and are as even as whole elements allow."""
        return adaptive_pooling.adaptive_avg_pool(input, _output_size(name, input, output_size, rank), rank)

    return adaptive_avg_pool


def _adaptive_max_pool(rank: int, suffix: str) -> Function:
    name = f"adaptive_max_pool{rank}d{suffix}"

    @_named(name)
    def adaptive_max_pool(input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False) -> Any:
        """The maxima of windows that cover the input, and are as even as whole elements allow."""
        results = adaptive_pooling.adaptive_max_pool(input, _output_size(name, input, output_size, rank), rank)
        return results if return_indices or suffix else results[0]

    return adaptive_max_pool


def _fractional_max_pool(rank: int, suffix: str) -> Function:
    name = f"fractional_max_pool{rank}d{suffix}"

    @_named(name)
    def fractional_max_pool(
        input: Tensor,
        kernel_size: Size,
        output_size: Size | None = None,
        output_ratio: float | Sequence[float] | None = None,
        return_indices: bool = False,
        _random_samples: Tensor | None = None,
    ) -> Any:
        """The maxima of windows at random, nearly even steps, giving `output_size` or `output_ratio` of the size."""
        if output_size is None:
            ratios = output_ratio if isinstance(output_ratio, Sequence) else [output_ratio or 0] * rank
            if output_ratio is None or len(ratios) != rank:
                raise ValueError(f"{name}(): give output_size, or one output_ratio or {rank}; got {output_ratio}")
            output_size = [int(input.shape[dim] * ratio) for dim, ratio in enumerate(ratios, -rank)]
        if _random_samples is None:
            _random_samples = input.new_empty((*(1, 1, *input.shape[:-rank])[-2:], rank)).uniform_()
        kernel, sizes = (
            _sizes(name, "kernel_size", kernel_size, rank),
            _sizes(name, "output_size", output_size, rank, 0),
        )
        results = adaptive_pooling.fractional_max_pool(input, kernel, sizes, _random_samples)
        return results if return_indices or suffix else results[0]

    return fractional_max_pool


def _lp_pool(rank: int) -> Function:
    name = f"lp_pool{rank}d"
    average = (pooling.avg_pool1d, pooling.avg_pool2d, pooling.avg_pool3d)[rank - 1]
    maximum = (pooling.max_pool1d, pooling.max_pool2d, pooling.max_pool3d)[rank - 1]

    @_named(name)
    def lp_pool(
        input: Tensor, norm_type: float, kernel_size: Size, stride: Size | None = None, ceil_mode: bool = False
    ) -> Tensor:
        """`sum(window ** p) ** (1 / p)`. Where that sum is zero, so is the gradient."""
        if not norm_type:
            raise ValueError(f"{name}(): norm_type must not be zero")
        if math.isinf(norm_type):
            sign = math.copysign(1, norm_type)
            return sign * maximum(sign * input.abs(), kernel_size, stride, 0, 1, ceil_mode)
        if input.is_floating_point() and input.dtype is not dtypes.float64:  # in which the powers stay in range
            return lp_pool(input.double(), norm_type, kernel_size, stride, ceil_mode).to(input.dtype)
        taps = math.prod(_sizes(name, "kernel_size", kernel_size, rank))
        sums = average(input**norm_type, kernel_size, stride, 0, ceil_mode) * taps
        return sums.masked_fill(sums == 0, 0) ** (1 / norm_type)

    return lp_pool


def _max_unpool(rank: int) -> Function:
    name = f"max_unpool{rank}d"

    @_named(name)
    def max_unpool(
        input: Tensor,
        indices: Tensor,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        output_size: Sequence[int] | None = None,
    ) -> Tensor:
        """Put each maximum back where `max_pool` found it, among zeros."""
        kernel, steps = (
            _sizes(name, "kernel_size", kernel_size, rank),
            _sizes(name, "stride", stride or kernel_size, rank),
        )
        spans = zip(input.shape[-rank:], kernel, steps, _sizes(name, "padding", padding, rank, 0), strict=False)
        usual = [(count - 1) * step + taps - 2 * margin for count, taps, step, margin in spans]
        sizes = usual if output_size is None else list(output_size[2:] if len(output_size) == rank + 2 else output_size)
        if (
            len(sizes) != rank
            or min(sizes) < 0
            or any(abs(a - b) >= step for a, b, step in zip(sizes, usual, steps, strict=True))
        ):
            raise ValueError(f"{name}(): the output size must be within a stride of {usual}, got {sizes}")
        return adaptive_pooling.max_unpool(input, indices, sizes)

    return max_unpool


_RANKS, _WITH = (1, 2, 3), "_with_indices"
max_pool1d, max_pool2d, max_pool3d = (_max_pool(rank, "") for rank in _RANKS)
max_pool1d_with_indices, max_pool2d_with_indices, max_pool3d_with_indices = (_max_pool(rank, _WITH) for rank in _RANKS)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, _RANKS)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = (_adaptive_max_pool(rank, "") for rank in _RANKS)
adaptive_max_pool1d_with_indices, adaptive_max_pool2d_with_indices, adaptive_max_pool3d_with_indices = (
    _adaptive_max_pool(rank, _WITH) for rank in _RANKS
)
fractional_max_pool2d, fractional_max_pool3d = (_fractional_max_pool(rank, "") for rank in (2, 3))
fractional_max_pool2d_with_indices, fractional_max_pool3d_with_indices = (
    _fractional_max_pool(rank, _WITH) for rank in (2, 3)
)
lp_pool1d, lp_pool2d, lp_pool3d = map(_lp_pool, _RANKS)
max_unpool1d, max_unpool2d, max_unpool3d = map(_max_unpool, _RANKS)
