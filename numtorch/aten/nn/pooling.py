"""Pooling over windows that slide evenly.

The CPU has a kernel for most cases, in `pooling_planes`. Otherwise a map loop
reads several taps of each window at once, and folds them into a running maximum or sum.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

from numtorch import dtypes
from numtorch.aten.cpu import pooling
from numtorch.aten.define.decorators import Op, composite, primitive
from numtorch.aten.define.tuned import FUNCTIONAL, require_floating, widened
from numtorch.aten.factories.ranges import counting
from numtorch.aten.nn.windows import (
    Window,
    _col2im,
    along,
    check_images,
    in_format_of,
    offset_of,
    padded,
    resized,
    slide,
)
from numtorch.autograd import is_grad_enabled
from numtorch.core import shapes
from numtorch.core.iterator import Positions, TensorIterator
from numtorch.core.schema import Dims
from numtorch.core.shapes import Shape
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.dtypes import Category, DType, Number
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Launch

TAPS_PER_PASS = 9


@planned
def _plan(
    op: str, input: Spec, rank: int, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil_mode: bool
) -> Window:
    check_images(op, input, rank)
    window = slide(op, input.shape[-rank:], kernel, stride or kernel, padding, dilation, ceil_mode)
    if any(margin > taps // 2 for margin, taps in zip(window.padding, window.kernel, strict=True)):
        raise RuntimeError(f"{op}(): padding {list(padding)} is more than half of the kernel, {list(kernel)}")
    if input.dtype._category not in (Category.INTEGER, Category.FLOATING):
        raise NotImplementedError(f"{op}() is not implemented for {input.dtype}")
    return window


def _one_tap(canvas: Spec, window: Window) -> Spec:
    rank = len(window.kernel)
    steps = map(operator.mul, canvas.strides[-rank:], window.stride)
    return canvas.restrided((*canvas.shape[:-rank], *window.counts), (*canvas.strides[:-rank], *steps))


def _passes(canvas: Tensor, window: Window) -> Iterator[tuple[list[Shape], list[int]]]:
    """Some taps at a time: their places in the first window, and their addresses."""
    spans = zip(window.kernel, window.dilation, strict=True)
    places = itertools.product(*(range(0, taps * gap, gap) for taps, gap in spans))
    strides = canvas._spec.strides[-len(window.kernel) :]
    while some := list(itertools.islice(places, TAPS_PER_PASS)):
        yield some, [canvas._ptr + offset_of(place, strides) * canvas.itemsize for place in some]


def _lowest(dtype: DType) -> Number:
    return -math.inf if dtype.is_floating_point else dtypes.integer_range(dtype)[0]


@planned
def _plan_maxima(values: Spec, indices: Spec, tap: Spec, corners: Shape, count: int, firsts: Spec | None) -> Launch:
    """The first pass is given `firsts`. The later ones go on from the results."""
    compute = dtypes.compute_dtype(values.dtype)

    def body(corner: Scalar, *rest: Scalar) -> tuple[Scalar, Scalar]:
        taps, shifts, (index, *so_far) = rest[:count], rest[count : 2 * count], rest[2 * count :]
        best = so_far[0].to(compute) if so_far else scalar.constant(_lowest(compute), compute)
        for value, shift in zip((each.to(compute) for each in taps), shifts, strict=True):
            wins = (value > best) | scalar.isnan(value)
            best, index = scalar.where(wins, value, best), scalar.where(wins, corner + shift, index)
        return best.to(values.dtype), index

    state = [firsts] if firsts else [indices, values]
    corner = Positions(tap.shape[-len(corners) :], corners)
    return TensorIterator("max_pool", corner, *[tap] * count, *[int] * count, *state).plan_map(body, values, indices)


def _first_inside(input: Tensor, window: Window, steps: Shape) -> Tensor:
    """The index of each window's first tap that is not padding."""
    parts = []
    for dim, (_, stride, margin, gap, count) in enumerate(zip(*window, strict=True)):
        starts = counting(-margin, count * stride - margin, stride, device=input.device)
        parts.append(along((starts.maximum(starts % gap) if margin else starts) * steps[dim], dim, len(steps)))
    return functools.reduce(operator.add, parts)


