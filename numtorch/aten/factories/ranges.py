"""Factories of tensors whose elements follow from their positions."""

from __future__ import annotations

import math
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import check_fits
from numtorch.aten.define.factory import TENSOR_OPTIONS, factory, fresh_spec
from numtorch.aten.pointwise.arithmetic import result_type, spec_or_type
from numtorch.core import META, Device, Out, Spec, Tensor, allocate, planned
from numtorch.core.iterator import Positions, TensorIterator, common_dtype
from numtorch.core.shapes import Symbolic
from numtorch.core.warning import warn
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


def _from_zero(start: Number | None, end: Number | None, step: Number, *options: Any) -> Any:
    """ATen has no overload for an `end` that is given by keyword, without a start."""
    named = dict(zip(("dtype", "layout", "device", "pin_memory"), options, strict=True))
    return arange(0, end, step, **named) if start is None and end is not None else NotImplemented


_FILLS = Out.CASTS | Out.ANY_SHAPE
_ARANGE = (
    f"default(start as end: Number, {TENSOR_OPTIONS}); start(start: Number, end: Number, {TENSOR_OPTIONS}); "
    "start_step(start: Number, end: Number, ...)"
)


@factory(out=_FILLS, overloads=_ARANGE, decomposition=_from_zero)
def arange(
    start: Number | None = None,
    end: Number | None = None,
    step: Number = 1,
    *,
    dtype: DType | None,
    device: Device | None,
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
    result = allocate(fresh_spec("arange", (length,), dtype, device))
    if not result._spec.dtype.is_floating_point:
        if dtype is dtypes.int64 and abs(step) < 1:
            raise ValueError(f"arange(): a step of {step} is zero in {dtype}")
        start, step = int(start.real), int(step.real)
    _plan_arange(result._spec)(result._ptr, start, step)
    return result


def counting(start: int, end: int, step: int = 1, *, device: Device) -> Tensor:
    """`arange` for ops whose bounds are sizes. On meta those may be symbols, which `arange` cannot take as numbers."""
    if device is not META or not any(isinstance(each, Symbolic) for each in (start, end, step)):
        return arange(start, end, step, device=device)
    length = (end - start + step - 1) // step if step > 0 else (start - end - step - 1) // -step
    return allocate(fresh_spec("arange", (length,), dtypes.int64, device))


@factory(
    name="range",
    out=_FILLS,
    overloads=f"default(start: Number, end: Number, {TENSOR_OPTIONS}); "
    "step(start: Number, end: Number, step: Number = 1, ...)",
)
def closed_range(start: float, end: float, step: float = 1, *, dtype: DType | None, device: Device | None) -> Tensor:
    """`arange` with the end included, and in the default floating-point dtype."""
    warn("range() is deprecated, because unlike Python's it includes its end. Use arange().", stacklevel=4)
    _range_length(start, end, step)
    result = allocate(fresh_spec("range", (int((end - start) / step) + 1,), dtype, device))
    kind = float if result.dtype.is_floating_point else int
    _plan_arange(result._spec)(result._ptr, kind(start), kind(step))
    return result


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
    device: Device | None,
) -> Tensor:
    dtype = dtype or dtypes.default_for(Category.COMPLEX if result_type(*ends).is_complex else Category.FLOATING)
    for end in ends:
        check_fits(op, end, dtype)
    result = allocate(fresh_spec(op, (steps,), dtype, device))
    given = [end.to(result.device) if isinstance(end, Tensor) else end * 1.0 for end in ends]
    launch = _plan_spaced(op, result._spec, *map(spec_or_type, given))
    launch(result._ptr, *[end._ptr if isinstance(end, Tensor) else end for end in given], steps - 1, base)
    return result


_ENDS = (
    "default(start: Number, end: Number, ...); Tensor_Scalar(start, end: Number, ...); "
    "Scalar_Tensor(start: Number, end, ...); Tensor_Tensor"
)


@factory(out=_FILLS, overloads=_ENDS, is_flat=False)
def linspace(
    start: Tensor | Number, end: Tensor | Number, steps: int, *, dtype: DType | None, device: Device | None
) -> Tensor:
    """`steps` evenly spaced values from `start` to `end`, both included. A tensor for either is 0-dim."""
    return _spaced("linspace", (start, end), steps, 1.0, dtype, device)


@factory(out=_FILLS, overloads=_ENDS, is_flat=False)
def logspace(
    start: Tensor | Number,
    end: Tensor | Number,
    steps: int,
    base: float = 10.0,
    *,
    dtype: DType | None,
    device: Device | None,
) -> Tensor:
    """`base` to the powers that `linspace` gives."""
    return _spaced("logspace", (start, end), steps, base, dtype, device)


def diagonal_numbers(matrices: Spec) -> Positions:
    """Each element's column less its row."""
    return Positions(matrices.shape[-2:], (-1, 1))


@planned
def _plan_eye(result: Spec) -> Launch:
    iterator = TensorIterator("eye", diagonal_numbers(result))
    return iterator.plan_map(lambda diagonal: (diagonal == 0).to(result.dtype), result)


@factory(out=True, overloads=f"default(n, {TENSOR_OPTIONS}); m(n, m: int, ...)")
def eye(n: int, m: int | None = None, *, dtype: DType | None, device: Device | None) -> Tensor:
    """`n` rows and `m` columns, by default as many, with ones on the diagonal and zeros elsewhere."""
    result = allocate(fresh_spec("eye", (n, n if m is None else m), dtype, device))
    _plan_eye(result._spec)(result._ptr)
    return result
