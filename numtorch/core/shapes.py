"""Arithmetic on shapes, strides and dimension numbers."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex, overload

Shape = tuple[int, ...]
MAX_DIMS = 64


class Symbolic:
    """The base of the compiler's symbolic numbers. On meta, ops take its integers for sizes, and compute with them."""

    __slots__ = ()


def as_int(value: Any) -> int:
    return value if isinstance(value, Symbolic) and type(value.hint) is int else operator.index(value)  # type: ignore[attr-defined,return-value]


class Size(tuple[int, ...]):
    """A tensor's shape."""

    __slots__ = ()

    def __new__(cls, sizes: Iterable[Any] = (), /) -> Size:
        sizes = tuple(sizes)
        try:
            return tuple.__new__(cls, [size if type(size) is int else as_int(size) for size in sizes])
        except TypeError:
            kinds = ", ".join(dict.fromkeys(type(size).__name__ for size in sizes))
            raise TypeError(f"Size(): expected whole numbers, got {kinds}") from None

    def numel(self) -> int:
        return math.prod(self)

    @overload
    def __getitem__(self, index: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> Size: ...
    def __getitem__(self, index: Any) -> Any:
        item = tuple.__getitem__(self, index)
        return tuple.__new__(Size, item) if type(index) is slice else item

    def __add__(self, other: Any) -> Any:
        return Size(tuple.__add__(self, other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return Size(other) + self if isinstance(other, tuple) else NotImplemented

    def __mul__(self, count: Any) -> Size:
        return Size(tuple.__mul__(self, count))

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})"


def wrap_dim(op: str, dim: int, ndim: int) -> int:
    """A dimension's number from the front. A 0-dim tensor accepts 0 and -1."""
    count = max(ndim, 1)
    if not -count <= dim < count:
        raise IndexError(f"{op}(): dimension out of range (expected to be in [{-count}, {count - 1}], but got {dim})")
    return dim % count


def wrap_dims(op: str, dims: Iterable[int], ndim: int) -> Shape:
    wrapped = tuple(wrap_dim(op, dim, ndim) for dim in dims)
    if len(set(wrapped)) != len(wrapped):
        raise RuntimeError(f"{op}(): a dimension appears more than once in {list(wrapped)}")
    return wrapped


def broadcast(op: str, *shapes: Sequence[int]) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size not in (1, result[dim]):
                raise RuntimeError(
                    f"{op}(): shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast: "
                    f"size {result[dim]} must match size {size} at dimension {dim}"
                )
    return tuple(result)


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], target: Sequence[int]) -> Shape:
    """The strides that repeat a tensor of `shape` over `target`, to which it must broadcast."""
    extra = len(target) - len(shape)
    return (0,) * extra + tuple(
        stride if size == full else 0 for size, stride, full in zip(shape, strides, target[extra:], strict=True)
    )


def expands_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))


def dense_strides(shape: Sequence[int], fastest_first: Iterable[int]) -> Shape:
    strides, stride = [0] * len(shape), 1
    for dim in fastest_first:
        strides[dim], stride = stride, stride * (shape[dim] or 1)
    return tuple(strides)


def contiguous_strides(shape: Sequence[int]) -> Shape:
    return dense_strides(shape, reversed(range(len(shape))))


def fills_in_order(shape: Sequence[int], strides: Sequence[int], fastest_first: Iterable[int]) -> bool:
    """Whether the elements lie side by side in this order. Dimensions of size 1 may have any stride."""
    expected = 1
    for dim in fastest_first:
        if shape[dim] != 1 and strides[dim] != expected:
            return False
        expected *= shape[dim]
    return True


def memory_order(shape: Sequence[int], operand_strides: Sequence[Sequence[int]]) -> list[int]:
    """Dimensions from the fastest to the slowest.

    The first operand that tells two dimensions apart decides, and a broadcast dimension tells nothing. That is not a
    total order, so the way of sorting matters; an insertion sort from row-major order gives PyTorch's output strides.
    """

    def belongs_after(dim: int, other: int) -> bool | None:
        for strides in operand_strides:
            if strides[dim] and strides[other]:
                if strides[dim] != strides[other]:
                    return strides[dim] > strides[other]
                if shape[dim] > shape[other]:
                    return True
        return None

    order = list(reversed(range(len(shape))))
    for moving in range(1, len(order)):
        for place in reversed(range(moving)):
            verdict = belongs_after(order[place], order[moving])
            if verdict:
                order[place], order[moving], moving = order[moving], order[place], place
            elif verdict is not None:
                break
    return order


def as_ints(values: Iterable[Any]) -> Shape:
    return tuple(map(as_int, values))
