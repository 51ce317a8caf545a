"""A batch norm whose batch is spread over ranks, in any shares."""

from __future__ import annotations

from typing import Any

from numtorch import dtypes
from numtorch.aten.shape.cat import stack
from numtorch.autograd import no_grad
from numtorch.autograd.function import Function, once_differentiable
from numtorch.core import Tensor
from numtorch.distributed._collectives import all_gather_into_tensor, all_reduce
from numtorch.distributed._world import get_world_size
from numtorch.nn import functional as F


def _but_channels(input: Tensor) -> list[int]:
    return [0, *range(2, input.ndim)]


def _moments(input: Tensor, group: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and biased variance. Ranks send centred moments, which keep their digits under a large mean."""
    wide = input.to(dtypes.compute_dtype(input.dtype))
    if input.numel():
        mean, variance = wide.mean(_but_channels(input)), wide.var(_but_channels(input), correction=0)
    else:
        mean = variance = wide.new_zeros(input.shape[1])
    own = stack([mean.new_full(mean.shape, input.numel() // max(len(mean), 1)), mean, variance])
    all_gather_into_tensor(every := own.new_empty(get_world_size(group), *own.shape), own, group)
    counts, means, variances = every.unbind(1)
    shares = counts / (count := counts.sum(0))
    mean = (shares * means).sum(0)
    return count, mean, (shares * (variances + (means - mean).square())).sum(0)


class _Normalise(Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Any, bias: Any, moments: tuple[Tensor, ...], eps: float, group: Any
    ) -> Tensor:
        count, mean, variance = moments
        ctx.save_for_backward(input, weight)
        ctx.group, ctx.statistics = group, (count, mean, (variance + eps).rsqrt())
        weight, bias = (each if each is None else each.to(mean.dtype) for each in (weight, bias))
        return F.batch_norm(input, mean, variance, weight, bias, False, 0.0, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight), (count, mean, scale) = ctx.saved_tensors, ctx.statistics
        lined, dims = (-1, *[1] * (input.ndim - 2)), _but_channels(input)
        centred = input - mean.view(lined)
        sums = stack([grad.sum(dims, dtype=mean.dtype), (grad * centred).sum(dims)])
        # These are this rank's share, like the gradients of all other parameters.
        found: list[Any] = [None, sums[1] * scale, sums[0].clone()]
        if ctx.needs_input_grad[0]:
            all_reduce(sums, group=ctx.group)
            gain = scale if weight is None else scale * weight
            shift, slope = sums * (-gain / count)
            found[0] = centred.mul_((slope * scale * scale).view(lined)).add_(shift.view(lined))
            found[0].addcmul_(grad, gain.view(lined))
        needed = [each if is_needed else None for each, is_needed in zip(found, ctx.needs_input_grad, strict=False)]
        return *needed, None, None, None


def over_ranks(
    input: Tensor, running_mean: Any, running_var: Any, weight: Any, bias: Any, momentum: float, eps: float, group: Any
) -> Tensor:
    with no_grad():
        count, mean, variance = moments = _moments(input, group)
        if running_mean is not None:
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / (count - 1).clamp(min=1)).to(running_var.dtype), momentum)
    return _Normalise.apply(input, weight, bias, moments, eps, group)
