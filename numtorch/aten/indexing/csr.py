"""Products with a matrix in compressed rows, which serve sparse tensors, embedding bags and sampling.

Row j has the *entries* from `starts[j]` to `starts[j + 1]`, and entry t is `values[t]` in column `columns[t]`. The
three ops are the derivatives of one form that is linear in the values and in two dense matrices, so each one's
gradients are the others. Every kernel checks the indices that it uses.
"""

from __future__ import annotations

from typing import Any

from numtorch import dtypes
from numtorch.aten.define import primitive, widened
from numtorch.aten.define.batching import batching_rule
from numtorch.aten.define.tuned import CPU_AND_CUDA, Runner, checked, tuned
from numtorch.aten.factories.ranges import arange
from numtorch.aten.indexing.searchsorted import searchsorted
from numtorch.aten.memory.checks import expect
from numtorch.autograd import tangents
from numtorch.core import DispatchKey, Spec, Tensor, allocate
from numtorch.core.batching import Call
from numtorch.core.spec import check_same_device, check_same_dtype

CHUNK = 1 << 24  # elements in a temporary
_BAD_INDEX = "an index of a sparse matrix, or of a bag, is out of bounds"


def has_kernels(rows: Tensor | Spec) -> bool:
    spec = rows._spec if isinstance(rows, Tensor) else rows
    return spec.dtype in (dtypes.float32, dtypes.float64) and spec.numel > 0


def _check(starts: Spec, columns: Spec, *floats: Spec) -> None:
    check_same_device("a sparse product", starts, columns, *floats)
    check_same_dtype("a sparse product", *floats)
    if any(each.dtype is not dtypes.int64 or each.ndim != 1 for each in (starts, columns)) or not starts.numel:
        raise RuntimeError(f"a sparse product needs two vectors of int64 as its indices, got {starts} and {columns}")


def _check_product(starts: Spec, columns: Spec, values: Spec, dense: Spec) -> None:
    _check(starts, columns, values, dense)
    if values.shape != columns.shape or dense.ndim != 2:
        raise RuntimeError(f"a sparse product needs a value for each index, and a matrix, got {values} and {dense}")


def _check_rows(starts: Spec, dense: Spec) -> None:
    if dense.ndim != 2 or dense.shape[0] != starts.numel - 1:
        raise RuntimeError(f"a sparse product needs a matrix of {starts.numel - 1} rows, got {dense}")


def _check_transposed(starts: Spec, columns: Spec, values: Spec, dense: Spec) -> None:
    _check_product(starts, columns, values, dense)
    _check_rows(starts, dense)


def _check_sampled(starts: Spec, columns: Spec, left: Spec, right: Spec) -> None:
    _check(starts, columns, left, right)
    _check_rows(starts, left)
    if right.shape[1:] != left.shape[1:]:
        raise RuntimeError(f"a sampled product needs rows of one length, got {left} and {right}")


