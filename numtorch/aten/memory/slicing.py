"""Views of a part of a tensor."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import batching
from numtorch.aten.define.batching import batching_rule
from numtorch.aten.define.decorators import VIEW, composite, primitive, view
from numtorch.aten.memory.views import view_as_complex, view_as_real
from numtorch.autograd import tangents
from numtorch.core import Device, Dims, Number, Positions, TensorIterator, planned
from numtorch.core.batching import Call
from numtorch.core.shapes import Shape, as_int, wrap_dim, wrap_dims
from numtorch.core.spec import CONJ, NEG, Spec, make_spec
from numtorch.core.tensor import Tensor, allocate, tensor_method, tensor_method_named, view_of
from numtorch.core.wrappers import is_wrapper
from numtorch.kernels.space import Launch


def _existing_dim(op: str, input: Spec, dim: int, error: type[Exception] = IndexError) -> int:
    if not input.ndim:
        raise error(f"{op}(): a 0-dim tensor has no dimension to take apart")
    return wrap_dim(op, dim, input.ndim)


def _padded(grad: Tensor, input_spec: Spec, take: Any, *arguments: Any) -> Tensor:
    """Zeros in the input's shape, with `grad` in the part that `take` views."""
    whole = grad.new_zeros(input_spec.shape)
    take(whole, *arguments).copy_(grad)
    return whole


@planned
def _plan_select(input: Spec, dim: int) -> tuple[Spec, int, int]:
    dim = _existing_dim("select", input, dim)
    rest = input.restrided(input.shape[:dim] + input.shape[dim + 1 :], input.strides[:dim] + input.strides[dim + 1 :])
    return rest, input.shape[dim], input.strides[dim] * input.dtype.itemsize


@primitive(lambda grad, input_spec, dim, index: _padded(grad, input_spec, select, dim, index), **VIEW, overloads="int")
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """The slice at `index` along `dim`, without that dimension."""
    spec, size, step = _plan_select(input._spec, dim)
    if not -size <= index < size:
        raise IndexError(f"select(): index {index} is out of bounds for dimension {dim} with size {size}")
    return view_of(input, spec, index % size * step)


@planned
def _plan_slice(input: Spec, dim: int, length: int, step: int) -> Spec:
    shape, strides = list(input.shape), list(input.strides)
    shape[dim], strides[dim] = length, strides[dim] * step
    return input.restrided(shape, strides)


@primitive(
    lambda grad, input_spec, dim, start, end, step: _padded(grad, input_spec, _slice, dim, start, end, step),
    **VIEW,
    name="slice.Tensor",
    overloads="Tensor(self, dim, start, end, step: int = 1)",
)
def _slice(
    input: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int | None = 1
) -> Tensor:
    """The view start:end:step along `dim`."""
    spec = input._spec
    if not 0 <= dim < spec.ndim:
        dim = _existing_dim("slice", spec, dim)
    if step is not None and step <= 0:
        raise ValueError(f"a slice's step must be greater than zero, got {step}")
    size, step = spec.shape[dim], step or 1
    start = 0 if start is None else max(start + size, 0) if start < 0 else start if start <= size else size
    stop = size if end is None else max(end + size, 0) if end < 0 else end if end <= size else size
    length = (stop - start + step - 1) // step if stop > start else 0
    return view_of(input, _plan_slice(spec, dim, length, step), start * spec.strides[dim] * spec.dtype.itemsize)


@composite(overloads="default(self, dim, start: int, length); Tensor")
def narrow(input: Tensor, dim: int, start: Tensor | Number, length: int) -> Tensor:
    """`length` elements along `dim`, from `start` on."""
    if isinstance(start, Tensor) and (start.ndim or start.dtype._category is not dtypes.Category.INTEGER):
        raise RuntimeError(f"narrow(): a tensor as 'start' must be one 0-dim integer, got {start._spec}")
    return _narrow(input, dim, operator.index(start), length)  # type: ignore[arg-type]


def _narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    dim = _existing_dim("narrow", input._spec, dim, RuntimeError)
    size = input._spec.shape[dim]
    if not -size <= start <= size:
        raise IndexError(f"narrow(): start {start} is out of range for dimension {dim} with size {size}")
    start += size * (start < 0)
    if not 0 <= length <= size - start:
        raise RuntimeError(f"narrow(): start {start} and length {length} do not fit dimension {dim} with size {size}")
    return _slice(input, dim, start, start + length, None)


