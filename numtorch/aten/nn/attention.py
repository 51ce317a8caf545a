"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import BackwardCall, require_floating, widened
from numtorch.aten.define.batching import batching_rule
from numtorch.aten.define.decorators import FUNCTIONAL, IMPLICIT, composite, primitive, unsupported
from numtorch.aten.define.tuned import checked, laid_out
from numtorch.aten.nn.dropout import dropout
from numtorch.aten.nn.softmax import _safe_softmax, _softmax_backward_data
from numtorch.aten.pointwise.arithmetic import where
from numtorch.autograd.grad_mode import may_be_differentiated
from numtorch.core import Tensor, replay, shapes
from numtorch.core.batching import Call
from numtorch.core.formats import contiguous_format
from numtorch.core.shapes import Shape, Symbolic
from numtorch.core.spec import Spec, check_same_device, check_same_dtype, check_shape, planned

_OP, _FUSED = "scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu"
FEWEST_FUSED_QUERIES = 4  # fewer would leave most of the kernel's lanes idle
# What `backends` and `nn.attention` set. The tuned kernel answers to "flash", and the layers to "fastpath".
ENABLED_BACKENDS = dict.fromkeys(("math", "flash", "mem_efficient", "cudnn", "fastpath"), True)


def enable_backends(backends: dict[str, bool]) -> None:
    if backends.get("flash", ENABLED_BACKENDS["flash"]) != ENABLED_BACKENDS["flash"]:  # the only one that ops read
        replay.clear_all()
    ENABLED_BACKENDS.update(backends)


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


def scale_for(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query._spec.shape[-1] or 1) if scale is None else scale


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None) -> Tensor:
    scores = (query * scale_for(query, scale)) @ key.mT
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=dtypes.bool).triu(1), -math.inf)
    return scores if mask is None else scores + mask


def laid_out_like(spec: Spec, features: int) -> Spec:
    """Heads and positions keep their order in memory, so that merging the heads again needs no copy."""
    shape, last = (*spec.shape[:-1], features), spec.ndim - 1
    order = [last, *shapes.memory_order(shape[:-1], [spec.strides[:-1]])]
    return spec.restrided(shape, shapes.dense_strides(shape, order))


def _check_backward(grad_out: Spec, query: Spec, value: Spec, logsumexp: Spec) -> None:
    check_shape(_OP, "a gradient", grad_out, (*query.shape[:-1], *value.shape[-1:]))
    check_shape(_OP, "logsumexp", logsumexp, query.shape[:-1])


