"""Pointwise ops, copies and fills of sparse tensors. Any pointwise op that gives zero for zero works on the values."""

from __future__ import annotations

from typing import Any

from numtorch import dtypes
from numtorch.aten.shape.cat import cat
from numtorch.aten.sparse.construction import empty_sparse
from numtorch.aten.sparse.conversion import in_layout
from numtorch.aten.sparse.pattern import Pattern
from numtorch.aten.sparse.tensor import (
    FOR_TAGS,
    SparseTensor,
    coalesced,
    flat_values,
    from_values,
    linear,
    refusal,
    sparse_kernel,
    store,
    unchanged,
    values_at,
    values_of,
)
from numtorch.core import Tag, Tensor, shapes
from numtorch.core.dispatcher import OPERATORS, OperatorEntry
from numtorch.core.formats import preserve_format, sparse_coo, strided
from numtorch.core.levels import dispatch, tensors_of

_LINEAR = "div.Tensor", "_conj_physical", "deg2rad", "rad2deg"  # so entries in one place need not be added first


def _distinct(tensor: Any) -> tuple[Pattern, Tensor]:
    """Its pattern and values, with no two entries in one place. A compressed tensor keeps its layout."""
    pattern = tensor._pattern
    if not tensor.is_sparse and pattern.merged()[0].entry_shape[0] == pattern.keys.numel():
        return pattern, values_of(tensor)
    merged = in_layout(tensor.layout, *coalesced(tensor)) if not tensor.is_sparse else None
    return coalesced(tensor) if merged is None else (merged._pattern, values_of(merged))


def _pointwise(op: OperatorEntry, *arguments: Any) -> Any:
    first, rest = arguments[0], arguments[1:]
    if op.is_in_place and op.out_of_place:
        result = dispatch(op.out_of_place, *arguments)
        if result.shape != first.shape or not dtypes.can_cast(result.dtype, first.dtype):
            raise RuntimeError(f"{op.base_name}(): a result of {result.dtype} {list(result.shape)} cannot be stored")
        if isinstance(first, SparseTensor) and not isinstance(result, SparseTensor):
            raise refusal(op.base_name, first.layout, ", as the result would be dense")
        return store(op.base_name, first, result) if isinstance(first, SparseTensor) else first.copy_(result.to_dense())
    tensors = tensors_of(op, arguments)
    layout = next(each.layout for each in tensors if isinstance(each, SparseTensor))
    if not isinstance(first, SparseTensor) or any(each.ndim or isinstance(each, SparseTensor) for each in tensors[1:]):
        raise refusal(op.base_name, layout, " with these operands")
    if op.name in _LINEAR:
        return from_values(first._pattern, dispatch(op, values_of(first), *rest))
    if dispatch(op, first._elements.new_zeros(1), *rest).any():
        raise refusal(op.base_name, layout, ", as it does not give zero for zero")
    pattern, values = _distinct(first)
    return from_values(pattern, dispatch(op, values, *rest))


FOR_TAGS[Tag.pointwise] = _pointwise


def _check_shapes(op: str, input: Tensor, other: Tensor) -> None:
    if input.shape != other.shape:
        raise RuntimeError(f"{op}(): expected tensors of one shape, got {list(input.shape)} and {list(other.shape)}")


@sparse_kernel("add_")
def _add_(input: Tensor, other: Any, alpha: Any = 1) -> Tensor:
    if isinstance(input, SparseTensor):
        return _pointwise(OPERATORS["add_"], input, other, alpha)
    _check_shapes("add_", input, other)
    values, coordinates = flat_values(other), other._pattern.coordinates
    if not dtypes.can_cast(values.dtype, input.dtype):
        raise RuntimeError(f"add_(): a result of {values.dtype} cannot be stored in a tensor of {input.dtype}")
    if len(coordinates) == 1:
        return input.index_add_(0, coordinates[0], values.to(input.dtype), alpha=alpha)
    values = (values if alpha == 1 else values * alpha).to(input.dtype)
    return input.index_put_(tuple(coordinates), values, True) if len(coordinates) else input.add_(values.sum(0))


@sparse_kernel("add")
def _add(input: Any, other: Any, alpha: Any = 1) -> Tensor:
    steps = (input, unchanged), (other, lambda grad: grad * alpha)
    return linear(lambda: _sum_of(input, other, alpha), *(each for each in steps if isinstance(each[0], Tensor)))


def _sum_of(input: Any, other: Any, alpha: Any = 1) -> Tensor:
    if not (isinstance(input, Tensor) and isinstance(other, Tensor)):
        sparse, number = (input, other) if isinstance(input, Tensor) else (other * alpha, input)
        if number != 0:
            raise refusal("add", sparse.layout, " and a number")
        return sparse.clone()  # as `sum` starts
    if not isinstance(other, SparseTensor):
        return _add(other * alpha, input)
    dtype = dtypes.promote_types(input.dtype, other.dtype)
    if not isinstance(input, SparseTensor):
        return _add_(input.expand(shapes.broadcast("add", input.shape, other.shape)).to(dtype, copy=True), other, alpha)
    _check_shapes("add", input, other)
    first, second = input._pattern, other._pattern
    if first.shape != second.shape:
        raise RuntimeError(f"add(): the tensors have {len(first.shape)} and {len(second.shape)} sparse dimensions")
    if first is second:
        return from_values(first, values_of(input).add(values_of(other), alpha=alpha))
    scaled = flat_values(other) if alpha == 1 else flat_values(other) * alpha
    both = Pattern(sparse_coo, first.shape, cat([first.coordinates, second.coordinates], 1))
    total = from_values(both, cat([flat_values(input), scaled]))
    stays_loose = input.is_sparse and not (first.is_marked_coalesced and second.is_marked_coalesced)
    return total if stays_loose else in_layout(input.layout, *coalesced(total))


