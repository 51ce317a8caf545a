"""Softmax and log-softmax."""

from __future__ import annotations

from numtorch import dtypes
from numtorch.autograd import is_grad_enabled
from numtorch.core.shapes import wrap_dim
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.dtypes import DType
from numtorch.kernels.space import Launch
from numtorch.ops.define import composite, primitive
from numtorch.ops.fused import can_fuse, require_floating


@planned
def _plan(spec: Spec, is_log: bool, gradient: bool) -> tuple[Spec, Launch]:
    length = spec.shape[-1]
    launch = spec.templates.plan_softmax(spec.dtype, spec.numel // length, length, is_log, gradient)
    return spec.reshaped(spec.shape), launch


def _over_rows(*inputs: Tensor, is_log: bool) -> Tensor:
    """Of the input; or for the gradient, of the result's gradient and the result."""
    dense = [tensor.contiguous() for tensor in inputs]
    spec, launch = _plan(inputs[0]._spec, is_log, len(inputs) > 1)
    result = allocate(spec)
    launch(result._ptr, *[tensor._ptr for tensor in dense])
    return result


def _softmax_gradient(grad: Tensor, result: Tensor) -> Tensor:
    if is_grad_enabled():
        return (grad - (grad * result).sum(-1, True)) * result
    return _over_rows(grad, result, is_log=False)


def _log_softmax_gradient(grad: Tensor, result: Tensor) -> Tensor:
    if is_grad_enabled():
        return grad - result.exp() * grad.sum(-1, True)
    return _over_rows(grad, result, is_log=True)


@primitive(_softmax_gradient)
def _softmax(input: Tensor) -> Tensor:
    return _over_rows(input, is_log=False)


@primitive(_log_softmax_gradient)
def _log_softmax(input: Tensor) -> Tensor:
    return _over_rows(input, is_log=True)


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


@composite(out=True)
def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """exp(input) over its sum along `dim`, after conversion to `dtype`. Results below the normal range may be zero."""
    return _normalise("softmax", input, dim, dtype)


@composite(out=True)
def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    return _normalise("log_softmax", input, dim, dtype)
