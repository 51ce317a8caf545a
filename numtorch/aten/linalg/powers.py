"""Powers of matrices and of vectors' elements, and the matrix exponential."""

from __future__ import annotations

import math

from numtorch import dtypes
from numtorch.aten.define import FUNCTIONAL, batching, composite, primitive
from numtorch.aten.linalg.common import check_matrices, identity, in_linalg
from numtorch.aten.linalg.solving import linalg_inv
from numtorch.aten.shape.cat import cat
from numtorch.core import Tensor
from numtorch.core.formats import contiguous_format

_TERMS = 20
# Up to this 1-norm, the first term that is left out, norm ** 20 / 20!, is below the dtype's rounding error.
_REACH = {dtypes.float32: 2.0, dtypes.float64: 1.25}


@in_linalg(out=True)
def linalg_matrix_power(input: Tensor, n: int) -> Tensor:
    """Each matrix to a whole power, by repeated squaring. A negative power is that of the inverse."""
    if input.ndim < 2 or input.shape[-1] != input.shape[-2]:
        raise RuntimeError(f"linalg.matrix_power(): expected square matrices, got shape {list(input.shape)}")
    if n in (0, 1):
        result = input.clone(memory_format=contiguous_format)
        return result if n else result.copy_(identity(input, *input.shape[-2:]))
    result = base = input if n > 0 else linalg_inv(input)
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


@composite(out=True)
def matrix_power(input: Tensor, n: int) -> Tensor:
    """`linalg.matrix_power`."""
    return linalg_matrix_power(input, n)


def _taylor(A: Tensor) -> Tensor:
    """The exponential's series, as a polynomial in A ** 4 whose coefficients are cubics in A: seven products."""
    square = A @ A
    powers, fourth, total = [identity(A, *A.shape[-2:]), A, square, square @ A], square @ square, None
    for start in reversed(range(0, _TERMS, 4)):
        total = A.new_zeros(A.shape) if total is None else total @ fourth
        for order in reversed(range(4)):
            total.add_(powers[order], alpha=1 / math.factorial(start + order))
    assert total is not None
    return total


def _one_norms(A: Tensor) -> Tensor:
    return A.abs().sum(-2, True).amax(-1, True)


def _exponential_gradient(grad: Tensor, input: Tensor) -> Tensor:
    """The upper right block of exp([[A.mH, grad], [0, A.mH]]). It is linear in grad, which is scaled to norm 1."""
    if not input.numel():
        return grad
    size, scale = input.shape[-1], _one_norms(grad.detach())
    scale = scale.masked_fill(scale == 0, 1)
    blocks = cat([cat([input.mH, grad / scale], -1), cat([grad.new_zeros(grad.shape), input.mH], -1)], -2)
    return linalg_matrix_exp(blocks)[..., :size, size:] * scale


@primitive(_exponential_gradient, **FUNCTIONAL, batching=batching.matrices)
def linalg_matrix_exp(input: Tensor) -> Tensor:
    """The exponential of each matrix: a Taylor series of the matrix halved often enough, then squared as often."""
    check_matrices("linalg.matrix_exp", input, square=True, halves=True)
    if input.is_meta or not input.numel() or input.shape[-1] == 1:
        return input.contiguous().exp()
    A = input.to(dtypes.compute_dtype(input.dtype))
    halvings = (_one_norms(A) / _REACH[A.dtype.to_real()]).log2().ceil()
    halvings = halvings.where(halvings.isfinite() & (halvings > 0), 0)
    result = _taylor(A * 0.5**halvings)
    for done in range(int(halvings.max())):
        result = (result @ result).where(halvings > done, result)
    return result.to(input.dtype)


@composite()
def matrix_exp(input: Tensor) -> Tensor:
    """`linalg.matrix_exp`."""
    return linalg_matrix_exp(input)


@composite(**FUNCTIONAL)
def linalg_vander(x: Tensor, *, N: int | None = None) -> Tensor:
    """The powers 0 to N - 1 of each element, along a new last dimension. By default N is the vectors' length."""
    x = x if x.ndim else x.unsqueeze(0)
    N = x.shape[-1] if N is None else N
    if N < 2 or x.dtype in (dtypes.bool, *dtypes.HALVES):
        raise RuntimeError(f"linalg.vander(): expected N > 1 and a dtype other than bool or a half, got {N}, {x.dtype}")
    powers = x.unsqueeze(-1).expand(*x.shape, N - 1).cumprod(-1)
    return cat([powers.new_ones((*x.shape, 1)), powers], -1)
