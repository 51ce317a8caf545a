"""Factories of tensors whose elements follow from their positions."""

from __future__ import annotations

import math
import warnings

from numtorch import dtypes
from numtorch.aten.define.decorators import composite, primitive
from numtorch.aten.define.overflow import check_fits
from numtorch.aten.factories.options import as_leaf, fresh_spec
from numtorch.aten.pointwise.arithmetic import result_type, spec_or_type
from numtorch.core.device import Device
from numtorch.core.formats import Layout
from numtorch.core.iterator import Positions, TensorIterator, common_dtype
from numtorch.core.shapes import Symbolic
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.dtypes import Category, DType, Number
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Launch


@planned
def _plan_arange(result: Spec) -> Launch:
    if result.dtype._category not in (Category.INTEGER, Category.FLOATING):
        raise NotImplementedError(f"arange() is not implemented for {result.dtype}")
    kind = float if result.dtype.is_floating_point else int
    wide = result.accumulator(result.dtype)
    return TensorIterator("arange", Positions(result.shape, (1,)), kind, kind).plan_map(
        lambda place, start, step: (start.to(wide) + step.to(wide) * place.to(wide)).to(result.dtype), result
    )


def _range_length(start: float, end: float, step: float) -> int:
    if isinstance(start + end + step, complex) or not (math.isfinite(start) and math.isfinite(end) and abs(step) > 0):
        raise RuntimeError(f"arange(): expected finite real bounds and a non-zero step, got {start}, {end} and {step}")
    if (end < start) if step > 0 else (end > start):
        raise RuntimeError(f"arange(): steps of {step} do not lead from {start} to {end}")
    if isinstance(start + end + step, int):
        return int(-((start - end) // step))
    return math.ceil(min((end - start) / step, 2.0**63))


@primitive(is_flat=True, out=True)
def arange(
    start: Number | None = None,
    end: Number | None = None,
    step: Number = 1,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """start, start + step, ..., up to but not including `end`. A lone argument is the end, and the start is 0."""
    if end is None:
        start, end = None, start
    if end is None:
        raise TypeError("arange(): the argument 'end' is missing")
    start = 0 if start is None else start
    length = _range_length(start, end, step)  # type: ignore[arg-type]
    if dtype is dtypes.int64 and abs(step) >= 1:  # for this dtype alone, PyTorch drops the fractions before it counts
        length = _range_length(int(start.real), int(end.real), int(step.real))
    dtype = dtype or (dtypes.int64 if isinstance(start + end + step, int) else None)
    result = allocate(fresh_spec("arange", (length,), dtype, layout, device))
    if not result._spec.dtype.is_floating_point:
        if dtype is dtypes.int64 and abs(step) < 1:
            raise ValueError(f"arange(): a step of {step} is zero in {dtype}")
        start, step = int(start.real), int(step.real)
    _plan_arange(result._spec)(result._ptr, start, step)
    return as_leaf(result, requires_grad, pin_memory)


def counting(start: int, end: int, step: int = 1, *, device: Device) -> Tensor:
    """`arange` for ops whose bounds are sizes. On meta those may be symbols, which `arange` cannot take as numbers."""
    if not any(isinstance(each, Symbolic) for each in (start, end, step)):
        return arange(start, end, step, device=device)
    length = (end - start + step - 1) // step if step > 0 else (start - end - step - 1) // -step
    return allocate(fresh_spec("arange", (length,), dtypes.int64, None, device))


@composite(name="range", out=True)
def closed_range(
    start: float,
    end: float,
    step: float = 1.0,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """`arange` with the end included, and in the default floating-point dtype."""
    warnings.warn("range() is deprecated, because unlike Python's it includes its end. Use arange().", stacklevel=3)
    _range_length(start, end, step)
    result = allocate(fresh_spec("range", (int((end - start) / step) + 1,), dtype, layout, device))
    kind = float if result.dtype.is_floating_point else int
    _plan_arange(result._spec)(result._ptr, kind(start), kind(step))
    return as_leaf(result, requires_grad, pin_memory)


@planned
def _plan_spaced(op: str, result: Spec, start: Spec | type, end: Spec | type) -> Launch:
    dtype = result.dtype
    if dtype is dtypes.bool:
        raise NotImplementedError(f"{op}() is not implemented for {dtype}")
    if common_dtype([start, end]).is_complex and not dtype.is_complex:
        raise RuntimeError(f"{op}(): complex ends do not fit {dtype}")
    compute = dtypes.float64 if dtype._category is Category.INTEGER else dtypes.compute_dtype(dtype)
    if op == "logspace":  # a power magnifies the error of its exponent
        compute = result.accumulator(compute)

    def point(place: Scalar, start: Scalar, end: Scalar, last: Scalar, base: Scalar) -> Scalar:
        """Measured from the nearer end, so that both ends are exact."""
        alone, start, end = start.to(compute), start.to(dtype).to(compute), end.to(dtype).to(compute)
        if op == "logspace":
            start = scalar.where(last == 0, alone, start)
        step, near_start = (end - start) / scalar.at_least(last, 1).to(compute), (2 * place < last) | (last == 0)
        steps_away = scalar.where(near_start, place, place - last).to(compute)
        value = scalar.fma(step, steps_away, scalar.where(near_start, start, end))
        return (scalar.power(base.to(compute), value) if op == "logspace" else value).to(dtype)

    return TensorIterator(op, Positions(result.shape, (1,)), start, end, int, float).plan_map(point, result)


def _spaced(
    op: str,
    ends: tuple[Tensor | Number, Tensor | Number],
    steps: int,
    base: float,
    dtype: DType | None,
    layout: Layout | None,
    device: Device | None,
) -> Tensor:
    dtype = dtype or dtypes.default_for(Category.COMPLEX if result_type(*ends).is_complex else Category.FLOATING)
    for end in ends:
        check_fits(op, end, dtype)
    result = allocate(fresh_spec(op, (steps,), dtype, layout, device))
    given = [end.to(result.device) if isinstance(end, Tensor) else end * 1.0 for end in ends]
    launch = _plan_spaced(op, result._spec, *map(spec_or_type, given))
    launch(result._ptr, *[end._ptr if isinstance(end, Tensor) else end for end in given], steps - 1, base)
    return result


@primitive(method=False, out=True)
def linspace(
    start: Tensor | Number,
    end: Tensor | Number,
    steps: int,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """`steps` evenly spaced values from `start` to `end`, both included. A tensor for either is 0-dim."""
    return as_leaf(_spaced("linspace", (start, end), steps, 1.0, dtype, layout, device), requires_grad, pin_memory)


@primitive(method=False, out=True)
def logspace(
    start: Tensor | Number,
    end: Tensor | Number,
    steps: int,
    base: float = 10.0,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """`base` to the powers that `linspace` gives."""
    return as_leaf(_spaced("logspace", (start, end), steps, base, dtype, layout, device), requires_grad, pin_memory)


def diagonal_numbers(matrices: Spec) -> Positions:
    """For each element, its column less its row."""
    return Positions(matrices.shape[-2:], (-1, 1))


@planned
def _plan_eye(result: Spec) -> Launch:
    iterator = TensorIterator("eye", diagonal_numbers(result))
    return iterator.plan_map(lambda diagonal: (diagonal == 0).to(result.dtype), result)


@primitive(is_flat=True, out=True)
def eye(
    n: int,
    m: int | None = None,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """`n` rows and `m` columns, by default as many, with ones on the diagonal and zeros elsewhere."""
    result = allocate(fresh_spec("eye", (n, n if m is None else m), dtype, layout, device))
    _plan_eye(result._spec)(result._ptr)
    return as_leaf(result, requires_grad, pin_memory)