sparse_kernel("sub")(lambda input, other, alpha: _add(input, other, -alpha))
sparse_kernel("sub_")(lambda input, other, alpha: _add_(input, other, -alpha))


@sparse_kernel("mul")
def _mul(input: Any, other: Any) -> Tensor:
    input, other = (input, other) if isinstance(input, SparseTensor) else (other, input)
    if isinstance(other, SparseTensor) and not (other.ndim and input.ndim):
        input, other = (input, other.to_dense()) if input.ndim else (other, input.to_dense())
    if not isinstance(other, Tensor):
        return linear(
            lambda: from_values(input._pattern, values_of(input) * other),
            (input, lambda grad: grad * other.conjugate()),
        )
    if not other.ndim:
        return from_values(input._pattern, values_of(input) * other)
    if not isinstance(other, SparseTensor):
        if not shapes.expands_to(other.shape, input.shape):
            return (input.to_dense() * other).to_sparse(layout=input.layout, dense_dim=input.dense_dim())
        return from_values(input._pattern, values_of(input) * values_at(other.expand(input.shape), input._pattern))
    _check_shapes("mul", input, other)
    pattern, values = coalesced(input)
    kept = other._pattern.merged()[0].find(pattern.keys)[1].nonzero()[:, 0]
    both = Pattern(sparse_coo, pattern.shape, pattern.coordinates[:, kept], is_coalesced=True)
    return in_layout(input.layout, both, values[kept] * values_at(other, both))


@sparse_kernel("clone", "_to_copy")
def _copied(input: Any, *options: Any) -> Tensor:
    dtype, layout, device, *_, memory_format = options if len(options) > 1 else (None, None, None, *options)
    if memory_format not in (None, preserve_format) or layout not in (None, input.layout):
        raise RuntimeError("a copy of a sparse tensor keeps its layout, and has no memory format")
    pattern, device = input._pattern, device or input.device
    indices = (each.to(device, copy=True) for each in pattern.indices)
    twin = Pattern(pattern.layout, pattern.shape, *indices, is_coalesced=pattern.is_marked_coalesced)
    return linear(
        lambda: from_values(twin, values_of(input).to(device, dtype or input.dtype, copy=True)), (input, unchanged)
    )


sparse_kernel("neg")(lambda input: linear(lambda: from_values(input._pattern, -values_of(input)), (input, Tensor.neg)))  # type: ignore[attr-defined]
sparse_kernel("detach")(SparseTensor._shallow_copy)
sparse_kernel("alias")(lambda input: from_values(input._pattern, values_of(input)))
sparse_kernel("_conj")(lambda input: from_values(input._pattern, values_of(input).conj_physical()))
sparse_kernel("_local_scalar_dense")(lambda input: input.to_dense().item())


@sparse_kernel("copy_")
def _copy_(input: Any, src: Any, non_blocking: bool) -> Tensor:
    if not isinstance(src, Tensor) or src.layout is not input.layout:
        raise RuntimeError("copy_(): a sparse tensor can be copied only to one of its own layout")
    _check_shapes("copy_", input, src)
    return store("copy_", input, src.to(input.device, input.dtype, copy=True))


@sparse_kernel("zero_")
def _zero_(input: Any) -> Tensor:
    if input.is_sparse:
        return store("zero_", input, empty_sparse(sparse_coo, input.shape, input._elements, input.sparse_dim()))
    return store("zero_", input, from_values(input._pattern, input._elements.new_zeros(input._elements.shape)))


def _factory(op: OperatorEntry, input: Any, *rest: Any) -> Tensor:
    named = dict(zip(op.argument_names[1:], rest, strict=True))
    layout, like = (
        named["layout"] or input.layout,
        input._elements.new_empty(0, dtype=named["dtype"], device=named["device"]),
    )
    if layout is strided:
        return dispatch(op, like.new_empty(()).expand(input.shape), *rest)
    if op.name not in ("zeros_like", "empty_like", "new_zeros", "new_empty"):
        raise refusal(op.base_name, layout)
    if "size" in named:
        return empty_sparse(layout, named["size"], like)
    return empty_sparse(layout, input.shape, like, len(input._pattern.shape))


FOR_TAGS[Tag.factory] = _factory


@sparse_kernel("_optimizer_step_")
def _refuse_step(*_: Any) -> None:
    raise RuntimeError("this optimizer does not support sparse gradients. Use SparseAdam, SGD or Adagrad.")
