"""Batch and group normalisation by the CPU's kernels. Beside halves, their parameters and statistics are float32."""

from __future__ import annotations

import math
from typing import Any

from numtorch import dtypes
from numtorch.aten.define.tuned import Runner, laid_out, launcher, lie_alike, tuned
from numtorch.aten.nn.channel_norms import (
    _native_batch_norm_legit,
    _native_group_norm,
    native_batch_norm_backward,
    native_group_norm_backward,
)
from numtorch.core import DispatchKey, DType, Spec, Tensor, overlap
from numtorch.core.formats import in_format, suggested_format
from numtorch.kernels.cpu import batch_norm, group_norm
from numtorch.kernels.cpu.column_norm import plan_column_norm, plan_inference
from numtorch.kernels.space import Launch

LONG_ROW = 32  # shorter planes would leave a map's vectors part empty
MANY_ROWS = 512  # from here on threads share the rows, and not the channels


def _layout(input: Spec, *parameters: Spec | None) -> Spec | None:
    """The layout that the kernels read and write, if they serve."""
    fit = all(x.shape == input.shape[1:2] and x.dtype in (input.dtype, _wide(input)) for x in filter(None, parameters))
    return in_format(input, suggested_format(input)) if fit and input.ndim > 1 and input.numel else None


def _wide(spec: Spec) -> DType:
    return dtypes.compute_dtype(spec.dtype)


def _vectors(input: Spec, *parameters: Spec | None) -> list[Spec | None]:
    return [each and input.reshaped(each.shape, _wide(input)) for each in parameters]


def _over_channels(spec: Spec, is_gradient: bool, is_training: bool = True) -> Launch:
    channels, inner = spec.shape[1], math.prod(spec.shape[2:]) if spec.is_contiguous else 1
    outer = spec.numel // channels // inner
    if not is_training and (inner >= LONG_ROW or inner == 1):
        return plan_inference(spec.dtype, outer, channels, inner)
    if inner == 1 and outer >= max(channels, MANY_ROWS):
        return plan_column_norm(spec.dtype, 1, outer, channels, 1, is_gradient)
    if is_gradient:
        return batch_norm.plan_batch_norm_gradient(spec.dtype, outer, channels, inner)
    return batch_norm.plan_batch_norm(spec.dtype, outer, channels, inner, is_training)


def _over_groups(spec: Spec, groups: int, is_gradient: bool) -> Launch:
    samples, channels, inner = *spec.shape[:2], math.prod(spec.shape[2:])
    if spec.is_contiguous:
        return group_norm.plan_group_norm(spec.dtype, samples, groups, channels // groups, inner, is_gradient)
    return plan_column_norm(spec.dtype, samples, inner, channels, channels // groups, is_gradient)


@tuned(_native_batch_norm_legit, DispatchKey.CPU)
def by_channel(
    input: Spec, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: bool
) -> Runner | None:
    if not (spec := _layout(input, weight, bias, running_mean, running_var)):
        return None
    vector, running = spec.reshaped(spec.shape[1:2], _wide(spec)), _vectors(spec, running_mean, running_var)
    kernel = launcher(
        _over_channels(spec, False, training), [spec, vector, vector], [spec, *_vectors(spec, weight, bias), *running]
    )
    if not training or not (running_mean or running_var):
        return lambda *given: kernel(*given[:5], 0, *given[5:])

    def in_place(*given: Any) -> Any:
        for statistic in given[3:5]:
            if statistic is not None and statistic._storage._is_read_only:
                overlap.begin_write("batch_norm", statistic)  # which refuses
        return kernel(*given[:5], 0, *given[5:])

    def through_copies(*given: Any) -> Any:
        copies = [each if each is None else laid_out(each, vector) for each in given[3:5]]
        results = kernel(*given[:3], *copies, 0, *given[5:])
        for statistic, copy in zip(given[3:5], copies, strict=True):
            if statistic is not copy:
                statistic.data.copy_(copy)
        return results

    return in_place if all(lie_alike(each, vector) for each in (running_mean, running_var) if each) else through_copies


@tuned(native_batch_norm_backward, DispatchKey.CPU)
def by_channel_backward(input: Spec, weight: Any, running_mean: Any, save_mean: Any, output_mask: Any) -> Runner | None:
    if running_mean or not (spec := save_mean and _layout(input, weight, save_mean)):
        return None
    vector = spec.reshaped(spec.shape[1:2], _wide(spec))
    results = spec if output_mask[0] else None, vector, vector
    kernel = launcher(_over_channels(spec, True), results, [spec, spec, vector, vector, *_vectors(spec, weight)])

    def run(
        grad: Tensor, given: Tensor, weight: Any, _: Any, __: Any, mean: Any, scale: Any, train: bool, *rest: Any
    ) -> Any:
        slopes, by_weight, by_bias = kernel(grad, given, mean, scale, weight, 0, train)
        return slopes, by_weight if output_mask[1] else None, by_bias if output_mask[2] else None

    return run


@tuned(_native_group_norm, DispatchKey.CPU)
def by_group(input: Spec, weight: Spec | None, bias: Spec | None, group: int) -> Runner | None:
    if not (spec := _layout(input, weight, bias)):
        return None
    statistic = spec.reshaped((spec.shape[0], group), _wide(spec))
    run = launcher(
        _over_groups(spec, group, False), [spec, statistic, statistic], [spec, *_vectors(spec, weight, bias)]
    )
    return lambda given, weight, bias, *rest: run(given, weight, bias, rest[-1])


@tuned(native_group_norm_backward, DispatchKey.CPU)
def by_group_backward(input: Spec, weight: Spec | None, group: int, output_mask: Any) -> Runner | None:
    if not (spec := _layout(input, weight)) or group < 1 or spec.shape[1] % group:
        return None
    statistic, sums = spec.reshaped((spec.shape[0], group), _wide(spec)), spec.reshaped(spec.shape[:2], _wide(spec))
    results = spec if output_mask[0] else None, sums, sums
    kernel = launcher(
        _over_groups(spec, group, True), results, [spec, spec, statistic, statistic, *_vectors(spec, weight)]
    )

    def run(*given: Any) -> Any:
        slopes, by_weight, by_bias = kernel(*given[:5])
        return slopes, by_weight.sum(0) if output_mask[1] else None, by_bias.sum(0) if output_mask[2] else None

    return run
