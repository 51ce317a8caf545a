"""Square systems, inverses and determinants."""

from __future__ import annotations

import math
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import batching, composite, primitive
from numtorch.aten.factories.ranges import arange
from numtorch.aten.linalg.common import (
    IN_LINALG,
    check_info,
    check_matrices,
    diagonals,
    identity,
    in_linalg,
    solution_shape,
)
from numtorch.aten.linalg.lu import linalg_lu_factor_ex, linalg_lu_solve
from numtorch.aten.linalg.spectral import linalg_svd
from numtorch.aten.pointwise.flags import is_any_set
from numtorch.aten.shape.cat import cat
from numtorch.autograd.grad_mode import may_be_differentiated
from numtorch.core import Dims, Tensor
from numtorch.core.shapes import wrap_dims

_SINGULAR = "the diagonal element {} of U is zero, so the input matrix is singular."


def _inverse_for_gradient(A: Tensor, factors: list[Tensor]) -> Tensor:
    """From the factors that the forward pass made, unless it must be differentiable in turn."""
    return (
        linalg_inv_ex(A)[0] if may_be_differentiated() else linalg_lu_solve(*factors[-2:], identity(A, *A.shape[-2:]))
    )


def _solution_gradients(grad: Tensor, A: Tensor, result: Tensor, extras: list[Tensor], needs: Any) -> Any:
    to_B = _solve(A.mH, grad)[0] if may_be_differentiated() else linalg_lu_solve(*extras[:2], grad, adjoint=True)
    return -to_B @ result.mH if needs[0] else None, to_B


