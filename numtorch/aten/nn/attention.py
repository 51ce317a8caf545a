"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

from numtorch import dtypes
from numtorch.aten.define.decorators import composite, primitive
from numtorch.aten.define.tuned import address, can_fuse, require_floating, widened
from numtorch.aten.nn.dropout import dropout
from numtorch.aten.nn.softmax import safe_softmax
from numtorch.aten.pointwise.arithmetic import where
from numtorch.autograd import is_grad_enabled
from numtorch.core import shapes
from numtorch.core.shapes import Shape
from numtorch.core.spec import Spec, check_same_device, check_same_dtype, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.kernels.cpu import attention as kernels
from numtorch.kernels.space import Launch

_OP = "scaled_dot_product_attention"
FEWEST_FUSED_QUERIES = 4  # fewer would leave most of the kernel's lanes idle
# What `backends` and `nn.attention` set. The tuned kernel answers to "flash", and the layers to "fastpath".
ENABLED_BACKENDS = dict.fromkeys(("math", "flash", "mem_efficient", "cudnn", "fastpath"), True)


@planned
def _check(query: Spec, key: Spec, value: Spec, mask: Spec | None) -> Shape:
    """Returns the shape of the leading dimensions, which broadcast."""
    check_same_device(_OP, query, key, value, mask)
    check_same_dtype(_OP, query, key, value)
    require_floating(_OP, query)
    given = ", ".join(str(list(spec.shape)) for spec in (query, key, value))
    if (
        min(query.ndim, key.ndim, value.ndim) < 2
        or query.shape[-1] != key.shape[-1]
        or key.shape[-2] != value.shape[-2]
    ):
        raise RuntimeError(f"{_OP}(): expected shapes [..., L, E], [..., S, E] and [..., S, Ev], got {given}")
    heads = shapes.broadcast(_OP, query.shape[:-2], key.shape[:-2], value.shape[:-2])
    if mask is not None:
        if mask.dtype not in (dtypes.bool, dtypes.float32, query.dtype):
            raise RuntimeError(
                f"{_OP}(): the mask must be bool, float32 or of the query's {query.dtype}, got {mask.dtype}"
            )
        if not shapes.expands_to(mask.shape, (*heads, query.shape[-2], key.shape[-2])):
            raise RuntimeError(
                f"{_OP}(): a mask of shape {list(mask.shape)} does not broadcast to the scores of {given}"
            )
    return heads


def _probabilities(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float) -> Tensor:
    scores = (query * scale) @ key.mT
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=dtypes.bool).triu(1), -math.inf)
    return safe_softmax(scores if mask is None else scores + mask)


def _laid_out_like(spec: Spec, features: int) -> Spec:
    """Heads and positions keep their order in memory, so that merging the heads again needs no copy."""
    shape, last = (*spec.shape[:-1], features), spec.ndim - 1
    order = [last, *shapes.memory_order(shape[:-1], [spec.strides[:-1]])]
    return spec.restrided(shape, shapes.dense_strides(shape, order))


@planned
def _plan(
    query: Spec, key: Spec, value: Spec, mask: Spec | None, is_causal: bool, grad: Spec | None
) -> tuple[list[Spec], Launch]:
    """The spec of the result; or, given `grad`, of the three gradients."""
    mask_strides = mask.strides if mask else (0,) * query.ndim
    shape = kernels.Problem(
        query.shape[-2], key.shape[-2], query.shape[-1], value.shape[-1], is_causal, *mask_strides[-2:]
    )
    if grad is None:
        results = [_laid_out_like(query, value.shape[-1])]
        operands = [results[0], query, key, value]
    else:
        results = [_laid_out_like(spec, spec.shape[-1]) for spec in (query, key, value)]
        operands = [*results, grad, query, key, value]
    strides = [spec.strides for spec in operands] + [mask_strides]
    return results, kernels.plan_attention(query.dtype, shape, query.shape[:-2], strides, gradient=grad is not None)


def _with_adjacent_features(tensor: Tensor, heads: Shape) -> Tensor:
    spec = tensor._spec
    tensor = tensor if spec.strides[-1] == 1 else tensor.contiguous()
    return tensor if spec.shape[:-2] == heads else tensor.expand(*heads, -1, -1)


