"""Softmax and log-softmax."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numtorch import dtypes
from numtorch.autograd import is_grad_enabled
from numtorch.core.shapes import wrap_dim
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.dtypes import DType
from numtorch.kernels.cpu import rows
from numtorch.kernels.cpu import softmax as kernels
from numtorch.kernels.cpu.launch import Launch
from numtorch.kernels.jit.arguments import pointer
from numtorch.ops.define import composite, primitive
from numtorch.ops.fused import can_fuse, require_floating


@planned
def _plan(kernel: Callable[..., Any], spec: Spec, inputs: int) -> tuple[Spec, Launch]:
    length = spec.shape[-1]
    return spec.reshaped(spec.shape), rows.plan_rows(
        kernel, rows.divide_rows(spec.numel // length, length), *[pointer(spec.dtype)] * (1 + inputs)
    )


def _over_rows(kernel: Callable[..., Any], *inputs: Tensor) -> Tensor:
    """The inputs have one shape and dtype."""
    dense = [tensor.contiguous() for tensor in inputs]
    spec, launch = _plan(kernel, inputs[0]._spec, len(inputs))
    result = allocate(spec)
    launch(result._ptr, *[tensor._ptr for tensor in dense])
    return result


def _softmax_gradient(grad: Tensor, result: Tensor) -> Tensor:
    if is_grad_enabled():
        return (grad - (grad * result).sum(-1, True)) * result
    return _over_rows(kernels.softmax_gradient, grad, result)


def _log_softmax_gradient(grad: Tensor, result: Tensor) -> Tensor:
    if is_grad_enabled():
        return grad - result.exp() * grad.sum(-1, True)
    return _over_rows(kernels.log_softmax_gradient, grad, result)


@primitive(_softmax_gradient)
def _softmax(input: Tensor) -> Tensor:
    return _over_rows(kernels.softmax, input)


@primitive(_log_softmax_gradient)
def _log_softmax(input: Tensor) -> Tensor:
    return _over_rows(kernels.log_softmax, input)


def _normalise(op: str, input: Tensor, dim: int, dtype: DType | None) -> Tensor:
    input = input.to(dtype) if dtype else input
    spec, is_log = input._spec, op == "log_softmax"
    if wrap_dim(op, dim, spec.ndim) == spec.ndim - 1 and can_fuse(spec):
        return _log_softmax(input) if is_log else _softmax(input)
    require_floating(op, spec)
    if spec.dtype in dtypes.HALVES:
        return _normalise(op, input, dim, dtypes.float32).to(spec.dtype)
    input = input.contiguous()
    shifted = input - input.detach().amax(dim, True) if spec.numel else input
    weights = shifted.exp()
    return shifted - weights.sum(dim, True).log() if is_log else weights / weights.sum(dim, True)


@composite()
def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """exp(input) over its sum along `dim`, after conversion to `dtype`. Results below the normal range may be zero."""
    return _normalise("softmax", input, dim, dtype)


@composite()
def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    return _normalise("log_softmax", input, dim, dtype)
