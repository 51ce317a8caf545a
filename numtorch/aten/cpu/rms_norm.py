"""RMS norm by the CPU's kernels for layer norm, which then subtract no mean."""

from __future__ import annotations

import functools

from numtorch.aten.define.tuned import Runner, can_fuse, contiguous_like, launcher, tuned
from numtorch.aten.nn.layer_norm import _fused_rms_norm, _fused_rms_norm_backward, as_rows, epsilon, fused_gradients
from numtorch.core import DispatchKey, Shape, Spec
from numtorch.dtypes import compute_dtype
from numtorch.kernels.cpu.layer_norm import plan_layer_norm, plan_layer_norm_gradient


@tuned(_fused_rms_norm, DispatchKey.CPU)
def forward(input: Spec, normalized_shape: Shape, weight: Spec | None) -> Runner | None:
    if not (can_fuse(input) and input.is_contiguous) or (
        None if weight is None else weight.dtype not in (input.dtype, compute_dtype(input.dtype))
    ):
        return None
    (count, length, statistic), least = as_rows(input, normalized_shape), epsilon(input.dtype)
    launch = plan_layer_norm(input.dtype, count, length, None if weight is None else weight.dtype, None, centres=False)
    run = launcher(launch, [input, None, statistic], [input, contiguous_like(weight), None])
    return lambda input, _, weight, eps: run(input, weight, None, least if eps is None else eps)[::2]


@tuned(_fused_rms_norm_backward, DispatchKey.CPU)
def backward(input: Spec, normalized_shape: Shape, weight: Spec | None) -> Runner | None:
    run = fused_gradients(
        functools.partial(plan_layer_norm_gradient, centres=False), input, normalized_shape, False, weight
    )
    return run and (lambda grad, input, _, scale, weight, needs: run(grad, input, None, scale, weight, None, needs)[:2])