def _joined(grads: list[Tensor | None], input_spec: Spec, sizes: Shape, dim: int) -> Tensor:
    whole = next(grad for grad in grads if grad is not None).new_empty(input_spec.shape)
    start = 0
    for grad, size in zip(grads, sizes, strict=True):
        part = narrow(whole, dim, start, size)
        part.zero_() if grad is None else part.copy_(grad)
        start += size
    return whole


@planned
def _plan_split(input: Spec, sizes: Shape, dim: int) -> list[tuple[Spec, int]]:
    dim = _existing_dim("split", input, dim, RuntimeError)
    if any(size < 0 for size in sizes) or sum(sizes) != input.shape[dim]:
        raise RuntimeError(
            f"split(): sizes {list(sizes)} do not add up to {input.shape[dim]}, the size of dimension {dim}"
        )
    pieces, offset = [], 0
    for size in sizes:
        pieces.append((_plan_slice.uncached(input, dim, size, 1), offset))
        offset += size * input.strides[dim] * input.dtype.itemsize
    return pieces


@primitive(lambda grads, input_spec, split_sizes, dim: _joined(grads, input_spec, split_sizes, dim), **VIEW)
def split_with_sizes(input: Tensor, split_sizes: Dims, dim: int = 0) -> tuple[Tensor, ...]:
    """Consecutive pieces of these sizes along `dim`."""
    return tuple([view_of(input, spec, offset) for spec, offset in _plan_split(input._spec, split_sizes, dim)])


@composite(
    method=False,
    overloads="Tensor(tensor as self, split_size_or_sections as split_size: int, dim); "
    "sizes(tensor as self, split_size_or_sections as split_size, dim)",
    node=lambda split_size_or_sections: "SplitBackward0" if isinstance(split_size_or_sections, int) else None,
)
def split(tensor: Tensor, split_size_or_sections: int | Dims, dim: int = 0) -> tuple[Tensor, ...]:
    """Pieces along `dim`: of the listed sizes, or all of one size but the last."""
    if isinstance(split_size_or_sections, list | tuple):
        return split_with_sizes(tensor, split_size_or_sections, dim)
    size, piece = (
        tensor._spec.shape[_existing_dim("split", tensor._spec, dim, RuntimeError)],
        as_int(split_size_or_sections),
    )
    if piece < 0 or (piece == 0 and size):
        raise RuntimeError(f"split(): cannot cut a dimension of size {size} into pieces of size {piece}")
    whole, rest = divmod(size, piece or 1)
    return split_with_sizes(tensor, (piece,) * whole + (rest,) * (rest > 0 or size == 0), dim)


