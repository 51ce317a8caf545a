"""`nonzero`: the places of a mask's true elements, and from those their coordinates."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import composite, primitive
from numtorch.aten.define.tuned import tunable
from numtorch.aten.factories.ranges import arange
from numtorch.aten.indexing.searchsorted import searchsorted
from numtorch.aten.memory.copying import copied
from numtorch.aten.shape.cat import stack
from numtorch.core import Out, Spec, Tag, Tensor, allocate, planned, shapes, wrap
from numtorch.core.iterator import Displaced, Positions, TensorIterator
from numtorch.kernels import recording
from numtorch.kernels.scalar import Scalar, small_divmod, where
from numtorch.kernels.space import SKIPPED, Launch


@planned
def _plan_scatter(mask: Spec) -> tuple[Launch, Launch]:
    ranks = mask.reshaped(mask.shape, dtypes.int64)
    find_offsets = TensorIterator("nonzero", mask, ranks).plan_map(
        lambda is_true, rank: where(is_true, (rank - 1) * ranks.dtype.itemsize, SKIPPED), ranks
    )
    iterator = TensorIterator("nonzero", ranks, Positions(mask.shape, (1,)))
    return find_offsets, iterator.plan_map(lambda _, place: place, Displaced(ranks.restrided(mask.shape, (0,)), 0))


def _places(mask: Tensor) -> Tensor:
    """A running count gives each true element its rank, and so where to write its place."""
    mask = mask.view(-1)
    ranks, (find_offsets, scatter) = mask.cumsum(0), _plan_scatter(mask._spec)
    places = allocate(ranks._spec.reshaped((ranks[-1].item(),)))
    find_offsets(ranks._ptr, mask._ptr, ranks._ptr)
    scatter(places._ptr, ranks._ptr)
    return places


@tunable
def plan_places(mask: Spec) -> Callable[[Tensor], Tensor]:
    """How to find the places of the true elements in a contiguous mask."""
    return _places


@planned
def _plan_coordinate(places: Spec) -> Launch:
    def coordinate(place: Scalar, stride: Scalar, size: Scalar) -> Scalar:
        return small_divmod(small_divmod(place, stride)[0], size)[1]

    return TensorIterator("nonzero", places, int, int).plan_map(coordinate, places)


@primitive(is_flat=True, name="nonzero.default", tags={Tag.dynamic_output_shape})
def _nonzero(input: Tensor) -> Tensor:
    spec = input._spec
    if input.is_meta:
        raise NotImplementedError("nonzero(): the result's size depends on the data, and a meta tensor has none")
    if not spec.numel:
        return allocate(spec.reshaped((0, spec.ndim), dtypes.int64))
    mask = spec.reshaped(spec.shape, dtypes.bool)
    places = plan_places(mask)(input if spec is mask else copied(input, mask))
    count = places._spec.numel
    if spec.ndim == 1:
        return wrap(places._spec.restrided((count, 1), (1, count)), places._storage, places._ptr)
    result = allocate(places._spec.restrided((count, spec.ndim), (1, count)))  # each coordinate is contiguous
    launch = _plan_coordinate(places._spec)
    for dim, (stride, size) in enumerate(zip(shapes.contiguous_strides(spec.shape), spec.shape, strict=True)):
        launch(result._ptr + dim * places._spec.nbytes, places._ptr, stride, size)
    return result


@composite(out=Out.EXACT)
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """The coordinates of the non-zero elements, in row-major order: a row for each, or a vector for each dimension."""
    return _nonzero(input if input._spec.ndim else input.reshape(1)).unbind(1) if as_tuple else _nonzero(input)


@composite()
def argwhere(input: Tensor) -> Tensor:
    """`nonzero`, with a row for each element."""
    return _nonzero(input)


@primitive(out=True)
def nonzero_static(input: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    """`nonzero` with exactly `size` rows: cut short, or padded with `fill_value`. A GPU is not waited for."""
    if size < 0:
        raise RuntimeError(f"nonzero_static(): size must not be negative, got {size}")
    if not input.ndim or not input.numel():
        return input.new_full((size, input.ndim), fill_value, dtype=dtypes.int64)
    if input.is_cpu and recording.local.recorder is None:  # the count is then free to read
        found = _nonzero(input)[:size]
        result = found.new_full((size, input.ndim), fill_value)
        result[: len(found)] = found
        return result
    places = searchsorted((input != 0).reshape(-1).cumsum(0), arange(size, device=input.device), right=True)
    strides = shapes.contiguous_strides(input.shape)
    coordinates = stack([places // stride % length for stride, length in zip(strides, input.shape, strict=True)], 1)
    return coordinates.masked_fill_((places == input.numel()).unsqueeze(1), fill_value)