def _entries(starts: Tensor, columns: Tensor, count: int, width: int) -> Any:
    """Pieces of the entries: their places, rows and columns, and whether each is in a row at all."""
    expect((columns >= 0) & (columns < count), _BAD_INDEX, columns)
    expect((starts >= 0) & (starts <= len(columns)), _BAD_INDEX, starts)
    rows = searchsorted(starts, arange(len(columns), device=starts.device), right=True) - 1
    is_inside, step = (rows >= 0) & (rows < len(starts) - 1), max(CHUNK // max(width, 1), 1)
    for first in range(0, len(columns) if len(starts) > 1 else 0, step):
        part = slice(first, first + step)
        yield part, rows[part] * is_inside[part], columns[part], is_inside[part]


def _summed(starts: Tensor, columns: Tensor, values: Tensor, dense: Tensor, count: int | None) -> Tensor:
    """With a `count` of columns, the transposed product."""
    total = widened(dense.new_zeros(len(starts) - 1 if count is None else count, dense.shape[1]))
    for part, rows, picks, is_inside in _entries(
        starts, columns, len(dense) if count is None else count, dense.shape[1]
    ):
        source, target = (picks, rows) if count is None else (rows, picks)
        terms = widened(dense[source]) * values[part].unsqueeze(1)
        total.index_add_(0, target, terms.masked_fill_(~is_inside.unsqueeze(1), 0))
    return total.to(dense.dtype)


@checked(_check_product)
@primitive(
    {
        "values": lambda grad, starts, columns, dense: sampled_matmul(starts, columns, grad, dense.conj()),
        "dense": lambda grad, starts, columns, values, dense_spec: transposed_csr_matmul(
            starts, columns, values.conj(), grad, dense_spec.shape[0]
        ),
    },
    name="_csr_matmul",
    node="SparseAddmmBackward0",
    jvp=tangents.bilinear("values", "dense"),
)
def csr_matmul(starts: Tensor, columns: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    """sparse @ dense"""
    return _summed(starts, columns, values, dense, None)


@checked(_check_transposed)
@primitive(
    {
        "values": lambda grad, starts, columns, dense: sampled_matmul(starts, columns, dense.conj(), grad),
        "dense": lambda grad, starts, columns, values: csr_matmul(starts, columns, values.conj(), grad),
    },
    name="_transposed_csr_matmul",
    node="SparseAddmmBackward0",
    jvp=tangents.bilinear("values", "dense"),
)
def transposed_csr_matmul(starts: Tensor, columns: Tensor, values: Tensor, dense: Tensor, count: int) -> Tensor:
    """sparse.T @ dense, for a sparse matrix of `count` columns."""
    return _summed(starts, columns, values, dense, count)


@checked(_check_sampled)
@primitive(
    {
        "left": lambda grad, starts, columns, right: csr_matmul(starts, columns, grad, right.conj()),
        "right": lambda grad, starts, columns, left, right_spec: transposed_csr_matmul(
            starts, columns, grad, left.conj(), right_spec.shape[0]
        ),
    },
    name="_sampled_matmul",
    jvp=tangents.bilinear("left", "right"),
)
def sampled_matmul(starts: Tensor, columns: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The elements of left @ right.T at the entries. One that is in no row is zero."""
    dots = left.new_zeros(len(columns))
    for part, rows, picks, is_inside in _entries(starts, columns, len(right), left.shape[1]):
        dots[part] = (widened(left[rows]) * right[picks]).sum(1).masked_fill_(~is_inside, 0)
    return dots


@batching_rule(csr_matmul, transposed_csr_matmul)
def _batched_product(call: Call, starts: Tensor, columns: Tensor, values: Tensor, dense: Tensor, **_: Any) -> Any:
    if call.has(starts, columns, values) or dense.ndim != 2:
        return NotImplemented
    side_by_side = call.all(dense).transpose(0, 1).flatten(1)
    return call.run(dense=side_by_side).unflatten(1, (call.size, dense.shape[1])).transpose(0, 1)


def _runner(launch: Any, result: Spec) -> Runner:
    def run(*arguments: Any) -> Tensor:
        operands, made = [each.contiguous() for each in arguments[:4]], allocate(result)
        if launch(made._ptr, *[each._ptr for each in operands]):
            raise RuntimeError(_BAD_INDEX)
        return made

    return run


@tuned(csr_matmul, *CPU_AND_CUDA)
def product(starts: Spec, columns: Spec, dense: Spec) -> Runner | None:
    if not has_kernels(dense) or starts.numel < 2:
        return None
    launch = dense.templates.plan_csr_matmul(dense.dtype, starts.numel - 1, *dense.shape, columns.numel)
    return _runner(launch, dense.reshaped((starts.numel - 1, dense.shape[1])))


@tuned(transposed_csr_matmul, DispatchKey.CPU)
def transposed_product(starts: Spec, columns: Spec, dense: Spec, count: int) -> Runner | None:
    if not has_kernels(dense) or count < 1:
        return None
    launch = dense.templates.csr.plan_transposed(dense.dtype, dense.shape[0], count, dense.shape[1], columns.numel)
    return _runner(launch, dense.reshaped((count, dense.shape[1])))


@tuned(sampled_matmul, DispatchKey.CPU)
def sampled_product(starts: Spec, columns: Spec, left: Spec, right: Spec) -> Runner | None:
    if not (has_kernels(left) and columns.numel):
        return None
    launch = left.templates.csr.plan_sampled(left.dtype, left.shape[0], *right.shape, columns.numel)
    return _runner(launch, left.reshaped(columns.shape))
