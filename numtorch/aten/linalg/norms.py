"""Norms of matrices, condition numbers, and the functions that choose between a vector's norm and a matrix's."""

from __future__ import annotations

import math

from numtorch.aten.define import composite
from numtorch.aten.linalg.common import check_matrices, in_linalg
from numtorch.aten.linalg.solving import linalg_inv_ex
from numtorch.aten.linalg.spectral import linalg_svdvals
from numtorch.aten.linalg.vector_norms import linalg_vector_norm, norm_dtype
from numtorch.aten.pointwise.arithmetic import where
from numtorch.aten.reductions.scaling import units_of
from numtorch.autograd.grad_mode import may_be_differentiated
from numtorch.core import Dims, Out, Tensor, shapes
from numtorch.core.shapes import wrap_dims
from numtorch.dtypes import Category, DType

_MATRIX_ORDERS = ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)


@in_linalg(overloads="default; str_ord")
def linalg_matrix_norm(
    input: Tensor, ord: float | str = "fro", dim: Dims = (-2, -1), keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """A norm of the matrices in `dim`: "fro", "nuc", or the largest of something; for a negative order, the least.

    That is the singular values for 2, the columns' sums of magnitudes for 1, and the rows' for inf.
    """
    check_matrices("linalg.matrix_norm", input, halves=True)
    if len(dim) != 2 or ord not in _MATRIX_ORDERS:
        raise RuntimeError(
            f"linalg.matrix_norm(): expected two dims and an order in {_MATRIX_ORDERS}, got {dim}, {ord!r}"
        )
    input = input.to(norm_dtype("linalg.matrix_norm", input._spec, dtype))
    dim = wrap_dims("linalg.matrix_norm", dim, input.ndim)
    if ord == "fro":
        return input.norm(2, dim, keepdim)
    matrices = input.movedim(dim, (-2, -1))
    values = linalg_svdvals(matrices) if ord in ("nuc", 2, -2) else matrices.norm(1, -2 if ord in (1, -1) else -1)
    if isinstance(ord, str) or (ord > 0 and not values.shape[-1]):
        norms = values.sum(-1)
    else:
        norms = values.amax(-1) if ord > 0 else values.amin(-1)
    return norms.reshape([1 if each in dim else size for each, size in enumerate(input.shape)]) if keepdim else norms


@in_linalg(overloads="default; ord_str")
def linalg_norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """`vector_norm` over one dimension, or `matrix_norm` over two. With neither `ord` nor `dim`, the 2-norm of all."""
    count = input.ndim if dim is None else len(dim)
    if count not in (1, 2) and (dim is not None or ord is not None):
        raise RuntimeError(f"linalg.norm(): expected one or two dimensions to reduce, got {count}")
    if ord is not None and (count == 2 or isinstance(ord, str)):
        return linalg_matrix_norm(input, ord, dim or (0, 1), keepdim, dtype=dtype)
    return linalg_vector_norm(input, 2 if ord is None else ord, dim, keepdim, dtype=dtype)


@composite(method=False, out=True, overloads="dim")
def frobenius_norm(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """The 2-norm over one or two dimensions."""
    return linalg_norm(input, None, dim, keepdim)


@composite(method=False, out=True, overloads="default(self, keepdim); dim")
def nuclear_norm(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    """The sum of the singular values of the matrices in `dim`, by default the last two."""
    return linalg_matrix_norm(input, "nuc", dim or (-2, -1), keepdim)


@in_linalg(out=True, overloads="default; p_str")
def linalg_cond(input: Tensor, p: float | str | None = None) -> Tensor:
    """norm(A) * norm(inv(A)) in a matrix norm, by default the spectral one, which takes any shape."""
    is_spectral = p in (None, 2, -2)
    check_matrices("linalg.cond", input, square=not is_spectral)
    if p is not None and p not in _MATRIX_ORDERS:
        raise RuntimeError(f"linalg.cond(): 'p' must be one of {_MATRIX_ORDERS}, got {p!r}")
    if not input.numel():
        return input.new_zeros(input.shape[:-2], dtype=input.dtype.to_real())
    if is_spectral:
        S = linalg_svdvals(input)
        return S[..., -1] / S[..., 0] if p == -2 else S[..., 0] / S[..., -1]
    inverse, info = linalg_inv_ex(input)
    is_singular = info != 0
    product = linalg_matrix_norm(input, p) * linalg_matrix_norm(inverse.masked_fill(is_singular[..., None, None], 0), p)
    return product.masked_fill(is_singular, math.inf)


@composite(out=Out.EXACT, overloads="Scalar; ScalarOpt_dim; ScalarOpt_dtype; ScalarOpt_dim_dtype")
def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The vector p-norm over `dim`, or over everything. "fro" is the 2-norm, and "nuc" the nuclear norm."""
    if p == "nuc":
        if dim is None and input.ndim != 2:
            raise RuntimeError(f"norm(): the nuclear norm needs a matrix, or two dims, got shape {list(input.shape)}")
        return linalg_matrix_norm(input, p, dim or (0, 1), keepdim, dtype=dtype)
    if isinstance(p, str) and p != "fro":
        raise RuntimeError(f"norm(): p must be a number, 'fro' or 'nuc', got {p!r}")
    return linalg_vector_norm(input, 2 if p is None or p == "fro" else p, dim, keepdim, dtype=dtype)


@composite(node=True)
def dist(input: Tensor, other: Tensor, p: float = 2.0) -> Tensor:
    """The p-norm of input - other."""
    return norm(input - other, p)


def _shrunk(op: str, input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    if p <= 0 or maxnorm < 0:
        raise RuntimeError(f"{op}(): expected p > 0 and maxnorm >= 0, got {p} and {maxnorm}")
    if input.ndim < 2:
        raise RuntimeError(f"{op}(): expected at least 2 dimensions, got shape {list(input.shape)}")
    dim = shapes.wrap_dim(op, dim, input.ndim)
    others = [d for d in range(input.ndim) if d != dim]
    if input.dtype._category < Category.FLOATING:
        raise RuntimeError(f"{op}(): expected a floating point or complex dtype, got {input.dtype}")
    units = units_of(input, others).clamp(min=1)
    scaled = input / units
    norms = norm(scaled, p, others, True)
    return where(norms * units > maxnorm, scaled * (maxnorm / (norms + 1e-7 / units)), input)


@composite(out=Out.EXACT, node=True)
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Scale down each slice along `dim` whose p-norm exceeds `maxnorm`."""
    return _shrunk("renorm", input, p, dim, maxnorm).to(input.dtype).contiguous()


@composite()
def renorm_(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """`renorm`, in place."""
    return input.copy_(_shrunk("renorm_", input.clone() if may_be_differentiated(input) else input, p, dim, maxnorm))
