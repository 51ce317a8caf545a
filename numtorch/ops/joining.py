"""Joining several tensors into one."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from numtorch import dtypes
from numtorch.core.formats import in_format, suggested_format
from numtorch.core.shapes import wrap_dim
from numtorch.core.spec import Spec, check_same_device, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.kernels.space import Launch, do_nothing
from numtorch.ops.copying import plan_copy
from numtorch.ops.define import composite, primitive
from numtorch.ops.views import unsqueezed

# The result's spec, and for each input its copy and the byte at which that starts.
_Plan = tuple[Spec, list[tuple[Launch, int]]]
_PLACEHOLDER = (0,)  # a tensor of this shape joins any other, so that a loop may start from `tensor([])`


def _plan_join(op: str, inputs: Sequence[Spec], dim: int) -> _Plan:
    check_same_device(op, *inputs)
    pieces = [spec for spec in inputs if spec.shape != _PLACEHOLDER]
    first = (pieces or inputs)[0]
    dim = wrap_dim(op, dim, first.ndim) if pieces else 0
    before, after = first.shape[:dim], first.shape[dim + 1 :]
    for spec in pieces:
        if (spec.ndim, spec.shape[:dim], spec.shape[dim + 1 :]) != (first.ndim, before, after):
            raise RuntimeError(
                f"{op}(): sizes must match except in dimension {dim}, got {list(first.shape)} and {list(spec.shape)}"
            )
    dtype = functools.reduce(dtypes.promote_types, (spec.dtype for spec in inputs))
    result = first.reshaped((*before, sum(spec.shape[dim] for spec in pieces), *after), dtype)
    if len(formats := set(map(suggested_format, inputs))) == 1:
        result = in_format(result, formats.pop())
    copies: list[tuple[Launch, int]] = []
    offset = 0
    for spec in inputs:
        if spec.numel:
            copies.append((plan_copy(result.restrided(spec.shape, result.strides), spec), offset))
            offset += spec.shape[dim] * result.strides[dim] * dtype.itemsize
        else:
            copies.append((do_nothing, 0))
    return result, copies


def _join(plan: _Plan, tensors: Sequence[Tensor]) -> Tensor:
    result = allocate(plan[0])
    for (launch, offset), tensor in zip(plan[1], tensors, strict=True):
        launch(result._ptr + offset, tensor._ptr)
    return result


@planned
def _plan_cat(dim: int, *inputs: Spec) -> _Plan:
    if not inputs:
        raise ValueError("cat(): expected at least one tensor")
    for position, spec in enumerate(inputs):
        if not spec.ndim:
            raise RuntimeError(f"cat(): the tensor at position {position} is 0-dim. Use stack() instead.")
    return _plan_join("cat", inputs, dim)


def _cat_gradient(grad: Tensor, tensors_spec: list[Spec], dim: int) -> list[Tensor]:
    sizes = [spec.shape[dim] for spec in tensors_spec if spec.shape != _PLACEHOLDER]
    pieces = iter(grad.split_with_sizes(sizes, dim) if sizes else ())
    return [grad.new_zeros(0) if spec.shape == _PLACEHOLDER else next(pieces) for spec in tensors_spec]


@primitive(_cat_gradient, is_flat=True, aliases=("concat", "concatenate"), out=True)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """The tensors end to end along `dim`, in their common dtype."""
    return _join(_plan_cat(dim, *[tensor._spec for tensor in tensors]), tensors)


@planned
def _plan_stack(dim: int, *inputs: Spec) -> _Plan:
    shapes = list(dict.fromkeys(spec.shape for spec in inputs))
    if len(shapes) != 1:
        raise RuntimeError(f"stack(): expected tensors of one shape, got {[list(shape) for shape in shapes]}")
    dim = wrap_dim("stack", dim, inputs[0].ndim + 1)
    if dim == inputs[0].ndim:
        return _plan_join("stack", [unsqueezed(spec, dim) for spec in inputs], dim)
    (joined, copies), (shape,) = _plan_join("stack", inputs, dim), shapes
    strides = (*joined.strides[:dim], max(shape[dim], 1) * joined.strides[dim], *joined.strides[dim:])
    return joined.restrided((*shape[:dim], len(inputs), *shape[dim:]), strides), copies


@primitive(lambda grad, dim: grad.unbind(dim), is_flat=True, out=True)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """The tensors, which have one shape, side by side along a new dimension."""
    return _join(_plan_stack(dim, *[tensor._spec for tensor in tensors]), tensors)


def _with_at_least(op: str, ndim: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    if not tensors:
        raise RuntimeError(f"{op}(): expected at least one tensor")
    return [tensor[(None,) * (ndim - tensor.ndim)] if tensor.ndim < ndim else tensor for tensor in tensors]


@composite(out=True)
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """`cat` along the columns; for vectors and numbers, end to end."""
    tensors = _with_at_least("hstack", 1, tensors)
    return cat(tensors, 0 if tensors[0].ndim == 1 else 1)


@composite(out=True, aliases=("row_stack",))
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """`cat` along the rows. A vector is one row."""
    return cat(_with_at_least("vstack", 2, tensors))
