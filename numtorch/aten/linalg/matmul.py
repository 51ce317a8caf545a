"""Matrix products."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

from numtorch import dtypes
from numtorch.aten.define.decorators import composite, define, primitive, python_operator
from numtorch.aten.memory.views import reshape, t, transpose
from numtorch.aten.pointwise.arithmetic import conj
from numtorch.autograd.recording import Derivative
from numtorch.core import shapes
from numtorch.core.iterator import Reduction, TensorIterator
from numtorch.core.spec import Spec, check_same_device, check_same_dtype, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.dtypes import Category, Number
from numtorch.kernels.scalar import Scalar, constant
from numtorch.kernels.space import Launch, Product, do_nothing

Multiply = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def _row_stride(spec: Spec) -> int | None:
    """The stride of all dimensions but the last, taken as one; None if they do not step evenly."""
    spanning = [(size, stride) for size, stride in zip(spec.shape[:-1], spec.strides[:-1], strict=True) if size != 1]
    if all(outer[1] == inner[0] * inner[1] for outer, inner in itertools.pairwise(spanning)):
        return spanning[-1][1] if spanning else 0
    return None


def _tuned_launch(result: Spec, a: Spec, b: Spec, bias: Spec | None) -> Launch:
    if not result.numel:
        return do_nothing
    batch, rows, a_row = result.shape[:-2], a.shape[-2], a.strides[-2]
    if math.prod(b.shape[:-2]) == 1 and (stride := _row_stride(a)) is not None:  # one tall product packs B once
        batch, rows, a_row = (), math.prod(a.shape[:-1]), stride
    a_batch, b_batch = (shapes.broadcast_strides(s.shape[:-2], s.strides[:-2], batch) if batch else () for s in (a, b))
    b_row, b_column = b.strides[-2:]
    product = Product(rows, b.shape[-1], a.shape[-1], a_row, a.strides[-1], b_row, b_column, bias is not None, 0)
    return result.templates.plan_matmul(result.dtype, product, batch, a_batch, b_batch)


def _reducing_launch(a: Spec, b: Spec) -> Launch:
    """Integers and complex numbers: a sum of products on the reduction loop."""
    wide = dtypes.complex128 if a.dtype.is_complex else a.dtype
    rows = a.restrided((*a.shape, 1), (*a.strides, 0))
    columns = b.restrided((*b.shape[:-2], 1, *b.shape[-2:]), (*b.strides[:-2], 0, *b.strides[-2:]))
    reduction = Reduction(
        lambda: constant(0, wide), lambda x, y: x.to(wide) * y.to(wide), Scalar.__add__, lambda x: x.to(a.dtype)
    )
    iterator = TensorIterator("matmul", rows, columns)
    return iterator.plan_reduce(reduction, (len(iterator.shape) - 2,), False)[1]


@planned
def _plan(op: str, a: Spec, b: Spec, bias: Spec | None, shape: shapes.Shape | None = None) -> Multiply:
    """a @ b + bias, for two or more dimensions each, and a bias that is a contiguous row. It may get another shape."""
    check_same_device(op, a, b, bias)
    check_same_dtype(op, a, b, bias)
    if a.shape[-1] != b.shape[-2]:
        raise RuntimeError(
            f"{op}(): shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied: {a.shape[-1]} != {b.shape[-2]}"
        )
    if a.dtype is dtypes.bool:
        raise NotImplementedError(f"{op}() is not implemented for {a.dtype}")
    spec = a.reshaped((*shapes.broadcast(op, a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    is_tuned = a.dtype in a.templates.MATMUL_DTYPES
    launch = _tuned_launch(spec, a, b, bias) if is_tuned else _reducing_launch(a, b)
    spec = spec if shape is None else spec.reshaped(shape)

    def multiply(left: Tensor, right: Tensor, addend: Tensor | None) -> Tensor:
        result = allocate(spec)
        if is_tuned:
            launch(result._ptr, left._ptr, right._ptr, 0 if addend is None else addend._ptr)
            return result
        launch(result._ptr, left._ptr, right._ptr)
        return result if addend is None else result.add_(addend.detach())

    return multiply


def _adjoint(matrices: Tensor) -> Tensor:
    return conj(transpose(matrices, -1, -2))


def _rows(tensor: Tensor) -> Tensor:
    shape = tensor._spec.shape
    return tensor if len(shape) == 2 else reshape(tensor, (math.prod(shape[:-1]), shape[-1]))


def _is_shared(matrices: Spec, others: Spec) -> bool:
    """Whether one matrix meets a batch of others. Its gradient's sum over the batch is then part of one product."""
    return math.prod(matrices.shape[:-2]) == 1 != math.prod(others.shape[:-2])


