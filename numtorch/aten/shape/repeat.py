"""Copies of one tensor with its elements repeated or moved."""

from __future__ import annotations

from typing import Any

from numtorch import dtypes
from numtorch.aten.define import batching, composite, export, primitive
from numtorch.aten.define.batching import batching_rule
from numtorch.aten.memory.checks import expect
from numtorch.aten.memory.copying import as_bits, plan_copy
from numtorch.aten.shape.cat import cat
from numtorch.autograd import tangents
from numtorch.core import Dims, Number, Sizes, Tensor, allocate
from numtorch.core.batching import Call
from numtorch.core.formats import contiguous_format
from numtorch.core.iterator import Displaced, Positions, TensorIterator
from numtorch.core.shapes import Shape, wrap_dim, wrap_dims
from numtorch.core.spec import Spec, check_same_device, check_same_dtype, planned
from numtorch.core.warning import warn_once
from numtorch.kernels.space import Launch


def _interleaved(first: Shape, second: Shape) -> Shape:
    return tuple(number for pair in zip(first, second, strict=True) for number in pair)


def _left_padded(numbers: Shape, length: int, padding: int = 1) -> Shape:
    return (padding,) * (length - len(numbers)) + numbers


@planned
def _plan_repeat(input: Spec, repeats: Shape) -> tuple[Spec, Launch]:
    """The copy that repeats. Each dimension of the result is two: which copy, and where in it."""
    if len(repeats) < input.ndim or min(repeats, default=0) < 0:
        raise RuntimeError(f"repeat(): cannot repeat a tensor of shape {list(input.shape)} {list(repeats)} times")
    shape, strides = _left_padded(input.shape, len(repeats)), _left_padded(input.strides, len(repeats), 0)
    source = input.restrided(_interleaved(repeats, shape), _interleaved((0,) * len(repeats), strides))
    result = input.reshaped([count * size for count, size in zip(repeats, shape, strict=True)])
    return result, plan_copy(source.reshaped(source.shape), source)


def _repeat_gradient(grad: Tensor, input_spec: Spec, repeats: Shape) -> Tensor:
    copies = grad.reshape(_interleaved(repeats, _left_padded(input_spec.shape, len(repeats))))
    return copies.sum(range(0, copies.ndim, 2)).reshape(input_spec.shape)


@primitive(_repeat_gradient, is_flat=True, function=False, jvp=tangents.linear)
def repeat(input: Tensor, repeats: Sizes) -> Tensor:
    """So many copies of the whole tensor along each dimension. Extra counts add leading dimensions."""
    spec, launch = _plan_repeat(input._spec, repeats)
    result = allocate(spec)
    launch(result._ptr, input._ptr)
    return result


@composite()
def tile(input: Tensor, dims: Sizes) -> Tensor:
    """`repeat`, where missing leading counts are 1."""
    return repeat(input, _left_padded(dims, input.ndim))


def _repeated_indices(counts: Tensor, total: int | None) -> Tensor:
    """[0] * counts[0] + [1] * counts[1] + ..."""
    if counts.ndim != 1 or counts.dtype not in (dtypes.int64, dtypes.int32):
        raise (RuntimeError if counts.ndim != 1 else NotImplementedError)(
            f"repeat_interleave(): the counts must be a vector of int64 or int32, got {counts._spec}"
        )
    if counts.is_cuda and total is not None:  # the point of `output_size` is not to wait
        message = f"repeat_interleave(): the counts must not be negative, and must add up to output_size={total}"
        holds = (counts >= 0).all() & (counts.sum() == total)
        expect(holds, message)
        if len(counts):  # stay in range, or a later report would take the place of this one
            return run_numbers(counts * holds, total) * holds
    elif not counts.is_meta:
        if (counts < 0).any():
            raise RuntimeError(f"repeat_interleave(): a count cannot be negative, got {counts.min().item()}")
        total = _checked_total(counts.sum().item(), total)
    elif total is None:
        raise RuntimeError("repeat_interleave(): counts on meta have no values, so output_size must be given")
    return run_numbers(counts, total)


def run_numbers(counts: Tensor, total: int) -> Tensor:
    """[0] * counts[0] + [1] * counts[1] + ..., for counts that are known to add up to `total`."""
    run_ends = counts.new_zeros(total + 1).index_add_(0, counts.cumsum(0), counts.new_ones(counts.shape))
    return run_ends[:total].cumsum(0, dtype=counts.dtype)


def _checked_total(total: int, output_size: int | None) -> int:
    if output_size not in (None, total):
        raise RuntimeError(f"repeat_interleave(): the counts add up to {total}, but output_size is {output_size}")
    return total


