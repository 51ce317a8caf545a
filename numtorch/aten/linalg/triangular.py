"""Triangular systems, and the Cholesky factorisation."""

from __future__ import annotations

from typing import Any

from numtorch.aten.define import composite, on_host, primitive
from numtorch.aten.linalg.common import (
    IN_LINALG,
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
from numtorch.core import Out, Tensor
from numtorch.core.formats import contiguous_format

_INDEFINITE = "the input is not positive-definite (the leading minor of order {} is not positive-definite)."


def _new_solution(A: Tensor, B: Tensor, upper: bool, left: bool, unit: bool) -> Tensor:
    return new_matrices(B, solution_shape("linalg.solve_triangular", A, B, left))


def _solution_gradients(
    grad: Tensor, input: Tensor, result: Tensor, upper: bool, left: bool, unitriangular: bool, needs: tuple[bool, bool]
) -> tuple[Tensor | None, Tensor]:
    to_B = _solve_triangular(input.mH, grad, not upper, left, unitriangular)
    if not needs[0]:
        return None, to_B
    to_A = -(to_B @ result.mH if left else result.mH @ to_B)
    return to_A.triu(int(unitriangular)) if upper else to_A.tril(-int(unitriangular)), to_B


@on_host(
    {("input", "B"): _solution_gradients},
    meta=_new_solution,
    serves="linalg.solve_triangular, triangular_solve, cholesky_solve, cholesky_inverse, lu_solve, "
    "linalg.householder_product, ormqr",
    **IN_LINALG,
)
def linalg_solve_triangular(
    input: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """X in input @ X = B, or without `left` in X @ input = B. Only one triangle of `input` is read."""
    X = _new_solution(input, B, upper, left, unitriangular)
    trsm = lapack("linalg.solve_triangular", "trsm", input, "blas")
    for x, a, b in each_matrix(X, over_batch(input, X.shape), over_batch(B, X.shape)):
        x[...] = trsm(1, a, b, side=not left, lower=not upper, diag=unitriangular)
    return X


def _solve_triangular(A: Tensor, B: Tensor, upper: bool, left: bool, unit: bool) -> Tensor:
    return linalg_solve_triangular(A, B, upper=upper, left=left, unitriangular=unit)


@composite(out=Out.EXACT, fields="solution cloned_coefficient", node=True)
def triangular_solve(
    input: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    """X in A @ X = input, or in A.mT @ X = input, and a copy of A."""
    shape = solution_shape("triangular_solve", A, input)
    X = _solve_triangular(A.mT if transpose else A, input, upper != transpose, True, unitriangular)
    coefficients = A.expand(*shape[:-2], -1, -1).mT.clone(memory_format=contiguous_format).mT
    return X, coefficients


def _new_factor(A: Tensor, *settings: bool) -> tuple[Tensor, Tensor]:
    check_matrices("linalg.cholesky", A, square=True)
    return new_matrices(A, A.shape), new_info(A)


def _cholesky_gradient(grad: Tensor, result: Tensor, upper: bool) -> Tensor:
    L, grad = (result.mH, grad.mH) if upper else (result, grad)
    inner = L.mH @ grad
    inner = (inner.tril() + inner.tril(-1).mH) / 2
    return _solve_triangular(L, _solve_triangular(L.mH, inner, True, True, False), False, False, False)


@on_host(_cholesky_gradient, meta=_new_factor, serves="linalg.cholesky", fields="L info", **IN_LINALG)
def linalg_cholesky_ex(input: Tensor, *, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    """`cholesky`, and for each matrix the order of its first leading minor that is not positive definite, or 0."""
    factor, info = _new_factor(input, upper)
    try:
        stored([factor], [batched("cholesky", input, upper=upper)])
    except LinAlgError:  # NumPy tells neither which matrix nor which minor
        potrf = lapack("linalg.cholesky_ex", "potrf", input)
        for a, to_factor, to_info in each_matrix(input, factor, info):
            to_factor[...], to_info[...] = potrf(a, lower=not upper)
    spoiled = diagonals(factor).isnan()
    if spoiled.any():  # which not every LAPACK reports
        info = info.where((info != 0) | ~spoiled.any(-1), (spoiled.byte().argmax(-1) + 1).int())
    if check_errors:
        check_info(info, "linalg.cholesky", _INDEFINITE)
    return factor, info


@in_linalg()
def linalg_cholesky(input: Tensor, *, upper: bool = False) -> Tensor:
    """The lower triangular L with L @ L.mH equal to a positive definite matrix; with `upper`, L.mH."""
    return linalg_cholesky_ex(input, upper=upper, check_errors=True).L


@composite(out=True, node=True)
def cholesky(input: Tensor, upper: bool = False) -> Tensor:
    """`linalg.cholesky`."""
    return linalg_cholesky(input, upper=upper)


def _to_factor(to_matrix: Tensor, factor: Tensor, upper: bool) -> Tensor:
    """The gradient of L from that of L @ L.mH, in both triangles as PyTorch has it."""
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
        check_info(places, "cholesky_inverse", "the diagonal element {} is zero, so the matrix is singular.")
    return cholesky_solve(identity(input, *input.shape[-2:]), input, upper)
