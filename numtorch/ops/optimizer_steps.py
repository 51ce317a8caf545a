"""Optimizer updates as single passes over a parameter and its state."""

from __future__ import annotations

import math

from numtorch import dtypes
from numtorch.core import overlap
from numtorch.core.iterator import TensorIterator
from numtorch.core.spec import Spec, check_same_device, check_same_dtype, planned
from numtorch.core.tensor import Tensor
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Launch
from numtorch.ops.arithmetic import lerp_scalar
from numtorch.ops.define import primitive
from numtorch.ops.fused import require_floating


@planned
def _plan_adam(maximize: bool, decays_gradient: bool, grad: Spec, *updated: Spec) -> Launch:
    op, dtype = "adam_step_", grad.dtype
    require_floating(op, grad)
    check_same_device(op, grad, *updated)
    check_same_dtype(op, grad, *updated)

    def body(*given: Scalar) -> tuple[Scalar, ...]:
        values = [value.to(dtypes.compute_dtype(dtype)) for value in given]
        step_size, correction, rate1, beta2, rate2, eps, decay, g, parameter, mean, square, *peak = values
        g = -g if maximize else g
        if decays_gradient:
            g = scalar.fma(parameter, decay, g)
        else:
            parameter = parameter * decay
        mean = lerp_scalar(mean, g, rate1)
        square = scalar.fma(rate2 * g, g, square * beta2)
        peak = [scalar.maximum(each, square) for each in peak]
        parameter -= step_size * mean / scalar.fma(scalar.sqrt(peak[0] if peak else square), correction, eps)
        return tuple(value.to(dtype) for value in (parameter, mean, square, *peak))

    return TensorIterator(op, *[float] * 7, grad, *updated).plan_map(body, *updated)


@primitive(method=False, is_flat=True)
def adam_step_(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: float,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    decoupled: bool,
    maximize: bool,
    max_exp_avg_sq: Tensor | None,
) -> Tensor:
    """Adam's update number `step`, counted from 1. With `decoupled` it is AdamW's; with `max_exp_avg_sq`, AMSGrad's."""
    updated = (param, exp_avg, exp_avg_sq) if max_exp_avg_sq is None else (param, exp_avg, exp_avg_sq, max_exp_avg_sq)
    decays_gradient = weight_decay != 0 and not decoupled
    launch = _plan_adam(maximize, decays_gradient, grad._spec, *[tensor._spec for tensor in updated])
    for tensor in updated:
        overlap.begin_write("adam_step_", tensor)
    addresses = [tensor._ptr for tensor in updated]
    step_size, correction = lr / (1 - beta1**step), 1 / math.sqrt(1 - beta2**step)
    decay = weight_decay if decays_gradient else 1 - lr * weight_decay
    launch(*addresses, step_size, correction, 1 - beta1, beta2, 1 - beta2, eps, decay, grad._ptr, *addresses)
    return param
