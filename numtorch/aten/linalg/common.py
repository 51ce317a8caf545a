"""What the linear algebra ops share: checks, the layout of results, and the way to LAPACK."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import FUNCTIONAL, composite, primitive, scipy
from numtorch.autograd import is_grad_enabled
from numtorch.core import DType, Out, Tensor, allocate, shapes
from numtorch.core.numpy_exchange import to_numpy
from numtorch.core.spec import check_same_device, check_same_dtype, make_spec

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


@primitive(name="_linalg_check")
def check_info(info: Tensor, caller: str, fault: str) -> None:
    """Raise for the first matrix whose status is not zero. `fault` has a place for that status."""
    if not info.is_meta and any(codes := info.flatten().tolist()):
        number, code = next(pair for pair in enumerate(codes) if pair[1])
        place = f"(Batch element {number}): " if info.ndim else ""
        raise LinAlgError(f"{caller}: {place}{fault.format(code)}")


def needs_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and is_grad_enabled()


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


def stored(results: Sequence[Tensor], arrays: Iterable[Any]) -> Any:
    for result, array in zip(results, arrays, strict=False):
        to_numpy(result)[...] = array
    return results


def batched(routine: str, *tensors: Tensor, **options: Any) -> Any:
    """One of NumPy's routines, which loop over the batch in compiled code."""
    import numpy as np

    try:
        with np.errstate(all="ignore"):
            return getattr(np.linalg, routine)(*map(to_numpy, tensors), **options)
    except np.linalg.LinAlgError as error:
        raise LinAlgError(f"linalg.{routine}: {error}. The input may be ill-conditioned or not finite.") from None


def has_nan(matrices: Any) -> Any:
    """Whether each matrix has a NaN. OpenBLAS may lose one while it pivots, and then report a singular matrix."""
    return (matrices != matrices).any((-2, -1))


def lapack(op: str, name: str, like: Tensor, library: str = "lapack") -> Any:
    """A routine of SciPy's, which takes one matrix, for the dtype of `like`."""
    prefix = {dtypes.float32: "s", dtypes.float64: "d", dtypes.complex64: "c", dtypes.complex128: "z"}[like.dtype]
    return getattr(scipy(op, f"linalg.{library}"), prefix + name)


def each_matrix(first: Tensor, *others: Tensor) -> Iterator[list[Any]]:
    """Writable arrays for each place in the batch, which all share. With empty matrices there is nothing to do."""
    arrays: list[Any] = [to_numpy(tensor) for tensor in (first, *others)]
    for place in itertools.product(*map(range, first.shape[:-2])) if first.numel() else ():
        yield [array[(*place, ...)] for array in arrays]


def over_batch(matrices: Tensor, shape: Sequence[int]) -> Tensor:
    """Expanded to the batch of a tensor of `shape`."""
    return matrices.expand(*shape[:-2], -1, -1)
