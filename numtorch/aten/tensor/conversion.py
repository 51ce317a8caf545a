"""From tensors to Python numbers, lists and NumPy arrays."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from numtorch import dtypes
from numtorch.aten.define import primitive
from numtorch.aten.memory.buffers import TYPECODES, memory_of
from numtorch.aten.memory.copying import copied, plain_copy
from numtorch.autograd import is_grad_enabled
from numtorch.core import CPU, Tag
from numtorch.core.dispatch_keys import PYTHON, WRAPPERS, local
from numtorch.core.entry_points import as_number
from numtorch.core.formats import contiguous_format
from numtorch.core.numpy_exchange import from_numpy, to_numpy
from numtorch.core.spec import check_same_dtype, contiguous_spec
from numtorch.core.tensor import Tensor, tensor_method
from numtorch.core.warning import warn_once
from numtorch.dtypes import Category, DType, Number
from numtorch.kernels import recording

if TYPE_CHECKING:
    import numpy as np

_HANDLED = PYTHON | WRAPPERS  # with any other key, no one could tell that `item` is an op
_C_TYPES: dict[DType, Any] = {
    dtypes.bool: ctypes.c_bool, dtypes.uint8: ctypes.c_uint8, dtypes.int8: ctypes.c_int8, dtypes.int16: ctypes.c_int16,
    dtypes.int32: ctypes.c_int32, dtypes.int64: ctypes.c_int64, dtypes.float32: ctypes.c_float,
    dtypes.float64: ctypes.c_double, dtypes.uint16: ctypes.c_uint16, dtypes.uint32: ctypes.c_uint32,
    dtypes.uint64: ctypes.c_uint64,
}  # fmt: skip
# The dtypes that C lacks, from the bytes of one element.
_DECODERS: dict[DType, Callable[[bytes], Any]] = {
    dtypes.float16: lambda raw: struct.unpack("<e", raw)[0],
    dtypes.bfloat16: lambda raw: struct.unpack("<f", b"\0\0" + raw)[0],
    dtypes.complex32: lambda raw: complex(*struct.unpack("<ee", raw)),
    dtypes.complex64: lambda raw: complex(*struct.unpack("<ff", raw)),
    dtypes.complex128: lambda raw: complex(*struct.unpack("<dd", raw)),
}


def _read(input: Tensor) -> Any:
    spec = input._spec
    if spec.numel != 1:
        raise RuntimeError(f"item(): a tensor with {spec.numel} elements cannot be converted to a number")
    if recording.local.recorder is not None:
        recording.needs_values("item()")
    if spec.device is not CPU or spec.math_bits:
        if input.is_meta:
            raise RuntimeError("item(): a tensor on meta has no data")
        input = copied(input, contiguous_spec(spec.shape, spec.dtype, CPU))
    if c_type := _C_TYPES.get(spec.dtype):
        return c_type.from_address(input._ptr).value
    if spec.dtype in dtypes.FLOAT8:
        return _read(copied(input, spec.like(dtypes.float32)))
    return _DECODERS[spec.dtype](ctypes.string_at(input._ptr, spec.nbytes))


@primitive(is_flat=True, tags={Tag.data_dependent_output, Tag.reads_math_bits})
def _local_scalar_dense(input: Tensor) -> Number:
    return _read(input)


@tensor_method
def item(self: Tensor) -> Any:
    """The one element, as a Python number."""
    return _local_scalar_dense(self) if (local.keys.included | self._keys) & _HANDLED else _read(self)


def _nested(flat: list[Any], shape: tuple[int, ...]) -> list[Any]:
    if len(shape) == 1:
        return flat
    step = len(flat) // max(shape[0], 1)
    return [_nested(flat[row * step : (row + 1) * step], shape[1:]) for row in range(shape[0])]


@tensor_method
def tolist(self: Tensor) -> Any:
    """The elements as nested lists of Python numbers; for a 0-dim tensor, the number."""
    spec = self._spec
    dtype = dtypes.float32 if spec.dtype in dtypes.FLOAT8 else dtypes.compute_dtype(spec.dtype)
    if not (spec.is_contiguous and spec.dtype is dtype and spec.device is CPU) or spec.math_bits:
        self = plain_copy(self, dtype=dtype, device=CPU, memory_format=contiguous_format)
    if not spec.ndim:
        return item(self)
    if not spec.numel:
        return _nested([], spec.shape)
    if not dtype.is_complex:
        return memory_of(self).cast(TYPECODES[dtype], spec.shape).tolist()  # type: ignore[call-overload]
    parts = memory_of(self).cast(TYPECODES[dtype.to_real()])  # type: ignore[call-overload]
    return _nested(list(map(complex, parts[::2], parts[1::2])), spec.shape)


@tensor_method
def numpy(self: Tensor, *, force: bool = False) -> np.ndarray:
    """An array over the tensor's own memory. With `force`, of a detached tensor that is resolved and on the CPU."""
    if force:
        return to_numpy(self.detach().cpu().resolve_conj().resolve_neg())
    if self.requires_grad and is_grad_enabled():
        raise RuntimeError("numpy(): the tensor requires grad. Use tensor.detach().numpy() instead.")
    return to_numpy(self)


