"""Triangular systems, and the Cholesky factorisation."""

from __future__ import annotations

from typing import Any

from numtorch.aten.define.decorators import composite, primitive
from numtorch.aten.define.host import on_host
from numtorch.aten.define.return_types import named_results
from numtorch.aten.linalg.common import (
    LinAlgError,
    batched,
    check_info,
    check_matrices,
    diagonals,
    each_matrix,
    identity,
    in_linalg,
    lapack,
    new_info,
    new_matrices,
    over_batch,
    solution_shape,
    stored,
)
from numtorch.core.tensor import Tensor

_INDEFINITE = "the input is not positive-definite (the leading minor of order {} is not positive-definite)."


def _new_solution(A: Tensor, B: Tensor, upper: bool, left: bool, unit: bool) -> Tensor:
    return new_matrices(B, solution_shape("linalg.solve_triangular", A, B, left))


def _solution_gradients(
    grad: Tensor, A: Tensor, result: Tensor, upper: bool, left: bool, unit: bool, needs: tuple[bool, bool]
) -> tuple[Tensor | None, Tensor]:
    to_B = _solve_triangular(A.mH, grad, not upper, left, unit)
    if not needs[0]:
        return None, to_B
    to_A = -(to_B @ result.mH if left else result.mH @ to_B)
    return to_A.triu(int(unit)) if upper else to_A.tril(-int(unit)), to_B


@on_host(
    {("A", "B"): _solution_gradients},
    meta=_new_solution,
    serves="linalg.solve_triangular, triangular_solve, cholesky_solve, cholesky_inverse, lu_solve, "
    "linalg.householder_product, ormqr",
    node="LinalgSolveTriangularBackward0",
)
def _solve_triangular(A: Tensor, B: Tensor, upper: bool, left: bool, unit: bool) -> Tensor:
    X = _new_solution(A, B, upper, left, unit)
    trsm = lapack("linalg.solve_triangular", "trsm", A, "blas")
    for x, a, b in each_matrix(X, over_batch(A, X.shape), over_batch(B, X.shape)):
        x[...] = trsm(1, a, b, side=not left, lower=not upper, diag=unit)
    return X


@in_linalg
def linalg_solve_triangular(
    input: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """X in input @ X = B, or without `left` in X @ input = B. Only one triangle of `input` is read."""
    return _solve_triangular(input, B, upper, left, unitriangular)


@composite(out=True)
def triangular_solve(
    input: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    """X in A @ X = input, or in A.mT @ X = input, and a copy of A."""
    shape = solution_shape("triangular_solve", A, input)
    X = _solve_triangular(A.mT if transpose else A, input, upper != transpose, True, unitriangular)
    coefficients = new_matrices(A, (*shape[:-2], *A.shape[-2:])).copy_(A)
    return named_results("triangular_solve")(X, coefficients)


def _new_factor(A: Tensor, upper: bool) -> tuple[Tensor, Tensor]:
    return new_matrices(A, A.shape), new_info(A)


def _cholesky_gradient(grad: Tensor, result: Tensor, upper: bool) -> Tensor:
    L, grad = (result.mH, grad.mH) if upper else (result, grad)
    inner = L.mH @ grad
    inner = (inner.tril() + inner.tril(-1).mH) / 2
    return _solve_triangular(L, _solve_triangular(L.mH, inner, True, True, False), False, False, False)


@on_host(_cholesky_gradient, meta=_new_factor, serves="linalg.cholesky", node="LinalgCholeskyExBackward0")
def _cholesky(A: Tensor, upper: bool) -> tuple[Tensor, Tensor]:
    factor, info = _new_factor(A, upper)
    try:
        stored([factor], [batched("cholesky", A, upper=upper)])
    except LinAlgError:  # NumPy tells neither which matrix nor which minor
        potrf = lapack("linalg.cholesky_ex", "potrf", A)
        for a, to_factor, to_info in each_matrix(A, factor, info):
            to_factor[...], to_info[...] = potrf(a, lower=not upper)
    spoiled = diagonals(factor).isnan()
    if spoiled.any():  # which not every LAPACK reports
        info = info.where((info != 0) | ~spoiled.any(-1), (spoiled.byte().argmax(-1) + 1).int())
    return factor, info


@in_linalg
def linalg_cholesky_ex(input: Tensor, *, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    """`cholesky`, and for each matrix the order of its first leading minor that is not positive definite, or 0."""
    check_matrices("linalg.cholesky", input, square=True)
    factor, info = _cholesky(input, upper)
    if check_errors:
        check_info("linalg.cholesky", info, _INDEFINITE)
    return named_results("linalg_cholesky_ex")(factor, info)


@in_linalg
def linalg_cholesky(input: Tensor, *, upper: bool = False) -> Tensor:
    """The lower triangular L with L @ L.mH equal to a positive definite matrix; with `upper`, L.mH."""
    return linalg_cholesky_ex(input, upper=upper, check_errors=True).L


@composite(out=True)
def cholesky(input: Tensor, upper: bool = False) -> Tensor:
    """`linalg.cholesky`."""
    return linalg_cholesky(input, upper=upper)


def _to_factor(to_matrix: Tensor, factor: Tensor, upper: bool) -> Tensor:
    """From the gradient of L @ L.mH to that of L, in both triangles as PyTorch has it."""
    return factor @ (to_matrix + to_matrix.mH) if upper else (to_matrix + to_matrix.mH) @ factor


def _cholesky_solve_gradients(grad: Tensor, input2: Tensor, result: Tensor, upper: bool, needs: Any) -> Any:
    to_input = cholesky_solve(grad, input2, upper)
    return to_input, _to_factor(-to_input @ result.mH, input2, upper) if needs[1] else None


@primitive({("input", "input2"): _cholesky_solve_gradients}, out=True)
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    """X in A @ X = input, given the Cholesky factor of A."""
    solution_shape("cholesky_solve", input2, input)
    L = input2.mH if upper else input2
    return _solve_triangular(L.mH, _solve_triangular(L, input, False, True, False), True, True, False)


@primitive(lambda grad, input, result, upper: _to_factor(-result @ grad @ result, input, upper), out=True)
def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    """The inverse of a matrix, given its Cholesky factor."""
    check_matrices("cholesky_inverse", input, square=True)
    if input.numel():
        is_zero = diagonals(input) == 0
        places = (is_zero.byte().argmax(-1) + 1) * is_zero.any(-1)
        check_info("cholesky_inverse", places, "the diagonal element {} is zero, so the matrix is singular.")
    return cholesky_solve(identity(input, *input.shape[-2:]), input, upper)
