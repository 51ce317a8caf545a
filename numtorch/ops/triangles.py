"""The triangles and diagonals of matrices."""

from __future__ import annotations

from numtorch.core import overlap
from numtorch.core.iterator import TensorIterator
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Launch
from numtorch.ops.copying import as_bits
from numtorch.ops.define import composite, primitive
from numtorch.ops.ranges import diagonal_numbers


@planned
def _plan_triangle(op: str, input: Spec) -> tuple[Spec, Launch]:
    if input.ndim < 2:
        raise RuntimeError(f"{op}(): expected at least 2 dimensions, got shape {list(input.shape)}")

    def kept(value: Scalar, diagonal: Scalar, last: Scalar) -> Scalar:
        return scalar.where(diagonal <= last if op.startswith("tril") else diagonal >= last, value, 0)

    result = input if op.endswith("_") else input.reshaped(input.shape)
    return result, TensorIterator(op, as_bits(input), diagonal_numbers(input), int).plan_map(kept, as_bits(result))


def _triangle(op: str, input: Tensor, diagonal: int) -> Tensor:
    spec, launch = _plan_triangle(op, input._spec)
    result = allocate(spec)
    launch(result._ptr, input._ptr, diagonal)
    return result


def _keep_triangle(op: str, input: Tensor, diagonal: int) -> Tensor:
    launch = _plan_triangle(op, input._spec)[1]
    overlap.begin_write(op, input)
    launch(input._ptr, input._ptr, diagonal)
    return input


@primitive(lambda grad, diagonal: tril(grad, diagonal), is_flat=True, out=True)
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros above `diagonal`, which counts upward from the main one."""
    return _triangle("tril", input, diagonal)


@primitive(lambda grad, diagonal: triu(grad, diagonal), is_flat=True, out=True)
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros below `diagonal`, which counts upward from the main one."""
    return _triangle("triu", input, diagonal)


@primitive(lambda grad, diagonal: tril(grad, diagonal), is_flat=True)
def tril_(input: Tensor, diagonal: int = 0) -> Tensor:
    """`tril`, in place."""
    return _keep_triangle("tril_", input, diagonal)


@primitive(lambda grad, diagonal: triu(grad, diagonal), is_flat=True)
def triu_(input: Tensor, diagonal: int = 0) -> Tensor:
    """`triu`, in place."""
    return _keep_triangle("triu_", input, diagonal)


@primitive(lambda grad, diagonal: grad.diagonal(diagonal), node="DiagEmbedBackward0")
def _diagonal_matrix(input: Tensor, diagonal: int) -> Tensor:
    size = len(input) + abs(diagonal)
    matrix = input.new_zeros(size, size)
    matrix.diagonal(diagonal).copy_(input)
    return matrix


@composite(out=True)
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """For a vector, the square matrix that has it on `diagonal`. For a matrix, a copy of that diagonal."""
    if input.ndim not in (1, 2):
        raise RuntimeError(f"diag(): expected a vector or a matrix, got shape {list(input.shape)}")
    return _diagonal_matrix(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()