@tensor_method
def __array__(self: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    import numpy as np

    return np.array(numpy(self), dtype, copy=copy)


@tensor_method
def __array_wrap__(self: Tensor, array: np.ndarray, context: Any = None, return_scalar: bool = False) -> Tensor:
    """NumPy's functions give a tensor for a tensor. As in PyTorch, bools come back as uint8."""
    return from_numpy(array.astype("uint8") if array.dtype == bool else array)


def _only_element(self: Tensor, kind: str) -> Any:
    if self._spec.numel != 1:
        raise ValueError(f"{kind}(): only a tensor with one element is a number, got shape {list(self.shape)}")
    return item(self)


def _only_real(self: Tensor, kind: str) -> Any:
    value = _only_element(self, kind)
    if value.imag:
        raise RuntimeError(f"{kind}(): {value} has an imaginary part")
    return value.real


@tensor_method
def __bool__(self: Tensor) -> bool:
    if self._spec.numel != 1:
        raise RuntimeError(f"the truth of a tensor with {self._spec.numel} elements is ambiguous. Use any() or all().")
    return bool(item(self))


@tensor_method
def __int__(self: Tensor) -> int:
    return int(_only_real(self, "int"))


@tensor_method
def __float__(self: Tensor) -> float:
    if self._edge is not None and is_grad_enabled():
        warn_once("Converting a tensor with requires_grad=True to a scalar loses its gradient. Call detach() first.")
    return (
        item(self) if self._spec.numel == 1 and self._spec.dtype.is_floating_point else float(_only_real(self, "float"))
    )


@tensor_method
def __complex__(self: Tensor) -> complex:
    return complex(_only_element(self, "complex"))


@tensor_method
def __index__(self: Tensor) -> int:
    if self._spec.numel != 1 or self._spec.dtype._category > Category.INTEGER:
        raise TypeError(f"only one integer can be an index, got a tensor of {self.dtype} and shape {list(self.shape)}")
    return int(item(self))


@tensor_method
def __format__(self: Tensor, format_spec: str) -> str:
    if not self._spec.ndim and not self.is_meta and type(self) is Tensor:
        return format(item(self), format_spec)
    return object.__format__(self, format_spec)


@tensor_method
def __contains__(self: Tensor, element: Any) -> bool:
    try:
        element = element if isinstance(element, Tensor) else as_number(element)
    except TypeError:
        raise RuntimeError(f"`in` looks for a tensor or a number, not for a {type(element).__name__}") from None
    return bool((self == element).any())


@tensor_method
def __reversed__(self: Tensor) -> Tensor:
    return self.flip(0) if self._spec.ndim else self


def _rewrite(op: str, function: Callable[..., Any], *tensors: Tensor) -> Tensor:
    first = tensors[0]
    if not all(each.is_cpu for each in tensors):
        raise TypeError(f"{op}() is only implemented for tensors on the CPU")
    if any(each.requires_grad for each in tensors):
        raise RuntimeError(f"{op}(): a tensor requires grad. Call detach() on it first.")
    check_same_dtype(op, *(each._spec for each in tensors))
    values = map(function, *(each.expand(first.shape).flatten().tolist() for each in tensors))
    return first.copy_(first.new_tensor(list(values)).view(first.shape))


@tensor_method
def apply_(self: Tensor, callable: Callable[..., Any]) -> Tensor:
    """Replace each element with `callable(element)`."""
    return _rewrite("apply_", callable, self)


@tensor_method
def map_(self: Tensor, tensor: Tensor, callable: Callable[..., Any]) -> Tensor:
    """Replace each element with `callable(element, other)`, where the other is from `tensor`, which broadcasts."""
    return _rewrite("map_", callable, self, tensor)


@tensor_method
def map2_(self: Tensor, x: Tensor, y: Tensor, callable: Callable[..., Any]) -> Tensor:
    """`map_`, with two other tensors."""
    return _rewrite("map2_", callable, self, x, y)
