"""Embeddings."""

from __future__ import annotations

from numtorch.aten.factories.ranges import arange
from numtorch.aten.indexing import gather
from numtorch.aten.nn import embedding_bags
from numtorch.core import Tensor


def _padding_row(padding_idx: int, rows: int) -> int:
    if not -rows <= padding_idx < rows:
        raise AssertionError(f"embedding(): padding_idx {padding_idx} is out of range for {rows} rows")
    return padding_idx % rows


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` that `input` names. Row `padding_idx` gets no gradient.

    With `max_norm`, those of them that are longer are first scaled down to it, in place.
    """
    padding_row = -1 if padding_idx is None else _padding_row(padding_idx, len(weight))
    if max_norm is not None:
        embedding_bags.embedding_renorm_(weight.detach(), input, max_norm, norm_type)
    return gather.embedding(weight, input, padding_row, scale_grad_by_freq, sparse)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The "sum", "mean" or "max" of the embeddings in each bag, `padding_idx` aside. An empty bag gives zeros.

    The bags are the rows of a matrix, or the runs of a vector that start at `offsets`.
    """
    op, scales = "embedding_bag", per_sample_weights
    if weight.ndim != 2 or (scales is not None and scales.shape != input.shape):
        raise ValueError(f"{op}(): the weight must be a matrix, and per_sample_weights must have the input's shape")
    if (input.ndim, None if offsets is None else offsets.ndim) not in ((2, None), (1, 1)):
        raise ValueError(f"{op}(): expected a matrix, or a vector with a vector of offsets, got {list(input.shape)}")
    if mode not in embedding_bags.MODES or (mode == "max" and scale_grad_by_freq):
        raise ValueError(f"{op}(): mode must be 'sum', 'mean', or without scale_grad_by_freq 'max'; got {mode!r}")
    if scales is not None and mode != "sum":
        raise NotImplementedError(f"{op}(): per_sample_weights needs mode='sum', got {mode!r}")
    if padding_idx is not None and not -len(weight) <= padding_idx < len(weight):
        raise RuntimeError(f"{op}(): padding_idx {padding_idx} is out of range for {len(weight)} rows")
    if offsets is None:
        offsets, include_last_offset = arange(input.shape[0], device=input.device) * input.shape[1], False
        input, scales = input.flatten(), None if scales is None else scales.flatten()
    if max_norm is not None:
        embedding_bags.embedding_renorm_(weight.detach(), input, max_norm, norm_type)
    options = scale_grad_by_freq, embedding_bags.MODES.index(mode), sparse, scales, include_last_offset, padding_idx
    return embedding_bags.embedding_bag(weight, input, offsets, *options)[0]
