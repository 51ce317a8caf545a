"""From nested Python sequences to a CPU tensor.

The data is taken apart one level at a time, so that plain numbers pass only through the interpreter's own loops.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import check_fits
from numtorch.aten.memory.buffers import TYPECODES, from_bytes
from numtorch.aten.memory.views import _unsafe_view
from numtorch.core import CPU, Tensor, allocate
from numtorch.core.entry_points import NUMBERS, as_number
from numtorch.core.numpy_exchange import dtype_of, from_numpy, is_array, to_numpy
from numtorch.core.shapes import MAX_DIMS, Shape
from numtorch.core.spec import contiguous_spec
from numtorch.dtypes import Category, DType

_PARTS, _FORM = operator.attrgetter("real", "imag"), operator.attrgetter("dtype", "shape")


def _is_sequence(kind: type) -> bool:
    if kind is list or kind is tuple:
        return True
    return hasattr(kind, "__len__") and hasattr(kind, "__getitem__") and not issubclass(kind, str | bytes | Mapping)


def _nests(value: Any) -> bool:
    """Whether the value adds a dimension. A tensor inside a list stands for a number."""
    return _is_sequence(type(value)) and not isinstance(value, Tensor) and getattr(value, "ndim", 1) > 0


def _claimed_shape(data: Any) -> Shape:
    """The shape according to the first item at each level."""
    shape: list[int] = []
    while type(data) not in NUMBERS and _nests(data):
        if is_array(data):
            return (*shape, *data.shape)
        if len(shape) == MAX_DIMS:
            raise ValueError(f"tensor(): the data is nested more than {MAX_DIMS} deep")
        shape.append(len(data))
        if not shape[-1]:
            break
        try:
            data = next(iter(data))
        except TypeError as error:
            raise ValueError(f"tensor(): could not determine the shape of a {type(data).__name__}") from error
        if isinstance(data, str | bytes):
            raise ValueError(f"tensor(): expected a number, got {type(data).__name__}")
    return tuple(shape)


def _promoted(found: Iterable[DType]) -> DType:
    return functools.reduce(dtypes.promote_types, found)


def _default_dtypes(kinds: Collection[type]) -> list[DType]:
    return [dtypes.default_for(dtypes.OF_NUMBER[kind]._category) for kind in kinds] or [dtypes.get_default_dtype()]


def _unboxed(item: Any, dtype: DType | None) -> tuple[dtypes.Number, DType]:
    """The number that an item stands for, and the dtype that it suggests."""
    if isinstance(item, Tensor):
        if item.numel() != 1:
            raise ValueError(f"tensor(): a tensor in a list must have one element, not {item.numel()}; use stack()")
        return item.item(), item.dtype
    try:
        number = as_number(item)
    except TypeError:
        problem = f"tensor(): expected a number, got {type(item).__name__}"
        raise (TypeError if dtype or _nests(item) or isinstance(item, str | bytes) else RuntimeError)(problem) from None
    own = dtype_of(item.dtype) if hasattr(item, "dtype") else None
    return number, own or _default_dtypes([type(number)])[0]


def _as_integer(number: dtypes.Number, dtype: DType) -> int:
    if isinstance(number, complex):
        raise TypeError(f"tensor(): cannot convert the complex number {number} to {dtype}")
    if isinstance(number, int) and not -(2**63) <= number < 2 ** (63 if dtype.is_signed else 64):
        raise ValueError(f"tensor(): {number} overflows a 64-bit integer")
    check_fits("tensor", number, dtype)
    return int(number) if dtype.is_signed else int(number) % 256**dtype.itemsize


def _packed(numbers: Sequence[Any], shape: Shape, dtype: DType) -> Tensor:
    spec = contiguous_spec(shape, dtype, CPU)
    if dtype in dtypes.HALVES or dtype in dtypes.NARROW:
        return _packed(numbers, shape, dtypes.complex64 if dtype.is_complex else dtypes.float32).to(dtype)
    if dtype is dtypes.bool:
        return from_bytes(spec, bytes(map(bool, numbers)))
    if dtype.is_complex:
        return from_bytes(spec, array(TYPECODES[dtype.to_real()], chain.from_iterable(map(_PARTS, numbers))))
    try:
        return from_bytes(spec, array(TYPECODES[dtype], numbers))
    except (TypeError, OverflowError):
        if dtype._category is not Category.INTEGER:
            raise
    return from_bytes(spec, array(TYPECODES[dtype], [_as_integer(number, dtype) for number in numbers]))


def _from_alike(items: Sequence[Any], shape: Shape) -> Tensor | None:
    """NumPy itself stacks its arrays, or its numbers, if all have one dtype and this shape."""
    numpy, kinds = sys.modules.get("numpy"), set(map(type, items))
    if not numpy or len(kinds) != 1 or not (kinds == {numpy.ndarray} or issubclass(type(items[0]), numpy.generic)):
        return None
    dtype = dtype_of(items[0].dtype)
    if dtype not in TYPECODES or set(map(_FORM, items)) != {(items[0].dtype, shape)}:
        return None
    result = allocate(contiguous_spec((len(items), *shape), dtype, CPU))
    to_numpy(result)[...] = items
    return result


def _from_blocks(items: Sequence[Any], shape: Shape, depth: int, dtype: DType | None) -> Tensor:
    """Arrays are copied whole, not number by number."""
    if (result := _from_alike(items, shape[depth:])) is not None:
        return _unsafe_view(result, shape).to(dtype or result.dtype)
    blocks = [
        from_numpy(item if item.flags.c_contiguous else item.copy()) if is_array(item) else from_python(item, dtype)
        for item in items
    ]
    for block in blocks:
        if block.shape != shape[depth:]:
            raise ValueError(f"tensor(): expected items of shape {list(shape[depth:])}, got {list(block.shape)}")
    result = allocate(contiguous_spec(shape, dtype or _promoted(block.dtype for block in blocks), CPU))
    for row, block in zip(result.view(math.prod(shape[:depth]), *shape[depth:]), blocks, strict=True):
        row.copy_(block)
    return result


def from_python(data: Any, dtype: DType | None) -> Tensor:
    """A tensor of Python data; with no dtype, in the one that all items promote to."""
    if isinstance(data, str | bytes):
        raise TypeError(f"tensor(): cannot make a tensor from {type(data).__name__}")
    shape, items = _claimed_shape(data), [data]
    for depth, size in enumerate(shape):
        kinds = set(map(type, items))
        if not kinds <= {list, tuple}:
            if any(map(is_array, items)):
                return _from_blocks(items, shape, depth, dtype)
            if strangers := [kind.__name__ for kind in kinds if not _is_sequence(kind)]:
                raise TypeError(f"tensor(): expected a sequence at dimension {depth}, got {min(strangers)}")
        if others := set(map(len, items)) - {size}:
            raise ValueError(f"tensor(): expected sequences of length {size} at dimension {depth}, got {min(others)}")
        items = items[0] if len(items) == 1 and type(items[0]) is list else list(chain.from_iterable(items))
    kinds = set(map(type, items))
    if kinds <= NUMBERS:
        return _packed(items, shape, dtype or _promoted(_default_dtypes(kinds)))
    if len(items) > 1 and dtype is None and (result := _from_alike(items, ())) is not None:
        return _unsafe_view(result, shape)
    numbers, suggested = zip(*(_unboxed(item, dtype) for item in items), strict=True)
    return _packed(numbers, shape, dtype or _promoted(set(suggested)))
