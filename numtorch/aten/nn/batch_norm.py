"""Batch, instance and group normalisation, as programs call them."""

from __future__ import annotations

import math

from numtorch.aten.define import composite
from numtorch.aten.nn.channel_norms import (
    _native_batch_norm_legit,
    _native_group_norm,
    check_channels,
    grouped_by,
    per_group,
    spanned,
    tracked_moments,
)
from numtorch.aten.reductions.scaling import with_derivatives
from numtorch.core import DType, Tensor


def _statistics_dtype(input: Tensor, *parameters: Tensor | None) -> DType:
    return next(each.dtype for each in (*parameters, input) if each is not None)


@composite(method=False, out=True, overloads="default(input, ...)")
def native_batch_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None,
    training: bool, momentum: float, eps: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """`batch_norm`, with the batch's mean and inverse deviation, which are empty outside training."""
    parameters = weight, bias, running_mean, running_var
    if training and not input.numel():
        raise RuntimeError(f"native_batch_norm(): there is nothing to normalise in shape {list(input.shape)}")
    result, *statistics = _native_batch_norm_legit(input, *parameters, training, momentum, eps)
    mean, scale = (each[: None if training else 0].to(_statistics_dtype(input, *parameters)) for each in statistics)
    return result, mean, scale


@composite(method=False, overloads="default(input, ...)")
def batch_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None,
    training: bool, momentum: float, eps: float, cudnn_enabled: bool,
) -> Tensor:  # fmt: skip
    """Standardise each channel: in training by the batch's statistics, which the running ones follow; else by those."""
    if input._spec.shape == (0,):
        return input.clone()
    return _native_batch_norm_legit(input, weight, bias, running_mean, running_var, training, momentum, eps)[0]


@composite(method=False)
def batch_norm_update_stats(
    input: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float
) -> tuple[Tensor, Tensor]:
    """Update the running statistics as `batch_norm` does. Returns each channel's mean and biased variance."""
    check_channels("batch_norm_update_stats", *[x._spec for x in (input, running_mean, running_var) if x is not None])
    mean, deviation = tracked_moments(input, True, running_mean, running_var, momentum)
    dtype = _statistics_dtype(input, running_mean, running_var)
    return mean.to(dtype), deviation.square().to(dtype)


@composite(method=False, saves_copies=("weight",), overloads="default(input, ...)")
def instance_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None,
    use_input_stats: bool, momentum: float, eps: float, cudnn_enabled: bool,
) -> Tensor:  # fmt: skip
    """`batch_norm` of each sample alone. The running statistics follow the mean of the samples'."""
    input = input.contiguous()
    if not use_input_stats:
        return batch_norm(input, weight, bias, running_mean, running_var, False, momentum, eps, False)
    if (running_mean is None) != (running_var is None):
        raise ValueError("instance_norm(): give both running_mean and running_var, or neither")
    check_channels(
        "instance_norm", *[x._spec for x in (input, weight, bias, running_mean, running_var) if x is not None]
    )
    if running_mean is not None:
        tracked_moments(input, False, running_mean, running_var, momentum)
    return group_norm(input, input.shape[1] or 1, weight, bias, eps)


@composite(method=False, overloads="default(input, ...)")
def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:  # fmt: skip
    """Standardise each group of channels of each sample; then scale and shift each channel."""
    samples, channels, *space = input._spec.shape + (1,) * (2 - input._spec.ndim)
    return _native_group_norm(input, weight, bias, samples, channels, math.prod(space), num_groups, eps)[0]


@composite(method=False)
def native_group_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, N: int, C: int, HxW: int, group: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`group_norm`, with the mean and inverse deviation of each [sample, group], which are differentiable too."""
    result, *statistics = _native_group_norm(input, weight, bias, N, C, HxW, group, eps)
    grouped, dtype = grouped_by(input, group), _statistics_dtype(input, weight, bias)
    mean, scale = with_derivatives(
        grouped, per_group(statistics[0], grouped), per_group(statistics[1], grouped), spanned(grouped, False)
    )
    return result, mean.view(N, group).to(dtype), scale.view(N, group).to(dtype)
