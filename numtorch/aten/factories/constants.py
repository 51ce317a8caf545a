"""Factories of tensors whose elements are all the same, or uninitialised."""

from __future__ import annotations

from numtorch import dtypes
from numtorch.aten.define import check_fits
from numtorch.aten.define.decorators import FUNCTIONS
from numtorch.aten.define.factory import factory, fresh_spec
from numtorch.aten.memory.copying import fill_uninitialised, filled
from numtorch.core import Device, Dims, DType, Number, Spec, Tensor, allocate
from numtorch.core.shapes import dense_strides
from numtorch.kernels import switches

_ALL_FORMS = "{} {}_like new_{}"


def _uninitialised(spec: Spec) -> Tensor:
    return fill_uninitialised(allocate(spec)) if switches.deterministic else allocate(spec)


@factory(forms=_ALL_FORMS, takes_format=True, overloads="memory_format", out=True)
def empty(spec: Spec) -> Tensor:
    """An uninitialised tensor."""
    return _uninitialised(spec)


@factory(forms=_ALL_FORMS, out=True)
def zeros(spec: Spec) -> Tensor:
    """A tensor of zeros."""
    return filled(spec, 0)


@factory(forms=_ALL_FORMS, out=True)
def ones(spec: Spec) -> Tensor:
    """A tensor of ones."""
    return filled(spec, 1)


@factory(forms=_ALL_FORMS, default_dtype=lambda x: dtypes.default_for(dtypes.OF_NUMBER[type(x)]._category), out=True)
def full(spec: Spec, fill_value: Number) -> Tensor:
    """A tensor with `fill_value` everywhere. Where nothing else does, the kind of that number decides the dtype."""
    check_fits("full", fill_value, spec.dtype)
    return filled(spec, fill_value)


empty_like, zeros_like, ones_like, full_like = (FUNCTIONS[f"{x}_like"] for x in ("empty", "zeros", "ones", "full"))


@factory(forms="{} new_{}")
def empty_strided(spec: Spec, stride: Dims) -> Tensor:
    """An uninitialised tensor with these strides."""
    if len(stride) != spec.ndim:
        raise RuntimeError(f"empty_strided(): size {list(spec.shape)} and stride {list(stride)} differ in length")
    return _uninitialised(spec.restrided(spec.shape, stride))


@factory()
def empty_permuted(spec: Spec, physical_layout: Dims) -> Tensor:
    """An uninitialised dense tensor whose dimensions lie in memory in this order, the slowest first."""
    if sorted(physical_layout) != list(range(spec.ndim)):
        raise RuntimeError(f"empty_permuted(): {list(physical_layout)} is not an order of {spec.ndim} dimensions")
    return _uninitialised(spec.restrided(spec.shape, dense_strides(spec.shape, physical_layout[::-1])))


@factory()
def scalar_tensor(s: Number, *, dtype: DType | None, device: Device | None) -> Tensor:
    """A 0-dim tensor, of the default dtype whatever the kind of number."""
    spec = fresh_spec("scalar_tensor", (), dtype, device)
    check_fits("scalar_tensor", s, spec.dtype)
    return filled(spec, s)
