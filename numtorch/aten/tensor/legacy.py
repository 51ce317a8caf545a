"""The constructors and type names from before `dtype=`: `Tensor(2, 3)`, `LongTensor([1])`, `x.type()`."""

from __future__ import annotations

from typing import Any

from numtorch import dtypes
from numtorch.aten.define.decorators import FUNCTIONS, export
from numtorch.aten.factories.constants import empty
from numtorch.aten.memory.views import alias
from numtorch.aten.tensor.construction import as_tensor
from numtorch.core import Device, DeviceLike, DType, Size, as_device
from numtorch.core.device import gpu_count, set_default_device
from numtorch.core.formats import MemoryFormat, strided
from numtorch.core.interception import Audience
from numtorch.core.tensor import Tensor, tensor_method, tensor_method_named
from numtorch.core.warning import warn

TYPE_PREFIXES = {
    dtypes.bool: "Bool", dtypes.uint8: "Byte", dtypes.int8: "Char", dtypes.int16: "Short", dtypes.int32: "Int",
    dtypes.int64: "Long", dtypes.float16: "Half", dtypes.bfloat16: "BFloat16", dtypes.float32: "Float",
    dtypes.float64: "Double", dtypes.complex64: "ComplexFloat", dtypes.complex128: "ComplexDouble",
}  # fmt: skip
_PREFIXES_WITHOUT_CLASS = {
    dtypes.complex32: "ComplexHalf",
    **{dtype: f"UInt{8 * dtype.itemsize}" for dtype in dtypes.WIDE_UNSIGNED},
    **{dtype: dtype._name.capitalize() for dtype in dtypes.FLOAT8},
}
_default_home = "cpu"  # of `Tensor(...)`, which only `set_default_tensor_type` changes


def _construct(op: str, dtype: DType, home: Device, arguments: tuple[Any, ...], device: DeviceLike | None) -> Tensor:
    """Integers or a Size give an uninitialised tensor, a tensor gives a view, and any other sequence is data."""
    if device is not None and as_device(device) is not home:
        raise RuntimeError(f"{op}(): this constructor makes tensors on {home} only, got device={device!r}")
    if len(arguments) != 1:
        return empty(arguments or (0,), dtype=dtype, device=home)
    (only,) = arguments
    if isinstance(only, Tensor):
        if device is not None:
            raise RuntimeError(f"{op}(): a tensor brings its own device. Use to() to move it.")
        if only.dtype is not dtype or only.device is not home:
            raise TypeError(f"{op}(): expected a tensor of {dtype} on {home}, got {only.dtype} on {only.device}")
        return alias(only)
    if isinstance(only, Size) or not hasattr(only, "__len__"):
        return empty(only, dtype=dtype, device=home)
    return as_tensor(only, dtype=dtype, device=home)


def _new_tensor_object(cls: type[Tensor], *arguments: Any, device: DeviceLike | None = None) -> Tensor:
    if len(arguments) == 1 and isinstance(arguments[0], Tensor) and device is None:
        result = alias(arguments[0])
    else:
        result = _construct(cls.__name__, dtypes.get_default_dtype(), as_device(_default_home), arguments, device)
    if cls is Tensor:
        return result
    instance = object.__new__(cls)
    for field in Tensor.__slots__:
        if not field.startswith("__") and hasattr(result, field):
            setattr(instance, field, getattr(result, field))
    return instance


@tensor_method
def new(self: Tensor, *arguments: Any, size: Any = None, device: DeviceLike | None = None) -> Tensor:
    """`Tensor(...)`, with this tensor's dtype and device."""
    if size is not None and arguments:
        raise TypeError("new(): got both positional arguments and a size")
    arguments = arguments if size is None else (Size(size),)
    return _construct("new", self.dtype, self.device, arguments, device)


