"""Losses over classes and over elements."""

from __future__ import annotations

import warnings

from numtorch import dtypes
from numtorch.aten.define.tuned import in_float32
from numtorch.aten.nn import cross_entropy as losses
from numtorch.aten.nn import elementwise_losses as elementwise
from numtorch.core.tensor import Tensor


def _reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """Either of the two deprecated flags overrides `reduction`."""
    if size_average is None and reduce is None:
        return reduction
    reduction = "none" if reduce not in (None, True) else "mean" if size_average in (None, True) else "sum"
    warnings.warn(f"size_average and reduce are deprecated; use reduction={reduction!r}", stacklevel=3)
    return reduction


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross entropy of the softmax of `input` against class indices or class probabilities."""
    reduction = _reduction(size_average, reduce, reduction)
    return losses.cross_entropy(input, target, weight, ignore_index, reduction, label_smoothing)


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability that `input` gives to the target class."""
    reduction = _reduction(size_average, reduce, reduction)
    return losses.nll_loss(input, target, weight, ignore_index=ignore_index, reduction=reduction)


def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The squared difference."""
    return elementwise.mse_loss(input, target, reduction=_reduction(size_average, reduce, reduction), weight=weight)


def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The absolute difference."""
    return elementwise.l1_loss(input, target, reduction=_reduction(size_average, reduce, reduction), weight=weight)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """The binary cross entropy of `sigmoid(input)`. `pos_weight` scales the term of the positive class."""
    reduction = _reduction(size_average, reduce, reduction)
    return elementwise.binary_cross_entropy_with_logits(
        input, target, weight, reduction=reduction, pos_weight=pos_weight
    )


def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The cross entropy between two probabilities. Logarithms count as -100 at the least."""
    return elementwise.binary_cross_entropy(input, target, weight, _reduction(size_average, reduce, reduction))


def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """The absolute difference less `beta / 2`, joined by a parabola below `beta`."""
    return elementwise.smooth_l1_loss(input, target, _reduction(size_average, reduce, reduction), beta)


def soft_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    """`log(1 + exp(-target * input))`."""
    return elementwise.soft_margin_loss(input, target, _reduction(size_average, reduce, reduction))


def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The binary cross entropy of `sigmoid(input)`, averaged over the classes."""
    return elementwise.multilabel_soft_margin_loss(input, target, weight, _reduction(size_average, reduce, reduction))


def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """`target * (log(target) - input)`. The reduction "batchmean" gives the divergence per sample."""
    if size_average is None and reduce is None and reduction == "mean":
        warnings.warn("kl_div(): 'mean' divides by all elements; 'batchmean' gives the divergence", stacklevel=2)
    reduction = _reduction(size_average, reduce, reduction)
    if reduction != "batchmean":
        return elementwise.kl_div(input, target, reduction, log_target=log_target)
    if input.dtype in dtypes.HALVES:  # whose sum may overflow
        return in_float32(kl_div, input, target, None, None, reduction, log_target)
    total = elementwise.kl_div(input, target, "sum", log_target=log_target)
    return total / input.shape[0] if input.ndim else total


def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-likelihood of a Poisson count. `full` adds Stirling's approximation of `log(target!)`."""
    return elementwise.poisson_nll_loss(
        input, target, log_input, full, eps, _reduction(size_average, reduce, reduction)
    )