def _gradients(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
    stats: Tensor,
) -> Any:
    if is_grad_enabled():
        probabilities, slopes = _probabilities(query, key, mask, is_causal, scale), grad @ value.mT
        slopes = probabilities * (slopes - (slopes * probabilities).sum(-1, True)) * scale
        return slopes @ key, slopes.mT @ query, probabilities.mT @ grad
    grad = _with_adjacent_features(grad, grad._spec.shape[:-2])
    specs, launch = _plan(
        query._spec, key._spec, value._spec, None if mask is None else mask._spec, is_causal, grad._spec
    )
    gradients = [allocate(spec) for spec in specs]
    launch(*[tensor._ptr for tensor in (*gradients, grad, query, key, value)], address(mask), stats._ptr, scale)
    return gradients


@primitive({("query", "key", "value"): _gradients}, node="ScaledDotProductFlashAttentionForCpuBackward0", is_flat=True)
def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float, stats: Tensor
) -> Tensor:
    """Fills `stats`, for the gradient to use."""
    (spec,), launch = _plan(query._spec, key._spec, value._spec, None if mask is None else mask._spec, is_causal, None)
    result = allocate(spec)
    launch(result._ptr, query._ptr, key._ptr, value._ptr, address(mask), stats._ptr, scale)
    return result


@planned
def _result_order(query: Spec, key: Spec, value: Spec, mask: Spec | None) -> list[int] | None:
    """The dimensions from slowest to fastest, where PyTorch lays the result out like the query and not row by row."""
    if (
        query.is_contiguous
        or query.ndim != 4
        or (mask is not None and mask.ndim not in (2, 4))
        or any(
            (spec.ndim, spec.shape[:2], spec.shape[-1], spec.strides[-1]) != (4, query.shape[:2], query.shape[-1], 1)
            for spec in (query, key, value)
        )
    ):
        return None
    return [*reversed(shapes.memory_order(query.shape[:-1], [query.strides[:-1]])), 3]


def _shared_between_heads(tensor: Tensor, query: Tensor) -> Tensor:
    if min(tensor.ndim, query.ndim) < 3 or not tensor.shape[-3] or query.shape[-3] % tensor.shape[-3]:
        raise RuntimeError(
            f"{_OP}(): with enable_gqa, the heads of {list(tensor.shape)} must divide those of {list(query.shape)}"
        )
    return tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3)


@composite(function=False, method=False)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(query @ key.mT * scale + mask) @ value, where `scale` defaults to 1 / sqrt(features).

    A bool mask says which keys each query may see; `is_causal` lets query i see keys 0 to i. A query that sees no key
    gives zeros. With `enable_gqa`, neighbouring query heads share a head of keys and values.
    """
    if enable_gqa:
        key, value = _shared_between_heads(key, query), _shared_between_heads(value, query)
    spec, mask = query._spec, attn_mask
    heads = _check(spec, key._spec, value._spec, None if mask is None else mask._spec)
    if spec.dtype in dtypes.HALVES:
        wide = map(widened, (query, key, value, mask))
        return scaled_dot_product_attention(*wide, dropout_p, is_causal, scale=scale).to(spec.dtype)
    scale = 1 / math.sqrt(spec.shape[-1] or 1) if scale is None else scale
    if mask is not None:
        mask = where(mask, query.new_zeros(()), -math.inf) if mask.dtype is dtypes.bool else mask.to(spec.dtype)
    mask_is_constant = mask is None or not (mask.requires_grad and is_grad_enabled())
    is_flash = ENABLED_BACKENDS["flash"] and mask_is_constant and not dropout_p
    order = _result_order(spec, key._spec, value._spec, None if mask is None else mask._spec) if is_flash else None
    if (
        is_flash
        and query.is_cpu
        and can_fuse(spec)
        and can_fuse(value._spec)
        and key._spec.numel
        and spec.shape[-2] >= FEWEST_FUSED_QUERIES
    ):
        mask = None if mask is None else mask.expand(*heads, spec.shape[-2], key.shape[-2])
        stats = allocate(spec.reshaped((*heads, 2, spec.shape[-2])))
        result = _attention(
            *[_with_adjacent_features(tensor, heads) for tensor in (query, key, value)], mask, is_causal, scale, stats
        )
        return result if order else result.contiguous()
    probabilities = _probabilities(query, key, mask, is_causal, scale)
    result = (dropout(probabilities, dropout_p, True) if dropout_p else probabilities) @ value
    return result.permute(order).contiguous().permute([order.index(dim) for dim in range(4)]) if order else result
