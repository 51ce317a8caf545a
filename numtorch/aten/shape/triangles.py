"""The triangles and diagonals of matrices."""

from __future__ import annotations

from typing import Any

from numtorch.aten.define import FUNCTIONAL, batching, composite, primitive
from numtorch.aten.define.batching import batching_rule
from numtorch.aten.factories.ranges import diagonal_numbers
from numtorch.aten.memory.copying import as_bits
from numtorch.autograd import tangents
from numtorch.core import Number, Out, Spec, Tensor, TensorIterator, allocate, overlap, planned
from numtorch.core.batching import Call
from numtorch.core.shapes import wrap_dims
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Launch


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


@primitive(
    lambda grad, diagonal: tril(grad, diagonal),
    is_flat=True,
    out=Out.EXACT,
    batching=batching.matrices,
    jvp=tangents.linear,
)
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros above `diagonal`, which counts upward from the main one."""
    return _triangle("tril", input, diagonal)


@primitive(
    lambda grad, diagonal: triu(grad, diagonal),
    is_flat=True,
    out=Out.EXACT,
    batching=batching.matrices,
    jvp=tangents.linear,
)
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros below `diagonal`, which counts upward from the main one."""
    return _triangle("triu", input, diagonal)


@primitive(lambda grad, diagonal: tril(grad, diagonal), is_flat=True, batching=batching.matrices, jvp=tangents.linear)
def tril_(input: Tensor, diagonal: int = 0) -> Tensor:
    """`tril`, in place."""
    return _keep_triangle("tril_", input, diagonal)


@primitive(lambda grad, diagonal: triu(grad, diagonal), is_flat=True, batching=batching.matrices, jvp=tangents.linear)
def triu_(input: Tensor, diagonal: int = 0) -> Tensor:
    """`triu`, in place."""
    return _keep_triangle("triu_", input, diagonal)


@primitive(lambda grad, offset, dim1, dim2: grad.diagonal(offset, dim1, dim2), jvp=tangents.linear)
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Square matrices in `dim1` and `dim2`, with the input's last dimension on the diagonal `offset`."""
    size, shape = input.size(-1) + abs(offset), list(input.shape[:-1])
    for dim in sorted(wrap_dims("diag_embed", (dim1, dim2), input.ndim + 1)):
        shape.insert(dim, size)
    matrices = input.new_zeros(shape)
    matrices.diagonal(offset, dim1, dim2).copy_(input)
    return matrices


@composite()
def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    """The square matrix that has all of the input's elements on the diagonal `offset`."""
    return diag_embed(input.flatten(), offset)


@composite(out=Out.EXACT)
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """For a vector, the square matrix that has it on `diagonal`. For a matrix, a copy of that diagonal."""
    if input.ndim not in (1, 2):
        raise RuntimeError(f"diag(): expected a vector or a matrix, got shape {list(input.shape)}")
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


@composite(node=True)
def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    if input.ndim != 2:
        raise RuntimeError(f"trace(): expected a matrix, got shape {list(input.shape)}")
    return input.diagonal().sum()


@composite()
def fill_diagonal_(input: Tensor, fill_value: Number, wrap: bool = False) -> Tensor:
    """Set the elements whose indices are all equal. With `wrap`, a tall matrix skips a row and starts again."""
    shape, strides = input.shape, input.stride()
    if len(shape) < 2 or (len(shape) > 2 and len(set(shape)) > 1):
        raise RuntimeError(f"fill_diagonal_(): expected a matrix, or dimensions of one size, got shape {list(shape)}")
    if wrap and shape[0] > shape[1]:
        whole = shape[0] - shape[0] % (shape[1] + 1)
        input[:whole].unflatten(0, (whole // (shape[1] + 1), shape[1] + 1)).diagonal(0, 1, 2).fill_(fill_value)
        input[whole:].diagonal().fill_(fill_value)
    else:
        input.as_strided((min(shape),), (sum(strides),)).fill_(fill_value)
    return input


@composite(**FUNCTIONAL)
def linalg_diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """`diagonal`, by default of the last two dimensions."""
    return A.diagonal(offset, dim1, dim2)


@batching_rule(diag_embed)
def _batched_diag_embed(call: Call, input: Tensor, offset: int, dim1: int, dim2: int) -> Any:
    if not input.ndim:
        return NotImplemented
    return diag_embed(call.all(input), offset, *batching.shifted(call, (dim1, dim2), input.ndim + 1))
