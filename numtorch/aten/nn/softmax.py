"""Softmax and log-softmax."""

from __future__ import annotations

import math

from numtorch import dtypes
from numtorch.aten.define.decorators import composite, primitive
from numtorch.aten.define.tuned import can_fuse, require_floating
from numtorch.autograd import is_grad_enabled
from numtorch.core.device import CPU
from numtorch.core.shapes import wrap_dim
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.dtypes import DType
from numtorch.kernels.cpu.column_softmax import plan_column_softmax
from numtorch.kernels.cpu.softmax import plan_safe_softmax
from numtorch.kernels.space import Launch

FEWEST_COLUMNS = 4  # fewer would leave most of the kernel's lanes idle


@planned
def _has_kernel(op: str, spec: Spec, dim: int) -> bool:
    inner = math.prod(spec.shape[wrap_dim(op, dim, spec.ndim) + 1 :])
    return spec.ndim > 0 and (inner == 1 or (spec.device is CPU and inner >= FEWEST_COLUMNS))


@planned
def _plan(spec: Spec, dim: int, is_log: bool, gradient: bool) -> tuple[Spec, Launch]:
    outer, length, inner = math.prod(spec.shape[:dim]), spec.shape[dim], math.prod(spec.shape[dim % spec.ndim + 1 :])
    if inner > 1:
        return spec.reshaped(spec.shape), plan_column_softmax(spec.dtype, outer, length, inner, is_log, gradient)
    return spec.reshaped(spec.shape), spec.templates.plan_softmax(spec.dtype, outer, length, is_log, gradient)


def _fused(input: Tensor, dim: int, is_log: bool) -> Tensor:
    spec, launch = _plan(input._spec, dim, is_log, False)
    result, input = allocate(spec), input if input._spec.is_contiguous else input.contiguous()
    launch(result._ptr, input._ptr)
    return result


def _gradient(grad: Tensor, result: Tensor, dim: int, is_log: bool) -> Tensor:
    if is_grad_enabled():
        return grad - result.exp() * grad.sum(dim, True) if is_log else (grad - (grad * result).sum(dim, True)) * result
    spec, launch = _plan(result._spec, dim, is_log, True)
    input_grad, grad, result = allocate(spec), grad.contiguous(), result.contiguous()
    launch(input_grad._ptr, grad._ptr, result._ptr)
    return input_grad


@primitive(lambda grad, result, dim: _gradient(grad, result, dim, False))
def _softmax(input: Tensor, dim: int) -> Tensor:
    return _fused(input, dim, False)


@primitive(lambda grad, result, dim: _gradient(grad, result, dim, True))
def _log_softmax(input: Tensor, dim: int) -> Tensor:
    return _fused(input, dim, True)


@planned
def _plan_safe(spec: Spec) -> Launch:
    return plan_safe_softmax(spec.dtype, math.prod(spec.shape[:-1]), spec.shape[-1])


@primitive(lambda grad, result: _gradient(grad, result, -1, False))
def _safe_softmax(input: Tensor) -> Tensor:
    result = allocate(input._spec)
    _plan_safe(input._spec)(result._ptr, input._ptr)
    return result


def safe_softmax(input: Tensor) -> Tensor:
    """Along the last dimension. A row of -inf gives zeros."""
    if input.is_cpu and can_fuse(input._spec):
        return _safe_softmax(input.contiguous())
    is_void = (input == -math.inf).all(-1, True)
    return softmax(input.masked_fill(is_void, 0), -1).masked_fill(is_void, 0)


def _normalise(op: str, input: Tensor, dim: int, dtype: DType | None) -> Tensor:
    input = input.to(dtype) if dtype else input
    spec, is_log = input._spec, op == "log_softmax"
    if _has_kernel(op, spec, dim) and can_fuse(spec):
        return _log_softmax(input, dim) if is_log else _softmax(input, dim)
    require_floating(op, spec)
    if spec.dtype in dtypes.HALVES:
        return _normalise(op, input, dim, dtypes.float32).to(spec.dtype)
    input = input.contiguous()
    shifted = input - input.detach().amax(dim, True) if spec.numel else input
    weights = shifted.exp()
    return shifted - weights.sum(dim, True).log() if is_log else weights / weights.sum(dim, True)


@composite(out=True)
def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """exp(input) over its sum along `dim`, after conversion to `dtype`."""
    return _normalise("softmax", input, dim, dtype)


@composite(out=True)
def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    return _normalise("log_softmax", input, dim, dtype)
