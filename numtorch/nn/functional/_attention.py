"""Multi-head attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from numtorch import dtypes
from numtorch.aten.linalg.matmul import linear
from numtorch.aten.nn.attention import scaled_dot_product_attention
from numtorch.aten.nn.dropout import dropout
from numtorch.aten.shape.cat import cat
from numtorch.aten.shape.padding import constant_pad_nd
from numtorch.core import Tensor

_OP = "multi_head_attention_forward"


def _expect(name: str, tensor: Tensor, *shapes: tuple[int, ...], error: type[Exception] = AssertionError) -> None:
    if tensor.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise error(f"{_OP}(): expected {name} of shape {wanted}, got {list(tensor.shape)}")


def _additive(name: str, mask: Tensor, query: Tensor) -> Tensor:
    """In a bool mask, True hides a key."""
    if mask.dtype is dtypes.bool:
        return query.new_zeros(mask.shape).masked_fill_(mask, -math.inf)
    if not mask.is_floating_point():
        raise AssertionError(f"{_OP}(): {name} must be bool or floating point, got {mask.dtype}")
    return mask


def _merged_masks(query: Tensor, keys: int, heads: int, by_query: Tensor | None, by_sample: Tensor | None) -> Any:
    """One that broadcasts to [batch, head, query, key], or None."""
    (queries, batch, _), mask = query.shape, None
    if by_query is not None:
        error = RuntimeError if by_query.ndim in (2, 3) else AssertionError  # as in PyTorch
        _expect("an attn_mask", by_query, (queries, keys), (batch * heads, queries, keys), error=error)
        mask = _additive("attn_mask", by_query, query)
        mask = mask if mask.ndim == 2 else mask.unflatten(0, (batch, heads))
    if by_sample is None:
        return mask
    _expect("a key_padding_mask", by_sample, (batch, keys))
    padding = _additive("key_padding_mask", by_sample, query)[:, None, None]
    return padding if mask is None else mask + padding


def _projected(inputs: Sequence[Tensor], packed: Any, separate: Sequence[Any] | None, bias: Tensor | None) -> Any:
    query, key, value = inputs
    if any(weight is None for weight in separate or [packed]):
        raise AssertionError(f"{_OP}(): give in_proj_weight, or use_separate_proj_weight with all three weights")
    if separate is None and query is key is value:
        return linear(query, packed, bias).chunk(3, -1)
    return map(linear, inputs, separate or packed.chunk(3), [None] * 3 if bias is None else bias.chunk(3))


def _by_head(sequence: Tensor, heads: int, last: Tensor | None = None, static: Tensor | None = None) -> Tensor:
    """[position, batch, feature] as [batch, head, position, feature], with `last` appended; or `static`."""
    _, batch, features = sequence.shape
    if static is not None:
        if last is not None:
            raise AssertionError(f"{_OP}(): bias_k and bias_v cannot go with static_k or static_v")
        _expect("static keys and values", static, (batch * heads, static.shape[1], features // heads))
        return static.unflatten(0, (batch, heads))
    sequence = sequence if last is None else cat([sequence, last.expand(1, batch, features)])
    return sequence.unflatten(-1, (heads, features // heads)).permute(1, 2, 0, 3)


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """What `nn.MultiheadAttention` computes, over [position, batch, feature] or [position, feature].

    Returns the result, and if `need_weights` the attention that each query pays to each key. `is_causal` promises that
    `attn_mask` is the causal mask.
    """
    given = ", ".join(str(list(each.shape)) for each in (query, key, value))
    if query.ndim not in (2, 3) or key.ndim != query.ndim or key.shape[:-1] != value.shape[:-1]:
        raise AssertionError(f"{_OP}(): expected shapes [L, N, E], [S, N, Ek] and [S, N, Ev], or no N; got {given}")
    if query.shape[1:-1] != key.shape[1:-1]:
        raise RuntimeError(f"{_OP}(): expected one batch size in [L, N, E], [S, N, Ek] and [S, N, Ev]; got {given}")
    if query.shape[-1] != embed_dim_to_check or embed_dim_to_check % num_heads:
        raise AssertionError(
            f"{_OP}(): expected {embed_dim_to_check} features that divide into {num_heads} heads: {given}"
        )
    if (bias_k is None) != (bias_v is None):
        raise AssertionError(f"{_OP}(): give both bias_k and bias_v, or neither")
    if is_causal and attn_mask is None:
        raise RuntimeError(f"{_OP}(): is_causal describes attn_mask, which must be given too")
    separate = (q_proj_weight, k_proj_weight, v_proj_weight) if use_separate_proj_weight else None
    is_batched = query.ndim == 3
    projected = _projected((query, key, value), in_proj_weight, separate, in_proj_bias)
    query, key, value = (each if is_batched else each.unsqueeze(1) for each in projected)
    if key_padding_mask is not None and not is_batched:
        key_padding_mask = key_padding_mask.unsqueeze(0)

    is_causal = is_causal and key_padding_mask is None and not need_weights
    key_count = key.shape[0] if static_k is None else static_k.shape[1]
    mask = _merged_masks(query, key_count, num_heads, None if is_causal else attn_mask, key_padding_mask)
    query = _by_head(query, num_heads)
    key, value = _by_head(key, num_heads, bias_k, static_k), _by_head(value, num_heads, bias_v, static_v)
    if add_zero_attn:
        key, value = constant_pad_nd(key, (0, 0, 0, 1)), constant_pad_nd(value, (0, 0, 0, 1))
    if mask is not None and key.shape[2] > key_count:
        mask = constant_pad_nd(mask, (0, key.shape[2] - key_count))

    weights, dropout_p = None, dropout_p if training else 0.0
    if need_weights:
        scores = (query * query.shape[-1] ** -0.5) @ key.mT
        weights = dropout((scores if mask is None else scores + mask.to(scores.dtype)).softmax(-1), dropout_p, True)
        mixed = weights @ value
        weights = weights.mean(1) if average_attn_weights else weights
    else:
        mixed = scaled_dot_product_attention(query, key, value, mask, dropout_p, is_causal)
    result = linear(mixed.permute(2, 0, 1, 3).flatten(2), out_proj_weight, out_proj_bias)
    if is_batched:
        return result, weights
    return result.squeeze(1), None if weights is None else weights.squeeze(0)
