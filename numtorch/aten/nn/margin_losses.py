"""Losses that are zero once a margin is kept."""

from __future__ import annotations

from numtorch import dtypes
from numtorch.aten.define import FUNCTIONAL, composite, require_floating
from numtorch.aten.nn.cross_entropy import reduced, reduction_number
from numtorch.aten.nn.distances import pairwise_distance
from numtorch.aten.reductions.scaling import reciprocal_deviation, units_of
from numtorch.aten.shape.cat import cat
from numtorch.core import Tensor


def check_same_rank(op: str, *tensors: Tensor) -> None:
    if len({tensor.ndim for tensor in tensors}) > 1:
        given = ", ".join(str(list(tensor.shape)) for tensor in tensors)
        raise RuntimeError(f"{op}(): expected tensors with one number of dimensions, got {given}")


@composite(method=False, widens_halves=True, saves_copies=("target",))
def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, reduction: str | int = "mean"
) -> Tensor:
    """max(0, margin - target * (input1 - input2))"""
    check_same_rank("margin_ranking_loss", input1, input2, target)
    return reduced("margin_ranking_loss", (target * (input2 - input1) + margin).clamp(min=0), reduction)


@composite(method=False, widens_halves=True)
def hinge_embedding_loss(input: Tensor, target: Tensor, margin: float = 1.0, reduction: str | int = "mean") -> Tensor:
    """`input` where the target is 1, and max(0, margin - input) where it is -1."""
    losses = (margin - input).clamp(min=0).where(target != 1, 0) + input.where(target != -1, 0)
    return reduced("hinge_embedding_loss", losses, reduction)


@composite(method=False, widens_halves=True)
def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, reduction: str | int = "mean"
) -> Tensor:
    """1 - cosine where the target is 1, and max(0, cosine - margin) where it is -1."""
    if target.ndim > 1 or not input1.ndim == input2.ndim == target.ndim + 1:
        raise RuntimeError(
            "cosine_embedding_loss(): expected two vectors and a number, or batches of them, got shapes "
            f"{list(input1.shape)}, {list(input2.shape)} and {list(target.shape)}"
        )
    vectors = (each if each._spec.is_differentiable else each * 1.0 for each in (input1, input2))
    scaled = (each / units_of(each, -1).clamp(min=1) for each in vectors)  # beside a huge length, 1e-12 is nothing
    first, second = (each * reciprocal_deviation(each.norm(2, -1, True), 1e-12) for each in scaled)
    cosine = (first * second).sum(-1)
    losses = (1 - cosine).where(target == 1, (cosine - margin).clamp(min=0).where(target == -1, 0))
    return reduced("cosine_embedding_loss", losses, reduction)


@composite(method=False, widens_halves=True)
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: str | int = "mean",
) -> Tensor:
    """max(0, margin + d(anchor, positive) - d(anchor, negative)). With `swap`, the last may be from the positive."""
    check_same_rank("triplet_margin_loss", anchor, positive, negative)
    near, far = pairwise_distance(anchor, positive, p, eps), pairwise_distance(anchor, negative, p, eps)
    far = far.minimum(pairwise_distance(positive, negative, p, eps)) if swap else far
    return reduced("triplet_margin_loss", (margin + near - far).clamp(min=0), reduction)


def _rows(op: str, input: Tensor, target: Tensor, reduction: str) -> Tensor:
    reduction_number(op, reduction)
    if input.ndim > 2 or input.shape[-1:] == (0,):
        raise RuntimeError(f"{op}(): expected the scores of some classes, or a batch of them, got {list(input.shape)}")
    if target.dtype is not dtypes.int64:
        raise RuntimeError(f"{op}(): expected class indices of {dtypes.int64}, got {target.dtype}")
    require_floating(op, input._spec)
    return input if input.ndim == 2 else input.reshape(1, -1)


@composite(**FUNCTIONAL, widens_halves=True, node=True, recomputes=True)
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The sum of max(0, margin - input[target] + input[i]) ** p for the other classes i, over the number of classes."""
    op = "multi_margin_loss"
    if p not in (1, 2) or (weight is not None and weight.ndim != 1):
        raise ValueError(f"{op}(): p must be 1 or 2, and the weight a vector")
    scores = _rows(op, input, target, reduction)
    if target.ndim > 1 or target.numel() != scores.shape[0] or (weight is not None and len(weight) != scores.shape[1]):
        raise RuntimeError(
            f"{op}(): expected a target for each row of {list(input.shape)}, and a weight for each class"
        )
    classes = target.reshape(scores.shape[0], 1)
    hinges = (margin - scores.gather(1, classes) + scores).relu().scatter(1, classes, 0)
    losses = (hinges if p == 1 else hinges * hinges).mean(1)
    losses = losses if weight is None else losses * weight[classes.squeeze(1)]
    return reduced(op, losses if target.ndim else losses.squeeze(0), reduction)


@composite(**FUNCTIONAL, widens_halves=True, node=True, recomputes=True)
def multilabel_margin_loss(input: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    """The sum of max(0, 1 - input[j] + input[i]) over targets j and other classes i, over the number of classes.

    A row of targets ends at its first -1.
    """
    op = "multilabel_margin_loss"
    scores = _rows(op, input, target, reduction)
    if target.shape != input.shape and not (input.ndim < 2 > target.ndim and target.numel() == input.numel()):
        raise RuntimeError(f"{op}(): expected a target of shape {list(input.shape)}, got {list(target.shape)}")
    listed = target.reshape(scores.shape)
    is_used = (listed == -1).cumsum(1) == 0
    classes = listed.masked_fill(~is_used, 0)
    is_other = listed.new_zeros(listed.shape).scatter_add_(1, classes, is_used.long()) == 0
    # Sorted together, each target's threshold comes after the other classes that lie at or below it.
    values, order = cat([scores, scores.gather(1, classes) - 1], 1).sort(dim=1, stable=True)
    others, targets = (
        cat(flags, 1).gather(1, order) for flags in ([is_other, is_used & False], [is_used & False, is_used])
    )
    targets_below, others_above = targets.cumsum(1), others.sum(1, True) - others.cumsum(1)
    counts = others * targets_below - targets * others_above
    losses = (values.masked_fill(counts == 0, 0) * counts).sum(1) / scores.shape[1]
    return reduced(op, losses if input.ndim == 2 else losses.squeeze(0), reduction)
