"""The cross entropy of a linear layer, a few samples at a time, so that all the logits are never held at once."""

from __future__ import annotations

from typing import Any

from numtorch.aten.define import primitive, widened
from numtorch.aten.linalg.matmul import linear
from numtorch.aten.nn.cross_entropy import cross_entropy
from numtorch.aten.shape.cat import cat
from numtorch.core import Tensor


def _logit_slopes(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, label_smoothing: float
) -> Tensor:
    """The gradient of each loss, the sum of `-shares * log_softmax(logits)`, by its logits."""
    counts = (target != ignore_index).unsqueeze(1)
    shares = logits.new_zeros(logits.shape).scatter_(1, target.long().unsqueeze(1) * counts, 1 - label_smoothing)
    shares = (shares + label_smoothing / logits.shape[1]) * counts
    shares = shares if weight is None else shares * weight
    return logits.softmax(1) * shares.sum(1, True) - shares


def _gradients(
    grad: Tensor,
    input: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    chunk: int,
    needs: tuple[bool, ...],
) -> Any:
    matrix, bias, by_input = widened(matrix), widened(bias), []
    by_matrix, by_bias = matrix.new_zeros(matrix.shape) if needs[1] else None, matrix.new_zeros(len(matrix))
    for rows, classes, scales in zip(widened(input).split(chunk), target.split(chunk), grad.split(chunk), strict=True):
        slopes = _logit_slopes(linear(rows, matrix, bias), classes, weight, ignore_index, label_smoothing)
        slopes = slopes * scales.masked_fill(classes == ignore_index, 0).unsqueeze(1)
        if needs[0]:
            by_input.append(slopes @ matrix)
        if by_matrix is not None:
            by_matrix += slopes.T @ rows
        by_bias += slopes.sum(0)
    return cat(by_input) if by_input else None, by_matrix, by_bias if needs[2] else None


@primitive({("input", "matrix", "bias"): _gradients})
def _chunked_cross_entropy(
    input: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    chunk: int,
) -> Tensor:
    """Each sample's loss, in float32 for halves. The gradient makes the logits again."""
    matrix, bias, weight = widened(matrix), widened(bias), widened(weight)
    return cat(
        [
            cross_entropy(linear(rows, matrix, bias), classes, weight, ignore_index, "none", label_smoothing)
            for rows, classes in zip(widened(input).split(chunk), target.split(chunk), strict=True)
        ]
    )
