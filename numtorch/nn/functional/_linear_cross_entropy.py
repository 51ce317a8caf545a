"""A linear layer and its cross entropy as one function."""

from __future__ import annotations

import dataclasses
import re
import warnings

from numtorch import dtypes
from numtorch.aten.define.precision import widened
from numtorch.aten.linalg.matmul import linear
from numtorch.aten.nn.chunked_cross_entropy import _chunked_cross_entropy
from numtorch.aten.nn.cross_entropy import cross_entropy, reduced
from numtorch.core import Tensor
from numtorch.core.spec import check_same_dtype


@dataclasses.dataclass(frozen=True)
class LinearCrossEntropyOptions:
    """How `linear_cross_entropy` cuts a batch into chunks.

    `batch_chunk_size` gives their size. Else "aspect_ratio" makes a chunk's logits about as large as the input, and
    "aspect_ratio:N" makes them N times smaller. The graph can always be retained, and every `acc_policy` accumulates
    halves in float32.
    """

    allow_retain_graph: bool = False
    batch_chunk_size: int | None = None
    chunking_method: str | None = "auto"
    acc_policy: str = "auto"
    acc_dtype: dtypes.DType | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|aspect_ratio(:[1-9][0-9]*)?", self.chunking_method or "auto"):
            raise ValueError(
                f"chunking_method must be 'auto', 'aspect_ratio[:N]' or None, got {self.chunking_method!r}"
            )
        if self.acc_policy not in ("auto", "accurate", "balanced", "compact"):
            raise ValueError(f"acc_policy must be 'auto', 'accurate', 'balanced' or 'compact', got {self.acc_policy!r}")
        if self.batch_chunk_size is not None and self.batch_chunk_size < 1:
            raise ValueError(f"batch_chunk_size must be positive, got {self.batch_chunk_size}")

    def _chunk(self, input: Tensor, classes: int) -> int:
        if self.acc_dtype not in (None, input.dtype, dtypes.compute_dtype(input.dtype)):
            raise NotImplementedError(f"linear_cross_entropy(): {input.dtype} cannot accumulate in {self.acc_dtype}")
        if self.batch_chunk_size or self.chunking_method is None:
            return self.batch_chunk_size or max(len(input), 1)
        divisor = 2 if self.chunking_method == "auto" else int(self.chunking_method.partition(":")[2] or 1)
        return max(input.numel() // max(classes * divisor, 1), min(len(input), 32), 1)  # fewer rows starve the product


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
    options: LinearCrossEntropyOptions | None = None,
) -> Tensor:
    """`cross_entropy` of `linear(input, linear_weight, linear_bias)`. The weight is [classes, *space, features].

    With `options`, a batch of class indices is taken a chunk at a time, which bounds the memory of the logits.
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
    ignored = -100 if ignore_index is None else ignore_index
    if options is not None:
        if input.ndim == linear_weight.ndim == 2 and target.shape == input.shape[:1] and not target.is_floating_point():
            check_same_dtype(op, *[each._spec for each in (input, linear_weight, linear_bias) if each is not None])
            settings = weight, ignored, label_smoothing, options._chunk(input, len(linear_weight))
            losses, counts = (
                _chunked_cross_entropy(input, linear_weight, linear_bias, target, *settings),
                target != ignored,
            )
            total = counts if weight is None else widened(weight)[target.long() * counts] * counts
            return reduced(op, losses, reduction, total.sum()).to(input.dtype)
        warnings.warn(f"{op}(): only a batch of class indices is taken in chunks; holding all the logits", stacklevel=2)
    logits = linear(input, linear_weight.flatten(0, -2), None if linear_bias is None else linear_bias.flatten())
    return cross_entropy(logits.unflatten(-1, outputs), target, weight, ignored, reduction, label_smoothing)
