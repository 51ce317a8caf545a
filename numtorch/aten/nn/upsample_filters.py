"""What resizing and adaptive pooling share: along one dimension, each new element is a weighted sum of old ones."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.aten.define.tuned import Runner, tunable
from numtorch.aten.factories.ranges import arange
from numtorch.aten.nn.windows import along, resized
from numtorch.core import Device, DType, Spec, Tensor, allocate, planned
from numtorch.core.iterator import Displaced, Input, TensorIterator
from numtorch.kernels import scalar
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


def _by_taps(dim: int, filter: Filter, rank: int, is_adjoint: bool, input: Tensor) -> Tensor:
    sizes, tables = list(input.shape[-rank:]), filter.tables(input.dtype, input.device)
    sizes[dim] = filter.size if is_adjoint else filter.new_size
    result = allocate(resized(input._spec, sizes))
    if not is_adjoint:
        return _in_passes(result, input, dim, *tables)
    result.zero_()
    for index, weight in zip(*tables, strict=True):
        result.index_add_(dim, index, input * along(weight, 0, -dim))
    return result


@tunable
def plan_filter(input: Spec, dim: int, filter: Filter, rank: int, is_adjoint: bool) -> Runner:
    return functools.partial(_by_taps, dim, filter, rank, is_adjoint)


def resampled(input: Tensor, dim: int, filter: Filter, rank: int, is_adjoint: bool) -> Tensor:
    """The filter, or its adjoint, applied along `dim`, which is negative, and one of the `rank` spatial ones."""
    return plan_filter(input._spec, dim, filter, rank, is_adjoint)(input)
