"""Causal masks that `scaled_dot_product_attention` takes as its `attn_mask`, and that hold no memory."""

from __future__ import annotations

import enum
import warnings
from typing import Any

from numtorch import dtypes
from numtorch.aten.factories.constants import empty, ones
from numtorch.aten.nn.attention import scaled_dot_product_attention
from numtorch.core import Tensor

__all__ = ["CausalBias", "CausalVariant", "causal_lower_right", "causal_upper_left"]


class CausalVariant(enum.IntEnum):
    """Which corner of the scores the diagonal starts from."""

    UPPER_LEFT = 1
    LOWER_RIGHT = 2


class CausalBias(Tensor):
    def __new__(cls, *_: Any, **__: Any) -> Any:
        return Tensor._make_subclass(cls, empty(0, device="cpu"))  # type: ignore[attr-defined]

    def __init__(self, variant: CausalVariant, seq_len_q: int, seq_len_kv: int) -> None:
        self.variant, self.seq_len_q, self.seq_len_kv = CausalVariant(variant), seq_len_q, seq_len_kv
        if variant == CausalVariant.LOWER_RIGHT and seq_len_q > seq_len_kv:
            warnings.warn("with more queries than keys, a lower-right mask hides all keys from the first", stacklevel=3)

    def _materialize(self, device: Any = None) -> Tensor:
        diagonal = (self.seq_len_kv - self.seq_len_q) * (self.variant is CausalVariant.LOWER_RIGHT)
        return ones(self.seq_len_q, self.seq_len_kv, dtype=dtypes.bool, device=device).tril_(diagonal)

    @staticmethod
    def _attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: CausalBias,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        if is_causal:
            raise ValueError("a CausalBias cannot be used with is_causal=True")
        starts_left = attn_mask.variant is CausalVariant.UPPER_LEFT or attn_mask.seq_len_q == attn_mask.seq_len_kv
        mask = None if starts_left else attn_mask._materialize(query.device)
        return scaled_dot_product_attention(query, key, value, mask, dropout_p, starts_left, **options)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is scaled_dot_product_attention:
            return cls._attend(*args, **kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[misc]

    def __repr__(self) -> str:
        return repr(self._materialize())


def causal_upper_left(*size: int) -> CausalBias:
    """For so many queries and keys: query i sees keys 0 to i, as with `is_causal`."""
    return CausalBias(CausalVariant.UPPER_LEFT, *size)


def causal_lower_right(*size: int) -> CausalBias:
    """For so many queries and keys: the last query sees all keys, as when the first keys come from a cache."""
    return CausalBias(CausalVariant.LOWER_RIGHT, *size)