@primitive({("A", "B"): _solution_gradients}, node="LinalgSolveExBackward0", batching=batching.matrices)
def _solve(A: Tensor, B: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The solution, and the results of `lu_factor_ex`."""
    LU, pivots, info = linalg_lu_factor_ex(A)
    return linalg_lu_solve(LU, pivots, B), LU, pivots, info


@in_linalg(fields="result info")
def linalg_solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    """`solve`, and for each matrix a status that is not zero if it is singular."""
    is_vector = B.ndim == 1 or B.shape == A.shape[:-1]
    if is_vector and not left:
        raise RuntimeError("linalg.solve(): with left=False, B must hold matrices. Use B.unsqueeze(-2) for vectors.")
    B = B.unsqueeze(-1) if is_vector else B
    solution_shape("linalg.solve", A, B, left)
    X, *_, info = _solve(A, B) if left else _solve(A.mT, B.mT)
    if check_errors:
        check_info(info, "linalg.solve", _SINGULAR)
    X = X.squeeze(-1) if is_vector else X if left else X.mT
    if is_vector and X.ndim > 1:  # PyTorch lays out a batch of vectors as it does matrices
        X = X.mT.contiguous().mT
    return X, info


@in_linalg()
def linalg_solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """X in A @ X = B, or without `left` in X @ A = B. B may be a vector, or one vector for each matrix."""
    return linalg_solve_ex(A, B, left=left, check_errors=True).result


@primitive(
    lambda grad, result: -(result.mH @ grad @ result.mH), fields="inverse info", **IN_LINALG, batching=batching.matrices
)
def linalg_inv_ex(A: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    """`inv`, and for each matrix a status that is not zero if it is singular."""
    check_matrices("linalg.inv", A, square=True)
    inverse, *_, info = _solve(A, identity(A, *A.shape[-2:]))
    if check_errors:
        check_info(info, "linalg.inv", _SINGULAR)
    return inverse, info


@in_linalg()
def linalg_inv(A: Tensor) -> Tensor:
    """The inverse of each matrix."""
    return linalg_inv_ex(A, check_errors=True).inverse


@composite(out=True)
def inverse(input: Tensor) -> Tensor:
    """`linalg.inv`."""
    return linalg_inv(input)


@in_linalg(out=True)
def linalg_tensorinv(input: Tensor, ind: int = 2) -> Tensor:
    """The inverse of the matrix whose rows are the first `ind` dimensions. The two groups of dimensions swap places."""
    rows, columns = input.shape[:ind], input.shape[ind:]
    if ind <= 0 or rows.numel() != columns.numel():
        raise RuntimeError(f"linalg.tensorinv(): ind={ind} does not cut shape {list(input.shape)} into a square matrix")
    return linalg_inv(input.reshape(rows.numel(), rows.numel())).reshape(columns + rows)


@in_linalg(out=True)
def linalg_tensorsolve(input: Tensor, other: Tensor, dims: Dims | None = None) -> Tensor:
    """X in tensordot(input, X, X.ndim) = other, after `dims` of `input` are moved to the end."""
    if dims:
        input = input.movedim(wrap_dims("linalg.tensorsolve", dims, input.ndim), range(-len(dims), 0))
    shape, count = input.shape[other.ndim :], other.numel()
    if shape.numel() != count or input.numel() != count * count:
        raise RuntimeError(
            f"linalg.tensorsolve(): shapes {list(input.shape)} and {list(other.shape)} are no square system"
        )
    return linalg_solve(input.reshape(count, count), other.flatten()).view(shape)


def _cofactors_by_svd(A: Tensor) -> Tensor:
    """The conjugate cofactors, with no division."""
    U, S, Vh = linalg_svd(A)
    ones = S.new_ones((*S.shape[:-1], 1))
    before, after = (cat([ones, values[..., :-1]], -1).cumprod(-1) for values in (S, S.flip(-1)))
    return (linalg_det(U) * linalg_det(Vh)).conj()[..., None, None] * (U * (before * after.flip(-1)).unsqueeze(-2)) @ Vh


def _det_gradient(grad: Tensor, A: Tensor, result: Tensor, extras: list[Tensor]) -> Tensor:
    grad, result = grad[..., None, None], result[..., None, None]
    if A.shape[-1] == 1:
        return grad
    is_singular = result == 0
    if not is_any_set(is_singular):
        return grad * (result * _inverse_for_gradient(A, extras)).mH
    regular = (result * linalg_inv_ex(identity(A, *A.shape[-2:]).where(is_singular, A))[0]).mH
    chosen = is_singular[..., 0, 0]
    return grad * regular.index_put([chosen], _cofactors_by_svd(A[chosen]))


def _signed_diagonal(op: str, A: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Numbers whose product is the determinant, and LU's factors. Each swap of rows negates one."""
    check_matrices(op, A, square=True)
    LU, pivots, _ = linalg_lu_factor_ex(A)
    is_kept = pivots == arange(1, A.shape[-1] + 1, dtype=pivots.dtype, device=A.device)
    return diagonals(LU).where(is_kept, -diagonals(LU)), LU, pivots


@primitive(_det_gradient, node="LinalgDetBackward0", batching=batching.matrices)
def _linalg_det(A: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    diagonal, LU, pivots = _signed_diagonal("linalg.det", A)
    wide = dtypes.promote_types(A.dtype, dtypes.float64)  # lest a part of the product leave the range
    return diagonal.prod(-1, dtype=wide).to(A.dtype), LU, pivots


@in_linalg()
def linalg_det(A: Tensor) -> Tensor:
    """The determinant of each matrix."""
    return _linalg_det(A)[0]


@composite()
def det(input: Tensor) -> Tensor:
    """`linalg.det`."""
    return linalg_det(input)


def _slogdet_gradient(grads: list[Tensor | None], A: Tensor, result: Tensor, extras: list[Tensor]) -> Tensor | None:
    to_sign, scale = grads[:2]
    if to_sign is not None and A.is_complex():
        turn = (to_sign * result.conj()).imag * 1j
        scale = turn if scale is None else scale + turn
    return None if scale is None else scale[..., None, None] * _inverse_for_gradient(A, extras).mH


@primitive(_slogdet_gradient, node="LinalgSlogdetBackward0", batching=batching.matrices)
def _linalg_slogdet(A: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    diagonal, LU, pivots = _signed_diagonal("linalg.slogdet", A)
    return diagonal.sgn().prod(-1), diagonal.abs().log().sum(-1), LU, pivots


@in_linalg(fields="sign logabsdet")
def linalg_slogdet(A: Tensor) -> tuple[Tensor, Tensor]:
    """The determinant's sign, or its phase, and the logarithm of its magnitude."""
    return _linalg_slogdet(A)[:2]


@composite(out=True, fields="sign logabsdet")
def slogdet(input: Tensor) -> tuple[Tensor, Tensor]:
    """`linalg.slogdet`."""
    return linalg_slogdet(input)


@composite()
def logdet(input: Tensor) -> Tensor:
    """The logarithm of the determinant; NaN for a negative one."""
    sign, magnitude = linalg_slogdet(input)
    return sign.log() + magnitude if input.is_complex() else magnitude.masked_fill(sign < 0, math.nan)
