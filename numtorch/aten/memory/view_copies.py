"""Views without aliasing: `*_copy` reads through one, and `*_scatter` writes through one into a copy."""

from __future__ import annotations

from typing import Any

from numtorch.aten.define.decorators import Options, composite, define, from_specs, generated_kernel
from numtorch.aten.memory import slicing, views
from numtorch.core import Dims, Out, Tag, Tensor
from numtorch.core.formats import contiguous_format
from numtorch.core.pytree import map_tensors


def _copied(views: Any) -> Any:
    return map_tensors(lambda each: each.clone(memory_format=contiguous_format), views)


def _define_copy(name: str, op: Any) -> None:
    kernel = generated_kernel(f"{name}_copy", lambda s: [f"return copied(op(input, {s.call}))"], op=op, copied=_copied)
    options: Options = {"name": f"{name}_copy", "method": False, "out": Out.EXACT, "overloads": op._op.overloads}
    entry = define(op.__wrapped__, kernel, None, options | {"tags": {Tag.view_copy}}, from_specs(op.__wrapped__))
    entry.__doc__ = f"A contiguous copy of what `{name}` views."


for _family, _names in (
    (views, "alias detach expand permute squeeze t transpose unsqueeze"),
    (slicing, "as_strided diagonal select split_with_sizes unbind unfold"),
    (views, "view_as_complex view_as_real"),
):
    for _name in _names.split():
        _define_copy(_name, getattr(_family, _name))
_define_copy("split", slicing.unsafe_split)


@composite(method=False, out=Out.EXACT, overloads="default(self, size: Sizes); dtype(self, dtype: DType)")
def view_copy(input: Tensor, size: Any = None, *, dtype: Any = None) -> Tensor:
    """A contiguous copy, seen in another shape or as another dtype."""
    return _copied(input).view(size if dtype is None else dtype)


@composite(out=Out.EXACT, node=True)
def narrow_copy(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """A contiguous copy of what `narrow` views."""
    if dim >= input.ndim:
        raise RuntimeError(f"narrow_copy(): shape {list(input.shape)} has no dimension {dim}")
    return _copied(input.narrow(dim, start, length))


def _sliced(op: str, input: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    if step <= 0:
        raise RuntimeError(f"{op}(): the step must be positive, got {step}")
    return slicing._slice(input, dim, start, end, step)


@composite(method=False, out=Out.EXACT, overloads="Tensor")
def slice_copy(input: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    """A contiguous copy of start:end:step along `dim`."""
    return _copied(_sliced("slice_copy", input, dim, start, end, step))


def _with_part(op: str, whole: Tensor, part: Tensor, src: Tensor) -> Tensor:
    if part.shape != src.shape:
        raise RuntimeError(f"{op}(): expected 'src' of shape {list(part.shape)}, got {list(src.shape)}")
    part.copy_(src)
    return whole


@composite(node=True, is_linear=True)
def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """A copy with `src` in the place that `select` views."""
    whole = input.clone()
    return _with_part("select_scatter", whole, whole.select(dim, index), src)


@composite(out=Out.EXACT, node=True, is_linear=True)
def slice_scatter(
    input: Tensor, src: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    """A copy with `src` at start:end:step along `dim`."""
    whole = input.clone()
    return _with_part("slice_scatter", whole, _sliced("slice_scatter", whole, dim, start, end, step), src)


@composite(node=True, is_linear=True)
def diagonal_scatter(input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A copy with `src` in the place that `diagonal` views."""
    whole = input.clone()
    return _with_part("diagonal_scatter", whole, whole.diagonal(offset, dim1, dim2), src)


@composite(node=True, is_linear=True)
def as_strided_scatter(
    input: Tensor, src: Tensor, size: Dims, stride: Dims, storage_offset: int | None = None
) -> Tensor:
    """A copy with `src` in the place that `as_strided` views. The whole storage is copied, so offsets still hold."""
    if input._spec.repeats:
        whole = input.clone()
    else:
        storage = input.as_strided((input.untyped_storage().nbytes() // input.itemsize,), (1,), 0).clone()
        whole = storage.as_strided(input.shape, input.stride(), input.storage_offset())
    return _with_part("as_strided_scatter", whole, whole.as_strided(size, stride, storage_offset), src)