def _left_gradient(grad: Tensor, input_spec: Spec, mat2: Tensor) -> Tensor:
    if mat2._spec.ndim > 2 and _is_shared(input_spec, mat2._spec):
        return _mm(grad.movedim(-2, 0).flatten(1), _rows(_adjoint(mat2))).view(input_spec.shape)
    return matmul(grad, _adjoint(mat2))


def _right_gradient(grad: Tensor, input: Tensor, mat2_spec: Spec) -> Tensor:
    if mat2_spec.ndim > 2:
        if _is_shared(mat2_spec, input._spec):
            return _mm(_adjoint(_rows(input)), _rows(grad)).view(mat2_spec.shape)
        return _bmm(_adjoint(input), grad)
    if mat2_spec.strides[0] == 1:  # a transposed weight gets a gradient that is laid out as it is
        return t(_mm(t(_rows(grad)), conj(_rows(input))))
    return _mm(_adjoint(_rows(input)), _rows(grad))


_DERIVATIVE: Derivative = {"input": _left_gradient, "mat2": _right_gradient}


@primitive(_DERIVATIVE, is_flat=True)
def _mm(input: Tensor, mat2: Tensor) -> Tensor:
    return _plan("matmul", input._spec, mat2._spec, None)(input, mat2, None)


@primitive(_DERIVATIVE, is_flat=True)
def _bmm(input: Tensor, mat2: Tensor) -> Tensor:
    return _plan("matmul", input._spec, mat2._spec, None)(input, mat2, None)


@planned
def _plan_with_vector(a: Spec, vector: Spec) -> Multiply:
    rows = a if a.ndim == 2 else a.restrided((1, *a.shape), (0, *a.strides))
    return _plan("matmul", rows, vector.restrided((*vector.shape, 1), (*vector.strides, 0)), None, a.shape[:-1])


@primitive(
    {
        "input": lambda grad, vec: grad.unsqueeze(1) * conj(vec),
        "vec": lambda grad, input: _mv(_adjoint(input), grad),
    },
    is_flat=True,
)
def _mv(input: Tensor, vec: Tensor) -> Tensor:
    return _plan_with_vector(input._spec, vec._spec)(input, vec, None)


@primitive(
    {"input": lambda grad, tensor: grad * conj(tensor), "tensor": lambda grad, input: grad * conj(input)}, is_flat=True
)
def _dot(input: Tensor, tensor: Tensor) -> Tensor:
    return _plan_with_vector(input._spec, tensor._spec)(input, tensor, None)


@composite(out=True)
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """The matrix product over the last two dimensions; the others broadcast. A vector acts as a row or a column."""
    left, right = input._spec.ndim, other._spec.ndim
    if left >= 2 and right >= 2:
        return _mm(input, other) if left == right == 2 else _bmm(input, other)
    if not left or not right:
        raise RuntimeError(f"matmul(): both arguments need at least one dimension, got {left} and {right}")
    if right == 1 and left <= 2:
        return _dot(input, other) if left == 1 else _mv(input, other)
    return (
        matmul(input, other.unsqueeze(1)).squeeze(-1) if right == 1 else matmul(input.unsqueeze(0), other).squeeze(-2)
    )


python_operator("matmul", matmul)
python_operator("rmatmul", matmul, reflected=True)


def _check_ranks(op: str, a: Tensor, b: Tensor, ranks: tuple[int, int]) -> None:
    if (a._spec.ndim, b._spec.ndim) != ranks or (ranks == (3, 3) and a.shape[0] != b.shape[0]):
        wanted = f"{ranks[0]} and {ranks[1]} dimensions" + " with one batch size" * (ranks == (3, 3))
        raise RuntimeError(f"{op}(): expected {wanted}, got shapes {list(a.shape)} and {list(b.shape)}")


@composite(out=True)
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices."""
    _check_ranks("mm", input, mat2, (2, 2))
    return _mm(input, mat2)


@composite(out=True)
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """The products of two equal batches of matrices."""
    _check_ranks("bmm", input, mat2, (3, 3))
    return _bmm(input, mat2)


@composite(out=True)
def mv(input: Tensor, vec: Tensor) -> Tensor:
    """The product of a matrix and a vector."""
    _check_ranks("mv", input, vec, (2, 1))
    return matmul(input, vec)


@composite(out=True)
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """The inner product of two vectors, with no conjugation."""
    _check_ranks("dot", input, tensor, (1, 1))
    return matmul(input, tensor)


@composite(out=True)
def vdot(input: Tensor, other: Tensor) -> Tensor:
    """The inner product of two vectors, of which the first is conjugated."""
    _check_ranks("vdot", input, other, (1, 1))
    return matmul(conj(input), other)


@composite(out=True, aliases=("ger",))
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The outer product of two vectors."""
    _check_ranks("outer", input, vec2, (1, 1))
    return input.unsqueeze(1) * vec2


