"""Binary search in sorted rows, and membership."""

from __future__ import annotations

import math
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import composite, primitive
from numtorch.aten.define.batching import batching_rule
from numtorch.aten.factories.ranges import arange
from numtorch.aten.pointwise.arithmetic import result_type
from numtorch.core import Out, Tensor, allocate
from numtorch.core.batching import Call
from numtorch.core.spec import Spec, check_same_device, planned
from numtorch.dtypes import Category, DType, Number
from numtorch.kernels.space import Launch, do_nothing


def _as_tensor(value: Tensor | Number, beside: Tensor, dtype: DType) -> Tensor:
    return value.to(dtype) if isinstance(value, Tensor) else beside.new_full((), value, dtype=dtype)


@planned
def _plan_search(bounds: Spec, values: Spec, right: bool) -> tuple[Spec, Launch]:
    check_same_device("searchsorted", bounds, values)
    if not bounds.ndim or (bounds.ndim > 1 and (bounds.ndim, bounds.shape[:-1]) != (values.ndim, values.shape[:-1])):
        raise RuntimeError(
            "searchsorted(): the sequence must be a vector, or match the values in all dimensions but the last, "
            f"got shapes {list(bounds.shape)} and {list(values.shape)}"
        )
    result, rows, length = values.like(dtypes.int64), math.prod(bounds.shape[:-1]), bounds.shape[-1]
    if not result.numel:
        return result, do_nothing
    return result, result.templates.plan_search(bounds.dtype, rows, length, length, result.numel // rows, right)


@primitive(method=False, out=Out.EXACT, overloads="Scalar(sorted_sequence, self: Number, ...); Tensor")
def searchsorted(
    sorted_sequence: Tensor,
    input: Tensor | Number,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each value would go in its ascending row: before equal ones, or with `right` after them. NaN goes last."""
    if side not in (None, "left", "right") or (side == "left" and right):
        raise RuntimeError(f"searchsorted(): side must be 'left' or 'right' and agree with right={right}, got {side!r}")
    dtype = result_type(sorted_sequence, input)
    if dtype._category not in (Category.INTEGER, Category.FLOATING):
        raise NotImplementedError(f"searchsorted() is not implemented for {dtype}")
    if sorter is not None:
        if (sorter.shape, sorter.dtype) != (sorted_sequence.shape, dtypes.int64):
            raise RuntimeError(
                f"searchsorted(): expected an int64 sorter of shape {list(sorted_sequence.shape)}, got {sorter._spec}"
            )
        sorted_sequence = sorted_sequence.gather(-1, sorter)
    compute = dtypes.compute_dtype(dtype) if dtype.is_floating_point or dtype.itemsize >= 4 else dtypes.int32
    bounds, values = (_as_tensor(x, sorted_sequence, dtype).to(compute).contiguous() for x in (sorted_sequence, input))
    spec, launch = _plan_search(bounds._spec, values._spec, right or side == "right")
    result = allocate(spec)
    launch(result._ptr, bounds._ptr, values._ptr)
    return result.int() if out_int32 else result


@composite(method=False, out=Out.EXACT, overloads="Tensor; Scalar")
def bucketize(input: Tensor | Number, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    """How many of the ascending boundaries lie below each value; with `right`, at or below it."""
    if boundaries.ndim != 1:
        raise RuntimeError(f"bucketize(): the boundaries must be a vector, got shape {list(boundaries.shape)}")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


@primitive(
    method=False,
    out=Out.EXACT,
    overloads="Tensor_Scalar(elements, test_elements as test_element: Number, ...); "
    "Scalar_Tensor(elements as element: Number, ...); Tensor_Tensor",
)
def isin(
    elements: Tensor | Number, test_elements: Tensor | Number, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    """Whether each element is among the test elements. `assume_unique` is a promise that this method has no use for."""
    for each in (elements, test_elements):
        if (dtype := result_type(each, each))._category not in (Category.INTEGER, Category.FLOATING):
            raise RuntimeError(f"isin() is not implemented for {dtype}")
    if not isinstance(test_elements, Tensor):
        if not isinstance(elements, Tensor):
            raise TypeError("isin(): expected at least one Tensor, got two numbers")
        return (elements != test_elements if invert else elements == test_elements).contiguous()
    dtype = result_type(elements, test_elements)
    values, known = _as_tensor(elements, test_elements, dtype), test_elements.to(dtype).reshape(-1).sort()[0]
    if not known.numel():
        return values.new_full(values.shape, invert, dtype=dtypes.bool)
    nearest = known.index_select(0, searchsorted(known[:-1], values).reshape(-1)).reshape(values.shape)
    return nearest != values if invert else nearest == values


@composite(function=True)
def _convert_indices_from_coo_to_csr(input: Tensor, size: int, *, out_int32: bool = False) -> Tensor:
    """From the sorted row of each entry to where each of `size` rows starts, and where the last one ends."""
    if input.ndim > 1:
        raise RuntimeError(f"_convert_indices_from_coo_to_csr(): expected a vector, got shape {list(input.shape)}")
    return searchsorted(input.reshape(-1).long(), arange(size + 1, device=input.device), out_int32=out_int32)


@batching_rule(searchsorted)
def _batched_searchsorted(call: Call, sorted_sequence: Tensor, input: Any, sorter: Any, **_: Any) -> Any:
    if sorted_sequence.ndim == 1 and not call.has(sorted_sequence, sorter):
        return call.run()
    if not isinstance(input, Tensor) or not sorted_sequence.ndim:
        return NotImplemented
    values = call.all(input).reshape(call.size, input.numel()) if sorted_sequence.ndim == 1 else call.all(input)
    found = call.run(sorted_sequence=call.all(sorted_sequence), input=values, sorter=call.all(sorter))
    return found.view(call.size, *input.shape)


@batching_rule(isin)
def _batched_isin(call: Call, test_elements: Any, **_: Any) -> Any:
    return NotImplemented if call.has(test_elements) else call.run(assume_unique=False)
