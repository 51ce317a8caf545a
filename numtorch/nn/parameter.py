"""Tensors that a module registers when they are assigned to it."""

from __future__ import annotations

from typing import Any, Self

from numtorch.aten.factories.constants import empty
from numtorch.core.overrides import disabled_torch_function
from numtorch.core.tensor import Tensor, wrap_at


def _given_or_empty(kind: str, data: Tensor | None) -> Tensor:
    if data is not None and not isinstance(data, Tensor):
        raise TypeError(f"{kind}(): argument 'data' must be a Tensor, not {type(data).__name__}")
    return empty(0) if data is None else data


class _ParameterMeta(type):
    def __instancecheck__(cls, instance: object) -> bool:
        if not issubclass(kind := instance.__class__, Tensor):
            return False
        return issubclass(kind, cls) or (cls is Parameter and getattr(instance, "_is_param", False))


class Parameter(Tensor, metaclass=_ParameterMeta):
    """A leaf over the memory of `data`, which optimizers train. Ops on it return plain tensors.

    A subclass of Tensor that `detach` keeps stays that class, with a mark that `isinstance` recognises.
    """

    __torch_function__ = disabled_torch_function

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Self:
        data = _given_or_empty("Parameter", data)
        if hasattr(data, "_as_parameter"):  # a shard must stay one
            return data._as_parameter(requires_grad)
        if cls is Parameter and type(data) is not Tensor and type(leaf := data.detach()) is type(data):
            leaf._is_param = True
            return leaf.requires_grad_(requires_grad)
        return wrap_at(data._spec, data._storage, data._offset, cls).requires_grad_(requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Parameter:
        """The values alone: no gradient, and no attributes."""
        return type(self)(self.detach().clone(), self.requires_grad)

    def __repr__(self) -> str:
        return "Parameter containing:\n" + super().__repr__()


class _BufferType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and vars(instance).get("_is_buffer", False)


class Buffer(Tensor, metaclass=_BufferType):
    """State that is not trained, such as a running mean. Unless `persistent`, it stays out of the state dict.

    What this returns is a plain tensor with a mark on it, which `isinstance` recognises.
    """

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Any:
        data = _given_or_empty("Buffer", data)
        buffer = data.detach().requires_grad_(data.requires_grad)
        buffer.persistent, buffer._is_buffer = persistent, True
        return buffer


class UninitializedTensorMixin:
    """A place for a tensor whose shape is not yet known. It may be moved and converted, and no op takes it."""

    cls_to_become: type[Tensor]
    _ALLOWED = (
        "to", "cpu", "cuda", "float", "double", "half", "bfloat16", "type", "is_floating_point", "is_complex",
        "requires_grad_", "size",
    )  # fmt: skip

    def materialize(self: Any, shape: Any, device: Any = None, dtype: Any = None) -> None:
        """Become an ordinary tensor of this shape, with uninitialised elements."""
        self.__class__ = self.cls_to_become
        self.data = empty(shape, device=device or self.device, dtype=dtype or self.dtype)

    @property
    def shape(self) -> Any:
        raise RuntimeError(f"an {type(self).__name__} has no shape until its module's first call")

    def share_memory_(self) -> Any:
        raise RuntimeError(f"cannot share the memory of an {type(self).__name__}: call its module once first")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in cls._ALLOWED:
            raise ValueError(
                f"{func.__name__}() was given an {cls.__name__}. Call its module once, to give it a shape."
            )
        return disabled_torch_function(func, types, args, kwargs)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        return type(self)(self.requires_grad, self.device, self.dtype)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return type(self), (self.requires_grad,)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


class UninitializedParameter(UninitializedTensorMixin, Parameter):  # type: ignore[misc]
    cls_to_become = Parameter

    def __new__(cls, requires_grad: bool = True, device: Any = None, dtype: Any = None) -> Any:
        return Parameter.__new__(cls, empty(0, device=device, dtype=dtype), requires_grad)


class UninitializedBuffer(UninitializedTensorMixin, Tensor):
    cls_to_become = Tensor

    def __new__(
        cls, requires_grad: bool = False, device: Any = None, dtype: Any = None, persistent: bool = True
    ) -> Any:
        buffer = Tensor._make_subclass(cls, empty(0, device=device, dtype=dtype), requires_grad)  # type: ignore[attr-defined]
        buffer.persistent, buffer._is_buffer = persistent, True
        return buffer


def is_lazy(param: Any) -> bool:
    """Whether a tensor still waits for its shape."""
    return isinstance(param, UninitializedTensorMixin)
