"""`pickle`, `copy.copy` and `copy.deepcopy` of tensors."""

from __future__ import annotations

import copy
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import export
from numtorch.aten.memory.buffers import from_bytes, memory_of
from numtorch.aten.memory.copying import as_leaf, plain_copy
from numtorch.aten.tensor.storages import elements_of
from numtorch.aten.tensor.wrapper_subclasses import _rebuild_wrapper_subclass, own_slots, wrapper_fields
from numtorch.core import CPU, META, Storage, as_device
from numtorch.core.dispatch_keys import SUBCLASS
from numtorch.core.interception import Audience
from numtorch.core.shapes import Shape, as_ints
from numtorch.core.spec import contiguous_spec, make_spec
from numtorch.core.tensor import Tensor, allocate, tensor_method, wrap, wrap_at
from numtorch.core.wrappers import is_wrapper


@export(audience=Audience.NOBODY)
def _rebuild_tensor_v1(
    data: bytes, shape: Shape, strides: Shape, dtype: str, device: str, requires_grad: bool, cls: type[Tensor] | None
) -> Tensor:
    """Users' pickles call `numtorch._rebuild_tensor_v1`, so neither that name nor these arguments may ever change.

    `data` is little-endian, and runs from the first element to the last. `cls` is None for a plain Tensor.
    """
    if dtype not in dtypes.BY_NAME or len(shape) != len(strides):
        raise ValueError(f"a pickled tensor is damaged: dtype {dtype!r}, shape {shape}, strides {strides}")
    if cls is not None and not issubclass(cls, Tensor):
        raise TypeError(f"a pickled tensor's class, {cls.__name__}, is not a Tensor class")
    spec = make_spec(as_ints(shape), as_ints(strides), dtypes.BY_NAME[dtype], as_device(device))
    expected = 0 if spec.device is META else spec.nbytes
    if len(data) != expected:
        raise ValueError(f"a pickled tensor is damaged: {spec} takes {expected} bytes, but there are {len(data)}")
    span = contiguous_spec((spec.nbytes,), dtypes.uint8, CPU)
    plain = allocate(spec) if spec.device is META else from_bytes(span, data).to(spec.device)
    return as_leaf(wrap(spec, plain._storage, plain._ptr, cls or Tensor), requires_grad)


_rebuild_tensor_v1.__module__ = "numtorch"


@tensor_method
def __getstate__(self: Tensor) -> Any:
    slots = {name: getattr(self, name) for name in own_slots(type(self)) if hasattr(self, name)}
    return (self.__dict__ or None, slots) if slots else self.__dict__ or None


@tensor_method
def __reduce_ex__(self: Tensor, protocol: int) -> tuple[Any, ...]:
    """Each tensor is stored by itself, without its `grad`, and without the gaps between its elements."""
    if is_wrapper(self) and self._keys & SUBCLASS:
        return _rebuild_wrapper_subclass, wrapper_fields(self), self.__getstate__()
    spec = self._spec
    stored = self if spec.nbytes <= self.nbytes and not spec.math_bits else plain_copy(self)
    span = wrap(spec.reshaped((stored._spec.nbytes,), dtypes.uint8), stored._storage, stored._ptr)
    data = b"" if self.is_meta else bytes(memory_of(span := span.cpu()))
    cls = None if type(self) is Tensor else type(self)
    fields = data, spec.shape, stored._spec.strides, spec.dtype._name, str(spec.device), self.requires_grad, cls
    return _rebuild_tensor_v1, fields, self.__getstate__()


@tensor_method
def __copy__(self: Tensor) -> Tensor:
    result = as_leaf(wrap_at(self._spec, self._storage, self._offset, type(self)), self.requires_grad)
    result.__dict__.update(self.__dict__)
    return result


def _storage_copy(storage: Storage, memo: dict[Any, Any]) -> Storage:
    """The one copy of a storage that all its tensors share."""
    key = Storage, storage  # holding it, so that no other storage can take its identity
    if key not in memo:
        memo[key] = plain_copy(elements_of(storage))._storage
    return memo[key]


@tensor_method
def __deepcopy__(self: Tensor, memo: dict[Any, Any]) -> Tensor:
    if not self.is_leaf:
        raise RuntimeError("deepcopy(): only a leaf can be copied, and this tensor has a history. Detach it first.")
    values = wrap_at(self._spec, _storage_copy(self.untyped_storage(), memo), self._offset)
    if self._spec.math_bits:  # as in PyTorch, the copy is an ordinary tensor
        values = plain_copy(values)
    result = memo[id(self)] = wrap_at(values._spec, values._storage, values._offset, type(self))
    result._grad = copy.deepcopy(self._grad, memo)
    result.__dict__.update(copy.deepcopy(self.__dict__, memo))
    return as_leaf(result, self.requires_grad)