def _combined(op: str, input: Tensor, product: Tensor, beta: Number, alpha: Number) -> Tensor:
    check_same_dtype(op, input._spec, product._spec)
    if not product._spec.is_differentiable:
        beta, alpha = int(beta.real), int(alpha.real)
    input = input.expand(product.shape)
    if beta == 0:  # NaN in `input` is dropped, not multiplied by zero
        input = input.masked_fill(input.new_ones((), dtype=dtypes.bool), 0)
    return (product if alpha == 1 else product * alpha).add(input, alpha=beta)


def _scaled_product(op: str, input: Tensor, left: Tensor, right: Tensor, beta: Number, alpha: Number) -> Tensor:
    if input.dtype in dtypes.HALVES and not input.is_cuda:  # round only once
        check_same_dtype(op, input._spec, left._spec, right._spec)
        return _combined(op, input.float(), matmul(left.float(), right.float()), beta, alpha).to(input.dtype)
    return _combined(op, input, matmul(left, right), beta, alpha)


@composite(out=True)
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """beta * input + alpha * (mat1 @ mat2)"""
    _check_ranks("addmm", mat1, mat2, (2, 2))
    if beta == alpha == 1:
        return linear(mat1, t(mat2), input.expand(mat1.shape[0], mat2.shape[1]) if input.ndim > 1 else input)
    return _scaled_product("addmm", input, mat1, mat2, beta, alpha)


@composite(out=True)
def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """beta * input + alpha * (batch1 @ batch2)"""
    _check_ranks("baddbmm", batch1, batch2, (3, 3))
    return _scaled_product("baddbmm", input, batch1, batch2, beta, alpha)


@composite(out=True)
def addbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """beta * input + alpha * (batch1 @ batch2).sum(0)"""
    _check_ranks("addbmm", batch1, batch2, (3, 3))
    if batch1.shape[2] != batch2.shape[1]:
        raise RuntimeError(f"addbmm(): shapes {list(batch1.shape)} and {list(batch2.shape)} cannot be multiplied")
    return _scaled_product("addbmm", input, batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1), beta, alpha)


@composite(out=True)
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """beta * input + alpha * (mat @ vec)"""
    _check_ranks("addmv", mat, vec, (2, 1))
    return _scaled_product("addmv", input, mat, vec, beta, alpha)


@composite(out=True)
def addr(input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """beta * input + alpha * outer(vec1, vec2), in the common dtype of all three."""
    dtype = dtypes.promote_types(input.dtype, dtypes.promote_types(vec1.dtype, vec2.dtype))
    for factor in (beta, alpha):
        kind = dtypes.OF_NUMBER[type(factor)]._category
        if kind > max(dtype._category, Category.INTEGER) or (kind is Category.BOOL and dtype is not dtypes.bool):
            raise RuntimeError(f"addr(): 'beta' and 'alpha' cannot be of type {type(factor).__name__} for {dtype}")
    wide = dtypes.compute_dtype(dtype)
    product = outer(vec1.to(wide), vec2.to(wide))
    if dtype is dtypes.bool:
        return (product & bool(alpha)) | (input.expand(product.shape) & bool(beta))
    return _combined("addr", input.to(wide), product, beta, alpha).to(dtype)


def _define_in_place(op: Any) -> None:
    name = op._op.name + "_"

    def kernel(input: Tensor, left: Tensor, right: Tensor, beta: Number, alpha: Number) -> Tensor:
        result = op(input, left, right, beta=beta, alpha=alpha)
        if result.shape != input.shape or not dtypes.can_cast(result.dtype, input.dtype):
            raise RuntimeError(f"{name}(): a result of {result._spec} cannot be stored in {input._spec}")
        return input.copy_(result)

    define(op.__wrapped__, kernel, None, {"name": name, "function": op is addmv})


for _op in (addmm, baddbmm, addbmm, addmv, addr):
    _define_in_place(_op)


@planned
def _plan_linear(input: Spec, weight: Spec, bias: Spec | None) -> Multiply:
    return _plan("linear", input, weight.restrided(weight.shape[::-1], weight.strides[::-1]), bias)


@primitive(
    {
        "input": lambda grad, weight: _bmm(grad, conj(weight)),
        "weight": lambda grad, input: _mm(t(_rows(grad)), conj(_rows(input))),
        "bias": lambda grad: grad,
    },
    node="AddmmBackward0",
    is_flat=True,
)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _plan_linear(input._spec, weight._spec, None if bias is None else bias._spec)(input, weight, bias)


@composite(function=False, method=False, out=True)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input @ weight.T + bias"""
    spec = weight._spec
    if spec.ndim == 2 <= input._spec.ndim and (
        bias is None or (bias._spec.shape == spec.shape[:1] and bias._spec.is_contiguous)
    ):
        return _linear(input, weight, bias)
    product = matmul(input, t(weight))
    return product if bias is None else _combined("linear", bias, product, 1, 1)
