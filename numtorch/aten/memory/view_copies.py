"""Views without aliasing: `*_copy` reads through one, and `*_scatter` writes through one into a copy."""

from __future__ import annotations

from typing import Any

from numtorch.aten.define.decorators import composite, define
from numtorch.aten.memory import slicing, views
from numtorch.core.formats import contiguous_format
from numtorch.core.schema import Dims
from numtorch.core.shapes import wrap_dim
from numtorch.core.tensor import Tensor


def _copied(value: Any) -> Any:
    return tuple(map(_copied, value)) if isinstance(value, tuple) else value.clone(memory_format=contiguous_format)


def _define_copy(name: str, view: Any) -> None:
    entry = define(
        view.__wrapped__,
        lambda *arguments: _copied(view(*arguments)),
        None,
        {"name": f"{name}_copy", "method": False, "out": True},
        synonyms={"Spec": "Tensor"},
    )
    entry.__doc__ = f"A contiguous copy of what `{name}` views."


for _family, _names in (
    (views, "alias detach expand permute squeeze t transpose unsqueeze"),
    (slicing, "as_strided diagonal select split_with_sizes unbind unfold"),
    (views, "view_as_complex view_as_real"),
):
    for _name in _names.split():
        _define_copy(_name, getattr(_family, _name))
_define_copy("split", slicing.unsafe_split)


@composite(method=False, out=True)
def view_copy(input: Tensor, size: Any = None, *, dtype: Any = None) -> Tensor:
    """A contiguous copy, seen in another shape or as another dtype."""
    return _copied(input).view(size if dtype is None else dtype)


@composite(out=True)
def narrow_copy(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """A contiguous copy of what `narrow` views."""
    if dim >= input.ndim:
        raise RuntimeError(f"narrow_copy(): shape {list(input.shape)} has no dimension {dim}")
    return _copied(input.narrow(dim, start, length))


def _sliced(op: str, input: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    if not input.ndim:
        raise IndexError(f"{op}(): a 0-dim tensor has no dimension to take apart")
    if step <= 0:
        raise RuntimeError(f"{op}(): the step must be positive, got {step}")
    return slicing._slice(input, wrap_dim(op, dim, input.ndim), start, end, step)


@composite(method=False, out=True)
def slice_copy(input: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    """A contiguous copy of start:end:step along `dim`."""
    return _copied(_sliced("slice_copy", input, dim, start, end, step))


def _with_part(op: str, whole: Tensor, part: Tensor, src: Tensor) -> Tensor:
    if part.shape != src.shape:
        raise RuntimeError(f"{op}(): expected 'src' of shape {list(part.shape)}, got {list(src.shape)}")
    part.copy_(src)
    return whole


@composite()
def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """A copy with `src` in the place that `select` views."""
    whole = input.clone()
    return _with_part("select_scatter", whole, whole.select(dim, index), src)


@composite(out=True)
def slice_scatter(
    input: Tensor, src: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    """A copy with `src` at start:end:step along `dim`."""
    whole = input.clone()
    return _with_part("slice_scatter", whole, _sliced("slice_scatter", whole, dim, start, end, step), src)


@composite()
def diagonal_scatter(input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A copy with `src` in the place that `diagonal` views."""
    whole = input.clone()
    return _with_part("diagonal_scatter", whole, whole.diagonal(offset, dim1, dim2), src)


@composite()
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
