"""The arithmetic of batch, instance and group normalisation, in tensor ops.

The ops see their input as [N, groups, channels of a group, *space], and differ in what their statistics span.
"""

from __future__ import annotations

import math
from typing import Any

from numtorch.aten.define.decorators import Op, primitive
from numtorch.aten.define.pointwise import pointwise
from numtorch.aten.define.tuned import widened
from numtorch.aten.reductions.scaling import reciprocal_deviation
from numtorch.autograd import is_grad_enabled
from numtorch.core.formats import suggested_format
from numtorch.core.tensor import Tensor
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar


@pointwise(
    {
        "input": lambda grad, scale, gain: grad * gain * scale,
        "mean": lambda grad, scale, gain: -grad * gain * scale,
        "scale": lambda grad, input, mean, gain: grad * gain * (input - mean),
        "gain": lambda grad, input, mean, scale: _centre_and_scale(input, mean, scale, grad, 0),
        "shift": lambda grad: grad,
    },
    in_place=False,
)
def _centre_and_scale(input: Scalar, mean: Scalar, scale: Scalar, gain: Scalar, shift: Scalar) -> Scalar:
    """The input is standardised first, so that no step leaves the range."""
    return scalar.fma((input - mean) * scale, gain, shift)


def grouped_by(input: Tensor, groups: int) -> Tensor:
    return widened(input).unflatten(1, (groups, input.shape[1] // max(groups, 1)))


def _per_channel(values: Tensor, grouped: Tensor) -> Tensor:
    return widened(values).reshape(*grouped.shape[1:3], *[1] * (grouped.ndim - 3))


def _spanned(grouped: Tensor, over_batch: bool) -> tuple[int, ...]:
    return (0,) * over_batch + tuple(range(2, grouped.ndim))


def moments_of(grouped: Tensor, over_batch: bool) -> tuple[Tensor, Tensor]:
    """The means and the standard deviations, whose squares may be out of range."""
    dims = _spanned(grouped, over_batch)
    mean = grouped.mean(dims, True)
    return mean, grouped.std(dims, correction=0, keepdim=True) if grouped.numel() else grouped.sum(dims, True)


def gradients_in_ops(
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    scale: Tensor,
    over_batch: bool | None,
    eps: float,
    needs: tuple[bool, ...],
) -> Any:
    grouped, slopes = grouped_by(input, mean.shape[1]), grouped_by(grad, mean.shape[1])
    if over_batch is not None and is_grad_enabled():
        mean, deviation = moments_of(grouped, over_batch)
        scale = reciprocal_deviation(deviation, eps)
    space = tuple(range(3, grouped.ndim))
    products = _centre_and_scale(grouped, mean, scale, slopes, 0)
    sums, moments = (slopes.sum(space, True), products.sum(space, True)) if space else (slopes, products)
    gain = scale if weight is None else scale * _per_channel(weight, grouped)
    result = None
    if needs[0] and over_batch is None:
        result = (slopes * gain).flatten(1, 2)
    elif needs[0]:
        dims = _spanned(grouped, over_batch is True)
        count = -math.prod(grouped.shape[dim] for dim in dims)
        tilt, shift = (moments * gain).sum(dims, True) / count, (sums * gain).sum(dims, True) / count
        result = _centre_and_scale(grouped, mean, scale, tilt, shift).addcmul(slopes, gain).flatten(1, 2)
    return result, moments.sum(0).flatten() if needs[1] else None, sums.sum(0).flatten() if needs[2] else None


def _define(name: str) -> Op:
    @primitive({("input", "weight", "bias"): gradients_in_ops}, name=name)
    def normalise(
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        scale: Tensor,
        over_batch: bool | None,
        eps: float,
    ) -> Tensor:
        """`mean` and `scale` are the input's own, over the batch or per sample; or with None, are constants."""
        grouped = grouped_by(input, mean.shape[1])
        gain = 1 if weight is None else _per_channel(weight, grouped)
        result = _centre_and_scale(grouped, mean, scale, gain, 0 if bias is None else _per_channel(bias, grouped))
        return result.flatten(1, 2).to(input.dtype).contiguous(suggested_format(input._spec)).detach()

    return normalise


_native_batch_norm, _native_group_norm = map(_define, ("_native_batch_norm", "_native_group_norm"))
