"""Losses that are zero once a margin is kept."""

from __future__ import annotations

from collections.abc import Callable

from numtorch.aten.nn import margin_losses as margins
from numtorch.aten.nn.cross_entropy import reduced
from numtorch.aten.nn.distances import pairwise_distance
from numtorch.core import Tensor
from numtorch.nn.functional._losses import _reduction, with_flags

margin_ranking_loss = with_flags(margins.margin_ranking_loss)
cosine_embedding_loss = with_flags(margins.cosine_embedding_loss)
hinge_embedding_loss = with_flags(margins.hinge_embedding_loss)
multi_margin_loss = with_flags(margins.multi_margin_loss)
multilabel_margin_loss = with_flags(margins.multilabel_margin_loss)


def _positive(op: str, margin: float) -> float:
    if margin <= 0:
        raise ValueError(f"{op}(): the margin must be positive, got {margin}")
    return margin


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`max(0, margin + d(anchor, positive) - d(anchor, negative))`, where d is `pairwise_distance`."""
    margin, reduction = _positive("triplet_margin_loss", margin), _reduction(size_average, reduce, reduction)
    return margins.triplet_margin_loss(anchor, positive, negative, margin, p, eps, swap, reduction)


def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """`triplet_margin_loss` with any distance."""
    op, distance = "triplet_margin_with_distance_loss", distance_function or pairwise_distance
    margins.check_same_rank(op, anchor, positive, negative)
    near, far = distance(anchor, positive), distance(anchor, negative)
    far = far.minimum(distance(positive, negative)) if swap else far
    return reduced(op, (_positive(op, margin) + near - far).clamp(min=0), reduction)
