"""What embeddings do beyond looking up rows: limiting norms, and pooling in bags."""

from __future__ import annotations

import math

from numtorch import dtypes
from numtorch.aten.define import composite, require_floating, widened
from numtorch.aten.factories.ranges import arange
from numtorch.aten.indexing.csr import csr_matmul, has_kernels
from numtorch.aten.indexing.gather import embedding
from numtorch.aten.memory.checks import expect
from numtorch.aten.shape.padding import constant_pad_nd
from numtorch.core import Tensor
from numtorch.core.spec import check_same_dtype

MODES = ("sum", "mean", "max")


@composite(function=True, method=False)
def embedding_renorm_(input: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """Scale down to `max_norm` those rows that `indices` name and that are longer."""
    rows = widened(embedding(input, indices))
    norms = rows.norm(norm_type, -1, keepdim=True)
    input[indices] = (rows * (max_norm / (norms + 1e-7)).masked_fill(norms <= max_norm, 1)).to(input.dtype)
    return input


def _maxima(rows: Tensor, bag_of: Tensor, bags: int) -> tuple[Tensor, Tensor]:
    """Each bag's maxima, and the first place of each. An empty bag gives zeros, from one past the last place."""
    (count, width), values = rows.shape, rows.detach()
    spread = bag_of.unsqueeze(1).expand(count, width)
    greatest = values.new_full((bags, width), -math.inf).scatter_reduce_(0, spread, values, "amax")
    is_greatest = (values == greatest[bag_of]) | values.isnan()
    places = arange(count, device=rows.device).unsqueeze(1).where(is_greatest, count)
    chosen = places.new_full((bags, width), count).scatter_reduce_(0, spread, places, "amin")
    return constant_pad_nd(rows, (0, 0, 0, 1)).gather(0, chosen), chosen


def _check(weight: Tensor, indices: Tensor, offsets: Tensor, mode: int, scales: Tensor | None, has_end: bool) -> None:
    op = "embedding_bag"
    require_floating(op, weight._spec)
    if indices.ndim != 1 or offsets.ndim != 1 or len(offsets) < has_end or mode not in range(len(MODES)):
        raise RuntimeError(
            f"{op}(): expected vectors of indices and offsets and a mode of 0, 1 or 2, "
            f"got shapes {list(indices.shape)} and {list(offsets.shape)} and mode {mode}"
        )
    if offsets.dtype not in (dtypes.int64, dtypes.int32):
        raise RuntimeError(f"{op}(): offsets must be int64 or int32, got {offsets.dtype}")
    if scales is not None:
        check_same_dtype(op, weight._spec, scales._spec)
        if mode or scales.shape != indices.shape:
            raise RuntimeError(f"{op}(): per_sample_weights needs the mode 'sum', and one weight for each index")
    if offsets.is_cpu and len(offsets):
        rises = (offsets <= constant_pad_nd(offsets[1:], (0, 1), len(indices))) & (offsets[0] == 0)
        expect(rises, f"{op}(): offsets must start at 0, never fall, and end within the indices")


@composite(method=False, node=True, saves_copies=("offsets",), overloads="default; padding_idx")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The sum (mode 0), mean (1) or maximum (2) of the rows that each run of `indices` names, `padding_idx` aside.

    Also returns the bag of each index, the size of each bag, and in mode 2 the row of each maximum, else the sizes.
    """
    _check(weight, indices, offsets, mode, per_sample_weights, include_last_offset)
    count, bags = len(indices), len(offsets) - include_last_offset
    marks = offsets.new_zeros(count + 1).index_add_(0, offsets, offsets.new_ones(len(offsets)))
    home = (marks[:count].cumsum(0) - 1).clamp(min=0)
    # Bag number `bags` collects what is to be left out.
    bag_of = home if padding_idx is None else home.masked_fill(indices == padding_idx % max(len(weight), 1), bags)
    sizes = sources = home.new_zeros(bags + 1).index_add_(0, bag_of, home.new_ones(count))[:bags]
    is_plain = weight.ndim == 2 and weight.is_contiguous() and indices.dtype in (dtypes.int64, dtypes.int32)
    is_plain = is_plain and weight.is_cpu and has_kernels(weight) and not sparse and count > 0 < bags
    if MODES[mode] != "max" and padding_idx is None and not scale_grad_by_freq and is_plain:
        starts = offsets.long() if include_last_offset else constant_pad_nd(offsets.long(), (0, 1), count)
        scales = weight.new_ones(count) if per_sample_weights is None else per_sample_weights
        pooled = csr_matmul(starts, indices.long(), scales, weight)
        return pooled / sizes.clamp(min=1).unsqueeze(1) if MODES[mode] == "mean" else pooled, home, sizes, sources
    try:
        rows = widened(
            embedding(
                weight,
                indices,
                -1 if padding_idx is None or not sparse else padding_idx % len(weight),
                scale_grad_by_freq,
                sparse,
            )
        )
    except IndexError as error:
        raise RuntimeError(str(error).replace("embedding()", "embedding_bag()")) from None
    rows = rows if per_sample_weights is None else rows * per_sample_weights.unsqueeze(1)
    if MODES[mode] == "max":
        pooled, chosen = (each[:bags] for each in _maxima(rows, bag_of, bags + 1))
        sources = constant_pad_nd(indices, (0, 1))[chosen]
    else:
        pooled = rows.new_zeros((bags + 1, rows.shape[1])).index_add_(0, bag_of, rows)[:bags]
        pooled = pooled / sizes.clamp(min=1).unsqueeze(1) if MODES[mode] == "mean" else pooled
    return pooled.to(weight.dtype), home, sizes, sources