def _to_chosen(grad: Tensor, input_spec: Spec, extras: list[Tensor], window: Window) -> Tensor:
    rank = len(window.kernel)
    planes, count = input_spec.shape[:-rank], math.prod(window.counts)
    totals = grad.new_zeros((*planes, math.prod(input_spec.shape[-rank:])))
    return totals.scatter_add_(-1, extras[0].reshape(*planes, count), grad.reshape(*planes, count)).view(
        input_spec.shape
    )


@primitive(_to_chosen, node="MaxPool2DWithIndicesBackward0")
def _max_pool(input: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """Also each maximum's index in its flattened plane. The first of equals wins, and the last NaN."""
    if found := pooling.maxima(input, window, True):
        return found  # type: ignore[return-value]
    spec = resized(input._spec, window.counts)
    values, indices = allocate(spec), allocate(spec.like(dtypes.int64))
    if input.is_meta:  # padding would ask how the window divides a symbolic size
        return values, indices
    canvas = padded(input, window, _lowest(input.dtype))
    steps = shapes.contiguous_strides(input.shape[-len(window.kernel) :])
    tap, corners = _one_tap(canvas._spec, window), tuple(map(operator.mul, steps, window.stride))
    firsts, origin = _first_inside(input, window, steps), offset_of(window.padding, steps)
    for number, (places, addresses) in enumerate(_passes(canvas, window)):
        launch = _plan_maxima(spec, indices._spec, tap, corners, len(places), None if number else firsts._spec)
        state = (indices._ptr, values._ptr) if number else (firsts._ptr,)
        launch(values._ptr, indices._ptr, *addresses, *[offset_of(place, steps) - origin for place in places], *state)
    return values, indices


@primitive()
def _maxima(input: Tensor, window: Window) -> Tensor:
    """For when no gradient will need the indices."""
    return (pooling.maxima(input, window, False) or _max_pool(input, window))[0]


@planned
def _plan_sums(result: Spec, tap: Spec, count: int, goes_on: bool) -> Launch:
    iterator = TensorIterator("avg_pool", *[result] * goes_on, *[tap] * count)
    return iterator.plan_map(lambda *terms: functools.reduce(operator.add, terms), result)


@primitive(lambda grad, window, divisor: _sum_pool(grad, window, divisor))
def _to_all_taps(input: Tensor, sizes: Dims, window: Window, divisor: int) -> Tensor:
    """The adjoint of `_sum_pool`."""
    if (result := pooling.sums(input, sizes, window, divisor, True)) is not None:
        return result
    planes, input = input.shape[: -len(sizes)], input if divisor == 1 else input / divisor
    taps = input.reshape(*planes, *[1] * len(sizes), *window.counts).expand(*planes, *window.kernel, *window.counts)
    return _col2im(taps, (*planes, *sizes), window)


@primitive(
    lambda grad, input_spec, window, divisor: _to_all_taps(
        grad, input_spec.shape[-len(window.kernel) :], window, divisor
    )
)
def _sum_pool(input: Tensor, window: Window, divisor: int) -> Tensor:
    """Each window's sum, over `divisor`."""
    if (result := pooling.sums(input, window.counts, window, divisor, False)) is not None:
        return result
    canvas, result = padded(input, window), allocate(resized(input._spec, window.counts))
    for number, (_, addresses) in enumerate(_passes(canvas, window)):
        launch = _plan_sums(result._spec, _one_tap(canvas._spec, window), len(addresses), number > 0)
        launch(result._ptr, *[result._ptr] * (number > 0), *addresses)
    return result if divisor == 1 else result.div_(divisor, rounding_mode=_rounding(input))


def _rounding(input: Tensor) -> str | None:
    return None if input.is_floating_point() else "trunc"


@planned
def _clipped(input: Spec, window: Window, count_include_pad: bool) -> tuple[int, list[tuple[int, int, int]]]:
    """The taps of the dimensions along which every window is whole; and each other one, with the span that counts."""
    whole, clipped, rank = 1, [], len(window.kernel)
    for dim, (taps, _, margin, _, _) in enumerate(zip(*window, strict=True)):
        low, high = (-margin, input.shape[dim - rank] + margin) if count_include_pad else (0, input.shape[dim - rank])
        if low <= -margin and window.reach[dim] - margin <= high:
            whole *= taps
        else:
            clipped.append((dim, low, high))
    return whole, clipped


def _tap_counts(input: Tensor, window: Window, count_include_pad: bool) -> Any:
    """A number, where all windows have the same."""
    total: Any
    total, clipped = _clipped(input._spec, window, count_include_pad)
    for dim, low, high in clipped:
        taps, stride, margin, _, count = (field[dim] for field in window)
        starts = counting(-margin, count * stride - margin, stride, device=input.device)
        total = total * along((starts + taps).clamp(max=high) - starts.clamp(min=low), dim, len(window.kernel))
    return total


def _average(op: str, input: Tensor, window: Window, count_include_pad: bool, divisor: int | None) -> Tensor:
    if divisor == 0:
        raise RuntimeError(f"{op}(): divisor_override must not be zero")
    if input.dtype is not dtypes.int64:
        require_floating(op, input._spec)
    counts = divisor or _tap_counts(input, window, count_include_pad)
    if isinstance(counts, Tensor):
        means = _sum_pool(widened(input), window, 1).div(counts, rounding_mode=_rounding(input))
    else:
        means = _sum_pool(widened(input), window, counts)
    return in_format_of(input, means.to(input.dtype), len(window.kernel))


def _define_maxima(rank: int) -> tuple[Op, Op]:
    name = f"max_pool{rank}d"

    @composite(name=name + "_with_indices", function=rank == 1, method=False)
    def with_indices(
        input: Tensor,
        kernel_size: Dims,
        stride: Dims | None = None,
        padding: Dims = (0,),
        dilation: Dims = (1,),
        ceil_mode: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The greatest value in each window, and its index in its flattened plane."""
        return _max_pool(input, _plan(name, input._spec, rank, kernel_size, stride or (), padding, dilation, ceil_mode))

    @composite(name=name, method=False)
    def max_pool(
        input: Tensor,
        kernel_size: Dims,
        stride: Dims | None = None,
        padding: Dims = (0,),
        dilation: Dims = (1,),
        ceil_mode: bool = False,
    ) -> Tensor:
        """The greatest value in each window. The stride defaults to the kernel's size."""
        window = _plan(name, input._spec, rank, kernel_size, stride or (), padding, dilation, ceil_mode)
        return _max_pool(input, window)[0] if input.requires_grad and is_grad_enabled() else _maxima(input, window)

    return max_pool, with_indices


max_pool1d, max_pool1d_with_indices = _define_maxima(1)
max_pool2d, max_pool2d_with_indices = _define_maxima(2)
max_pool3d, max_pool3d_with_indices = _define_maxima(3)


@composite(method=False)
def avg_pool1d(
    input: Tensor,
    kernel_size: Dims,
    stride: Dims | None = None,
    padding: Dims = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window. The stride defaults to the kernel's size."""
    window = _plan("avg_pool1d", input._spec, 1, kernel_size, stride or (), padding, (1,), ceil_mode)
    return _average("avg_pool1d", input, window, count_include_pad, None)


def _define_average(rank: int) -> Op:
    name = f"avg_pool{rank}d"

    @composite(name=name, out=True, **FUNCTIONAL)
    def avg_pool(
        input: Tensor,
        kernel_size: Dims,
        stride: Dims | None = None,
        padding: Dims = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        """The mean of each window, or its sum over `divisor_override`. The stride defaults to the kernel's size."""
        window = _plan(name, input._spec, rank, kernel_size, stride or (), padding, (1,), ceil_mode)
        return _average(name, input, window, count_include_pad, divisor_override)

    return avg_pool


avg_pool2d, avg_pool3d = map(_define_average, (2, 3))
