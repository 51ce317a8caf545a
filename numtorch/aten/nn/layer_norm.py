"""Normalisation over trailing dimensions."""

from __future__ import annotations

import functools
import math
from typing import Any

from numtorch import dtypes
from numtorch.aten.define.decorators import composite, primitive
from numtorch.aten.define.tuned import address, can_fuse, in_float32, require_floating, widened
from numtorch.aten.reductions.scaling import reciprocal_deviation, units_of
from numtorch.aten.reductions.statistics import root_mean_square
from numtorch.autograd import is_grad_enabled
from numtorch.core.device import CPU
from numtorch.core.schema import Dims
from numtorch.core.shapes import Shape
from numtorch.core.spec import Spec, check_same_device, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.dtypes import DType
from numtorch.kernels.cpu import layer_norm as cpu
from numtorch.kernels.space import Launch


@planned
def _check(op: str, input: Spec, shape: Shape, *affine: Spec | None) -> None:
    if op == "layer_norm" or not input.dtype.is_complex:
        require_floating(op, input)
    check_same_device(op, input, *affine)
    if not shape or input.shape[-len(shape) :] != shape:
        raise RuntimeError(
            f"{op}(): normalized_shape {list(shape)} must be the end of the input's shape, {list(input.shape)}"
        )
    for spec in filter(None, affine):
        if spec.shape != shape:
            raise RuntimeError(f"{op}(): expected a weight and bias of shape {list(shape)}, got {list(spec.shape)}")
        if op == "layer_norm" and spec.dtype not in (input.dtype, dtypes.compute_dtype(input.dtype)):
            raise RuntimeError(f"{op}(): a weight or bias of {spec.dtype} does not go with an input of {input.dtype}")


def _standardised(input: Tensor, dims: range, eps: float) -> tuple[Tensor, Tensor]:
    centred = input - input.mean(dims, True)
    scale = reciprocal_deviation(root_mean_square(centred, dims), eps)
    return centred * scale, scale


def _rows_of(spec: Spec, rank: int) -> tuple[int, int]:
    return math.prod(spec.shape[:-rank]), math.prod(spec.shape[-rank:])


def _dtype(tensor: Tensor | None) -> DType | None:
    return None if tensor is None else tensor._spec.dtype


@planned
def _statistics(spec: Spec, rank: int) -> Spec:
    return spec.reshaped((_rows_of(spec, rank)[0], 2), dtypes.compute_dtype(spec.dtype))


@planned
def _plan_forward(spec: Spec, rank: int, weight: DType | None, bias: DType | None) -> tuple[Spec, Launch]:
    return spec.reshaped(spec.shape), spec.templates.plan_layer_norm(spec.dtype, *_rows_of(spec, rank), weight, bias)


@planned
def _plan_backward(spec: Spec, rank: int, weight: DType | None) -> tuple[Spec, Spec, Launch]:
    parts, launch = spec.templates.plan_layer_norm_gradient(spec.dtype, *_rows_of(spec, rank), weight)
    sums = spec.reshaped((parts, *spec.shape[-rank:]), dtypes.compute_dtype(spec.dtype))
    return spec.reshaped(spec.shape), sums, launch


def _layer_norm_gradients(
    grad: Tensor, input: Tensor, weight: Tensor | None, stats: Tensor, rank: int, eps: float
) -> tuple[Any, ...]:
    """The engine sums the last two over their leading dimensions."""
    if is_grad_enabled():
        dims, grad, input = range(-rank, 0), widened(grad), widened(input)
        normal, scale = _standardised(input, dims, eps)
        weighted = grad if weight is None else grad * weight
        return (
            (weighted - weighted.mean(dims, True) - normal * (weighted * normal).mean(dims, True)) * scale,
            grad * normal,
            grad,
        )
    spec, sums, launch = _plan_backward(input._spec, rank, _dtype(weight))
    results, grad = (allocate(spec), allocate(sums), allocate(sums)), grad.contiguous()
    launch(*[result._ptr for result in results], grad._ptr, input._ptr, stats._ptr, address(weight))
    return results


@primitive({("input", "weight", "bias"): _layer_norm_gradients}, node="NativeLayerNormBackward0", is_flat=True)
def _layer_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, stats: Tensor, rank: int, eps: float
) -> Tensor:
    """Over contiguous tensors. Fills `stats`, for the gradient to use."""
    spec, launch = _plan_forward(input._spec, rank, _dtype(weight), _dtype(bias))
    result = allocate(spec)
    launch(result._ptr, stats._ptr, input._ptr, address(weight), address(bias), eps)
    return result