@tensor_method_named("split")
def _split_method(self: Tensor, split_size: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of pieces of this size, or of these sizes, along `dim`."""
    return split(self, split_size, dim)


@composite(overloads="Tensor")
def unsafe_split(input: Tensor, split_size: int, dim: int = 0) -> tuple[Tensor, ...]:
    """`split`, for pieces that are then written to, and a whole that is not."""
    return _independent(split(input, split_size, dim))


@composite()
def unsafe_split_with_sizes(input: Tensor, split_sizes: Dims, dim: int = 0) -> tuple[Tensor, ...]:
    """`split_with_sizes`, for pieces that are then written to, and a whole that is not."""
    return _independent(split_with_sizes(input, split_sizes, dim))


@composite()
def unsafe_chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """`chunk`, for pieces that are then written to, and a whole that is not."""
    return _independent(chunk(input, chunks, dim))


def _independent(pieces: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Give each piece a version of its own, so that autograd no longer takes it for a view."""
    for piece in (each for each in pieces if not is_wrapper(each)):
        piece._storage, piece._base = piece._storage._with_own_version(), None
    return pieces


@composite(node="SplitBackward0")
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """At most `chunks` pieces along `dim`, all of one size but the last."""
    size = input._spec.shape[_existing_dim("chunk", input._spec, dim, RuntimeError)]
    if chunks <= 0:
        raise RuntimeError(f"chunk(): the number of chunks must be positive, got {chunks}")
    return split(input, -(-size // chunks) if size else (0,) * chunks, dim)


def _stacked(grads: list[Tensor | None], input_spec: Spec, dim: int) -> Tensor:
    return _joined(
        [None if grad is None else grad.unsqueeze(dim) for grad in grads], input_spec, (1,) * len(grads), dim
    )


@primitive(_stacked, **VIEW, overloads="int")
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """All slices along `dim`."""
    spec, size, step = _plan_select(input._spec, dim)
    return tuple([view_of(input, spec, index * step) for index in range(size)])


@tensor_method
def __iter__(self: Tensor) -> Iterator[Tensor]:
    if not self._spec.ndim:
        raise TypeError("iteration over a 0-d tensor")
    return iter(unbind(self))


@planned
def _plan_diagonal(spec: Spec, offset: int, dim1: int, dim2: int) -> tuple[Spec, int]:
    rows, columns = wrap_dims("diagonal", (dim1, dim2), spec.ndim)
    length = max(0, min(spec.shape[rows] + min(offset, 0), spec.shape[columns] - max(offset, 0)))
    others = [dim for dim in range(spec.ndim) if dim not in (rows, columns)]
    shape, strides = [spec.shape[dim] for dim in others], [spec.strides[dim] for dim in others]
    start = abs(offset) * spec.strides[columns if offset > 0 else rows] if length else 0
    along = spec.strides[rows] + spec.strides[columns]
    return spec.restrided([*shape, length], [*strides, along]), start * spec.dtype.itemsize


@primitive(lambda grad, input_spec, offset, dim1, dim2: _padded(grad, input_spec, diagonal, offset, dim1, dim2), **VIEW)
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A diagonal of the matrices in `dim1` and `dim2`, as a new last dimension. Offsets count upward."""
    return view_of(input, *_plan_diagonal(input._spec, offset, dim1, dim2))


def _unfold_gradient(grad: Tensor, input_spec: Spec, dimension: int, size: int, step: int) -> Tensor:
    if step >= size or not input_spec.ndim:
        return _padded(grad, input_spec, unfold, dimension, size, step)
    dim = dimension % input_spec.ndim
    places = _element_numbers((grad.shape[dim], size), (step, 1), 0, grad.device)
    return grad.new_zeros(input_spec.shape).index_add_(
        dim, places.flatten(), grad.movedim(-1, dim + 1).flatten(dim, dim + 1)
    )


@view(_unfold_gradient, function=False)
def unfold(input: Spec, dimension: int, size: int, step: int) -> Spec:
    """Windows of `size` elements, `step` apart along `dimension`. A new last dimension runs through each."""
    dim = wrap_dim("unfold", dimension, input.ndim)
    length, stride = (input.shape[dim], input.strides[dim]) if input.ndim else (1, 1)
    if not 0 <= size <= length or step <= 0:
        raise RuntimeError(f"unfold(): cannot take windows of size {size} and step {step} from {length} elements")
    shape, strides = [*input.shape, size], [*input.strides, stride]
    if input.ndim:
        shape[dim], strides[dim] = (length - size) // step + 1, stride * step
    return input.restrided(shape, strides)


@planned
def _plan_element_numbers(spec: Spec) -> tuple[Spec, Launch]:
    numbers = spec.reshaped(spec.shape)
    iterator = TensorIterator("as_strided", Positions(spec.shape, spec.strides), int)
    return numbers, iterator.plan_map(lambda place, start: place + start, numbers)


@primitive(is_flat=True)
def _element_numbers(size: Dims, stride: Dims, first: int, device: Device) -> Tensor:
    """The place in the storage of each element of a view."""
    spec, launch = _plan_element_numbers(make_spec(size, stride, dtypes.int64, device))
    numbers = allocate(spec)
    launch(numbers._ptr, first)
    return numbers


def _with_math_bits(values: Tensor, spec: Spec) -> Tensor:
    """Convert what a tensor of this spec shows to what its memory holds, or back."""
    values = values.conj() if spec.math_bits & CONJ else values
    return -values if spec.math_bits & NEG else values


def _is_one_to_one(spec: Spec) -> bool:
    """Whether each dimension steps over all that the faster ones span, so that no two elements share a location."""
    span = 0
    for stride, size in sorted(zip(spec.strides, spec.shape, strict=True)):
        if size > 1 and stride <= span:
            return False
        span += stride * (size - 1)
    return True


def _alias_gradient(grad: Tensor, input_spec: Spec, spec: Spec, offset: int) -> Tensor:
    """Add the gradient up per location of the storage, then read those locations as the input does."""
    is_inside = (
        input_spec.is_dense and 0 <= offset <= input_spec.nbytes - spec.nbytes and spec.dtype is input_spec.dtype
    )
    if is_inside and not (spec.math_bits or input_spec.math_bits) and _is_one_to_one(spec):
        totals = grad.new_empty_strided(input_spec.shape, input_spec.strides).zero_()
        totals.as_strided(spec.shape, spec.strides, offset // spec.dtype.itemsize).copy_(grad)
        return totals
    real = input_spec.dtype.to_real()

    def locations(of: Spec, start: int) -> Tensor:
        if of.dtype.is_complex:
            of = make_spec((*of.shape, 2), (*(2 * stride for stride in of.strides), 1), real, of.device)
        return _element_numbers(of.shape, of.strides, start // real.itemsize, of.device)

    grad, before = _with_math_bits(grad, spec).resolve_conj(), max(0, -offset)
    written, read = locations(spec, before + offset).flatten(), locations(input_spec, before)
    totals = grad.new_zeros(max(input_spec.nbytes + before, spec.nbytes + before + offset) // real.itemsize, dtype=real)
    totals = totals.index_add(0, written, (view_as_real(grad) if grad.is_complex() else grad).flatten())
    if not input_spec.is_dense:  # elements that share a location share its gradient
        totals = totals / totals.new_zeros(totals.shape).index_add_(
            0, read.flatten(), totals.new_ones(read.numel())
        ).clamp(min=1)
    result = totals[read]
    return _with_math_bits(view_as_complex(result) if input_spec.dtype.is_complex else result, input_spec)


def _in_bounds(input: Tensor, spec: Spec, offset: int) -> Tensor:
    nbytes, start = input._storage._nbytes, input._offset + offset
    if start < 0 or (spec.numel and start + spec.nbytes > nbytes):
        raise RuntimeError(f"as_strided(): {spec} at byte {start} is out of bounds for a storage of {nbytes} bytes")
    return view_of(input, spec, offset)


def _strided(input: Spec, start: int, size: Shape, stride: Shape, storage_offset: int | None) -> tuple[Spec, int]:
    """The view's spec, and its distance in bytes from an input that lies at byte `start`."""
    if len(size) != len(stride):
        raise RuntimeError(f"as_strided(): size {list(size)} and stride {list(stride)} differ in length")
    return input.restrided(size, stride), 0 if storage_offset is None else storage_offset * input.dtype.itemsize - start


def _strided_gradient(
    grad: Tensor, input_spec: Spec, input_offset: int, size: Shape, stride: Shape, storage_offset: int | None
) -> Tensor:
    return _alias_gradient(grad, input_spec, *_strided(input_spec, input_offset, size, stride, storage_offset))


@primitive(_strided_gradient, **VIEW, jvp=tangents.from_base)
def as_strided(input: Tensor, size: Dims, stride: Dims, storage_offset: int | None = None) -> Tensor:
    """A view with any shape, strides and offset that stay inside the storage."""
    return _in_bounds(input, *_strided(input._spec, input._offset, size, stride, storage_offset))


def _alias_as_strided(input: Tensor, spec: Spec, offset: int) -> Any:
    if (spec.dtype, spec.math_bits) != (input.dtype, input._spec.math_bits):
        return NotImplemented
    return as_strided(input, spec.shape, spec.strides, (input._offset + offset) // input.itemsize)


@primitive(_alias_gradient, node="AsStridedBackward0", decomposition=_alias_as_strided, **VIEW, jvp=tangents.from_base)
def _alias(input: Tensor, spec: Spec, offset: int) -> Tensor:
    """Any view, of any dtype, `offset` bytes from the input's start. Autograd replays views with it."""
    return _in_bounds(input, spec, offset)


@batching_rule(select, _slice, split_with_sizes, unbind)
def _batched_part(call: Call, input: Tensor, dim: int, **_: Any) -> Any:
    return call.run(dim=_existing_dim(call.op.base_name, input._spec, dim) + 1)


@batching_rule(diagonal)
def _batched_diagonal(call: Call, input: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    return diagonal(call.all(input), offset, *batching.shifted(call, (dim1, dim2), input.ndim))


@batching_rule(unfold)
def _batched_unfold(call: Call, input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    if not input.ndim:
        return unfold(call.all(input).unsqueeze(1), 1, size, step).select(1, 0)
    return call.run(dimension=batching.shifted(call, dimension, input.ndim))


@batching_rule(_alias)
def _batched_alias(call: Call, input: Tensor, spec: Spec, offset: int) -> Tensor:
    samples = call.all(input)
    if spec.numel and not 0 <= offset <= input._spec.nbytes - spec.nbytes:
        raise RuntimeError(f"vmap: as_strided() cannot reach outside its own sample, {input._spec}")
    step = samples._spec.strides[0] * input.itemsize // spec.dtype.itemsize
    return _alias(samples, spec.restrided((call.size, *spec.shape), (step, *spec.strides)), offset)


@batching_rule(as_strided)
def _batched_as_strided(call: Call, input: Tensor, size: Shape, stride: Shape, storage_offset: int | None) -> Tensor:
    return _batched_alias(call, input, *_strided(input._spec, input._offset, size, stride, storage_offset))
