"""A linear layer and its cross entropy as one function."""

from __future__ import annotations

from typing import Any

from numtorch.core.tensor import Tensor
from numtorch.ops.define import unsupported
from numtorch.ops.losses import cross_entropy
from numtorch.ops.matmul import linear


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor:
    """`cross_entropy` of `linear(input, linear_weight, linear_bias)`. The weight is [classes, *space, features].

    All the logits are held at once: `options`, which asks for them to be made in chunks, is not supported.
    """
    op, outputs = "linear_cross_entropy", linear_weight.shape[:-1]
    if (
        input.ndim not in (1, 2)
        or not outputs
        or input.shape[-1] != linear_weight.shape[-1]
        or input.ndim < min(len(outputs), 2)
    ):
        raise RuntimeError(
            f"{op}(): expected shapes [N, F] and [C, *space, F], or [F] and [C, F], "
            f"got {list(input.shape)} and {list(linear_weight.shape)}"
        )
    if linear_bias is not None and linear_bias.shape != outputs:
        raise RuntimeError(f"{op}(): expected a linear_bias of shape {list(outputs)}, got {list(linear_bias.shape)}")
    if ignore_index is not None and target.is_floating_point():
        raise RuntimeError(f"{op}(): ignore_index has no meaning for a target of probabilities")
    unsupported(op, options=(options, None))
    logits = linear(input, linear_weight.flatten(0, -2), None if linear_bias is None else linear_bias.flatten())
    ignored = -100 if ignore_index is None else ignore_index
    return cross_entropy(logits.unflatten(-1, outputs), target, weight, ignored, reduction, label_smoothing)
