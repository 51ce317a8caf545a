"""Softmax and log-softmax."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import IMPLICIT, Op, batching, composite, primitive, require_floating
from numtorch.aten.define.tuned import CPU_AND_CUDA, Runner, can_fuse, checked, contiguous_like, launcher, tuned
from numtorch.core import DispatchKey, DType, Out, Spec, Tensor, wrap_dim
from numtorch.core.spec import check_shape
from numtorch.kernels.space import Launch

# From the spec, the sizes before, along and after `dim`, `is_log` and `is_gradient`, to a launch, or None to decline.
SoftmaxPlan = Callable[[Spec, int, int, int, bool, bool], Launch | None]


def _define(name: str, is_log: bool) -> tuple[Op, Op]:
    def check(input: Spec, dim: int) -> None:
        wrap_dim(name, dim, input.ndim)
        require_floating(name, input)

    @checked(lambda grad_output, output: check_shape(name, "a gradient", grad_output, output.shape))
    @primitive(IMPLICIT, name=f"_{name}_backward_data", function=True, batching=batching.along_dim)
    def backward(grad_output: Tensor, output: Tensor, dim: int, input_dtype: DType) -> Tensor:
        grad = grad_output
        if output.dtype in dtypes.HALVES:
            return backward(grad.float(), output.float(), dim, dtypes.float32).to(input_dtype)
        slopes = (
            grad - output.exp() * grad.sum(dim, True) if is_log else (grad - (grad * output).sum(dim, True)) * output
        )
        return slopes.to(input_dtype)

    def tangent(op: Any, arguments: dict[str, Any], given: dict[str, Any], results: Any) -> list[Tensor]:
        slopes, dim, (result,) = given["input"].to(results[0].dtype), arguments["dim"], results
        if is_log:
            return [slopes - (result.exp() * slopes).sum(dim, True)]
        return [backward(slopes, result, dim, result.dtype)]  # the Jacobian is symmetric

    @checked(check)
    @primitive(
        lambda grad, result, dim, input_spec: backward(grad, result, dim, input_spec.dtype),
        name=f"_{name}",
        batching=batching.along_dim,
        jvp=tangent,
    )
    def forward(input: Tensor, dim: int, half_to_float: bool) -> Tensor:
        if input.dtype in dtypes.HALVES:
            return forward(input.float(), dim, False).to(dtypes.float32 if half_to_float else input.dtype)
        input = input.contiguous()
        shifted = input - input.amax(dim, True) if input.numel() else input
        weights = shifted.exp()
        return shifted - weights.sum(dim, True).log() if is_log else weights / weights.sum(dim, True)

    return forward, backward


_softmax, _softmax_backward_data = _define("softmax", False)
_log_softmax, _log_softmax_backward_data = _define("log_softmax", True)


def _fused(plan: SoftmaxPlan, is_log: bool, dim: int, *operands: Spec) -> Runner | None:
    spec, dim = contiguous_like(operands[-1]), wrap_dim("softmax", dim, operands[-1].ndim)
    if not (spec.ndim and can_fuse(spec)) or (operands[0].shape, operands[0].device) != (spec.shape, spec.device):
        return None
    sizes = math.prod(spec.shape[:dim]), spec.shape[dim], math.prod(spec.shape[dim + 1 :])
    if not (launch := plan(spec, *sizes, is_log, len(operands) > 1)):
        return None
    run = launcher(launch, [spec], [spec] * len(operands))
    return (lambda grad, output, *_: run(grad, output)) if len(operands) > 1 else lambda input, *_: run(input)


def tuned_softmax(plan: SoftmaxPlan, *devices: DispatchKey) -> None:
    """Register one family of kernels for both ops, and for their gradients."""

    def register(forward: Op, backward: Op, is_log: bool) -> None:
        @tuned(forward, *devices)
        def of_forward(input: Spec, dim: int, half_to_float: bool) -> Runner | None:
            return None if half_to_float else _fused(plan, is_log, dim, input)

        @tuned(backward, *devices)
        def of_backward(grad_output: Spec, output: Spec, dim: int, input_dtype: DType) -> Runner | None:
            return _fused(plan, is_log, dim, grad_output, output) if input_dtype is output.dtype else None

    register(_softmax, _softmax_backward_data, False)
    register(_log_softmax, _log_softmax_backward_data, True)


def _along_rows(spec: Spec, outer: int, length: int, inner: int, is_log: bool, is_gradient: bool) -> Launch | None:
    return spec.templates.plan_softmax(spec.dtype, outer, length, is_log, is_gradient) if inner == 1 else None


tuned_softmax(_along_rows, *CPU_AND_CUDA)


@primitive(
    lambda grad, result, dim: _softmax_backward_data(grad, result, dim, result.dtype), batching=batching.along_dim
)
def _safe_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """`softmax`, where a row of -inf gives zeros."""
    is_void = (input == -math.inf).all(dim, True)
    return softmax(input.masked_fill(is_void, 0), dim, dtype).masked_fill(is_void, 0)


@composite(out=Out.EXACT, overloads="int")
def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """exp(input) over its sum along `dim`, after conversion to `dtype`."""
    return _softmax(input.to(dtype) if dtype else input, dim, False)


@composite(out=Out.EXACT, overloads="int")
def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    return _log_softmax(input.to(dtype) if dtype else input, dim, False)
