"""Subclasses of Tensor with a `__torch_dispatch__`, which is handed each primitive op, below autograd.

Such a tensor may have memory, or be a *wrapper*: a spec and attributes, made by `_make_wrapper_subclass`.
"""

from __future__ import annotations

import copy
import copyreg
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import export
from numtorch.core import CPU, Tag, Tensor, as_device, dispatcher, levels, make_spec, shapes
from numtorch.core.dispatch_keys import AUTOGRAD, FUNCTION, SUBCLASS, DispatchKey, DispatchKeySet, local_keys
from numtorch.core.dispatcher import BUILT_IN, OperatorEntry
from numtorch.core.formats import in_format, strided
from numtorch.core.overloads import as_aten_call
from numtorch.core.overrides import disabled_torch_function
from numtorch.core.wrappers import OpaqueStorage, is_wrapper, new_wrapper
from numtorch.errors import not_supported


def disabled_torch_dispatch(func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Run the op on the tensors' own memory."""
    with local_keys(exclude=SUBCLASS):
        return func(*args, **(kwargs or {}))


def has_dispatch(cls: type) -> bool:
    return getattr(cls, "__torch_dispatch__", disabled_torch_dispatch) is not disabled_torch_dispatch


def own_slots(cls: type) -> list[str]:
    return [name for name in copyreg._slotnames(cls) if name not in Tensor.__slots__]  # type: ignore[attr-defined]


def take_contents(target: Tensor, source: Tensor) -> None:
    """All but the history."""
    for name in ("_spec", "_storage", "_offset", *own_slots(type(source))):
        if hasattr(source, name):
            object.__setattr__(target, name, getattr(source, name))
    if not is_wrapper(source):
        target._cached_ptr = source._cached_ptr
    target._keys = source._spec.keys | (AUTOGRAD if target._edge else 0)
    vars(target).update({name: value for name, value in vars(source).items() if name != "_is_param"})


def _shallow_copy(self: Tensor) -> Tensor:
    twin = object.__new__(type(self))
    twin._edge = twin._grad = twin._base = None
    take_contents(twin, self)
    return twin


@export
def _has_compatible_shallow_copy_type(input: Tensor, from_: Tensor) -> bool:
    """Whether `input.data = from_` is allowed."""
    return input.layout is from_.layout and (type(input) is type(from_) or not (is_wrapper(input) or is_wrapper(from_)))


def _set_data(self: Tensor, data: Tensor) -> None:
    if type(data) is not type(self):
        raise RuntimeError(f"a {type(self).__name__} cannot take the data of a {type(data).__name__}")
    take_contents(self, data)
    if self._edge and self.is_leaf:
        self._edge = (*self._edge[:2], self._spec)


def _tolist(self: Tensor) -> Any:
    return [each.tolist() for each in self.unbind()] if self.ndim else self.item()


def _deep_copy(self: Tensor, memo: dict[int, Any]) -> Tensor:
    if not self.is_leaf:
        raise RuntimeError("deepcopy(): only a leaf can be copied, and this tensor has a history. Detach it first.")
    if not is_wrapper(self):
        return Tensor.__deepcopy__(self, memo)  # type: ignore[attr-defined]
    twin = memo[id(self)] = _shallow_copy(self)
    twin._storage, twin._grad = (
        OpaqueStorage(self._storage._owner, self._storage._nbytes, self.device),
        copy.deepcopy(self._grad, memo),
    )
    for name in own_slots(type(self)):
        if hasattr(self, name):
            setattr(twin, name, copy.deepcopy(getattr(self, name), memo))
    vars(twin).update(copy.deepcopy(vars(self), memo))
    return twin.requires_grad_(self.requires_grad)


def _address(self: Tensor) -> int:
    return self._storage._address + self._offset


_MEMBERS = {
    "_shallow_copy": _shallow_copy,
    "_ptr": property(_address),
    "data": property(lambda self: self.detach(), _set_data),
    "tolist": _tolist,
    "data_ptr": lambda self: 0 if is_wrapper(self) else Tensor.data_ptr(self),
    "__deepcopy__": _deep_copy,
    "__copy__": lambda self: _shallow_copy(self).requires_grad_(self.requires_grad),
}


def prepare(cls: Any) -> None:
    """Give a class with a `__torch_dispatch__` its key, and members that do not assume memory."""
    if getattr(cls.__torch_function__, "__func__", None) is vars(Tensor)["__torch_function__"].__func__:
        cls.__torch_function__ = disabled_torch_function
    added, plain = SUBCLASS | FUNCTION * (cls.__torch_function__ is not disabled_torch_function), vars(Tensor)["_keys"]
    cls._keys, cls._is_dispatched = property(lambda self: plain.__get__(self) | added, plain.__set__), True
    for name, member in _MEMBERS.items():
        owner = next(each for each in cls.__mro__ if name in vars(each))
        if owner is Tensor or hasattr(vars(owner)[name], "__wrapped__"):
            setattr(cls, name, member)


def _make_wrapper_subclass(
    cls: type[Tensor], size: Any, strides: Any = None, storage_offset: int | None = None, memory_format: Any = None,
    dtype: Any = None, layout: Any = strided, device: Any = None, pin_memory: bool = False, requires_grad: bool = False,
    dispatch_sizes_strides_policy: Any = None, dispatch_device: bool = False, dispatch_layout: bool = False,
    _extra_dispatch_keys: Any = None, storage_size: int | None = None,
) -> Any:  # fmt: skip
    """An instance of `cls` with this shape, dtype and device, and with no memory."""
    if not has_dispatch(cls):
        raise TypeError(f"{cls.__name__} must define __torch_dispatch__")
    if dispatch_sizes_strides_policy or dispatch_device or dispatch_layout or _extra_dispatch_keys:
        raise not_supported("_make_wrapper_subclass(): handing sizes, strides, the device or the layout to the class")
    if layout not in (None, strided):
        raise not_supported(f"_make_wrapper_subclass(): layout={layout}")
    if "_is_dispatched" not in vars(cls):  # it got its handler after it was made
        prepare(cls)
    shape, home = shapes.as_ints(size), CPU if device is None else as_device(device)
    steps = shapes.contiguous_strides(shape) if strides is None else shapes.as_ints(strides)
    spec = make_spec(shape, steps, dtypes.as_dtype(dtype or dtypes.get_default_dtype()), home)
    spec, offset = (
        spec if memory_format is None else in_format(spec, memory_format),
        (storage_offset or 0) * spec.dtype.itemsize,
    )
    storage = OpaqueStorage(f"a {cls.__name__}", storage_size or offset + spec.nbytes, home)
    tensor = new_wrapper(cls, spec, storage, offset)
    return Tensor.requires_grad_(tensor) if requires_grad else tensor  # type: ignore[attr-defined]


def _rebuild_wrapper_subclass(
    cls: Any, dtype: Any, size: Any, stride: Any, storage_offset: Any, layout: Any, device: Any, requires_grad: Any
) -> Tensor:
    """Users' files call `_utils._rebuild_wrapper_subclass`, with PyTorch's arguments."""
    if not (isinstance(cls, type) and issubclass(cls, Tensor)):
        raise TypeError(f"a stored tensor's class, {cls!r}, is not a Tensor class")
    return _make_wrapper_subclass(cls, size, stride, storage_offset, None, dtype, layout, device, False, requires_grad)


_rebuild_wrapper_subclass.__module__ = "numtorch._utils"


def wrapper_fields(tensor: Tensor) -> tuple[Any, ...]:
    """The arguments of `_rebuild_wrapper_subclass`."""
    spec = tensor._spec
    return (
        type(tensor),
        spec.dtype,
        spec.shape,
        spec.strides,
        tensor.storage_offset(),
        strided,
        spec.device,
        tensor.requires_grad,
    )


def subclasses_in(op: OperatorEntry, arguments: Any) -> tuple[Any, ...]:
    """The classes, each once, with subclasses before their bases."""
    found: list[Any] = []
    for cls in dict.fromkeys(type(each) for each in levels.tensors_of(op, arguments) if each._keys & SUBCLASS):
        found.insert(next((n for n, base in enumerate(found) if issubclass(cls, base)), len(found)), cls)
    return tuple(found)


def _for_subclass_key(op: OperatorEntry, keys: DispatchKeySet, *arguments: Any) -> Any:
    tensors = levels.tensors_of(op, arguments)
    classes, versions = subclasses_in(op, arguments), [each._storage._version for each in tensors]
    with local_keys(exclude=AUTOGRAD):
        takes_entries = all(getattr(cls, "_takes_entries", False) for cls in classes)
        if not takes_entries and op.decomposition and (result := op.decomposition(*arguments)) is not NotImplemented:
            return result
        overload, args, kwargs = (op, arguments, {}) if takes_entries else as_aten_call(op, arguments)
        for cls in classes:
            if (result := cls.__torch_dispatch__(overload, classes, args, kwargs)) is not NotImplemented:
                break
        else:
            names = ", ".join(cls.__name__ for cls in classes)
            raise TypeError(f"no implementation of {overload}: __torch_dispatch__ gave NotImplemented for {names}")
    written = levels.tensors_of(
        op, [x if name in op.writes else None for name, x in zip(op.argument_names, arguments, strict=True)]
    )
    for each, version in zip(tensors, versions, strict=True):
        if op.is_in_place and each._storage._version == version and any(each is other for other in written):
            each._storage._version += 1
    if op.is_in_place:
        return arguments[0]
    result = tuple(result) if type(result) is list and op.namespace == BUILT_IN else result
    return _as_views(op, result, arguments[0]) if Tag.view in op.tags else result


def _as_views(op: OperatorEntry, result: Any, source: Tensor) -> Any:
    """A view of a wrapper shares its version, and autograd follows writes through it."""

    def linked(view: Tensor) -> Tensor:
        view = view._shallow_copy() if view is source else view
        if is_wrapper(view) and is_wrapper(source):
            view._storage = source._storage
        if view._storage is source._storage and not op.hides_base:
            levels.mark_views(view, source)
        return view

    return levels.map_results(linked, result)


dispatcher.register_fallback(DispatchKey.Subclass, _for_subclass_key)
Tensor._make_wrapper_subclass = staticmethod(_make_wrapper_subclass)  # type: ignore[attr-defined]
Tensor.__torch_dispatch__ = staticmethod(disabled_torch_dispatch)  # type: ignore[attr-defined]
