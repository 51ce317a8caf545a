"""Helpers for writing distributions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from numtorch import dtypes
from numtorch.aten.factories.constants import empty
from numtorch.aten.memory.views import broadcast_tensors
from numtorch.aten.shape.grids import tril_indices
from numtorch.aten.tensor.construction import tensor
from numtorch.autograd import enable_grad
from numtorch.core import DeviceLike, Tensor
from numtorch.dtypes import DType, finfo

__all__ = [
    "broadcast_all", "logits_to_probs", "clamp_probs", "probs_to_logits", "lazy_property", "tril_matrix_to_vec",
    "vec_to_tril_matrix",
]  # fmt: skip

euler_constant = 0.5772156649015329


def broadcast_all(*values: Tensor | float) -> tuple[Tensor, ...]:
    """Tensors of one shape. Numbers take the dtype and device of the first tensor, or else the defaults."""
    options: dict[str, Any] = {"dtype": dtypes.get_default_dtype()}
    for value in reversed(values):
        if isinstance(value, Tensor):
            options = {"dtype": value.dtype, "device": value.device}
        elif not isinstance(value, int | float):
            raise ValueError(f"broadcast_all(): expected tensors or numbers, got {type(value).__name__}")
    return broadcast_tensors(*(each if isinstance(each, Tensor) else tensor(each, **options) for each in values))


def _standard_normal(shape: Sequence[int], dtype: DType, device: DeviceLike) -> Tensor:
    return empty(shape, dtype=dtype, device=device).normal_()


def _sum_rightmost(value: Tensor, dim: int) -> Tensor:
    return value.flatten(-dim).sum(-1) if dim else value


def _moment_above(limit: int, tail: Tensor, formula: Callable[[Tensor], Tensor], otherwise: float = math.inf) -> Tensor:
    """`formula(tail)`, where `tail` exceeds `limit`. The other elements have no gradient, and so no NaN in it."""
    is_heavy = tail <= limit
    return formula(tail.masked_fill(is_heavy, limit + 1)).masked_fill(is_heavy, otherwise)


def clamp_probs(probs: Tensor) -> Tensor:
    """Kept one epsilon away from 0 and 1, so that logarithms are finite."""
    margin = finfo(probs.dtype).eps
    return probs.clamp(margin, 1 - margin)


def logits_to_probs(logits: Tensor, is_binary: bool = False) -> Tensor:
    """From log-odds if `is_binary`, and else from unnormalised log-probabilities along the last dimension."""
    return logits.sigmoid() if is_binary else logits.softmax(-1)


def probs_to_logits(probs: Tensor, is_binary: bool = False) -> Tensor:
    """The inverse of `logits_to_probs`, kept finite."""
    inside = clamp_probs(probs)
    return inside.log() - (-inside).log1p() if is_binary else inside.log()


class lazy_property:
    """Computed on first use and then stored. It records gradients, for it may outlive a `no_grad` block."""

    def __init__(self, wrapped: Callable[[Any], Any]) -> None:
        self.wrapped = wrapped
        functools.update_wrapper(self, wrapped)  # type: ignore[arg-type]

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        with enable_grad():
            value = vars(instance)[self.wrapped.__name__] = self.wrapped(instance)
        return value


def _triangle_places(size: int, diag: int, like: Tensor) -> Tensor:
    rows, columns = tril_indices(size, size, diag, device=like.device)
    return rows * size + columns


def tril_matrix_to_vec(mat: Tensor, diag: int = 0) -> Tensor:
    """The elements on and below the diagonal `diag`, row by row."""
    size = mat.shape[-1]
    if not -size <= diag < size:
        raise ValueError(f"tril_matrix_to_vec(): expected diag in [{-size}, {size - 1}], got {diag}")
    return mat.flatten(-2).index_select(-1, _triangle_places(size, diag, mat))


def vec_to_tril_matrix(vec: Tensor, diag: int = 0) -> Tensor:
    """The inverse of `tril_matrix_to_vec`, with zeros elsewhere."""
    count = vec.shape[-1]
    rows = (math.isqrt(8 * (count + max(diag, 0) * (diag + 1) // 2) + 1) - 1) // 2  # of the triangle, were it not cut
    size = rows - diag
    if size < 0 or len(places := _triangle_places(size, diag, vec)) != count:
        raise ValueError(f"vec_to_tril_matrix(): {count} elements do not fill a triangle with {diag=}")
    return vec.new_zeros(*vec.shape[:-1], size * size).index_copy(-1, places, vec).unflatten(-1, (size, size))