@composite(method=False)
def layer_norm(
    input: Tensor, normalized_shape: Dims, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """(input - mean) / sqrt(variance + eps) * weight + bias, over the trailing dimensions, `normalized_shape`."""
    spec, rank = input._spec, len(normalized_shape)
    _check(
        "layer_norm",
        spec,
        normalized_shape,
        None if weight is None else weight._spec,
        None if bias is None else bias._spec,
    )
    if can_fuse(spec):
        weight, bias = None if weight is None else weight.contiguous(), None if bias is None else bias.contiguous()
        return _layer_norm(input.contiguous(), weight, bias, allocate(_statistics(spec, rank)), rank, eps)
    if spec.dtype in dtypes.HALVES:
        return layer_norm(widened(input), normalized_shape, widened(weight), widened(bias), eps).to(spec.dtype)
    result = _standardised(input.contiguous(), range(-rank, 0), eps)[0]
    result = result if weight is None else result * weight
    return result if bias is None else result + bias


@composite(method=False)
def native_layer_norm(
    input: Tensor, normalized_shape: Dims, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`layer_norm`, with the mean and the inverse deviation that it used."""
    result = layer_norm(input, normalized_shape, weight, bias, eps)
    wide, dims = widened(input.detach()), range(-len(normalized_shape), 0)
    dtype = _dtype(weight) or _dtype(bias) or input.dtype
    mean = wide.mean(dims, True) if input.numel() else wide.sum(dims, True)
    return result, mean.to(dtype), _standardised(wide, dims, eps)[1].to(dtype)


@planned
def _plan_rms(spec: Spec, rank: int) -> Launch:
    return cpu.plan_layer_norm(spec.dtype, *_rows_of(spec, rank), None, None, centres=False)


@planned
def _plan_rms_backward(spec: Spec, rank: int) -> tuple[Spec, Launch]:
    parts, launch = cpu.plan_layer_norm_gradient(spec.dtype, *_rows_of(spec, rank), None, centres=False)
    return spec.reshaped((parts, *spec.shape[-rank:])), launch


def _reciprocal_rms(input: Tensor, rank: int, eps: float) -> Tensor:
    if input.is_complex():  # PyTorch squares these, and not their magnitudes
        return ((input * input).mean(range(-rank, 0), True) + eps).rsqrt()
    return reciprocal_deviation(root_mean_square(input, range(-rank, 0)), eps)


def _rms_gradients(grad: Tensor, input: Tensor, weight: Tensor | None, stats: Tensor, rank: int, eps: float) -> Any:
    if is_grad_enabled():
        scale = _reciprocal_rms(input, rank, eps)
        normal, weighted = input * scale, grad if weight is None else grad * weight
        return (weighted - normal * (weighted * normal).mean(range(-rank, 0), True)) * scale, grad * normal
    sums_spec, launch = _plan_rms_backward(input._spec, rank)
    result, sums, unused, grad = allocate(input._spec), allocate(sums_spec), allocate(sums_spec), grad.contiguous()
    launch(result._ptr, sums._ptr, unused._ptr, grad._ptr, input._ptr, stats._ptr, address(weight))
    return result, sums


@primitive({("input", "weight"): _rms_gradients}, node="MulBackward0", is_flat=True)
def _rms_norm(input: Tensor, weight: Tensor | None, stats: Tensor, rank: int, eps: float) -> Tensor:
    """Like `_layer_norm`, on the CPU."""
    result = allocate(input._spec)
    _plan_rms(input._spec, rank)(result._ptr, stats._ptr, input._ptr, address(weight), 0, eps)
    return result


@composite(method=False)
def rms_norm(input: Tensor, normalized_shape: Dims, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """input / sqrt(mean(input ** 2) + eps) * weight. `eps` defaults to the precision of the computation."""
    _check("rms_norm", input._spec, normalized_shape, None if weight is None else weight._spec)
    wide, weight, rank = widened(input), widened(weight), len(normalized_shape)
    spec, eps = wide._spec, _epsilon(wide._spec.dtype) if eps is None else eps
    if (
        spec.device is CPU
        and can_fuse(spec)
        and spec.is_contiguous
        and (weight is None or weight._spec.dtype is spec.dtype)
    ):
        result = _rms_norm(
            wide, weight if weight is None else weight.contiguous(), allocate(_statistics(spec, rank)), rank, eps
        )
    else:
        result = wide * _reciprocal_rms(wide, rank, eps)
        result = result if weight is None else result * weight
    return result if result._spec.dtype is input._spec.dtype else result.to(input.dtype)


@functools.cache
def _epsilon(dtype: DType) -> float:
    return dtypes.finfo(dtype.to_real()).eps


@composite(method=False)
def norm_except_dim(v: Tensor, pow: int = 2, dim: int = 0) -> Tensor:
    """The norm of each slice along `dim`, shaped to broadcast against `v`. A `dim` of -1 means the whole tensor."""
    if dim == -1:
        return v.norm(pow)
    shape = [1] * v.ndim
    shape[dim] = v.size(dim)
    return v.movedim(dim, 0).unsqueeze(-1).flatten(1).norm(pow, 1).view(shape)


@composite(function=True)
def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """`v`, with its slices along `dim` stretched to the lengths `g`."""
    if v.dtype in dtypes.HALVES:
        return in_float32(_weight_norm, v, g, dim)
    others = [d for d in range(v.ndim) if dim == -1 or d != dim % v.ndim]
    v = v / (units_of(v, others) if others else units_of(v.unsqueeze(-1), -1).squeeze(-1))
    return v * (g / norm_except_dim(v, 2, dim))
