"""Distances and similarities between vectors, and the bilinear form."""

from __future__ import annotations

import math
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import IMPLICIT, composite, mapped, number_on, primitive, require_floating, run_plan, widened
from numtorch.aten.define.tuned import CPU_AND_CUDA, tuned
from numtorch.aten.factories.ranges import arange
from numtorch.aten.reductions.scaling import units_of
from numtorch.core import Reduction, Tensor, TensorIterator, shapes
from numtorch.core.spec import Spec, check_same_dtype, planned
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.scalar.scaling import sum_of_squares
from numtorch.kernels.space import Launch

MOST_ROWS_WITHOUT_PRODUCT = 25
_PRODUCT_MODES = ("use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist")


@composite(method=False)
def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """The p-norm of `x1 - x2 + eps` over the last dimension."""
    return (x1 - x2 + eps).norm(p, -1, keepdim)


@composite(method=False)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`. A length below `eps` counts as `eps`."""
    dtype = dtypes.promote_types(x1.dtype, x2.dtype)
    if not dtype.is_floating_point or eps < 0:
        raise RuntimeError(f"cosine_similarity(): expected floating point tensors and eps >= 0, got {dtype} and {eps}")
    shape = shapes.broadcast("cosine_similarity", x1.shape, x2.shape)
    dim = shapes.wrap_dim("cosine_similarity", dim, len(shape))

    def unit(vectors: Tensor) -> Tensor:
        sizes = (1,) * (len(shape) - vectors.ndim) + tuple(vectors.shape)
        vectors = widened(vectors.to(dtype)).expand((*sizes[:dim], *shape[dim : dim + 1], *sizes[dim + 1 :]))
        units = units_of(vectors, dim)
        vectors = vectors / units
        length = vectors.norm(2, dim, True)
        return vectors / (length - length.detach() + length.detach().clamp(min=eps / units))  # with its true slope

    return (unit(x1) * unit(x2)).sum(dim).to(dtype)


def _own_kernel(p: float) -> float | None:
    """The order, if it has a kernel of its own. Any other is an operand of a shared one."""
    return p if p in (0, 1, 2, math.inf) else None


@planned
def _plan_distances(p: float | None, *operands: Spec) -> tuple[Spec, Launch]:
    """The reduction over the gaps. With no `p`, it and a unit are operands, and the root is not taken."""
    dtype, wide = operands[0].dtype, operands[0].accumulator(operands[0].dtype)

    def term(a: Scalar, b: Scalar, *unit_and_order: Scalar) -> Scalar:
        if unit_and_order:
            return scalar.power(abs(a - b) / unit_and_order[0], unit_and_order[1]).to(wide)
        return (abs(a - b) if p else a != b).to(wide)

    combine = scalar.maximum if p == math.inf else Scalar.__add__
    reduction = Reduction(lambda: scalar.constant(0, wide), term, combine, lambda total: total.to(dtype))
    if p == 2:
        squares = sum_of_squares(dtype, wide)
        reduction = Reduction(
            squares.start,
            lambda a, b: squares.term(a - b),
            squares.combine,
            lambda x: squares.root_mean(x, 1).to(dtype),
        )
    iterator = TensorIterator("cdist", *operands)
    return iterator.plan_reduce(reduction, (len(iterator.shape) - 1,), False)


def _distances(p: float | None, *operands: Tensor) -> Tensor:
    return run_plan(_plan_distances(p, *[each._spec for each in operands]), *[each._ptr for each in operands])


def _as_unit(peak: Scalar) -> Scalar:
    return scalar.where((peak > 0) & (peak < math.inf), peak, 1)


@planned
def _plan_slopes(p: float | None, *operands: Spec) -> tuple[Spec, Launch]:
    dtype, wide = operands[0].dtype, operands[0].accumulator(operands[0].dtype)

    def term(grad: Scalar, distance: Scalar, a: Scalar, b: Scalar, *order: Scalar) -> Scalar:
        gap, slope = abs(a - b), grad
        if p == math.inf:
            slope = scalar.where(gap == distance, grad, 0)
        elif p != 1:
            slope = grad * (scalar.power(gap / distance, order[0] - 1) if order else gap / distance)
        return scalar.where((gap == 0) | (distance == 0), 0, scalar.where(a < b, -slope, slope)).to(wide)

    reduction = Reduction(lambda: scalar.constant(0, wide), term, Scalar.__add__, lambda total: total.to(dtype))
    iterator = TensorIterator("cdist", *operands)
    return iterator.plan_reduce(reduction, (len(iterator.shape) - 2,), False)


@primitive(IMPLICIT)
def _cdist_backward(grad: Tensor, x1: Tensor, x2: Tensor, p: float, cdist: Tensor) -> Tensor:
    gaps, lengths = x1.unsqueeze(-2) - x2.unsqueeze(-3), cdist.unsqueeze(-1)
    ratios = gaps.abs().masked_fill(gaps == 0, 1) / lengths.masked_fill(lengths == 0, 1)
    return (grad.unsqueeze(-1) * gaps.sign() * (ratios == 1 if p == math.inf else ratios ** (p - 1) if p else 0)).sum(
        -2
    )


def _reduced_slopes(grad: Tensor, x1: Tensor, x2: Tensor, p: float, cdist: Tensor) -> Tensor:
    """The gradient as one reduction, which never holds all the differences."""
    operands = [grad.unsqueeze(-1), cdist.unsqueeze(-1), x1.unsqueeze(-2), x2.unsqueeze(-3)]
    if _own_kernel(p) is None:
        operands.append(number_on(x1, p))
    return run_plan(_plan_slopes(_own_kernel(p), *[x._spec for x in operands]), *[x._ptr for x in operands])


tuned(_cdist_backward, *CPU_AND_CUDA)(
    lambda grad, p: _reduced_slopes if p and grad.dtype not in dtypes.HALVES else None
)


@primitive(
    {
        "x1": lambda grad, result, x1, x2, p: _cdist_backward(grad, x1, x2, p, result),
        "x2": lambda grad, result, x1, x2, p: _cdist_backward(grad.mT, x2, x1, p, result.mT),
    },
    node="CdistBackward0",
)
def _cdist_forward(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Tensor:
    """It never takes the shortcut of a matrix product, which `compute_mode` may allow."""
    rows, columns = widened(x1).unsqueeze(-2), widened(x2).unsqueeze(-3)
    if _own_kernel(p) is not None:
        return _distances(p, rows, columns).to(x1.dtype)
    units = mapped("cdist", _as_unit, _distances(math.inf, rows, columns))  # each pair's greatest gap
    return (_distances(None, rows, columns, units.unsqueeze(-1), number_on(rows, p)) ** (1 / p) * units).to(x1.dtype)


def _by_product(x1: Tensor, x2: Tensor) -> Tensor:
    unit = units_of(x1, (-2, -1)).maximum(units_of(x2, (-2, -1)))
    x1, x2 = x1 / unit, x2 / unit
    squares = (x1 * x1).sum(-1, True) + (x2 * x2).sum(-1).unsqueeze(-2) + (-2 * x1) @ x2.mT
    is_zero = squares <= 0
    return squares.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0) * unit


@composite(method=False)
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _PRODUCT_MODES[0]) -> Tensor:
    """The p-norm distance from each row of `x1` to each row of `x2`.

    For p = 2 and more than 25 rows, the default is a matrix product, which is fast but loses digits of small distances.
    """
    if compute_mode in (None, 0, 1, 2):  # as ATen numbers them
        compute_mode = _PRODUCT_MODES[compute_mode or 0]  # type: ignore[index]
    if compute_mode not in _PRODUCT_MODES:
        raise ValueError(f"cdist(): compute_mode must be one of {_PRODUCT_MODES}, got {compute_mode!r}")
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1]:
        raise RuntimeError(
            f"cdist(): expected shapes [..., P, M] and [..., R, M], got {list(x1.shape)}, {list(x2.shape)}"
        )
    if not x1.is_floating_point() or not p >= 0:
        raise RuntimeError(f"cdist(): expected floating point tensors and p >= 0, got {x1.dtype} and {p}")
    check_same_dtype("cdist", x1._spec, x2._spec)
    is_large = max(x1.shape[-2], x2.shape[-2]) > MOST_ROWS_WITHOUT_PRODUCT
    if p == 2 and (is_large, True, False)[_PRODUCT_MODES.index(compute_mode)]:
        return _by_product(widened(x1), widened(x2)).to(x1.dtype)
    return _cdist_forward(widened(x1), widened(x2), p, 2).to(x1.dtype)


@composite(method=False, node=True, recomputes=True)
def pdist(input: Tensor, p: float = 2.0) -> Tensor:
    """The p-norm distance between each pair of rows: the part of `cdist` above its diagonal, row by row."""
    if input.ndim != 2:
        raise RuntimeError(f"pdist(): expected a matrix, got shape {list(input.shape)}")
    require_floating("pdist", input._spec)
    count = input.shape[0]
    rows = arange(max(count - 1, 0), device=input.device)
    # From one pair to the next is one step; at the start of row i, it is i + 1 more.
    steps = rows.new_ones(count * (count - 1) // 2).index_add_(0, rows * count - rows * (rows + 1) // 2, rows + 1)
    return cdist(input, input, p, _PRODUCT_MODES[2]).flatten()[steps.cumsum(0) - 1]


@composite(method=False)
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input1 @ weight[k] @ input2 + bias[k]` for each k, over the inputs' last dimensions."""
    given: Any = [each._spec for each in (input1, input2, weight, bias) if each is not None]
    check_same_dtype("bilinear", *given)
    if (
        weight.ndim != 3
        or input1.shape[:-1] != input2.shape[:-1]
        or (*input1.shape[-1:], *input2.shape[-1:]) != weight.shape[1:]
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        raise RuntimeError(
            f"bilinear(): expected shapes [..., A], [..., B], [K, A, B] and [K], got {[list(s.shape) for s in given]}"
        )
    partial = (widened(input2) @ widened(weight).flatten(0, 1).T).unflatten(-1, weight.shape[:2])
    result = (partial * widened(input1).unsqueeze(-2)).sum(-1)
    return (result if bias is None else result + bias).to(weight.dtype)