@composite(overloads="Tensor; self_Tensor; self_int")
def repeat_interleave(
    input: Tensor, repeats: Tensor | Number | None = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Each slice along `dim`, or each element, so many times in a row. Given counts alone, it repeats 0, 1, 2..."""
    if repeats is None:
        return _repeated_indices(input, output_size)
    input, dim = (input.flatten(), 0) if dim is None else (input, wrap_dim("repeat_interleave", dim, input.ndim))
    size = input.size(dim)
    if isinstance(repeats, Tensor):
        if repeats.ndim > 1 or repeats.numel() not in (1, size):
            raise RuntimeError(f"repeat_interleave(): counts of shape {list(repeats.shape)} do not fit {size} slices")
        return input.index_select(dim, _repeated_indices(repeats.expand(size), output_size))
    if type(repeats) is not int:
        raise TypeError(f"repeat_interleave(): 'repeats' must be an int or a Tensor, not {type(repeats).__name__}")
    if repeats < 0:
        raise RuntimeError(f"repeat_interleave(): a count cannot be negative, got {repeats}")
    _checked_total(size * repeats, output_size)
    counts = [repeats if each == dim + 1 else 1 for each in range(input.ndim + 1)]
    return repeat(input.unsqueeze(dim + 1), counts).flatten(dim, dim + 1)


@planned
def _plan_flip(input: Spec, dims: Shape) -> tuple[Spec, Launch, int]:
    """A spec's strides cannot be negative, so the flipped dimensions are walked by a displacement."""
    flipped, result = wrap_dims("flip", dims, input.ndim), input.like()
    forwards = [0 if dim in flipped else stride for dim, stride in enumerate(input.strides)]
    backwards = tuple(-stride * input.dtype.itemsize * (dim in flipped) for dim, stride in enumerate(input.strides))
    source = Displaced(as_bits(input.restrided(input.shape, forwards)), 1)
    iterator = TensorIterator("flip", source, Positions(input.shape, backwards))
    start = sum((1 - size) * step for size, step in zip(input.shape, backwards, strict=True))
    return result, iterator.plan_map(lambda value, _: value, as_bits(result)), start


@primitive(lambda grad, dims: flip(grad, dims), is_flat=True, batching=batching.along_dim, jvp=tangents.linear)
def flip(input: Tensor, dims: Sizes) -> Tensor:
    """A copy with the order along each of `dims` reversed."""
    spec, launch, start = _plan_flip(input._spec, dims)
    result = allocate(spec)
    launch(result._ptr, input._ptr + start)
    return result


def _flipped_along(op: str, input: Tensor, dim: int) -> Tensor:
    if input.ndim <= dim:
        raise RuntimeError(f"{op}(): expected at least {dim + 1} dimensions, got shape {list(input.shape)}")
    return flip(input, dim)


@composite()
def flipud(input: Tensor) -> Tensor:
    """A copy with the rows in reverse order."""
    return _flipped_along("flipud", input, 0)


@composite()
def fliplr(input: Tensor) -> Tensor:
    """A copy with the columns in reverse order."""
    return _flipped_along("fliplr", input, 1)


@composite(node=True)
def rot90(input: Tensor, k: int = 1, dims: Dims = (0, 1)) -> Tensor:
    """A copy, turned `k` quarters from the first of `dims` toward the second."""
    if len(dims) != 2 or not all(-input.ndim <= dim < input.ndim for dim in dims):
        raise RuntimeError(f"rot90(): expected two dimensions of shape {list(input.shape)}, got {list(dims)}")
    first, second = wrap_dims("rot90", dims, input.ndim)
    if k % 2:
        return flip(input, second if k % 4 == 1 else first).transpose(first, second)
    return flip(input, dims) if k % 4 else input.clone(memory_format=contiguous_format)


@primitive(
    lambda grad, shifts, dims: roll(grad, [-shift for shift in shifts], dims),
    overloads="default(self, shifts, dims: Dims = ())",
    batching=batching.along_dim,
    jvp=tangents.linear,
)
def roll(input: Tensor, shifts: Dims, dims: Dims | None = None) -> Tensor:
    """Move elements on along `dims`, or through the flattened tensor. Those that fall off the end come round."""
    dims = dims or ()
    if len(shifts) != max(len(dims), 1):
        raise RuntimeError(f"roll(): shifts {list(shifts)} and dims {list(dims)} differ in length")
    if not dims:
        return roll(input.flatten(), shifts, 0).view(input.shape).detach()
    if not input.numel():
        return input.clone()
    for shift, dim in zip(shifts, dims, strict=True):
        size = input.size(dim)
        input = cat(input.split_with_sizes((size - shift % size, shift % size), dim)[::-1], dim)
    return input


@export
def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Views in which each vector runs along its own dimension of a grid. "xy" swaps the first two dimensions."""
    vectors = tensors[0] if len(tensors) == 1 and isinstance(tensors[0], list | tuple) else tensors
    if not all(isinstance(vector, Tensor) for vector in vectors):
        raise TypeError(f"meshgrid(): expected tensors, got {[type(vector).__name__ for vector in vectors]}")
    if not vectors or max(vector.ndim for vector in vectors) > 1:
        raise RuntimeError(f"meshgrid(): expected vectors, got shapes {[list(vector.shape) for vector in vectors]}")
    if indexing is None:
        warn_once("meshgrid(): it will be required to pass the indexing argument. 'ij' is what you get now.")
    if indexing not in (None, "ij", "xy"):
        raise RuntimeError(f"meshgrid(): indexing must be 'ij' or 'xy', got {indexing!r}")
    for check in (check_same_dtype, check_same_device):
        check("meshgrid", *(vector._spec for vector in vectors))
    dims = list(range(len(vectors)))
    if indexing == "xy":
        dims[:2] = dims[1::-1]
    shape = [vectors[dim].numel() for dim in dims]
    return tuple(
        vector.view([size if each == dim else 1 for each, size in enumerate(shape)]).expand(shape)
        for vector, dim in zip(vectors, dims, strict=True)
    )


@batching_rule(repeat)
def _batched_repeat(call: Call, input: Tensor, repeats: Shape) -> Any:
    if len(repeats) < input.ndim:
        return NotImplemented
    return repeat(call.aligned(input, len(repeats)), (1, *repeats))
