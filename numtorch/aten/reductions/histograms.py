"""Counting values in bins. What falls outside goes to one more bin, which is then dropped."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import batching, composite, mapped, primitive
from numtorch.aten.factories.ranges import linspace
from numtorch.aten.indexing.searchsorted import searchsorted
from numtorch.aten.memory.checks import expect
from numtorch.aten.pointwise.arithmetic import no_derivative, where
from numtorch.core import Out, Tag, Tensor
from numtorch.dtypes import Category, DType
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.scalar.scaling import unit_for


def _tally(places: Tensor, weights: Tensor | None, bins: int, dtype: DType) -> Tensor:
    """Counts are summed as integers, and weights as `sum` would, because a float32 stops growing at 2**24."""
    if weights is None:
        amounts = places.new_ones((), dtype=dtypes.int64).expand(places.shape)
    else:
        amounts = weights.to(weights._spec.accumulator(dtype))
    return amounts.new_zeros(bins).index_add_(0, places, amounts).to(dtype)


@primitive({"weights": no_derivative("bincount")}, tags={Tag.dynamic_output_shape}, batching=batching.in_a_loop)
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each of 0, 1, ... occurs in a vector, or the sum of its weights."""
    if input.dtype._category is not Category.INTEGER:
        raise NotImplementedError(f"bincount() is not implemented for {input.dtype}")
    if input.ndim != 1 or (weights is not None and weights.shape != input.shape):
        raise RuntimeError(f"bincount(): expected a vector, and as many weights if any, got shape {list(input.shape)}")
    if minlength < 0:
        raise RuntimeError(f"bincount(): minlength must not be negative, got {minlength}")
    if not input.numel():
        return input.new_zeros(minlength, dtype=dtypes.int64)
    least, greatest = (each.item() for each in input.aminmax())
    if least < 0:
        raise RuntimeError(f"bincount(): the values must not be negative, got {least}")
    dtype = dtypes.int64 if weights is None else weights.dtype if weights.dtype is dtypes.float32 else dtypes.float64
    return _tally(input.long(), weights, max(greatest + 1, minlength), dtype)


def _limits(op: str, values: Tensor, given: Sequence[float] | None, margin: float) -> tuple[Tensor, Tensor]:
    """The ends of the range, by default the values' own. Equal ones move apart by `margin`."""
    if given is None and values.numel():
        low, high = values.aminmax()
        expect(low.isfinite() & high.isfinite(), f"{op}(): the range of the values is not finite")
    else:
        first, last = given or (0, 1)
        if not -math.inf < first <= last < math.inf:
            raise RuntimeError(f"{op}(): expected a finite, ascending range, got [{first}, {last}]")
        low, high = values.new_full((), first), values.new_full((), last)
    return where(low == high, low - margin, low), where(low == high, high + margin, high)


def _check_bins(op: str, bins: int) -> int:
    if bins < 1:
        raise RuntimeError(f"{op}(): expected at least one bin, got {bins}")
    return bins


def _even_bin(x: Scalar, low: Scalar, high: Scalar, bins: Scalar) -> Scalar:
    compute = dtypes.compute_dtype(x.dtype) if x.dtype.is_floating_point else dtypes.float64
    x, low, high = x.to(compute), low.to(compute), high.to(compute)
    is_inside = (x >= low) & (x <= high)
    factor = 1 / unit_for(scalar.at_least(abs(low), abs(high)))  # or the width of the range may overflow
    x, low, high = x * factor, low * factor, high * factor
    place = (x - low) * bins.to(compute) / (high - low)
    place = scalar.where(place > 0, scalar.at_most(place, bins.to(compute)), 0).to(dtypes.int64)
    return scalar.where(is_inside, scalar.at_most(place, bins - 1), bins)


@primitive(out=Out.EXACT, overloads="default(self, bins, min: Number = 0, max: Number = 0)")
def histc(input: Tensor, bins: int = 100, min: float = 0.0, max: float = 0.0) -> Tensor:
    """Counts in equal bins over [min, max]; or if those are equal, over the range of the values."""
    if not input.is_floating_point() and (input.is_cpu or input.dtype._category is not Category.INTEGER):
        raise NotImplementedError(f"histc() is not implemented for {input.dtype}")
    low, high = _limits("histc", input, None if min == max else (min, max), 1)
    places = mapped("histc", _even_bin, input.reshape(-1), low, high, _check_bins("histc", bins))
    return _tally(places, None, bins + 1, input.dtype)[:bins]


