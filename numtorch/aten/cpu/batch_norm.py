"""Batch and group normalisation by the CPU's kernels. Each op fills `stats`, [2, ...], with its means and scales."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.aten.define.decorators import primitive
from numtorch.aten.define.tuned import address, laid_out
from numtorch.aten.nn.channel_norm_formulas import gradients_in_ops
from numtorch.autograd import is_grad_enabled
from numtorch.core.device import CPU
from numtorch.core.formats import in_format, suggested_format
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.kernels.cpu import batch_norm, group_norm
from numtorch.kernels.cpu.column_norm import plan_column_norm
from numtorch.kernels.space import Launch

MANY_ROWS = 512  # from here on threads share the rows, and not the channels


class Plan(NamedTuple):
    layout: Spec  # that the kernel reads and writes
    stats: Spec
    scales_at: int  # in bytes
    parameter_grad: Spec
    launch: Launch


def serves(input: Spec, parameters: tuple[Spec | None, ...]) -> bool:
    wide = dtypes.compute_dtype(input.dtype)
    fit = all(spec.ndim == 1 and spec.is_contiguous and spec.dtype is wide for spec in filter(None, parameters))
    return fit and input.device is CPU and input.numel > 0


def _layout(input: Spec) -> Spec:
    return in_format(input, suggested_format(input), dtypes.compute_dtype(input.dtype))


@planned
def plan_channels(input: Spec, is_gradient: bool = False) -> Plan:
    spec, channels = _layout(input), input.shape[1]
    inner = math.prod(spec.shape[2:]) if spec.is_contiguous else 1
    plan = batch_norm.plan_batch_norm_gradient if is_gradient else batch_norm.plan_batch_norm
    stats = spec.reshaped((2, 1, channels, *[1] * (spec.ndim - 1)))
    outer = spec.numel // channels // inner
    if inner == 1 and outer >= max(channels, MANY_ROWS):
        launch = plan_column_norm(spec.dtype, 1, outer, channels, 1, is_gradient)
    else:
        launch = plan(spec.dtype, outer, channels, inner)
    return Plan(spec, stats, stats.nbytes // 2, spec.reshaped((channels,)), launch)


@planned
def plan_groups(input: Spec, groups: int, is_gradient: bool = False) -> Plan:
    """The engine sums the parameters' gradients over the samples."""
    spec, (samples, channels) = _layout(input), input.shape[:2]
    stats = spec.reshaped((2, samples, groups, *[1] * (spec.ndim - 1)))
    inner, members = math.prod(spec.shape[2:]), channels // groups
    if spec.is_contiguous:
        launch = group_norm.plan_group_norm(spec.dtype, samples, groups, members, inner, is_gradient)
    else:
        launch = plan_column_norm(spec.dtype, samples, inner, channels, members, is_gradient)
    return Plan(spec, stats, stats.nbytes // 2, spec.reshaped((samples, channels)), launch)


def _gradients(
    plan: Plan, grad: Tensor, input: Tensor, weight: Tensor | None, stats: Tensor, needs: Any, *rest: int
) -> Any:
    layout, _, scales_at, parameter_grad, launch = plan
    results = allocate(layout) if needs[0] else None, allocate(parameter_grad), allocate(parameter_grad)
    grad, input = laid_out(grad, layout), laid_out(input, layout)
    launch(*map(address, results), grad._ptr, input._ptr, stats._ptr, stats._ptr + scales_at, address(weight), *rest)
    return results


def _channel_gradients(
    grad: Tensor, input: Tensor, weight: Tensor | None, stats: Tensor, training: bool, eps: float, needs: Any
) -> Any:
    if is_grad_enabled():
        return gradients_in_ops(grad, input, weight, stats[0], stats[1], training or None, eps, needs)
    return _gradients(plan_channels(input._spec, True), grad, input, weight, stats, needs, 0, training)


@primitive({("input", "weight", "bias"): _channel_gradients}, node="NativeBatchNormBackward0")
def _fused_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    stats: Tensor,
    running: tuple[Any, Any],
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """In training it moves the running mean and variance, unseen by version counters."""
    layout, _, scales_at, _, launch = plan_channels(input._spec)
    result, given = allocate(layout), laid_out(input, layout)
    launch(
        result._ptr, stats._ptr, stats._ptr + scales_at, given._ptr, address(weight), address(bias),
        address(running[0]), address(running[1]), 0, training, momentum, eps,
    )  # fmt: skip
    return result if layout.dtype is input._spec.dtype else result.to(input.dtype)


def _group_gradients(grad: Tensor, input: Tensor, weight: Tensor | None, stats: Tensor, eps: float, needs: Any) -> Any:
    if is_grad_enabled():
        return gradients_in_ops(grad, input, weight, stats[0], stats[1], False, eps, needs)
    return _gradients(plan_groups(input._spec, stats._spec.shape[2], True), grad, input, weight, stats, needs)


@primitive({("input", "weight", "bias"): _group_gradients}, node="NativeGroupNormBackward0")
def _fused_group_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, stats: Tensor, eps: float) -> Tensor:
    layout, _, scales_at, _, launch = plan_groups(input._spec, stats._spec.shape[2])
    result, given = allocate(layout), laid_out(input, layout)
    launch(result._ptr, stats._ptr, stats._ptr + scales_at, given._ptr, address(weight), address(bias), eps)
    return result if layout.dtype is input._spec.dtype else result.to(input.dtype)
