"""What resizing and adaptive pooling share: along one dimension, each new element is a weighted sum of old ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.aten.define.decorators import primitive
from numtorch.aten.define.tuned import can_fuse, laid_out
from numtorch.aten.factories.ranges import arange
from numtorch.aten.indexing.searchsorted import searchsorted
from numtorch.aten.nn.windows import along, resized
from numtorch.core.device import CPU, Device
from numtorch.core.formats import in_format, suggested_format
from numtorch.core.iterator import Displaced, Input, TensorIterator
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.dtypes import DType
from numtorch.kernels import scalar
from numtorch.kernels.cpu.resample import plan_resample
from numtorch.kernels.recording import needs_values
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Launch

TAPS_PER_PASS = 4


class Filter(NamedTuple):
    """`make(the new elements' numbers, size, *settings)` gives indices and weights, both [tap, new element].

    The indices are trusted to be in range.
    """

    size: int
    new_size: int
    make: Callable[..., tuple[Tensor, Tensor]]
    settings: tuple[Any, ...] = ()

    def tables(self, dtype: DType, device: Device) -> tuple[Tensor, Tensor]:
        return self.make(arange(self.new_size, dtype=dtype, device=device), self.size, *self.settings)


@planned
def _listed_taps(filter: Filter, dtype: DType, is_adjoint: bool) -> tuple[Tensor, Tensor, Tensor]:
    """As the CPU's kernel takes them."""
    sources, weights = (table.T for table in filter.tables(dtype, CPU))
    targets, is_used = arange(filter.new_size, device=CPU).unsqueeze(1).expand(sources.shape), weights != 0
    sources, targets, weights = sources[is_used], targets[is_used], weights[is_used]
    if is_adjoint:
        order = sources.argsort()
        sources, targets, weights = targets[order], sources[order], weights[order]
    return (
        searchsorted(targets, arange((filter.size if is_adjoint else filter.new_size) + 1, device=CPU)),
        sources,
        weights,
    )


@planned
def _plan_kernel(input: Spec, dim: int, count: int, rank: int, tap_count: int) -> tuple[Spec, Spec, Launch]:
    """The layout that the kernel reads, the result's, and the launch."""
    given = in_format(input, suggested_format(input)) if input.ndim == rank + 2 else input.reshaped(input.shape)
    shape, size = list(input.shape), input.shape[dim]
    shape[dim], inner = count, math.prod(input.shape[input.ndim + dim + 1 :]) * (1 if given.is_contiguous else shape[1])
    result = input.reshaped(shape) if given.is_contiguous else in_format(input.reshaped(shape), suggested_format(given))
    return given, result, plan_resample(input.dtype, input.numel // size // inner, size, count, inner, tap_count)


@planned
def _plan_pass(result: Spec, input: Spec, dim: int, count: int, goes_on: bool) -> Launch:
    def body(*values: Scalar) -> Scalar:
        total = values[-1] if goes_on else scalar.constant(0, result.dtype)
        for tap in range(count):
            value, _, weight = values[3 * tap : 3 * tap + 3]
            total = scalar.where(weight == 0, total, scalar.fma(value, weight, total))  # whatever an unused tap holds
        return total

    strides = [0 if each == input.ndim + dim else stride for each, stride in enumerate(input.strides)]
    weights = result.reshaped((result.shape[dim], *[1] * (-1 - dim)))
    operands: list[Input] = []
    for tap in range(count):
        operands += [
            Displaced(input.restrided(result.shape, strides), 3 * tap + 1),
            weights.like(dtypes.int64),
            weights,
        ]
    return TensorIterator("interpolate", *operands, *[result] * goes_on).plan_map(body, result)


def _in_passes(result: Tensor, input: Tensor, dim: int, indices: Tensor, weights: Tensor) -> Tensor:
    offsets, weights = (indices * (input.stride(dim) * input.itemsize)).contiguous(), weights.contiguous()
    for first in range(0, len(indices), TAPS_PER_PASS):
        rows = range(first, min(first + TAPS_PER_PASS, len(indices)))
        addresses = [at for row in rows for at in (input._ptr, offsets[row]._ptr, weights[row]._ptr)]
        launch = _plan_pass(result._spec, input._spec, dim, len(rows), first > 0)
        launch(result._ptr, *addresses, *[result._ptr] * (first > 0))
    return result


@primitive(lambda grad, dim, filter, rank, is_adjoint: _resample(grad, dim, filter, rank, not is_adjoint))
def _resample(input: Tensor, dim: int, filter: Filter, rank: int, is_adjoint: bool = False) -> Tensor:
    """`dim` is negative, and one of the `rank` spatial ones."""
    spec, count = input._spec, filter.size if is_adjoint else filter.new_size
    if spec.device is CPU and can_fuse(spec) and count:
        needs_values("listing a filter's taps")
        starts, sources, weights = _listed_taps(filter, spec.dtype, is_adjoint)
        layout, result_spec, launch = _plan_kernel(spec, dim, count, rank, sources._spec.numel)
        given, result = laid_out(input, layout), allocate(result_spec)
        launch(result._ptr, given._ptr, starts._ptr, sources._ptr, weights._ptr)
        return result
    sizes, tables = list(spec.shape[-rank:]), filter.tables(spec.dtype, spec.device)
    sizes[dim] = count
    result = allocate(resized(spec, sizes))
    if not is_adjoint:
        return _in_passes(result, input, dim, *tables)
    result.zero_()
    for index, weight in zip(*tables, strict=True):
        result.index_add_(dim, index, input * along(weight, 0, -dim))
    return result
