"""Factories of tensors whose elements are all the same, or uninitialised."""

from __future__ import annotations

from numtorch import dtypes
from numtorch.aten.define.decorators import primitive
from numtorch.aten.define.overflow import check_fits
from numtorch.aten.factories.options import as_leaf, fresh_spec, like_spec, new_spec
from numtorch.aten.memory.copying import fill_uninitialised, filled
from numtorch.core.device import Device
from numtorch.core.formats import Layout, MemoryFormat
from numtorch.core.schema import Dims, Sizes
from numtorch.core.shapes import dense_strides
from numtorch.core.spec import Spec
from numtorch.core.tensor import Tensor, allocate
from numtorch.dtypes import DType, Number
from numtorch.kernels import switches


def _full(op: str, spec: Spec, value: Number) -> Tensor:
    check_fits(op, value, spec.dtype)
    return filled(spec, value)


def _empty(spec: Spec) -> Tensor:
    return fill_uninitialised(allocate(spec)) if switches.deterministic else allocate(spec)


def _restrided(op: str, spec: Spec, stride: Dims) -> Spec:
    if len(stride) != spec.ndim:
        raise RuntimeError(f"{op}(): size {list(spec.shape)} and stride {list(stride)} differ in length")
    return spec.restrided(spec.shape, stride)


@primitive(is_flat=True, out=True)
def empty(
    size: Sizes,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    """An uninitialised tensor."""
    spec = fresh_spec("empty", size, dtype, layout, device, memory_format)
    return as_leaf(_empty(spec), requires_grad, pin_memory)


@primitive(method=False, is_flat=True)
def empty_like(
    input: Tensor,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    """`empty`, by default with all the properties of `input`."""
    spec = like_spec("empty_like", input._spec, dtype, layout, device, memory_format)
    return as_leaf(_empty(spec), requires_grad, pin_memory)


@primitive(function=False, is_flat=True)
def new_empty(
    input: Tensor,
    size: Sizes,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """`empty`, by default with this tensor's dtype and device."""
    spec = new_spec("new_empty", input._spec, size, dtype, layout, device)
    return as_leaf(_empty(spec), requires_grad, pin_memory)


@primitive(is_flat=True, out=True)
def zeros(
    size: Sizes,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A tensor of zeros."""
    spec = fresh_spec("zeros", size, dtype, layout, device)
    return as_leaf(filled(spec, 0), requires_grad, pin_memory)


@primitive(method=False, is_flat=True)
def zeros_like(
    input: Tensor,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    """`zeros`, by default with all the properties of `input`."""
    spec = like_spec("zeros_like", input._spec, dtype, layout, device, memory_format)
    return as_leaf(filled(spec, 0), requires_grad, pin_memory)


@primitive(function=False, is_flat=True)
def new_zeros(
    input: Tensor,
    size: Sizes,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """`zeros`, by default with this tensor's dtype and device."""
    spec = new_spec("new_zeros", input._spec, size, dtype, layout, device)
    return as_leaf(filled(spec, 0), requires_grad, pin_memory)


@primitive(is_flat=True, out=True)
def ones(
    size: Sizes,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A tensor of ones."""
    spec = fresh_spec("ones", size, dtype, layout, device)
    return as_leaf(filled(spec, 1), requires_grad, pin_memory)


@primitive(method=False, is_flat=True)
def ones_like(
    input: Tensor,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    """`ones`, by default with all the properties of `input`."""
    spec = like_spec("ones_like", input._spec, dtype, layout, device, memory_format)
    return as_leaf(filled(spec, 1), requires_grad, pin_memory)


@primitive(function=False, is_flat=True)
def new_ones(
    input: Tensor,
    size: Sizes,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """`ones`, by default with this tensor's dtype and device."""
    spec = new_spec("new_ones", input._spec, size, dtype, layout, device)
    return as_leaf(filled(spec, 1), requires_grad, pin_memory)


@primitive(is_flat=True, out=True)
def full(
    size: Dims,
    fill_value: Number,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A tensor with `fill_value` everywhere. By default, the kind of that number decides the dtype."""
    dtype = dtype or dtypes.default_for(dtypes.OF_NUMBER[type(fill_value)]._category)
    spec = fresh_spec("full", size, dtype, layout, device)
    return as_leaf(_full("full", spec, fill_value), requires_grad, pin_memory)


@primitive(method=False, is_flat=True)
def full_like(
    input: Tensor,
    fill_value: Number,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    """`full`, by default with all the properties of `input`."""
    spec = like_spec("full_like", input._spec, dtype, layout, device, memory_format)
    return as_leaf(_full("full_like", spec, fill_value), requires_grad, pin_memory)


@primitive(function=False, is_flat=True)
def new_full(
    input: Tensor,
    size: Dims,
    fill_value: Number,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """`full`, by default with this tensor's dtype and device."""
    spec = new_spec("new_full", input._spec, size, dtype, layout, device)
    return as_leaf(_full("new_full", spec, fill_value), requires_grad, pin_memory)


@primitive(method=False, is_flat=True)
def empty_strided(
    size: Dims,
    stride: Dims,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """An uninitialised tensor with these strides."""
    spec = fresh_spec("empty_strided", size, dtype, layout, device)
    return as_leaf(_empty(_restrided("empty_strided", spec, stride)), requires_grad, pin_memory)


@primitive(function=False, is_flat=True)
def new_empty_strided(
    input: Tensor,
    size: Dims,
    stride: Dims,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """`empty_strided`, by default with this tensor's dtype and device."""
    spec = new_spec("new_empty_strided", input._spec, size, dtype, layout, device)
    return as_leaf(_empty(_restrided("new_empty_strided", spec, stride)), requires_grad, pin_memory)


@primitive(is_flat=True)
def empty_permuted(
    size: Dims,
    physical_layout: Dims,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """An uninitialised dense tensor whose dimensions lie in memory in this order, the slowest first."""
    if sorted(physical_layout) != list(range(len(size))):
        raise RuntimeError(f"empty_permuted(): {list(physical_layout)} is not an order of {len(size)} dimensions")
    spec = fresh_spec("empty_permuted", size, dtype, layout, device)
    return as_leaf(_empty(spec.restrided(size, dense_strides(size, physical_layout[::-1]))), requires_grad, pin_memory)


@primitive(is_flat=True)
def scalar_tensor(
    s: Number,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A 0-dim tensor, of the default dtype whatever the kind of number."""
    spec = fresh_spec("scalar_tensor", (), dtype, layout, device)
    return as_leaf(_full("scalar_tensor", spec, s), requires_grad, pin_memory)
