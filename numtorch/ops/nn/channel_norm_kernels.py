"""The arithmetic of batch, instance and group normalisation: in tensor ops, and on the CPU, fused.

The ops see their input as [N, groups, channels of a group, *space], and differ in what their statistics span.
"""

from __future__ import annotations

import math
from typing import Any

from numtorch import dtypes
from numtorch.autograd import is_grad_enabled
from numtorch.core.device import CPU
from numtorch.core.formats import in_format, suggested_format
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.kernels import scalar
from numtorch.kernels.cpu.group_norm import plan_group_norm
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Launch
from numtorch.ops.define import Op, primitive
from numtorch.ops.fused import address, can_fuse, laid_out, widened
from numtorch.ops.pointwise import pointwise


@pointwise(
    {
        "input": lambda grad, scale: grad * scale,
        "mean": lambda grad, scale: -grad * scale,
        "scale": lambda grad, input, mean: grad * (input - mean),
        "shift": lambda grad: grad,
    },
    in_place=False,
)
def _centre_and_scale(input: Scalar, mean: Scalar, scale: Scalar, shift: Scalar) -> Scalar:
    return scalar.fma(input - mean, scale, shift)


def grouped_by(input: Tensor, groups: int) -> Tensor:
    return widened(input).unflatten(1, (groups, input.shape[1] // max(groups, 1)))


def _per_channel(values: Tensor, grouped: Tensor) -> Tensor:
    return widened(values).reshape(*grouped.shape[1:3], *[1] * (grouped.ndim - 3))


def _spanned(grouped: Tensor, over_batch: bool) -> tuple[int, ...]:
    return (0,) * over_batch + tuple(range(2, grouped.ndim))


def moments_of(grouped: Tensor, over_batch: bool) -> tuple[Tensor, Tensor]:
    dims = _spanned(grouped, over_batch)
    mean = grouped.mean(dims, True)
    return mean, grouped.var(dims, correction=0, keepdim=True) if grouped.numel() else grouped.sum(dims, True)


def _gradients(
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
        mean, variance = moments_of(grouped, over_batch)
        scale = (variance + eps).rsqrt()
    space = tuple(range(3, grouped.ndim))
    products = _centre_and_scale(grouped, mean, slopes, 0)
    sums, moments = (slopes.sum(space, True), products.sum(space, True)) if space else (slopes, products)
    moments, gain = moments * scale, scale if weight is None else scale * _per_channel(weight, grouped)
    result = None
    if needs[0] and over_batch is None:
        result = (slopes * gain).flatten(1, 2)
    elif needs[0]:
        dims = _spanned(grouped, over_batch is True)
        count = -math.prod(grouped.shape[dim] for dim in dims)
        tilt, shift = (moments * gain).sum(dims, True) * scale / count, (sums * gain).sum(dims, True) / count
        result = _centre_and_scale(grouped, mean, tilt, shift).addcmul(slopes, gain).flatten(1, 2)
    return result, moments.sum(0).flatten() if needs[1] else None, sums.sum(0).flatten() if needs[2] else None


def _define(name: str) -> Op:
    @primitive({("input", "weight", "bias"): _gradients}, name=name)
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
        gain = scale if weight is None else scale * _per_channel(weight, grouped)
        result = _centre_and_scale(grouped, mean, gain, 0 if bias is None else _per_channel(bias, grouped))
        return result.flatten(1, 2).to(input.dtype).contiguous(suggested_format(input._spec)).detach()

    return normalise


_native_batch_norm, _native_group_norm = map(_define, ("_native_batch_norm", "_native_group_norm"))


def fits_kernel(input: Tensor, *parameters: Tensor | None) -> bool:
    spec = _widened_spec(input._spec)
    for each in parameters:
        if each is not None and not (
            each._spec.ndim == 1 and each._spec.is_contiguous and each._spec.dtype is spec.dtype
        ):
            return False
    return spec.device is CPU and can_fuse(spec)


@planned
def _widened_spec(input: Spec) -> Spec:
    return in_format(input, suggested_format(input), dtypes.compute_dtype(input.dtype))


@planned
def _plan(input: Spec, is_gradient: bool) -> tuple[Spec, Spec, Launch]:
    """The layout that the kernel reads and writes, that of a value for each channel, and the launch."""
    spec, channels = _widened_spec(input), input.shape[1]
    inner = math.prod(spec.shape[2:]) if spec.is_contiguous else 1
    plan = spec.templates.plan_batch_norm_gradient if is_gradient else spec.templates.plan_batch_norm
    return spec, spec.reshaped((channels,)), plan(spec.dtype, spec.numel // channels // inner, channels, inner)


def _fused_gradients(
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    scale: Tensor,
    training: bool,
    eps: float,
    needs: Any,
) -> Any:
    if is_grad_enabled():
        mean, scale = (each.view(1, -1, *[1] * (input.ndim - 1)) for each in (mean, scale))
        return _gradients(grad, input, weight, mean, scale, training or None, eps, needs)
    spec, vector, launch = _plan(input._spec, True)
    results = allocate(spec) if needs[0] else None, allocate(vector), allocate(vector)
    operands = laid_out(grad, spec), laid_out(input, spec), mean, scale, weight
    launch(*map(address, (*results, *operands)), 0, training)
    return [result if is_needed else None for result, is_needed in zip(results, needs, strict=True)]


@primitive({("input", "weight", "bias"): _fused_gradients}, node="NativeBatchNormBackward0")
def _fused_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    scale: Tensor,
    running: tuple[Any, Any],
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """Fills `mean` and `scale`. In training it moves the running mean and variance, unseen by version counters."""
    spec, _, launch = _plan(input._spec, False)
    result, given = allocate(spec), laid_out(input, spec)
    launch(*map(address, (result, mean, scale, given, weight, bias, *running)), 0, training, momentum, eps)
    return result if spec.dtype is input.dtype else result.to(input.dtype)


def fused_batch_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, running: Any, training: bool, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    vector = _plan(input._spec, False)[1]
    mean, scale = allocate(vector), allocate(vector)
    return _fused_batch_norm(input, weight, bias, mean, scale, running, training, momentum, eps), mean, scale


@planned
def _plan_groups(input: Spec, groups: int, is_gradient: bool) -> tuple[Spec, Spec, Launch]:
    """The specs of a value for each group of each sample and of one for each channel of each, and the launch."""
    (samples, channels), inner = input.shape[:2], math.prod(input.shape[2:])
    launch = plan_group_norm(input.dtype, samples, groups, channels // groups, inner, is_gradient)
    return input.reshaped((samples, groups, *[1] * (input.ndim - 1))), input.reshaped((samples, channels)), launch


def _group_gradients(
    grad: Tensor, input: Tensor, weight: Tensor | None, mean: Tensor, scale: Tensor, eps: float, needs: Any
) -> Any:
    """The engine sums the last two over the samples."""
    if is_grad_enabled():
        return _gradients(grad, input, weight, mean, scale, False, eps, needs)
    _, by_channel, launch = _plan_groups(input._spec, mean._spec.shape[1], True)
    results, grad = (
        (allocate(input._spec) if needs[0] else None, allocate(by_channel), allocate(by_channel)),
        grad.contiguous(),
    )
    launch(*map(address, results), grad._ptr, input._ptr, mean._ptr, scale._ptr, address(weight))
    return results


@primitive({("input", "weight", "bias"): _group_gradients}, node="NativeGroupNormBackward0", is_flat=True)
def _fused_group_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, scale: Tensor, eps: float
) -> Tensor:
    """Fills `mean` and `scale`."""
    result, launch = allocate(input._spec), _plan_groups(input._spec, mean._spec.shape[1], False)[2]
    launch(result._ptr, mean._ptr, scale._ptr, input._ptr, address(weight), address(bias), eps)
    return result


def fused_group_norm(
    input: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor] | None:
    """None if the kernel does not serve."""
    spec = input._spec
    if not (spec.is_contiguous and can_fuse(spec) and fits_kernel(input, weight, bias)):
        return None
    by_group = _plan_groups(spec, groups, False)[0]
    mean, scale = allocate(by_group), allocate(by_group)
    return _fused_group_norm(input, weight, bias, mean, scale, eps), mean, scale
