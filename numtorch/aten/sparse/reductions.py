"""Sums, norms and softmax of sparse tensors."""

from __future__ import annotations

from typing import Any

from numtorch.aten.define import widened
from numtorch.aten.define.reduction import reduced_dims
from numtorch.aten.sparse.conversion import in_layout
from numtorch.aten.sparse.pattern import Pattern, ravelled
from numtorch.aten.sparse.tensor import coalesced, flat_values, from_values, refusal, sparse_kernel
from numtorch.core import DType, Shape, Tensor, wrap_dim
from numtorch.core.dispatcher import OPERATORS
from numtorch.core.formats import sparse_coo


@sparse_kernel("sum")
def total(input: Any, dim: Shape | None, keepdim: bool, dtype: DType | None) -> Tensor:
    """Dense if no `dim` is given."""
    values = flat_values(input)
    if dim is None and not keepdim:
        return values.sum(dtype=dtype)
    pattern, dims = input._pattern, reduced_dims("sum", input.ndim, dim)
    count = len(pattern.shape)
    values = values.to(dtype or values.new_zeros(0).sum().dtype)
    if inner := [each - count + 1 for each in dims if each >= count]:
        values = values.sum(inner, keepdim)
    kept = [each for each in range(count) if keepdim or each not in dims]
    coordinates = pattern.coordinates[kept]
    for each in dims if keepdim else ():
        coordinates[each : each + 1] = 0
    shape = tuple(1 if each in dims else pattern.shape[each] for each in kept)
    summed = from_values(Pattern(sparse_coo, shape, coordinates), values)
    return in_layout(input.layout if keepdim else sparse_coo, *coalesced(summed))


@sparse_kernel("any")
def _any(input: Any, dim: Shape | None, keepdim: bool) -> Tensor:
    if dim is not None or keepdim:
        raise refusal("any", input.layout, " along a dimension")
    return coalesced(input)[1].any()


@sparse_kernel("linalg_vector_norm")
def _norm(input: Any, ord: Any, dim: Shape | None, keepdim: bool, dtype: DType | None) -> Tensor:
    if len(reduced_dims("norm", input.ndim, dim)) < input.ndim or keepdim or ord < 0:
        raise refusal("norm", input.layout, " but over all elements")
    values = coalesced(input)[1].flatten()
    return OPERATORS["linalg_vector_norm"].entry(values if len(values) else values.new_zeros(1), ord, dtype=dtype)


def softmax(input: Any, dim: int, is_log: bool) -> Tensor:
    """Over the entries alone, as if all else were -inf."""
    (pattern, given), dim = coalesced(input), wrap_dim("softmax", dim, input.ndim)
    count, values = len(pattern.shape), widened(given)
    if dim >= count:
        return in_layout(input.layout, pattern, (given.log_softmax if is_log else given.softmax)(dim - count + 1))
    others = [each for each in range(count) if each != dim]
    names, groups = ravelled(pattern.coordinates[others], [pattern.shape[each] for each in others]).unique(
        return_inverse=True
    )
    zeros, spread = values.new_zeros(len(names), *values.shape[1:]), groups.view(-1, *[1] * (values.ndim - 1))
    peaks = zeros.scatter_reduce(0, spread.expand_as(values), values.detach(), "amax", include_self=False)
    weights = (shifted := values - peaks[groups]).exp()
    sums = zeros.index_add(0, groups, weights)[groups]
    return in_layout(input.layout, pattern, (shifted - sums.log() if is_log else weights / sums).to(given.dtype))
