"""Copying, filling and converting."""

from __future__ import annotations

import math
import types
from typing import Any

from numtorch import dtypes
from numtorch.aten.define.batching import batching_rule
from numtorch.aten.define.decorators import FUNCTIONAL, composite, out_of_place, primitive
from numtorch.aten.define.overflow import as_launch_argument, check_fits
from numtorch.aten.define.tuned import lie_alike
from numtorch.aten.memory.buffers import memory_of
from numtorch.aten.pointwise.arithmetic import zero_gradient
from numtorch.autograd import tangents
from numtorch.core import DType, Number, Tag, TensorIterator, formats, overlap
from numtorch.core.batching import Call
from numtorch.core.device import CPU, META, Device, DeviceLike, as_device, cuda_backend
from numtorch.core.formats import Layout, MemoryFormat, contiguous_format, has_format, in_format
from numtorch.core.spec import CONJ, NEG, Spec, make_spec, planned
from numtorch.core.tensor import Tensor, allocate, tensor_method, tensor_method_named, wrap, wrap_at
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Launch

_SAME_SIZE = {1: dtypes.uint8, 2: dtypes.int16, 4: dtypes.int32, 8: dtypes.int64, 16: dtypes.complex128}


_COPY: Any = {"tags": {Tag.elementwise, Tag.reads_math_bits}}


def as_bits(spec: Spec) -> Spec:
    """Moving elements does not depend on what they mean, so dtypes of one size share their kernels."""
    return make_spec(spec.shape, spec.strides, _SAME_SIZE[spec.dtype.itemsize], spec.device)


def _moved(spec: Spec, device: Device) -> Spec:
    return make_spec(spec.shape, spec.strides, spec.dtype, device)


def _plan_transfer(target: Spec, source: Spec) -> Launch:
    """Elements travel as one run of bytes. Where they must be rearranged or converted, a GPU does it if it can."""
    plan_copy(_moved(target, META), source)  # for its checks
    travelling = target if target.device is CPU and target.is_dense else source.like()
    sent, received = _moved(travelling, source.device), _moved(travelling, target.device)
    pack = None if lie_alike(source, sent) else plan_copy(sent, source)
    unpack = None if lie_alike(received, target) else plan_copy(target, received)
    send = cuda_backend().plan_transfer(received, sent)
    is_host_direct = (pack if source.device is CPU else unpack) is None

    def launch(to: int, origin: int, host_owner: object = None) -> int:
        packed, arrived = pack and allocate(sent), unpack and allocate(received)
        if pack and packed is not None:
            pack(packed._ptr, origin)
        ends = to if arrived is None else arrived._ptr, origin if packed is None else packed._ptr
        send(*ends, host_owner if is_host_direct else None)
        return unpack(to, arrived._ptr) if unpack and arrived is not None else 0

    return launch


def _resolved(value: Scalar, math_bits: int) -> Scalar:
    value = value.conj() if math_bits & CONJ else value
    return (-value.to(dtypes.compute_dtype(value.dtype))).to(value.dtype) if math_bits & NEG else value


@planned
def plan_copy(target: Spec, source: Spec | type) -> Launch:
    """A copy's launch takes the target's address, and the source's address or the number itself."""
    read, written = 0, target.math_bits
    if isinstance(source, Spec):
        if source.device is META and target.device is not META:
            raise NotImplementedError("cannot copy out of a meta tensor: it has no data")
        if source.device is not target.device and target.device is not META:
            return _plan_transfer(target, source)
        read, source = source.math_bits, _moved(source, target.device)
        if source.dtype is target.dtype and read == written:
            source, target, read, written = as_bits(source), as_bits(target), 0, 0
    return TensorIterator("copy_", source).plan_map(
        lambda value: _resolved(_resolved(value, read).to(target.dtype), written), target.with_math_bits(0)
    )


def copied(source: Tensor, spec: Spec) -> Tensor:
    """A new tensor of `spec` with the source's values, unseen by autograd."""
    result = allocate(spec)
    plan_copy(spec, source._spec)(result._ptr, source._ptr)
    return result


def _copy_without_waiting(target: Tensor, source: Tensor) -> Tensor:
    launch = plan_copy(target._spec, source._spec)
    if {target.device.type, source.device.type} == {"cpu", "cuda"}:
        launch(target._ptr, source._ptr, (target if target.is_cpu else source)._storage._root()._owner)
    else:
        launch(target._ptr, source._ptr)
    return target


deterministic_settings = types.SimpleNamespace(fill_uninitialized_memory=True)  # see `utils.deterministic`


