"""Matrix products with sparse operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numtorch.aten.define import export
from numtorch.aten.define.decorators import FUNCTIONS
from numtorch.aten.factories.ranges import arange
from numtorch.aten.indexing.csr import csr_matmul, sampled_matmul, transposed_csr_matmul
from numtorch.aten.linalg.matmul import _combined
from numtorch.aten.shape.cat import stack
from numtorch.aten.shape.padding import constant_pad_nd
from numtorch.aten.sparse.construction import expect_layout
from numtorch.aten.sparse.conversion import in_layout
from numtorch.aten.sparse.pattern import Pattern
from numtorch.aten.sparse.shape import ranges
from numtorch.aten.sparse.tensor import (
    SparseTensor,
    coalesced,
    from_values,
    refusal,
    sparse_kernel,
    values_of,
    wants_whole_gradient,
)
from numtorch.autograd import Function
from numtorch.core import Number, Tensor
from numtorch.core.formats import sparse_coo, sparse_csc, sparse_csr
from numtorch.core.spec import check_same_dtype
from numtorch.core.tensor import tensor_method


def _check(op: str, left: Tensor, right: Tensor) -> None:
    if left.ndim != 2 or right.ndim != 2 or left.shape[1] != right.shape[0]:
        raise RuntimeError(f"{op}(): shapes {list(left.shape)} and {list(right.shape)} cannot be multiplied")
    check_same_dtype(op, left._spec, right._spec)
    for each in (left, right):
        if isinstance(each, SparseTensor) and each.dense_dim():
            raise refusal(op, each.layout, " with dense dimensions")


def _by_rows(matrix: Any) -> tuple[Tensor, Tensor, Tensor]:
    starts, columns, order = matrix._pattern.compressed_rows()
    return starts, columns, values_of(matrix) if order is None else values_of(matrix)[order]


def _times_dense(matrix: Any, dense: Tensor, is_transposed: bool = False) -> Tensor:
    if (matrix.layout is sparse_csc) == is_transposed:
        return csr_matmul(*_by_rows(matrix), dense)
    return transposed_csr_matmul(*_by_rows(matrix), dense, matrix.shape[is_transposed])


def _times_sparse(left: Any, right: Any) -> Tensor:
    """Each entry of the left meets a row of the right. The memory is that of all those products."""
    (pattern, factors), (starts, columns, values) = coalesced(left), _by_rows(right.to_sparse_csr())
    rows, inner = pattern.coordinates
    owners, places = ranges(starts[inner], starts.diff()[inner])
    terms = Pattern(sparse_coo, (left.shape[0], right.shape[1]), stack([rows[owners], columns[places]]))
    return in_layout(
        sparse_coo if left.is_sparse else sparse_csr, *coalesced(from_values(terms, factors[owners] * values[places]))
    )


def masked_mm(left: Any, right: Any) -> Tensor:
    """A sparse operand's gradient has only its own entries."""
    _check("mm", left, right)
    if not isinstance(left, SparseTensor):
        return _times_dense(right, left.t(), True).t().contiguous() if isinstance(right, SparseTensor) else left @ right
    return _times_sparse(left, right) if isinstance(right, SparseTensor) else _times_dense(left, right)


