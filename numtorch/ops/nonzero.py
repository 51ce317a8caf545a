"""`nonzero`: count the true elements of each part, so that the parts can then write their places side by side."""

from __future__ import annotations

import itertools
from array import array
from typing import Any

from numtorch import dtypes
from numtorch.core import shapes
from numtorch.core.iterator import TensorIterator
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor, allocate, wrap
from numtorch.kernels.cpu.launch import Launch
from numtorch.kernels.scalar import Scalar, small_divmod
from numtorch.ops.copying import copied
from numtorch.ops.define import _write_out, composite, primitive


@planned
def _plan_places(mask: Spec) -> tuple[int, Launch, Launch]:
    return mask.templates.plan_compress(mask.numel)


def _places(mask: Tensor) -> Tensor:
    """Where the true elements of a contiguous mask stand in it."""
    parts, count, compress = _plan_places(mask._spec)
    ends = array("q", bytes(8 * parts))
    count(ends.buffer_info()[0], mask._ptr)
    ends = array("q", itertools.accumulate(ends))
    places = allocate(mask._spec.reshaped((ends[-1],), dtypes.int64))
    compress(places._ptr, mask._ptr, ends.buffer_info()[0])
    return places


@planned
def _plan_coordinate(places: Spec) -> Launch:
    def coordinate(place: Scalar, stride: Scalar, size: Scalar) -> Scalar:
        return small_divmod(small_divmod(place, stride)[0], size)[1]

    return TensorIterator("nonzero", places, int, int).plan_map(coordinate, places)


@primitive(is_flat=True)
def _nonzero(input: Tensor) -> Tensor:
    spec = input._spec
    if input.is_meta:
        raise NotImplementedError("nonzero(): the result's size depends on the data, and a meta tensor has none")
    if not spec.numel:
        return allocate(spec.reshaped((0, spec.ndim), dtypes.int64))
    mask = spec.reshaped(spec.shape, dtypes.bool)
    places = _places(input if spec is mask else copied(input, mask))
    count = places._spec.numel
    if spec.ndim == 1:
        return wrap(places._spec.restrided((count, 1), (1, count)), places._storage, places._ptr)
    result = allocate(places._spec.restrided((count, spec.ndim), (1, count)))  # each coordinate is contiguous
    launch = _plan_coordinate(places._spec)
    for dim, (stride, size) in enumerate(zip(shapes.contiguous_strides(spec.shape), spec.shape, strict=True)):
        launch(result._ptr + dim * places._spec.nbytes, places._ptr, stride, size)
    return result


@composite()
def nonzero(input: Tensor, *, out: Tensor | None = None, as_tuple: bool = False) -> Any:
    """The coordinates of the non-zero elements, in row-major order: a row for each, or a vector for each dimension."""
    if not as_tuple:
        return _nonzero(input) if out is None else _write_out("nonzero", _nonzero(input), out)
    if out is not None:
        raise TypeError("nonzero(): out= cannot be used with as_tuple=True")
    return _nonzero(input if input._spec.ndim else input.reshape(1)).unbind(1)


@composite()
def argwhere(input: Tensor) -> Tensor:
    """`nonzero`, with a row for each element."""
    return _nonzero(input)
