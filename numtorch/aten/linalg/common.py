"""What the linear algebra ops share: checks, the layout of results, and the way to LAPACK."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.aten.define import FUNCTIONAL, batching, composite, primitive
from numtorch.aten.pointwise.flags import is_any_set
from numtorch.autograd.grad_mode import may_be_differentiated
from numtorch.core import DType, Out, Spec, Tensor, allocate, planned, shapes
from numtorch.core.spec import check_same_device, check_same_dtype, make_spec
from numtorch.kernels.space import Launch

IN_LINALG: Any = {"out": Out.EXACT, **FUNCTIONAL}  # for an op that `numtorch.linalg` names
in_linalg = functools.partial(composite, **IN_LINALG)


class LinAlgError(RuntimeError):
    """A matrix is singular or not positive definite, or an iteration did not converge."""


LinAlgError.__module__ = "numtorch.linalg"


def check_matrices(op: str, *tensors: Tensor, square: bool = False, halves: bool = False) -> None:
    """Require batches of matrices of one dtype that LAPACK has. `square` is asked of the first."""
    first = tensors[0]
    if any(tensor.ndim < 2 for tensor in tensors) or (square and first.shape[-1] != first.shape[-2]):
        found = " and ".join(str(list(tensor.shape)) for tensor in tensors)
        raise RuntimeError(f"{op}(): expected {'square ' * square}matrices or batches of them, got shape {found}")
    if not first._spec.is_differentiable or first.dtype in dtypes.NARROW + dtypes.HALVES * (not halves):
        raise RuntimeError(f"{op}(): expected float32, float64, complex64 or complex128, got {first.dtype}")
    for check in (check_same_dtype, check_same_device):
        check(op, *(tensor._spec for tensor in tensors))


def solution_shape(op: str, A: Tensor, B: Tensor, left: bool = True) -> tuple[int, ...]:
    """The shape of X in A @ X = B, or in X @ A = B, after all checks."""
    check_matrices(op, A, B, square=True)
    if A.shape[-1] != B.shape[-2 if left else -1]:
        equation = "AX = B" if left else "XA = B"
        raise RuntimeError(f"{op}(): shapes {list(A.shape)} and {list(B.shape)} do not fit the equation {equation}")
    return (*shapes.broadcast(op, A.shape[:-2], B.shape[:-2]), *B.shape[-2:])


@primitive(name="_linalg_check", batching=batching.pointwise)
def check_info(info: Tensor, caller: str, fault: str) -> None:
    """Raise for the first matrix whose status is not zero. `fault` has a place for that status."""
    if is_any_set(info):
        number, code = next(pair for pair in enumerate(info.flatten().tolist()) if pair[1])
        place = f"(Batch element {number}): " if info.ndim else ""
        raise LinAlgError(f"{caller}: {place}{fault.format(code)}")


def needs_gradient(tensor: Tensor) -> bool:
    return may_be_differentiated(tensor)


def new_matrices(like: Tensor, shape: Sequence[int], dtype: DType | None = None) -> Tensor:
    """Uninitialised, and column-major as LAPACK's and PyTorch's results are."""
    ndim = len(shape)
    strides = shapes.dense_strides(shape, (ndim - 2, ndim - 1, *reversed(range(ndim - 2))))
    return allocate(make_spec(tuple(shape), strides, dtype or like.dtype, like.device))


def new_info(like: Tensor, *trailing: int) -> Tensor:
    """An int32 zero for each matrix, or a vector of them."""
    return like.new_zeros((*like.shape[:-2], *trailing), dtype=dtypes.int32)


def column_major(matrices: Tensor) -> Tensor:
    return matrices if matrices.mT.is_contiguous() else matrices.mT.contiguous().mT


def identity(like: Tensor, *shape: int) -> Tensor:
    matrices = like.new_zeros(shape)
    matrices.diagonal(0, -2, -1).fill_(1)
    return matrices


def diagonals(matrices: Tensor) -> Tensor:
    return matrices.diagonal(0, -2, -1)


def column_major_copy(matrices: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """One for LAPACK to overwrite, in the batch of `shape`."""
    return new_matrices(matrices, (*(shape or matrices.shape)[:-2], *matrices.shape[-2:])).copy_(matrices)


def strided(spec: Spec, batch: Sequence[int], is_transposed: bool = False) -> Any:
    """The shape and strides by which the factorisations' kernels know a batch of matrices."""
    order = slice(None, -3, -1) if is_transposed else slice(-2, None)
    leading = shapes.broadcast_strides(spec.shape[:-2], spec.strides[:-2], batch)
    return (*batch, *spec.shape[order]), (*leading, *spec.strides[order])


class Work(NamedTuple):
    """A workspace: see `kernels.cpu.lapack.Work`."""

    dtype: DType
    length: int | None = None


@planned
def _plan_lapack(name: str, like: Spec, *arguments: Any) -> Launch:
    lapack, count = like.templates.lapack, math.prod(like.shape[:-2])
    given = (
        lapack.Each(each.numel // count * each.dtype.itemsize)
        if isinstance(each, Spec)
        else lapack.Work(*each)
        if isinstance(each, Work)
        else each
        for each in arguments
    )
    return lapack.plan_lapack(name, like.dtype, count, max(like.shape[-2:]), *given)


def lapack(name: str, like: Tensor, *arguments: Any) -> None:
    """Call a routine for each matrix of `like`, which gives the dtype. The tensors are dense, and have that batch."""
    if like.numel():
        launch = _plan_lapack(
            name, like._spec, *(each._spec if isinstance(each, Tensor) else each for each in arguments)
        )
        launch(*(each._ptr for each in arguments if isinstance(each, Tensor)))


def over_batch(matrices: Tensor, shape: Sequence[int]) -> Tensor:
    """Expanded to the batch of a tensor of `shape`."""
    return matrices.expand(*shape[:-2], -1, -1)