def fill_uninitialised(tensor: Tensor) -> Tensor:
    """Under `use_deterministic_algorithms`, memory starts out as NaN, or as the largest integer."""
    if deterministic_settings.fill_uninitialized_memory:
        dtype = tensor._spec.dtype
        value: Any = (
            math.nan if tensor._spec.is_differentiable else dtype is dtypes.bool or dtypes.integer_range(dtype)[1]
        )
        _fill_with_large_int(tensor, value)
    return tensor


def allocate_pinned(spec: Spec) -> Tensor:
    if spec.device is not CPU:
        raise RuntimeError(f"only the CPU's memory can be pinned, got a tensor on {spec.device}")
    storage = cuda_backend().PINNED.allocate(spec.nbytes)
    return wrap(spec, storage, storage._address)


@primitive(lambda grad: grad, is_flat=True, tags={Tag.elementwise}, jvp=tangents.linear)
def _pin_memory(input: Tensor, device: Device | None = None) -> Tensor:
    """A copy in page-locked memory, with the same strides. All GPUs can reach it, so `device` has no effect."""
    result = allocate_pinned(input._spec)
    memory_of(result)[:] = memory_of(input)
    return result


def as_leaf(result: Tensor, requires_grad: bool, pin_memory: bool = False) -> Tensor:
    result = _pin_memory(result) if pin_memory else result
    return result.requires_grad_() if requires_grad else result


@planned
def _plan_fill(target: Spec, number: type) -> Launch:
    """Filling may write one location twice, so it accepts an expanded tensor."""
    shape = [min(size, 1) if stride == 0 else size for size, stride in zip(target.shape, target.strides, strict=True)]
    return plan_copy(target.restrided(shape, target.strides), number)


def _fill_with_large_int(target: Tensor, value: Number) -> None:
    given = as_launch_argument(value, target._spec.dtype)
    _plan_fill(target._spec, type(given))(target._ptr, given)


def filled(spec: Spec, value: Number) -> Tensor:
    result = allocate(spec)
    try:
        _plan_fill(spec, type(value))(result._ptr, value)
    except OverflowError:
        _fill_with_large_int(result, value)
    return result


@primitive(
    {"input": zero_gradient, "src": lambda grad: grad}, node="CopyBackwards", is_flat=True, **_COPY, jvp=tangents.linear
)
def copy_(input: Tensor, src: Tensor | Number, non_blocking: bool = False) -> Tensor:
    """Overwrite with `src`, which is broadcast and converted. See `to` for `non_blocking`."""
    if isinstance(src, Tensor):
        src = overlap.readable_beside("copy_", input, src)
        launch, source = plan_copy(input._spec, src._spec), src._ptr
    else:
        launch, source = plan_copy(input._spec, type(src)), src  # type: ignore[assignment]
    overlap.begin_write("copy_", input)
    if non_blocking and isinstance(src, Tensor):
        return _copy_without_waiting(input, src)
    launch(input._ptr, source)
    return input


@primitive(
    {"input": zero_gradient, "value": lambda grad: grad},
    function=True,
    overloads="Scalar(self, value: Number); Tensor",
    **_COPY,
    jvp=tangents.linear,
)
def fill_(input: Tensor, value: Tensor | Number) -> Tensor:
    """Set every element to a number, or to the value of a 0-dim tensor."""
    check_fits("fill_", value, input._spec.dtype)
    if isinstance(value, Tensor):
        return (
            copy_(input, value.clone())
            if value.device is input.device or not value.is_cpu
            else fill_(input, value.item())
        )
    overlap.begin_write("fill_", input)
    try:
        _plan_fill(input._spec, type(value))(input._ptr, value)
    except OverflowError:
        _fill_with_large_int(input, value)
    return input


fill = out_of_place(fill_, method=False, tags={Tag.elementwise})
out_of_place(copy_, tags={Tag.elementwise}, **FUNCTIONAL)


@primitive(zero_gradient, is_flat=True, function=True, **_COPY, jvp=tangents.linear)
def zero_(input: Tensor) -> Tensor:
    """Set every element to zero."""
    overlap.begin_write("zero_", input)
    _plan_fill(input._spec, int)(input._ptr, 0)
    return input


