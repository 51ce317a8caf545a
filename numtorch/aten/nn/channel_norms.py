"""The primitives of batch and group normalisation, in tensor ops. The statistics of halves are of float32.

Both see their input as [N, groups, channels of a group, *space], and differ in what their statistics span.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import IMPLICIT, BackwardCall, batching, primitive, require_floating, widened
from numtorch.aten.define.batching import batching_rule
from numtorch.aten.define.pointwise import pointwise
from numtorch.aten.define.tuned import checked
from numtorch.aten.reductions.scaling import reciprocal_deviation, with_derivatives
from numtorch.core import Tensor
from numtorch.core.batching import Call
from numtorch.core.formats import suggested_format
from numtorch.core.spec import Spec, check_same_device, check_same_dtype, check_shape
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


def per_group(values: Tensor, grouped: Tensor) -> Tensor:
    """A statistic of each [group], or [sample, group], shaped to broadcast."""
    return widened(values).reshape(*(1, *values.shape)[-2:], *[1] * (grouped.ndim - 2))


def spanned(grouped: Tensor, over_batch: bool) -> tuple[int, ...]:
    return (0,) * over_batch + tuple(range(2, grouped.ndim))


def _moments(grouped: Tensor, over_batch: bool) -> tuple[Tensor, Tensor]:
    """The means and the standard deviations, whose squares may be out of range."""
    dims = spanned(grouped, over_batch)
    return grouped.mean(dims), grouped.std(dims, correction=0) if grouped.numel() else grouped.sum(dims)


def tracked_moments(
    input: Tensor, over_batch: bool, running_mean: Tensor | None, running_var: Tensor | None, momentum: float
) -> tuple[Tensor, Tensor]:
    """Each channel's `_moments`, towards which the running statistics move.

    As in PyTorch, version counters do not see that.
    """
    mean, deviation = _moments(grouped_by(input.detach(), input.shape[1]), over_batch)
    if input.numel() and (running_mean is not None or running_var is not None):
        count = input.numel() // mean.numel()
        for running, values in (
            (running_mean, mean),
            (running_var, deviation.square() * (count / (count - 1) if count > 1 else math.nan)),
        ):
            if running is not None:
                value = (values if over_batch else values.mean(0)).view(running.shape)
                running.data.copy_(widened(running.detach()) * (1 - momentum) + value * momentum)
    return mean, deviation


def _normalised(input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, scale: Tensor) -> Any:
    grouped = grouped_by(input, mean.shape[-1])
    gain, shift = (usual if each is None else _per_channel(each, grouped) for each, usual in ((weight, 1), (bias, 0)))
    result = _centre_and_scale(grouped, per_group(mean, grouped), per_group(scale, grouped), gain, shift)
    return result.flatten(1, 2).to(input.dtype).contiguous(suggested_format(input._spec)), mean, scale


def _gradients(
    grad: Tensor, input: Tensor, weight: Tensor | None, mean: Tensor, scale: Tensor, are_constant: bool, needs: Any
) -> Any:
    grouped, slopes = grouped_by(input, mean.shape[-1]), grouped_by(grad, mean.shape[-1])
    dims, space = spanned(grouped, mean.ndim == 1), tuple(range(3, grouped.ndim))
    mean, scale = per_group(mean, grouped), per_group(scale, grouped)
    mean, scale = (mean, scale) if are_constant else with_derivatives(grouped, mean, scale, dims)
    products = _centre_and_scale(grouped, mean, scale, slopes, 0)
    sums, moments = (slopes.sum(space, True), products.sum(space, True)) if space else (slopes, products)
    gain, result = scale if weight is None else scale * _per_channel(weight, grouped), None
    if needs[0] and are_constant:
        result = (slopes * gain).flatten(1, 2).to(input.dtype)
    elif needs[0]:
        count = -math.prod(grouped.shape[dim] for dim in dims)
        tilt, shift = (moments * gain).sum(dims, True) / count, (sums * gain).sum(dims, True) / count
        result = (
            _centre_and_scale(grouped, mean, scale, tilt, shift).addcmul(slopes, gain).flatten(1, 2).to(input.dtype)
        )
    return result, moments.sum(0).flatten() if needs[1] else None, sums.sum(0).flatten() if needs[2] else None


def check_channels(op: str, input: Spec, *parameters: Spec | None) -> None:
    """Halves may have parameters of float32."""
    require_floating(op, input)
    check_same_device(op, input, *parameters)
    check_same_dtype(op, *parameters)
    if input.ndim < 2:
        raise RuntimeError(f"{op}(): expected a batch and channels, got shape {list(input.shape)}")
    for spec in filter(None, parameters):
        if spec.numel != input.shape[1] or spec.dtype not in (input.dtype, dtypes.compute_dtype(input.dtype)):
            raise RuntimeError(f"{op}(): expected a value of {input.dtype} for {input.shape[1]} channels, got {spec}")


def _check_batch(input: Spec, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: bool) -> None:
    check_channels("batch_norm", input, weight, bias, running_mean, running_var)
    if training and (running_mean is None) != (running_var is None):
        raise ValueError("batch_norm(): give both running_mean and running_var, or neither")
    if not training and (running_mean is None or running_var is None):
        raise RuntimeError(
            "batch_norm(): running_mean and running_var are needed where the input's statistics are not used"
        )


def _from_running(mean: Any, variance: Any, eps: float) -> tuple[Tensor, Tensor]:
    return widened(mean).flatten().clone(), (widened(variance).flatten() + eps).rsqrt()


def _check_batch_backward(
    grad_out: Spec, input: Spec, weight: Any, save_mean: Any, save_invstd: Any, train: bool
) -> None:
    check_channels(op := "native_batch_norm_backward", input, weight)
    check_shape(op, "a gradient", grad_out, input.shape)
    if train and any(spec is None or spec.shape != input.shape[1:2] for spec in (save_mean, save_invstd)):
        raise RuntimeError(f"{op}(): in training, save_mean and save_invstd need a value for each channel")


@checked(_check_batch_backward)
@primitive(IMPLICIT, overloads="default(grad_out, input, ...)")
def native_batch_norm_backward(
    grad_out: Tensor, input: Tensor, weight: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None,
    save_mean: Tensor | None, save_invstd: Tensor | None, train: bool, eps: float, output_mask: Sequence[bool],
) -> tuple[Any, Any, Any]:  # fmt: skip
    saved: Any = (
        (save_mean, save_invstd) if train or running_mean is None else _from_running(running_mean, running_var, eps)
    )
    return _gradients(grad_out, input, weight, saved[0], saved[1], not train, output_mask)


_batch_gradients = BackwardCall(
    "native_batch_norm_backward",
    running_mean="None",
    running_var="None",
    save_mean="result1",
    save_invstd="result2",
    train="training",
)


@checked(_check_batch)
@primitive(
    {("input", "weight", "bias"): _batch_gradients},
    node="NativeBatchNormBackward0",
    writes=("running_mean", "running_var"),
    overloads="no_stats(input, weight, bias, training, momentum, eps); "
    "default(input, weight, bias, running_mean: Tensor, running_var: Tensor, ...)",
)
def _native_batch_norm_legit(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None,
    training: bool, momentum: float, eps: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """It returns the statistics that it used outside training too, since the running ones may move before backward."""
    if not training:
        return _normalised(input, weight, bias, *_from_running(running_mean, running_var, eps))
    mean, deviation = tracked_moments(input, True, running_mean, running_var, momentum)
    return _normalised(input, weight, bias, mean, reciprocal_deviation(deviation, eps))


def _check_groups(input: Spec, weight: Spec | None, bias: Spec | None, N: int, C: int, HxW: int, group: int) -> None:
    check_channels("group_norm", input, weight, bias)
    if (*input.shape[:2], math.prod(input.shape[2:])) != (N, C, HxW):
        raise RuntimeError(f"native_group_norm(): N={N}, C={C} and HxW={HxW} do not describe {list(input.shape)}")
    if group < 1 or C % group:
        raise RuntimeError(f"group_norm(): the channels of {list(input.shape)} do not divide into {group} groups")


def _check_groups_backward(grad_out: Spec, input: Spec, mean: Spec, rstd: Spec, group: int) -> None:
    check_shape(op := "native_group_norm_backward", "a gradient", grad_out, input.shape)
    for spec in (mean, rstd):
        check_shape(op, "statistics", spec, (*input.shape[:1], group))


@checked(_check_groups_backward)
@primitive(IMPLICIT, overloads="default(grad_out, input, ...)")
def native_group_norm_backward(
    grad_out: Tensor, input: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, N: int, C: int, HxW: int,
    group: int, output_mask: Sequence[bool],
) -> tuple[Any, Any, Any]:  # fmt: skip
    return _gradients(grad_out, input, weight, mean, rstd, False, output_mask)


@checked(_check_groups)
@primitive(
    {("input", "weight", "bias"): BackwardCall("native_group_norm_backward", mean="result1", rstd="result2")},
    name="native_group_norm.default",
    overloads="default(input, ...)",
)
def _native_group_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, N: int, C: int, HxW: int, group: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    mean, deviation = _moments(grouped_by(input, group), False)
    return _normalised(input, weight, bias, mean, reciprocal_deviation(deviation, eps))


def _batched_affine(call: Call, normal: Tensor, weight: Any, bias: Any) -> Tensor:
    shape = call.size, 1, -1, *[1] * (call.arguments["input"].ndim - 2)
    result = normal if weight is None else normal * call.all(weight).reshape(shape)
    return (result if bias is None else result + call.all(bias).reshape(shape)).to(call.arguments["input"].dtype)


@batching_rule(_native_batch_norm_legit)
def _batched_batch_norm(call: Call, input: Tensor, training: bool, **given: Any) -> Any:
    """Each sample's channels become channels of their own."""
    per_channel = {name: each for name, each in given.items() if isinstance(each, Tensor)}
    running = [each for name, each in per_channel.items() if name.startswith("running") and training]
    if running and not call.has(input, *running):  # only the weight or the bias differs
        result, *statistics = call.run(weight=None, bias=None)
        return _batched_affine(call, result, given["weight"], given["bias"]), *map(call.all, statistics)
    for each in running:
        if not call.has(each):
            call.level.refuse_write(call.op, each)
    if input.ndim < 2 or not call.size or not all(call.all(each).is_contiguous() for each in running):
        return NotImplemented
    changes = {name: call.all(each).flatten() for name, each in per_channel.items()}
    result, *statistics = call.run(input=call.all(input).transpose(0, 1).flatten(1, 2), **changes)
    sizes = call.size, input.shape[1]
    return result.unflatten(1, sizes).transpose(0, 1), *(each.view(sizes) for each in statistics)


@batching_rule(_native_group_norm)
def _batched_group_norm(call: Call, input: Tensor, weight: Any, bias: Any, N: int, **_: Any) -> Any:
    if input.ndim < 2:
        return NotImplemented
    images = batching.folded(call, input)
    if not call.has(weight, bias):
        return batching.unfolded(call, call.run(input=images, N=call.size * N), N)
    plain = call.run(input=widened(images), weight=None, bias=None, N=call.size * N)
    result, *statistics = batching.unfolded(call, plain, N)
    return _batched_affine(call, result, weight, bias), *statistics
