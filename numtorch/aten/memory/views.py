"""Views that rearrange all of a tensor's elements."""

from __future__ import annotations

import math
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import batching
from numtorch.aten.define.batching import batching_rule
from numtorch.aten.define.decorators import FUNCTIONAL, VIEW, composite, export, primitive, view
from numtorch.autograd import tangents
from numtorch.core import Dims, DType, Sizes, Tag, shapes
from numtorch.core.batching import Call
from numtorch.core.formats import contiguous_format
from numtorch.core.interception import Audience
from numtorch.core.shapes import Shape, wrap_dim, wrap_dims
from numtorch.core.spec import CONJ, Spec, make_spec, planned
from numtorch.core.tensor import Tensor, tensor_method_named, wrap_at


def _unshape(grad: Tensor, input_spec: Spec) -> Tensor:
    return reshape(grad, input_spec.shape)


def _fill_in_size(op: str, shape: Shape, numel: int) -> Shape:
    """Replace a -1 by the size that makes the element count come out."""
    known = math.prod(size for size in shape if size != -1)
    negative = [size for size in shape if size < 0]
    if negative == [-1] and known > 0 and numel % known == 0:
        return tuple(numel // known if size == -1 else size for size in shape)
    if negative or known != numel:
        raise RuntimeError(f"{op}(): shape {list(shape)} is invalid for an input of {numel} elements")
    return shape


@planned
def viewed_spec(op: str, input: Spec, shape: Shape) -> Spec | None:
    """The same elements in a new shape, if strides can express it."""
    shape = _fill_in_size(op, shape, input.numel)
    if not input.numel or not input.ndim:
        return input if shape == input.shape else input.reshaped(shape).with_math_bits(input.math_bits)
    # Runs of dimensions that step through memory evenly. Each must be cut into whole dimensions of the new shape.
    runs: list[tuple[int, int]] = []
    for size, stride in zip(input.shape[::-1], input.strides[::-1], strict=True):
        if runs and (size == 1 or stride == runs[-1][0] * runs[-1][1]):
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        else:
            runs.append((size, stride))
    sizes, strides = list(shape), []
    for length, stride in runs:
        covered = 1
        while sizes and (covered < length or sizes[-1] == 1):
            strides.append(covered * stride)
            covered *= sizes.pop()
        if covered != length:
            return None
    return input.restrided(shape, strides[::-1])


@view(_unshape, name="view.default", jvp=tangents.reshaped)
def _view(input: Spec, size: Sizes) -> Spec:
    viewed = viewed_spec.uncached("view", input, size)
    if viewed is None:
        raise RuntimeError(
            f"view(): shape {list(size)} is not compatible with the input's shape {list(input.shape)} and strides "
            f"{input.strides}. Use reshape() instead."
        )
    return viewed


@primitive(name="view.dtype", **VIEW, batching=batching.over_leading_dims(1))
def _view_dtype(input: Tensor, dtype: DType) -> Tensor:
    spec, old, new = input._spec, input.itemsize, dtype.itemsize
    if spec.math_bits:
        raise RuntimeError("view(): a conjugate or negative view has no other dtype. Resolve it first.")
    shape, strides = spec.shape, spec.strides
    if old != new:
        in_bytes = [old * count for count in (*shape[-1:], *strides[:-1], input.storage_offset())]
        if not spec.ndim or strides[-1] != 1 or any(count % new for count in in_bytes):
            raise RuntimeError(f"view(): the bytes of {spec} do not divide into elements of {dtype}")
        shape, strides = (*shape[:-1], in_bytes[0] // new), (*(count // new for count in in_bytes[1:-1]), 1)
    return wrap_at(make_spec(shape, strides, dtype, spec.device), input._storage, input._offset)


@tensor_method_named("view")
def _view_method(self: Tensor, *shape: Sizes | DType, size: Sizes | None = None, dtype: DType | None = None) -> Tensor:
    """The same memory in another shape, in which one size may be -1; or its bytes as another dtype."""
    if len(shape) == 1:
        return _view_dtype(self, shape[0]) if type(shape[0]) is DType else _view(self, shape[0])
    return _view(self, shape if size is None else size) if dtype is None else _view_dtype(self, dtype)


@primitive(_unshape, is_flat=True, jvp=tangents.reshaped)
def _unsafe_view(input: Tensor, size: Sizes) -> Tensor:
    """A contiguous tensor that nothing else holds, in another shape. Autograd takes the result for no view."""
    return wrap_at(viewed_spec("reshape", input._spec, size), input._storage, input._offset)  # type: ignore[arg-type]


@composite()
def reshape(input: Tensor, shape: Sizes) -> Tensor:
    """The same elements in another shape: a view where strides allow it, else a copy."""
    if viewed_spec("reshape", input._spec, shape):
        return _view(input, shape)
    return _unsafe_view(input.contiguous(), shape)


@composite(function=False)
def view_as(input: Tensor, other: Tensor) -> Tensor:
    """`view` in the shape of `other`."""
    return _view(input, other._spec.shape)


@composite(function=False)
def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    """`reshape` to the shape of `other`."""
    return reshape(input, other._spec.shape)


@composite(overloads="using_ints")
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the dimensions from `start_dim` to `end_dim`, both included."""
    shape = input._spec.shape
    start, end = wrap_dim("flatten", start_dim, len(shape)), wrap_dim("flatten", end_dim, len(shape))
    if start > end:
        raise RuntimeError(f"flatten(): start_dim {start_dim} comes after end_dim {end_dim}")
    if start == end and shape:
        return input
    return reshape(input, (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))


@composite()
def ravel(input: Tensor) -> Tensor:
    """All elements in one contiguous dimension."""
    return _view(input.contiguous(), -1)


@composite(overloads="int")
def unflatten(input: Tensor, dim: int, sizes: Dims) -> Tensor:
    """Split one dimension into several."""
    shape, dim = input._spec.shape, wrap_dim("unflatten", dim, input.ndim)
    if not shape or not sizes:
        raise RuntimeError(f"unflatten(): cannot split shape {list(shape)} into sizes {list(sizes)}")
    return _view(input, (*shape[:dim], *_fill_in_size("unflatten", sizes, shape[dim]), *shape[dim + 1 :]))


def _picked(input: Spec, dims: Any) -> Spec:
    return input.restrided([input.shape[dim] for dim in dims], [input.strides[dim] for dim in dims])


@view(lambda grad, dims: permute(grad, sorted(range(len(dims)), key=lambda place: dims[place] % len(dims))))
def permute(input: Spec, dims: Sizes) -> Spec:
    """The dimensions in the given order."""
    if len(dims) != input.ndim:
        raise RuntimeError(f"permute(): got {len(dims)} dimensions, {list(dims)}, for a {input.ndim}-dim tensor")
    return _picked(input, wrap_dims("permute", dims, input.ndim))


@view(lambda grad, dim0, dim1: transpose(grad, dim0, dim1), aliases=("swapaxes", "swapdims"), overloads="int")
def transpose(input: Spec, dim0: int, dim1: int) -> Spec:
    """Two dimensions swapped."""
    a, b = wrap_dim("transpose", dim0, input.ndim), wrap_dim("transpose", dim1, input.ndim)
    return _picked(input, [b if dim == a else a if dim == b else dim for dim in range(input.ndim)])


@view(lambda grad: t(grad))
def t(input: Spec) -> Spec:
    """A matrix transposed. Fewer dimensions stay as they are."""
    if input.ndim > 2:
        raise RuntimeError(f"t(): expected at most 2 dimensions, got shape {list(input.shape)}")
    return _picked(input, range(input.ndim)[::-1])


def _matrix_transpose(self: Tensor) -> Tensor:
    """The last two dimensions swapped."""
    if self._spec.ndim == 1:
        raise RuntimeError("mT needs a matrix or a batch of matrices, got a 1-dim tensor")
    return transpose(self, -2, -1) if self._spec.ndim else self


Tensor.T = property(lambda self: permute(self, range(self.ndim)[::-1]), doc="All dimensions reversed.")  # type: ignore[attr-defined]
Tensor.mT = property(_matrix_transpose)  # type: ignore[attr-defined]


@composite(aliases=("moveaxis",), overloads="intlist; int(self, source: int, destination: int)")
def movedim(input: Tensor, source: Dims, destination: Dims) -> Tensor:
    """Move dimensions to new places. The others keep their order."""
    if len(source) != len(destination):
        raise RuntimeError(f"movedim(): source {list(source)} and destination {list(destination)} differ in length")
    moved = dict(zip(*(wrap_dims("movedim", dims, input.ndim) for dims in (destination, source)), strict=True))
    others = (dim for dim in range(input.ndim) if dim not in moved.values())
    return permute(input, [moved[place] if place in moved else next(others) for place in range(input.ndim)])


@view(
    _unshape,
    overloads="default(self); dim(self, dim: int); dims(self, dim: Dims)",
    node=lambda dim: None if dim is None else f"SqueezeBackward{1 if len(dim) == 1 else 2}",
)
def squeeze(input: Spec, dim: Dims | None = None) -> Spec:
    """Drop the dimensions of size 1: all of them, or those among `dim`."""
    chosen = range(input.ndim) if dim is None else wrap_dims("squeeze", dim, input.ndim)
    return _picked(input, [each for each, size in enumerate(input.shape) if size != 1 or each not in chosen])


def unsqueezed(input: Spec, dim: int) -> Spec:
    stride = input.shape[dim] * input.strides[dim] if dim < input.ndim else 1
    return input.restrided(
        (*input.shape[:dim], 1, *input.shape[dim:]), (*input.strides[:dim], stride, *input.strides[dim:])
    )


@view(lambda grad, dim: squeeze(grad, dim))
def unsqueeze(input: Spec, dim: int) -> Spec:
    """Insert a dimension of size 1."""
    return unsqueezed(input, wrap_dim("unsqueeze", dim, input.ndim + 1))


@view(lambda grad: grad, function=False)
def expand(input: Spec, size: Sizes, *, implicit: bool = False) -> Spec:
    """Repeat dimensions of size 1, and add leading ones, without copying. -1 keeps a size. `implicit` has no effect."""
    extra = len(size) - input.ndim
    shape = tuple(
        input.shape[dim - extra] if wanted == -1 and dim >= extra >= 0 else wanted for dim, wanted in enumerate(size)
    )
    if not shapes.expands_to(input.shape, shape) or any(each < 0 for each in shape):
        raise RuntimeError(f"expand(): cannot expand shape {list(input.shape)} to {list(size)}")
    strides = list(shapes.broadcast_strides(input.shape, input.strides, shape))
    for dim in reversed(range(extra)):
        if shape[dim] == 1 and input.ndim:
            strides[dim] = shape[dim + 1] * strides[dim + 1]
    return input.restrided(shape, strides)


@composite(function=False)
def expand_as(input: Tensor, other: Tensor) -> Tensor:
    """`expand` to the shape of `other`."""
    return expand(input, other._spec.shape)


@composite()
def broadcast_to(input: Tensor, size: Sizes) -> Tensor:
    """`expand`, under NumPy's name."""
    return expand(input, size)


@export(audience=Audience.NOBODY)
def broadcast_shapes(*given: int | Shape) -> shapes.Size:
    """The shape that tensors of these shapes broadcast to."""
    listed = [shapes.as_ints([each] if isinstance(each, int) else each) for each in given]
    if any(size < 0 for shape in listed for size in shape):
        raise ValueError(f"broadcast_shapes(): a size cannot be negative, got {listed}")
    return shapes.Size(shapes.broadcast("broadcast_shapes", *listed))


@export
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors, expanded to their common shape."""
    shape = shapes.broadcast("broadcast_tensors", *(tensor.shape for tensor in tensors))
    return tuple(expand(tensor, shape) for tensor in tensors)


@view(lambda grad: grad, **FUNCTIONAL, tags={Tag.view, Tag.elementwise})
def alias(input: Spec) -> Spec:
    """A view of everything."""
    return input


@primitive(is_flat=True, tags={Tag.view, Tag.elementwise})
def detach(input: Tensor) -> Tensor:
    """The same memory, with no history."""
    return wrap_at(input._spec, input._storage, input._offset)


@view(
    lambda grad: view_as_complex(grad.clone(memory_format=contiguous_format)),
    method=False,
    jvp=tangents.from_base,
    batching=batching.pointwise,
)
def view_as_real(input: Spec) -> Spec:
    """A complex tensor as pairs of reals, along a new last dimension."""
    if not input.dtype.is_complex:
        raise RuntimeError(f"view_as_real(): expected a complex tensor, got {input.dtype}")
    if input.math_bits & CONJ:
        raise RuntimeError("view_as_real(): memory does not hold a conjugate view's parts. Call resolve_conj() first.")
    return make_spec(
        (*input.shape, 2), (*(2 * stride for stride in input.strides), 1), input.dtype.to_real(), input.device
    ).with_math_bits(input.math_bits)


@composite(method=False)
def view_as_complex(input: Tensor) -> Tensor:
    """Pairs of reals along the last dimension as complex numbers."""
    if input.storage_offset() % 2:
        raise RuntimeError(f"view_as_complex(): the storage offset must be even, got {input.storage_offset()}")
    return _view_as_complex(input)


@view(
    lambda grad: view_as_real(grad.resolve_conj()),
    name="view_as_complex.default",
    jvp=tangents.from_base,
    batching=batching.over_leading_dims(1),
)
def _view_as_complex(input: Spec) -> Spec:
    pairs_are_whole = input.shape[-1:] == (2,) and input.strides[-1] == 1
    leading = zip(input.shape[:-1], input.strides[:-1], strict=True)
    if (
        input.dtype not in (dtypes.float16, dtypes.float32, dtypes.float64)
        or not pairs_are_whole
        or any(stride % 2 and size != 1 for size, stride in leading)
    ):
        raise RuntimeError(
            f"view_as_complex(): expected adjacent float16, float32 or float64 pairs at even strides, got {input}"
        )
    return make_spec(
        input.shape[:-1], tuple(stride // 2 for stride in input.strides[:-1]), input.dtype.to_complex(), input.device
    ).with_math_bits(input.math_bits)


@batching_rule(_view, _unsafe_view)
def _batched_view(call: Call, input: Tensor, size: Shape) -> Tensor:
    return call.run(size=(call.size, *_fill_in_size("view", size, input._spec.numel)))


@batching_rule(permute)
def _batched_permute(call: Call, input: Tensor, dims: Shape) -> Tensor:
    return call.run(dims=(0, *batching.shifted(call, dims, input.ndim)))


@batching_rule(transpose, t)
def _batched_transpose(call: Call, input: Tensor, dim0: int = 0, dim1: int = -1) -> Any:
    if call.op.name == "t" and input.ndim > 2:
        return NotImplemented
    dims = batching.shifted(call, (dim0, dim1), input.ndim)
    return transpose(call.all(input), *dims) if input.ndim else alias(call.all(input))


@batching_rule(squeeze)
def _batched_squeeze(call: Call, input: Tensor, dim: Shape | None) -> Tensor:
    dims = batching.shifted(call, range(input.ndim) if dim is None else dim, input.ndim)
    return call.run(dim=dims if input.ndim else ())


@batching_rule(unsqueeze)
def _batched_unsqueeze(call: Call, input: Tensor, dim: int) -> Tensor:
    return call.all(input).unsqueeze(wrap_dim("unsqueeze", dim, input._spec.ndim + 1) + 1)


@batching_rule(expand)
def _batched_expand(call: Call, input: Tensor, size: Shape, implicit: bool) -> Any:
    if len(size) < input.ndim or -1 in size[: len(size) - input.ndim]:
        return NotImplemented
    return call.run(input=call.aligned(input, len(size)), size=(call.size, *size))
