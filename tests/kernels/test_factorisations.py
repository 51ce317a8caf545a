"""Linear algebra beside guard pages, at sizes on both sides of each kernel's bands, against PyTorch in float64."""

import random

import pytest
import torch
from guard_pages import on_threads

SIZES = [1, 2, 5, 8, 9, 16, 17, 31, 50, 131, 400]
DTYPES = [torch.float32, torch.float64, torch.complex64]


def matrices(choose, dtype, *shape):
    return torch.empty_permuted(shape, choose.sample(range(len(shape)), len(shape)), dtype=dtype).normal_()


def check(function, *inputs, slack=30):
    want = function(torch, *(x.to(torch.promote_types(x.dtype, torch.float64)) for x in inputs))
    for got, each in zip(on_threads(function, *inputs), want if isinstance(want, tuple) else [want], strict=True):
        limit = slack * max(inputs[0].shape[-2:]) ** 0.5 * torch.finfo(inputs[0].dtype).eps * each.abs().max()
        assert got.shape == each.shape and (got - each).abs().max() <= limit


@pytest.fixture(
    params=[(size, dtype) for size in SIZES for dtype in DTYPES if size < 100 or not dtype.is_complex], ids=str
)
def case(request):
    (size, dtype), choose = request.param, random.Random(str(request.param))
    torch.manual_seed(0)
    batch = choose.choice([(), (3,), (2, 40)][: 3 if size < 20 else 2])
    A = matrices(choose, dtype, *batch, size, size).div_(3 * size**0.5)
    A.diagonal(0, -2, -1).add_(1)
    return choose, A, lambda columns: matrices(choose, dtype, *choose.choice([batch, ()]), size, columns)


def test_triangular_systems(case):
    choose, A, right_side = case
    for upper in (False, True):
        B, unit = right_side(choose.choice([1, 7, 70])), choose.random() < 0.5
        check(lambda lib, A, B, u=upper, d=unit: lib.linalg.solve_triangular(A, B, upper=u, unitriangular=d), A, B)
        check(lambda lib, A, B, u=upper: lib.linalg.solve_triangular(A, B.mT, upper=u, left=False), A, B)


def test_cholesky(case):
    _, A, _ = case
    S, junk = A @ A.mH, torch.full_like(A, torch.nan).triu(1)
    check(lambda lib, S: (lib.linalg.cholesky(S), lib.linalg.cholesky(S.mH, upper=True)), S.tril() + junk)
    S[..., -1, -1] = -1
    assert (on_threads(lambda lib, S: lib.linalg.cholesky_ex(S)[1:], S)[0] == S.shape[-1]).all()


def test_lu(case):
    choose, A, right_side = case
    A = A[..., choose.sample(range(A.shape[-1]), A.shape[-1]), :]
    check(lambda lib, A, B: (lib.linalg.solve(A, B), lib.linalg.inv(A), lib.linalg.det(A)), A, right_side(3))
    for given in (right_side(A.shape[-1] + 21), right_side(A.shape[-1] + 21).mT):
        P, L, U = on_threads(lambda lib, A: tuple(lib.linalg.lu(A)), given)
        assert (
            L.abs().max() <= 2**0.5 and (P @ L @ U - given).abs().max() < 1e3 * torch.finfo(A.dtype).eps * U.abs().max()
        )
    A[..., -1] = 0
    assert (on_threads(lambda lib, A: lib.linalg.lu_factor_ex(A)[2:], A)[0] == A.shape[-1]).all()


def test_routines_of_lapack(case):
    _, A, right_side = case

    def invariants(lib, A, B):
        (values, V), (U, S, Vh), (Q, R) = (
            lib.linalg.eigh(A + A.mH),
            lib.linalg.svd(B, False),
            lib.linalg.qr(B, "complete"),
        )
        roots, W = lib.linalg.eig(A[..., :40, :40])
        residual = A[..., :40, :40].to(W.dtype) @ W - W * roots.unsqueeze(-2)
        return (
            values,
            V * values.unsqueeze(-2) @ V.mH,
            S,
            U * S.unsqueeze(-2) @ Vh,
            Q @ R,
            residual + 1,
            lib.linalg.lstsq(A, A)[0],
        )

    check(invariants, A, right_side(7))