@primitive(lambda grad: grad, is_flat=True, tags={Tag.pointwise, Tag.reads_math_bits}, jvp=tangents.linear)
def clone(input: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
    """A copy. It keeps the order of dimensions in memory, unless `memory_format` names another."""
    return copied(input, in_format(input._spec, memory_format))


@tensor_method
def is_contiguous(self: Tensor, memory_format: MemoryFormat = contiguous_format) -> bool:
    """Whether the elements lie side by side, in row-major order or in that of `memory_format`."""
    return self._spec.is_contiguous if memory_format is contiguous_format else has_format(self._spec, memory_format)


@tensor_method
def contiguous(self: Tensor, memory_format: MemoryFormat = contiguous_format) -> Tensor:
    """This tensor if it `is_contiguous`, else a copy that is."""
    if self._spec.is_contiguous if memory_format is contiguous_format else has_format(self._spec, memory_format):
        return self
    if memory_format is formats.preserve_format:
        raise RuntimeError("contiguous(): preserve_format names no order to bring the tensor into")
    return clone(self, memory_format=memory_format)


@primitive(lambda grad: grad, is_flat=True, **_COPY, jvp=tangents.linear)
def _to_copy(
    input: Tensor, *, dtype: DType | None = None, layout: Layout | None = None, device: Device | None = None,
    pin_memory: bool | None = None, non_blocking: bool = False, memory_format: MemoryFormat | None = None,
) -> Tensor:  # fmt: skip
    spec = in_format(input._spec, memory_format, dtype, device)
    if not (non_blocking or pin_memory):
        return copied(input, spec)
    result = (allocate_pinned if pin_memory or (input.is_cuda and device is CPU) else allocate)(spec)
    return _copy_without_waiting(result, input) if non_blocking else copy_(result, input)


def plain_copy(source: Tensor, **options: Any) -> Tensor:
    """A copy with no history, no subclass and no math bits. It takes the options of `_to_copy`."""
    return _to_copy(wrap_at(source._spec, source._storage, source._offset), **options)


def parse_to(
    arguments: tuple[Any, ...], device: Any = None, dtype: Any = None
) -> tuple[Device | None, DType | None, list[bool]]:
    """Sort the positional arguments of `to` into a device, a dtype and the flags that follow them."""
    flags = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            device, dtype = argument.device, argument.dtype
        elif isinstance(argument, DType | type | dtypes.LackingDType):
            dtype = argument
        elif isinstance(argument, bool):
            flags.append(argument)
        elif argument is not None:
            device = argument
    return None if device is None else as_device(device), None if dtype is None else dtypes.as_dtype(dtype), flags


@tensor_method
def to(
    self: Tensor,
    *arguments: DeviceLike | DType | Tensor | None,
    device: DeviceLike | None = None,
    dtype: DType | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    """`to(dtype)`, `to(device, dtype)` or `to(other)`: this tensor if it is like that already, else a copy that is.

    With `non_blocking`, a copy between pinned memory and a GPU is only queued. Synchronise before touching that memory.
    """
    spec = self._spec
    if (
        len(arguments) == 1
        and arguments[0] is spec.dtype
        and not (device is not None or dtype or copy or memory_format)
    ):
        return self
    device, dtype, flags = parse_to(arguments, device, dtype)
    device, dtype = device or spec.device, dtype or spec.dtype
    keeps_format = memory_format in (None, formats.preserve_format) or memory_format is formats.suggested_format(spec)
    if dtype is spec.dtype and device is spec.device and keeps_format and not (copy or any(flags[1:])):
        return self
    return _to_copy(
        self, dtype=dtype, device=device, non_blocking=non_blocking or any(flags[:1]), memory_format=memory_format
    )


CAST_METHODS = {
    "bool": dtypes.bool,
    "byte": dtypes.uint8,
    "char": dtypes.int8,
    "short": dtypes.int16,
    "int": dtypes.int32,
    "long": dtypes.int64,
    "half": dtypes.float16,
    "bfloat16": dtypes.bfloat16,
    "float": dtypes.float32,
    "double": dtypes.float64,
    "chalf": dtypes.complex32,
    "cfloat": dtypes.complex64,
    "cdouble": dtypes.complex128,
}


def _add_conversion(name: str, target: Any) -> None:
    @tensor_method_named(name)
    def convert(self: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
        """`to` the dtype or device that the method is named after."""
        if memory_format is None and type(target) is DType:
            return self if self._spec.dtype is target else _to_copy(self, dtype=target)
        return to(self, target, memory_format=memory_format)


for _name, _target in (*CAST_METHODS.items(), ("cpu", "cpu")):
    _add_conversion(_name, _target)


@tensor_method
def cuda(
    self: Tensor,
    device: DeviceLike | None = None,
    non_blocking: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    """`to` a GPU, by default the current one."""
    target = as_device("cuda" if device is None else device)
    if target.type != "cuda":
        raise RuntimeError(f"cuda(): expected a CUDA device, got {target}")
    return to(self, target, non_blocking=non_blocking, memory_format=memory_format)


@composite(function=False, tags={Tag.elementwise})
def type_as(input: Tensor, other: Tensor) -> Tensor:
    """`to` the dtype and device of `other`."""
    return to(input, other)


@batching_rule(fill_)
def _batched_fill(call: Call, input: Tensor, value: Any) -> Any:
    if call.has(value):
        return NotImplemented if value.ndim else copy_(call.all(input), call.aligned(value, input.ndim))
    return call.run()