class Mm(Function):
    """sparse @ dense, where the sparse matrix gets the whole, dense gradient."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return masked_mm(left, right)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        (left, right), (grad,) = ctx.saved_tensors, gradients
        needs = ctx.needs_input_grad
        return _mm(grad, right.mH) if needs[0] else None, _mm(left.mH, grad) if needs[1] else None


@sparse_kernel("mm")
def _mm(input: Tensor, mat2: Tensor) -> Tensor:
    has_dense = not (isinstance(input, SparseTensor) and isinstance(mat2, SparseTensor))
    if has_dense and (wants_whole_gradient(input) or wants_whole_gradient(mat2)):
        return Mm.apply(input, mat2)
    return masked_mm(input, mat2)


@sparse_kernel("mv")
def _mv(input: Tensor, vec: Tensor) -> Tensor:
    return _mm(input, vec.unsqueeze(1)).squeeze(1)


@sparse_kernel("bmm")
def _bmm(input: Tensor, mat2: Tensor) -> Tensor:
    if input.ndim != 3 or mat2.ndim != 3 or len(input) != len(mat2):
        raise RuntimeError(f"bmm(): expected two batches of one size, got {list(input.shape)} and {list(mat2.shape)}")
    return stack([masked_mm(*pair) for pair in zip(input, mat2, strict=True)])


@sparse_kernel("_matmul")
def _matmul(input: Tensor, mat2: Tensor) -> Tensor:
    if input.ndim == 2 and not isinstance(mat2, SparseTensor):
        columns = mat2.movedim(-2, 0)
        return _mm(input, columns.flatten(1)).unflatten(1, columns.shape[1:]).movedim(0, -2).contiguous()
    if mat2.ndim == 2 and not isinstance(input, SparseTensor):
        return _mm(input.flatten(0, -2), mat2).unflatten(0, input.shape[:-1])
    return _bmm(*(x if x.ndim > 2 else x.expand(len(y), -1, -1) for x, y in ((input, mat2), (mat2, input))))


def added(op: str, input: Tensor, product: Tensor, beta: Number, alpha: Number) -> Tensor:
    if isinstance(input, SparseTensor) and isinstance(product, SparseTensor):
        return (input * beta).add(product, alpha=alpha)
    return _combined(op, input.to_dense(), product.to_dense(), beta, alpha)


@sparse_kernel("addmm")
def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, beta: Number, alpha: Number) -> Tensor:
    return added("addmm", input, _mm(mat1, mat2), beta, alpha)


@sparse_kernel("linear")
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = input @ weight.t()
    return product if bias is None else product.to_dense() + bias


def reduced_mm(matrix: Any, dense: Tensor, reduce: str) -> Tensor:
    """Each row's products are combined by "sum", "mean", "amax" or "amin". A row with no entries gives zeros."""
    _check("sparse.mm", expect_layout("sparse.mm with reduce", matrix, sparse_csr), dense)
    starts, columns, values = _by_rows(matrix)
    if reduce in ("sum", "mean"):
        total = csr_matmul(starts, columns, values, dense)
        return total if reduce == "sum" else total / starts.diff().clamp(min=1).unsqueeze(1)
    if reduce not in ("amax", "amin", "max", "min"):
        raise RuntimeError(f"sparse.mm(): reduce must be 'sum', 'mean', 'amax' or 'amin', got {reduce!r}")
    terms, rows = dense[columns] * values.unsqueeze(1), matrix._pattern.coordinates[0].unsqueeze(1)
    zeros = terms.new_zeros(len(matrix), dense.shape[1])
    best = zeros.scatter_reduce(0, rows.expand_as(terms), terms.detach(), "a" + reduce[-3:], include_self=False)
    # The first entry that reaches it gets all of the gradient.
    numbers = arange(len(terms), device=terms.device).unsqueeze(1)
    candidates = numbers.where((terms == best[rows[:, 0]]) | terms.isnan(), len(terms))
    chosen = zeros.new_full(zeros.shape, len(terms), dtype=numbers.dtype).scatter_reduce(
        0, rows.expand_as(terms), candidates, "amin"
    )
    return constant_pad_nd(terms, (0, 0, 0, 1)).gather(0, chosen)


def sampled_addmm(input: Any, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """beta * input + alpha * (mat1 @ mat2), computed only at the entries of `input`, which is in CSR."""
    op, pattern = "sampled_addmm", expect_layout("sampled_addmm", input, sparse_csr)._pattern
    if mat1.ndim > 2:
        inputs = input if input.ndim > 2 else [input] * len(mat1)
        parts: Sequence[Any] = [
            sampled_addmm(*each, beta=beta, alpha=alpha) for each in zip(inputs, mat1, mat2, strict=True)
        ]
        indices = (stack(each) for each in zip(*(part._pattern.indices for part in parts), strict=True))
        return from_values(
            Pattern(sparse_csr, (len(parts), *parts[0].shape), *indices), stack([*map(values_of, parts)])
        )
    _check(op, mat1, mat2)
    if input.shape != (len(mat1), mat2.shape[1]):
        raise RuntimeError(f"{op}(): the input's shape {list(input.shape)} is not that of the product")
    starts, columns, values = _by_rows(input)
    return from_values(pattern, _combined(op, values, sampled_matmul(starts, columns, mat1, mat2.t()), beta, alpha))


@export
def hspmm(mat1: Tensor, mat2: Tensor) -> Tensor:
    """sparse @ dense, as a COO tensor of those rows in which `mat1` has entries."""
    rows = expect_layout("hspmm", mat1, sparse_coo)._pattern.coordinates[0].unique()
    return from_values(Pattern(sparse_coo, mat1.shape[:1], rows[None], is_coalesced=True), masked_mm(mat1, mat2)[rows])


@export
@tensor_method
def smm(input: Tensor, mat: Tensor) -> Tensor:
    """sparse @ dense, as a COO tensor."""
    return masked_mm(expect_layout("smm", input, sparse_coo), mat).to_sparse()


@export
@tensor_method
def sspaddmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """beta * input + alpha * smm(mat1, mat2)"""
    return added("sspaddmm", input, smm(mat1, mat2), beta, alpha)


@export
def spmm(input: Tensor, mat2: Tensor) -> Tensor:
    """`mm`, under an older name."""
    return _mm(input, mat2)


@export
def dsmm(input: Tensor, mat2: Tensor) -> Tensor:
    """`mm`, under an older name."""
    return _mm(input, mat2)


FUNCTIONS.update(hsmm=hspmm, saddmm=sspaddmm)