@checked(_check_backward)
@primitive(IMPLICIT, name=f"{_FUSED}_backward")
def _attention_backward(
    grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, out_: Tensor, logsumexp: Tensor, dropout_p: float,
    is_causal: bool, *, attn_mask: Tensor | None = None, scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    dtype, (grad_out, query, key, value) = query.dtype, map(widened, (grad_out, query, key, value))
    probabilities, slopes = _safe_softmax(_scores(query, key, attn_mask, is_causal, scale), -1), grad_out @ value.mT
    slopes = _softmax_backward_data(slopes, probabilities, -1, slopes.dtype) * scale_for(query, scale)
    return (slopes @ key).to(dtype), (slopes.mT @ query).to(dtype), (probabilities.mT @ grad_out).to(dtype)


_gradients = BackwardCall(f"{_FUSED}_backward", out_="result", logsumexp="result1", dropout_p="0.0")


def _check_fused(query: Spec, key: Spec, value: Spec, dropout_p: float, attn_mask: Spec | None) -> None:
    unsupported(_OP, dropout_p=(dropout_p, 0))
    if _check(query, key, value, attn_mask) != query.shape[:-2] or (attn_mask and attn_mask.dtype is dtypes.bool):
        raise RuntimeError(f"{_OP}(): the fused op needs a query with all the heads, and a mask of numbers")


@checked(_check_fused)
@primitive({("query", "key", "value"): _gradients}, name=_FUSED)
def _attention(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0.0, is_causal: bool = False, *,
    attn_mask: Tensor | None = None, scale: float | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Attention, and the logsumexp of each query's scores, which are not kept. It serves any device."""
    scores = _scores(widened(query), widened(key), attn_mask, is_causal, scale)
    probabilities = _safe_softmax(scores, -1)
    logsumexp = (scores.amax(-1) - probabilities.amax(-1).log()).nan_to_num_(0) if key.shape[-2] else scores.sum(-1)
    return laid_out(probabilities @ widened(value), laid_out_like(query._spec, value.shape[-1])), logsumexp


@planned
def _is_flash_in_pytorch(query: Spec, key: Spec, value: Spec, mask: Spec | None) -> bool:
    """Whether PyTorch would fuse it. Only then is the result laid out like the query, and saved for backward."""
    fused = 4, query.shape[:2], query.shape[-1], 1
    return (mask is None or mask.ndim in (2, 4)) and all(
        (spec.ndim, spec.shape[:2], spec.shape[-1], spec.strides[-1]) == fused for spec in (query, key, value)
    )


def _shared_between_heads(tensor: Tensor, query: Tensor) -> Tensor:
    if min(tensor.ndim, query.ndim) < 3 or not tensor.shape[-3] or query.shape[-3] % tensor.shape[-3]:
        raise RuntimeError(
            f"{_OP}(): with enable_gqa, the heads of {list(tensor.shape)} must divide those of {list(query.shape)}"
        )
    return tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3)


def _in_steps(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    key, value = (widened(_shared_between_heads(each, query)) for each in (key, value))
    result = _safe_softmax(_scores(widened(query), key, mask, False, scale), -1) @ value
    return laid_out(result, laid_out_like(query._spec, value.shape[-1]))


@planned
def fit_for_decoding(query: Spec, key: Spec, value: Spec, mask: Spec | None, enable_gqa: bool) -> bool:
    """Whether all is [sample, head, position, feature] with adjacent features, and fits together."""
    specs = query, key, value
    if not all(
        each.ndim == 4 and each.numel and (each.dtype, each.device) == (query.dtype, query.device) for each in specs
    ):
        return False
    has_heads = not query.shape[1] % key.shape[1] if enable_gqa else query.shape[1] == key.shape[1]
    has_sizes = has_heads and key.shape[:3] == value.shape[:3] and query.shape[::3] == key.shape[::3]
    has_mask = mask is None or (
        mask.dtype in (dtypes.bool, query.dtype)
        and mask.device is query.device
        and mask.ndim in (2, 4)
        and shapes.expands_to(mask.shape, (*query.shape[:3], key.shape[2]))
    )
    is_flash = query.shape[3] == value.shape[3] and all(each.strides[3] == 1 for each in specs)
    return has_sizes and has_mask and is_flash and query.dtype.is_floating_point


@primitive(decomposition=_in_steps)
def _decoding_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """For a few queries and no gradient. Heads may share keys and values, and the mask is added."""
    return _in_steps(query, key, value, mask, scale)


def _is_decoding(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool) -> bool:
    spec = query._spec
    if not query.is_cpu or spec.ndim != 4 or spec.shape[2] >= FEWEST_FUSED_QUERIES or not ENABLED_BACKENDS["flash"]:
        return False
    if may_be_differentiated(query, key, value, mask):
        return False
    return fit_for_decoding(spec, key._spec, value._spec, None if mask is None else mask._spec, enable_gqa)


def _additive(mask: Tensor | None, query: Tensor) -> Tensor | None:
    if mask is None:
        return None
    return where(mask, query.new_zeros(()), -math.inf) if mask.dtype is dtypes.bool else mask.to(query.dtype)


@composite(**FUNCTIONAL)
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
    if not (dropout_p or is_causal) and _is_decoding(query, key, value, attn_mask, enable_gqa):
        return _decoding_attention(query, key, value, _additive(attn_mask, query), scale)
    if enable_gqa:
        key, value = _shared_between_heads(key, query), _shared_between_heads(value, query)
    spec, mask = query._spec, attn_mask
    heads = _check(spec, key._spec, value._spec, None if mask is None else mask._spec)
    mask_is_constant = mask is None or not may_be_differentiated(mask)
    is_flash = ENABLED_BACKENDS["flash"] and mask_is_constant and not dropout_p
    is_fused = is_flash and not isinstance(spec.shape[-2], Symbolic) and spec.shape[-2] >= FEWEST_FUSED_QUERIES
    if spec.dtype in dtypes.HALVES and not (is_fused and (mask is None or mask.dtype is not dtypes.float32)):
        wide = map(widened, (query, key, value, mask))
        return scaled_dot_product_attention(*wide, dropout_p, is_causal, scale=scale).to(spec.dtype)
    mask = _additive(mask, query)
    is_like_query = is_flash and _is_flash_in_pytorch(
        spec, key._spec, value._spec, None if mask is None else mask._spec
    )
    if is_fused:
        operands = (x if x._spec.shape[:-2] == heads else x.expand(*heads, -1, -1) for x in (query, key, value))
        result = _attention(*operands, 0.0, is_causal, attn_mask=mask, scale=scale)[0]
        if is_like_query:
            return result
        return result.clone(memory_format=contiguous_format) if result.requires_grad else result.contiguous()
    probabilities = _safe_softmax(_scores(query, key, mask, is_causal, scale), -1)
    result = (dropout(probabilities, dropout_p, True) if dropout_p else probabilities) @ value
    return laid_out(result, laid_out_like(spec, spec.shape[-1])) if is_like_query and not spec.is_contiguous else result


@batching_rule(_attention, _attention_backward)
def _batched_attention(call: Call, attn_mask: Tensor | None, **arguments: Any) -> Any:
    mask = call.aligned(attn_mask, arguments["query"].ndim)
    return call.run(**{name: call.all(each) for name, each in arguments.items()}, attn_mask=mask)
