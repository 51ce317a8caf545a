"""Square systems, inverses and determinants."""

from __future__ import annotations

import math
from typing import Any

from numtorch.aten.define import composite, on_host
from numtorch.aten.linalg.common import (
    IN_LINALG,
    LinAlgError,
    batched,
    check_info,
    check_matrices,
    has_nan,
    identity,
    in_linalg,
    new_info,
    new_matrices,
    solution_shape,
    stored,
)
from numtorch.aten.linalg.lu import linalg_lu_factor_ex, linalg_lu_solve
from numtorch.aten.linalg.spectral import linalg_svd
from numtorch.aten.shape.cat import cat
from numtorch.core import Dims, Tensor
from numtorch.core.numpy_exchange import to_numpy
from numtorch.core.shapes import wrap_dims

_SINGULAR = "the diagonal element {} of U is zero, so the input matrix is singular."


def _solve_singular(A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    """NumPy refuses a whole batch for one singular matrix, and does not tell which."""
    LU, pivots, info = linalg_lu_factor_ex(A)
    return linalg_lu_solve(LU, pivots, B), info


def _new_solution(A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    return new_matrices(B, solution_shape("linalg.solve", A, B)), new_info(A)


def _solution_gradients(grad: Tensor, A: Tensor, result: Tensor, needs: Any) -> tuple[Tensor | None, Tensor]:
    to_B = _solve(A.mH, grad)[0]
    return -to_B @ result.mH if needs[0] else None, to_B


@on_host({("A", "B"): _solution_gradients}, meta=_new_solution, serves="linalg.solve", node="LinalgSolveExBackward0")
def _solve(A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    X, info = _new_solution(A, B)
    try:
        if A.ndim > 2 or B.ndim == 2:
            return stored((X, info), [batched("solve", A, B)])
        columns = B.movedim(-2, 0)  # one matrix is factorised once
        stored([X.movedim(-2, 0)], [batched("solve", A, columns.flatten(1)).reshape(columns.shape)])
        return X, info
    except LinAlgError:
        return _solve_singular(A, B)


@in_linalg(fields="result info")
def linalg_solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    """`solve`, and for each matrix a status that is not zero if it is singular."""
    is_vector = B.ndim == 1 or B.shape == A.shape[:-1]
    if is_vector and not left:
        raise RuntimeError("linalg.solve(): with left=False, B must hold matrices. Use B.unsqueeze(-2) for vectors.")
    B = B.unsqueeze(-1) if is_vector else B
    solution_shape("linalg.solve", A, B, left)
    X, info = _solve(A, B) if left else _solve(A.mT, B.mT)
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


def _new_inverse(A: Tensor, check_errors: bool) -> tuple[Tensor, Tensor]:
    check_matrices("linalg.inv", A, square=True)
    return new_matrices(A, A.shape), new_info(A)


@on_host(
    lambda grad, result: -(result.mH @ grad @ result.mH),
    meta=_new_inverse,
    serves="linalg.inv",
    fields="inverse info",
    **IN_LINALG,
)
def linalg_inv_ex(A: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    """`inv`, and for each matrix a status that is not zero if it is singular."""
    try:
        return stored(_new_inverse(A, check_errors), [batched("inv", A)])
    except LinAlgError:
        inverse, info = _solve_singular(A, identity(A, *A.shape[-2:]))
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


def _det_gradient(grad: Tensor, A: Tensor, result: Tensor) -> Tensor:
    grad, result = grad[..., None, None], result[..., None, None]
    if A.shape[-1] == 1:
        return grad
    is_singular = result == 0
    if A.is_meta or not is_singular.any():
        return grad * (result * linalg_inv_ex(A)[0]).mH
    regular = (result * linalg_inv_ex(identity(A, *A.shape[-2:]).where(is_singular, A))[0]).mH
    chosen = is_singular[..., 0, 0]
    return grad * regular.index_put([chosen], _cofactors_by_svd(A[chosen]))


def _new_det(A: Tensor) -> Tensor:
    check_matrices("linalg.det", A, square=True)
    return A.new_empty(A.shape[:-2])


@on_host(_det_gradient, meta=_new_det, serves="linalg.det", **IN_LINALG)
def linalg_det(A: Tensor) -> Tensor:
    """The determinant of each matrix."""
    (result,) = stored([_new_det(A)], [batched("det", A)])
    to_numpy(result)[has_nan(to_numpy(A))] = math.nan
    return result


@composite()
def det(input: Tensor) -> Tensor:
    """`linalg.det`."""
    return linalg_det(input)


def _new_slogdet(A: Tensor) -> tuple[Tensor, Tensor]:
    check_matrices("linalg.slogdet", A, square=True)
    return A.new_empty(A.shape[:-2]), A.new_empty(A.shape[:-2], dtype=A.dtype.to_real())


def _slogdet_gradient(grads: list[Tensor | None], A: Tensor, result: Tensor) -> Tensor | None:
    to_sign, scale = grads
    if to_sign is not None and A.is_complex():
        turn = (to_sign * result.conj()).imag * 1j
        scale = turn if scale is None else scale + turn
    return None if scale is None else scale[..., None, None] * linalg_inv_ex(A)[0].mH


@on_host(_slogdet_gradient, meta=_new_slogdet, serves="linalg.slogdet, logdet", fields="sign logabsdet", **IN_LINALG)
def linalg_slogdet(A: Tensor) -> tuple[Tensor, Tensor]:
    """The determinant's sign, or its phase, and the logarithm of its magnitude."""
    (sign, magnitude), is_nan = stored(_new_slogdet(A), batched("slogdet", A)), has_nan(to_numpy(A))
    to_numpy(sign)[is_nan], to_numpy(magnitude)[is_nan] = math.nan if A.is_complex() else 0, math.nan
    return sign, magnitude


@composite(out=True, fields="sign logabsdet")
def slogdet(input: Tensor) -> tuple[Tensor, Tensor]:
    """`linalg.slogdet`."""
    return linalg_slogdet(input)


@composite()
def logdet(input: Tensor) -> Tensor:
    """The logarithm of the determinant; NaN for a negative one."""
    sign, magnitude = linalg_slogdet(input)
    return sign.log() + magnitude if input.is_complex() else magnitude.masked_fill(sign < 0, math.nan)