class TensorType(type):
    """The class of `FloatTensor` and its kin. They make plain Tensors, and count those of their dtype as instances."""

    dtype: DType
    is_cuda: bool
    layout, is_sparse = strided, False

    @property
    def _device_type(cls) -> str:
        return "cuda" if cls.is_cuda else "cpu"

    def __call__(cls, *arguments: Any, device: DeviceLike | None = None) -> Tensor:
        home = as_device(device if cls.is_cuda and device is not None else cls._device_type)
        return _construct(cls.__name__, cls.dtype, home, arguments, device)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor) and instance.dtype is cls.dtype and instance.device.type == cls._device_type

    def __repr__(cls) -> str:
        return f"<class '{cls.__module__.removeprefix('num')}.{cls.__name__}'>"


TENSOR_TYPES = {
    f"{module}.{prefix}Tensor": TensorType(
        f"{prefix}Tensor", (), {"dtype": dtype, "is_cuda": module != "torch", "__module__": "num" + module}
    )
    for module in ("torch", "torch.cuda")
    for dtype, prefix in TYPE_PREFIXES.items()
}


def public_types(is_cuda: bool) -> dict[str, Any]:
    return {cls.__name__: cls for cls in TENSOR_TYPES.values() if cls.is_cuda == is_cuda and not cls.dtype.is_complex}


@tensor_method_named("type")
def _type(
    self: Tensor, dtype: Any = None, non_blocking: bool = False, *, memory_format: MemoryFormat | None = None
) -> Any:
    """The name of this tensor's type; or the tensor converted to a dtype, a tensor type or the name of one."""
    if dtype is None:
        prefix = TYPE_PREFIXES.get(self.dtype) or _PREFIXES_WITHOUT_CLASS[self.dtype]
        return f"torch.{'' if self.is_cpu else self.device.type + '.'}{'sparse.' * self.is_sparse}{prefix}Tensor"
    if isinstance(dtype, DType):
        return self.to(dtype, memory_format=memory_format)
    if dtype is Tensor or dtype == "torch.Tensor":
        dtype = f"torch.{TYPE_PREFIXES[dtypes.get_default_dtype()]}Tensor"
    if not isinstance(dtype, str | TensorType):
        raise TypeError(f"type(): expected a dtype, a tensor type or its name, got {dtype!r}")
    target = dtype if isinstance(dtype, TensorType) else TENSOR_TYPES.get(dtype)
    if target is None:
        raise ValueError(f"type(): {dtype!r} is not the name of a tensor type")
    device = self.device if self.is_cuda and target.is_cuda else target._device_type
    return self.to(device, target.dtype, non_blocking, memory_format=memory_format)


@export(audience=Audience.NOBODY)
def set_default_tensor_type(t: Any, /) -> None:
    """`set_default_dtype` and `set_default_device` in one, from a tensor type or its name."""
    target = TENSOR_TYPES.get(t) if isinstance(t, str) else t
    if not isinstance(target, TensorType) or not target.dtype.is_floating_point:
        raise TypeError(f"set_default_tensor_type(): expected a floating-point tensor type or its name, got {t!r}")
    if target.is_cuda and not gpu_count():
        raise TypeError(f"set_default_tensor_type(): {target} needs a GPU, and there is none")
    warn("set_default_tensor_type() is deprecated: use set_default_dtype() and set_default_device()", stacklevel=2)
    global _default_home
    dtypes.set_default_dtype(target.dtype)
    if target.is_cuda or _default_home != "cpu":
        set_default_device("cuda" if target.is_cuda else None)
    _default_home = target._device_type


@export(audience=Audience.NOBODY)
def typename(obj: Any, /) -> str:
    """A tensor's `type()`. For anything else, the full name of it or of its class."""
    if isinstance(obj, Tensor):
        return _type(obj)
    named = obj if hasattr(obj, "__qualname__") else type(obj)
    return f"{named.__module__}.{named.__qualname__}".removeprefix("builtins.")


Tensor.__new__ = staticmethod(_new_tensor_object)  # type: ignore[assignment]

FUNCTIONS.update(public_types(is_cuda=False))
