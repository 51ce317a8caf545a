"""Batch, instance and group normalisation."""

from __future__ import annotations

import math
from typing import Any

from numtorch import dtypes
from numtorch.aten.cpu import batch_norm as kernels
from numtorch.aten.define import tuned
from numtorch.aten.define.decorators import composite
from numtorch.aten.define.tuned import require_floating, widened
from numtorch.aten.nn.channel_norm_formulas import _native_batch_norm, _native_group_norm, grouped_by, moments_of
from numtorch.aten.reductions.scaling import reciprocal_deviation
from numtorch.autograd import is_grad_enabled
from numtorch.core.spec import Spec, check_same_device, check_same_dtype, planned
from numtorch.core.tensor import Tensor, allocate

Statistics = Any  # unpacks into the means and the scales


@planned
def _check_specs(op: str, input: Spec, *parameters: Spec | None) -> tuple[dtypes.DType, bool]:
    """The statistics' dtype, and whether a kernel serves. Halves may have parameters of float32, and then give that."""
    require_floating(op, input)
    check_same_device(op, input, *parameters)
    check_same_dtype(op, *parameters)
    if input.ndim < 2:
        raise RuntimeError(f"{op}(): expected a batch and channels, got shape {list(input.shape)}")
    for spec in filter(None, parameters):
        if spec.numel != input.shape[1] or spec.dtype not in (input.dtype, dtypes.compute_dtype(input.dtype)):
            raise RuntimeError(f"{op}(): expected a value of {input.dtype} for {input.shape[1]} channels, got {spec}")
    return next(filter(None, parameters), input).dtype, kernels.serves(input, parameters)


def _check(op: str, input: Tensor, *parameters: Tensor | None) -> tuple[dtypes.DType, bool]:
    return _check_specs(op, input._spec, *[None if each is None else each._spec for each in parameters])


def _track(running: Tensor | None, value: Tensor, momentum: float) -> None:
    """Unseen by version counters, because a graph may hold the statistics from a call in evaluation mode."""
    if running is not None:
        running.data.copy_(widened(running.detach()) * (1 - momentum) + value.view(running.shape) * momentum)


def _batch_moments(
    input: Tensor, over_batch: bool, running_mean: Tensor | None, running_var: Tensor | None, momentum: float
) -> tuple[Tensor, Tensor]:
    mean, deviation = moments_of(grouped_by(input.detach(), input.shape[1]), over_batch)
    if input.numel() and (running_mean is not None or running_var is not None):
        count = input.numel() // mean.numel()
        _track(running_mean, mean.mean(0), momentum)
        _track(running_var, deviation.square().mean(0) * (count / (count - 1) if count > 1 else math.nan), momentum)
    return mean, deviation


def _by_channel(
    op: str,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    over_batch: bool | None,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Statistics]:
    has_kernel = _check(op, input, weight, bias, running_mean, running_var)[1] and tuned.enabled
    if running_mean is not None and running_var is not None:  # the kernel takes these past the dispatcher
        has_kernel = has_kernel and not (running_mean._spec.math_bits or running_var._spec.math_bits)
    if (running_mean is None) != (running_var is None) and over_batch is not None:
        raise ValueError(f"{op}(): give both running_mean and running_var, or neither")
    if over_batch is None and (running_mean is None or running_var is None):
        raise RuntimeError(f"{op}(): running_mean and running_var are needed where the input's statistics are not used")
    if has_kernel and over_batch is not False:
        stats, running = allocate(kernels.plan_channels(input._spec).stats), (running_mean, running_var)
        return kernels._fused_batch_norm(input, weight, bias, stats, running, bool(over_batch), momentum, eps), stats
    if has_kernel and running_mean is None:
        return _by_group(input, input.shape[1], weight, bias, eps, True)
    if over_batch is not None:
        mean, deviation = _batch_moments(input, over_batch, running_mean, running_var, momentum)
        scale = reciprocal_deviation(deviation, eps)
    else:
        assert running_mean is not None and running_var is not None
        shape = (1, input.shape[1], *[1] * (input.ndim - 1))
        mean = widened(running_mean.detach().clone()).view(shape)
        scale = (widened(running_var.detach()).reshape(shape) + eps).rsqrt()
    return _native_batch_norm(input, weight, bias, mean, scale, over_batch, eps), (mean, scale)


@composite(method=False, out=True)
def native_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """`batch_norm`, with the batch's mean and inverse deviation, which are empty outside training."""
    parameters = weight, bias, running_mean, running_var
    dtype = _check("batch_norm", input, *parameters)[0]
    if training and not input.numel():
        raise RuntimeError(f"native_batch_norm(): there is nothing to normalise in shape {list(input.shape)}")
    result, statistics = _by_channel("batch_norm", input, *parameters, training or None, momentum, eps)
    mean, scale = (each.flatten().to(dtype) if training else each.new_empty(0, dtype=dtype) for each in statistics)
    return result, mean, scale


@composite(method=False)
def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """Standardise each channel: in training by the batch's statistics, which the running ones follow; else by those."""
    if input._spec.shape == (0,):
        return input.clone()
    return _by_channel("batch_norm", input, weight, bias, running_mean, running_var, training or None, momentum, eps)[0]


@composite(method=False)
def batch_norm_update_stats(
    input: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float
) -> tuple[Tensor, Tensor]:
    """Update the running statistics as `batch_norm` does. Returns each channel's mean and biased variance."""
    dtype = _check("batch_norm_update_stats", input, running_mean, running_var)[0]
    mean, deviation = _batch_moments(input, True, running_mean, running_var, momentum)
    return mean.flatten().to(dtype), deviation.square().flatten().to(dtype)


@composite(method=False)
def instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """`batch_norm` of each sample alone. The running statistics follow the mean of the samples'."""
    parameters, over_batch = (weight, bias, running_mean, running_var), False if use_input_stats else None
    return _by_channel("instance_norm", input.contiguous(), *parameters, over_batch, momentum, eps)[0]


def _by_group(
    input: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, has_kernel: bool
) -> tuple[Tensor, Statistics]:
    if groups < 1 or input._spec.shape[1] % groups:
        raise RuntimeError(f"group_norm(): the channels of {list(input.shape)} do not divide into {groups} groups")
    if has_kernel and tuned.enabled:
        stats = allocate(kernels.plan_groups(input._spec, groups).stats)
        return kernels._fused_group_norm(input, weight, bias, stats, eps), stats
    mean, deviation = moments_of(grouped_by(input.detach(), groups), False)
    scale = reciprocal_deviation(deviation, eps)
    return _native_group_norm(input, weight, bias, mean, scale, False, eps), (mean, scale)


@composite(method=False)
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    """Standardise each group of channels of each sample; then scale and shift each channel."""
    return _by_group(input, num_groups, weight, bias, eps, _check("group_norm", input, weight, bias)[1])[0]


@composite(method=False)
def native_group_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, N: int, C: int, HxW: int, group: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`group_norm`, with the mean and inverse deviation of each [sample, group]."""
    dtype, has_kernel = _check("group_norm", input, weight, bias)
    if (*input.shape[:2], math.prod(input.shape[2:])) != (N, C, HxW):
        raise RuntimeError(f"native_group_norm(): N={N}, C={C} and HxW={HxW} do not describe {list(input.shape)}")
    result, (mean, scale) = _by_group(input, group, weight, bias, eps, has_kernel)
    if input.requires_grad and is_grad_enabled():
        mean, deviation = moments_of(grouped_by(input, group), False)
        scale = reciprocal_deviation(deviation, eps)
    return result, mean.view(N, group).to(dtype), scale.view(N, group).to(dtype)