def _edges(op: str, values: Tensor, bins: Tensor | int, limits: Sequence[float] | None) -> Tensor:
    if not isinstance(bins, Tensor):
        steps = _check_bins(op, operator.index(bins)) + 1
        return linspace(*_limits(op, values, limits, 0.5), steps, dtype=values.dtype, device=values.device)
    if limits is not None:
        raise TypeError(f"{op}(): 'range' cannot be given with a tensor of edges")
    if bins.ndim != 1 or bins.dtype is not values.dtype:
        raise RuntimeError(f"{op}(): expected a vector of edges of {values.dtype}, got {bins._spec}")
    _check_bins(op, len(bins) - 1)
    return bins.clone()


def _refuse_gradients(grads: Any) -> Any:
    return no_derivative("histogram")(grads)


@primitive({("points", "weight"): _refuse_gradients}, node="NotImplemented")
def _histogram(
    points: Tensor, bins: Any, limits: Any, weight: Tensor | None, density: bool, op_name: str
) -> tuple[Tensor, ...]:
    """The counts of a matrix's rows, then the edges along each of its columns."""
    if points.dtype not in (dtypes.float32, dtypes.float64):
        raise NotImplementedError(f"{op_name}() is not implemented for {points.dtype}")
    if weight is not None and weight.dtype is not points.dtype:
        raise RuntimeError(f"{op_name}(): expected weights of {points.dtype}, got {weight.dtype}")
    if limits is not None and len(limits) != 2 * len(bins):
        raise RuntimeError(f"{op_name}(): expected a range of {2 * len(bins)} numbers, got {len(limits)}")
    places, all_edges = points.new_zeros(len(points), dtype=dtypes.int64), []
    is_inside, volumes = places == 0, points.new_ones(())
    for axis, values in enumerate(points.unbind(1)):
        edges = _edges(op_name, values, bins[axis], limits and limits[2 * axis : 2 * axis + 2])
        places = searchsorted(edges[1:-1], values, right=True).add_(places, alpha=len(edges) - 1)
        is_inside &= (values >= edges[0]) & (values <= edges[-1])
        volumes = volumes.unsqueeze(-1) * edges.diff()
        all_edges.append(edges)
    size = volumes.numel()
    counts = _tally(where(is_inside, places, size), weight, size + 1, points.dtype)[:size].reshape(volumes.shape)
    return counts / counts.sum() / volumes if density else counts.clone(), *all_edges


def _flat_weights(op: str, weight: Tensor | None, shape: Sequence[int]) -> Tensor | None:
    if weight is not None and (weight.shape or (1,)) != (shape or (1,)):
        raise RuntimeError(f"{op}(): expected weights of shape {list(shape)}, got {list(weight.shape)}")
    return None if weight is None else weight.reshape(-1)


@composite(out=Out.EXACT, fields="hist bin_edges", overloads="bin_ct; bins_tensor")
def histogram(
    input: Tensor, bins: Any = 100, *, range: Any = None, weight: Tensor | None = None, density: bool = False
) -> tuple[Tensor, Tensor]:
    """The counts, or sums of weights, in bins, and the edges. `bins` is a number of equal bins, or a tensor of edges.

    A bin includes its left edge, and the last one its right edge too.
    """
    weight = _flat_weights("histogram", weight, input.shape)
    return _histogram(input.reshape(-1, 1), [bins], range, weight, density, "histogram")


@composite(method=False, fields="hist bin_edges", overloads="default; int_bins; TensorList_bins")
def histogramdd(
    input: Tensor, bins: Any, range: Any = None, weight: Tensor | None = None, density: bool = False
) -> Any:
    """`histogram` of points whose coordinates lie along the last dimension. `bins` may differ for each coordinate."""
    if input.ndim < 2:
        raise RuntimeError(f"histogramdd(): expected at least 2 dimensions, got shape {list(input.shape)}")
    bins = bins if isinstance(bins, list | tuple) else [bins] * input.shape[-1]
    if len(bins) != input.shape[-1]:
        raise RuntimeError(f"histogramdd(): got bins for {len(bins)} coordinates, but points have {input.shape[-1]}")
    weight = _flat_weights("histogramdd", weight, input.shape[:-1])
    counts, *edges = _histogram(input.flatten(0, -2), bins, range, weight, density, "histogramdd")
    return counts, tuple(edges)
