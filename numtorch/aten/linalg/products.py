"""Products of tensors other than the plain matrix product."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import FUNCTIONAL, composite, export, widened
from numtorch.aten.pointwise.arithmetic import conj
from numtorch.aten.shape.cat import stack
from numtorch.core import Out, Tensor
from numtorch.core.shapes import wrap_dim, wrap_dims
from numtorch.core.spec import check_same_dtype


def _paired_dims(dims: Any, a: Tensor, b: Tensor) -> Sequence[Sequence[int]]:
    if isinstance(dims, Tensor):
        dims = dims.tolist() if dims.numel() > 1 else dims.item()
    if isinstance(dims, list | tuple):
        if len(dims) == 2 and all(isinstance(each, list | tuple) and len(each) == len(dims[0]) for each in dims):
            return dims
    elif isinstance(dims, int) and 0 <= dims <= min(a.ndim, b.ndim):
        return range(-dims, 0), range(dims)
    raise RuntimeError(
        f"tensordot(): 'dims' must be a count up to {min(a.ndim, b.ndim)} or two lists of one length, got {dims!r}"
    )


@composite(method=False, out=Out.EXACT)
def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    """Sums of products over the last `dims` dimensions of `a` and the first of `b`, or over two lists of them."""
    check_same_dtype("tensordot", a._spec, b._spec)
    left, right = (
        wrap_dims("tensordot", each, x.ndim) for each, x in zip(_paired_dims(dims, a, b), (a, b), strict=True)
    )
    for i, j in zip(left, right, strict=True):
        if a.size(i) != b.size(j) and 1 not in (a.size(i), b.size(j)):
            raise RuntimeError(f"tensordot(): dimension {i} of {list(a.shape)} does not match {j} of {list(b.shape)}")
        if a.size(i) != b.size(j):
            a, b = a.sum(i, True, dtype=a.dtype), b.sum(j, True, dtype=b.dtype)
    rows, columns = ([dim for dim in range(x.ndim) if dim not in used] for x, used in ((a, left), (b, right)))
    height, width, depth = [a.size(i) for i in rows], [b.size(j) for j in columns], math.prod(map(a.size, left))
    if not rows and not columns:
        return a.permute(left).flatten().dot(b.permute(right).flatten())
    a = a.permute([*rows, *left]).reshape(math.prod(height), depth)
    return a.mm(b.permute([*right, *columns]).reshape(depth, math.prod(width))).view(height + width)


@composite(out=True)
def inner(input: Tensor, other: Tensor) -> Tensor:
    """Sums of products over both last dimensions, for each pair of the other indices. A 0-dim tensor multiplies."""
    if not input.ndim or not other.ndim:
        return input * other
    if input.shape[-1] != other.shape[-1]:
        raise RuntimeError(f"inner(): the last sizes differ, in shapes {list(input.shape)} and {list(other.shape)}")
    return tensordot(input, other, ([-1], [-1]))


@composite(out=True, saves_copies=("input", "other"))
def kron(input: Tensor, other: Tensor) -> Tensor:
    """The Kronecker product: a copy of `other` for each element of `input`, times that element."""
    ndim = max(input.ndim, other.ndim)
    outer, within = ((1,) * (ndim - x.ndim) + x.shape for x in (input, other))
    blocks = input.reshape([n for size in outer for n in (size, 1)])
    blocks = blocks * other.reshape([n for size in within for n in (1, size)])
    return blocks.contiguous().view(list(map(operator.mul, outer, within)))


@composite(**FUNCTIONAL, out=Out.EXACT, node=True, recomputes=True)
def linalg_cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross product of the 3-vectors along `dim`. The other dimensions broadcast."""
    check_same_dtype("cross", input._spec, other._spec)
    if input.ndim != other.ndim or (input.size(dim), other.size(dim)) != (3, 3):
        raise RuntimeError(
            f"cross(): expected one rank and size 3 in dimension {dim}, got {list(input.shape)} and {list(other.shape)}"
        )
    a, b = (x.to(dtypes.compute_dtype(x.dtype)).unbind(dim) for x in (input, other))
    return stack([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)], dim).to(input.dtype).contiguous()


@composite(out=Out.EXACT, node="LinalgCrossBackward0")
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """`linalg.cross`, by default along the first dimension of size 3."""
    if dim is None and 3 not in input.shape:
        raise RuntimeError(f"cross(): no dimension of shape {list(input.shape)} has size 3")
    return linalg_cross(input, other, dim=input.shape.index(3) if dim is None else dim)


@composite(**FUNCTIONAL, out=Out.EXACT)
def linalg_vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """The inner products of the vectors along `dim`, of which those in `x` are conjugated."""
    check_same_dtype("linalg.vecdot", x._spec, y._spec)
    if not x._spec.is_differentiable:
        raise RuntimeError(f"linalg.vecdot(): expected a floating point or complex dtype, got {x.dtype}")
    wrap_dim("linalg.vecdot", dim, max(x.ndim, y.ndim))
    return x.vdot(y) if x.ndim == 1 and x.shape == y.shape else (conj(widened(x)) * widened(y)).sum(dim).to(x.dtype)


def _cheapest_cuts(sizes: list[int]) -> dict[tuple[int, int], tuple[int, int]]:
    """Matrix i is sizes[i] by sizes[i + 1]. For each run of them: its least cost, and where its last product falls."""
    best = {(start, start + 1): (0, 0) for start in range(len(sizes))}
    for length in range(2, len(sizes)):
        for start, stop in enumerate(range(length, len(sizes))):
            best[start, stop] = min(
                (best[start, cut][0] + best[cut, stop][0] + sizes[start] * sizes[cut] * sizes[stop], cut)
                for cut in range(start + 1, stop)
            )
    return best


@composite(function=False, out=Out.EXACT)
def linalg_multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of two or more matrices, in the order that takes least work. The first and last may be vectors."""
    ranks = [tensor.ndim for tensor in tensors]
    if len(ranks) < 2 or not {ranks[0], ranks[-1]} <= {1, 2} or not set(ranks[1:-1]) <= {2}:
        raise RuntimeError(f"linalg.multi_dot(): expected two or more matrices, got {[list(x.shape) for x in tensors]}")
    first, *middle, last = tensors
    matrices = [first[None] if first.ndim == 1 else first, *middle, last[:, None] if last.ndim == 1 else last]
    cuts = _cheapest_cuts([*map(len, matrices), matrices[-1].shape[1]])
    return _product(matrices, cuts, 0, len(matrices)).view(first.shape[:-1] + last.shape[1:])


def _product(matrices: list[Tensor], cuts: dict[tuple[int, int], tuple[int, int]], start: int, stop: int) -> Tensor:
    if stop - start == 1:
        return matrices[start]
    cut = cuts[start, stop][1]
    return _product(matrices, cuts, start, cut).mm(_product(matrices, cuts, cut, stop))


@composite(name="chain_matmul", function=False, out=True)
def _chain_matmul(matrices: Sequence[Tensor]) -> Tensor:
    if not matrices or any(matrix.ndim != 2 for matrix in matrices):
        raise RuntimeError(f"chain_matmul(): expected matrices, got shapes {[list(x.shape) for x in matrices]}")
    return linalg_multi_dot(matrices) if len(matrices) > 1 else matrices[0].clone()


@export
def chain_matmul(*matrices: Tensor, out: Tensor | None = None) -> Tensor:
    """`linalg.multi_dot`, for one or more matrices."""
    return _chain_matmul(matrices, out=out)
