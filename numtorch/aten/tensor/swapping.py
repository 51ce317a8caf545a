"""Exchanging all that two tensors are, while each stays the object that others hold."""

from __future__ import annotations

import contextlib
import copyreg
import gc
import weakref
from typing import Any, NoReturn

from numtorch.autograd.node import AccumulateGrad
from numtorch.core import relocation
from numtorch.core.tensor import Tensor, tensor_method

_UNSET = object()


def _check_alone(tensor: Tensor, other: Tensor) -> None:
    """A view or a weak reference would go on taking the object for what it was."""
    own = getattr(getattr(tensor, "_accumulator", None), "_leaf", None)
    if any(each is not own for each in weakref.getweakrefs(tensor)):
        raise RuntimeError("swap_tensors(): cannot swap a tensor that has a weak reference to it")
    may_have_views = other._base is tensor or relocation.has_other_holders(
        tensor, 1 + (other._storage is tensor._storage)
    )
    if may_have_views and any(
        issubclass(type(each), Tensor) and each._base is tensor for each in gc.get_referrers(tensor)
    ):
        raise RuntimeError("swap_tensors(): cannot swap a tensor that has views. Delete those first.")


def _fields(cls: type) -> dict[str, Any]:
    """The descriptors of all slots. A subclass may hide one behind a property."""
    names = copyreg._slotnames(cls)  # type: ignore[attr-defined]
    return {name: next(vars(base)[name] for base in cls.__mro__[::-1] if name in vars(base)) for name in names}


def _taken(field: Any, tensor: Tensor) -> Any:
    with contextlib.suppress(AttributeError):
        value = field.__get__(tensor)
        field.__delete__(tensor)
        return value
    return _UNSET


def _swapped_away() -> NoReturn:
    raise RuntimeError("a gradient has reached a leaf that swap_tensors() changed after the forward pass")


def _renew_accumulator(tensor: Tensor) -> None:
    """The leaf keeps its hooks. Graphs from before the swap raise, lest their gradients go to the wrong object."""
    if (old := getattr(tensor, "_accumulator", None)) is not None:
        new = tensor._accumulator = AccumulateGrad(tensor)
        new._hooks, old._leaf = old._hooks, _swapped_away
        if tensor._edge is not None and tensor._edge[0] is old:
            tensor._edge = (new, *tensor._edge[1:])


def swap_tensors(t1: Tensor, t2: Tensor) -> None:
    """Exchange the values, gradients, histories, classes and attributes of two tensors, in place."""
    if not (isinstance(t1, Tensor) and isinstance(t2, Tensor)):
        raise TypeError(f"swap_tensors(): expected two Tensors, got {type(t1).__name__} and {type(t2).__name__}")
    if t1 is t2:
        return
    _check_alone(t1, t2)
    _check_alone(t2, t1)
    if _fields(type(t1)).keys() != _fields(type(t2)).keys():
        raise RuntimeError("swap_tensors(): cannot swap tensors whose classes have different slots")
    values = [[_taken(field, tensor) for field in _fields(type(tensor)).values()] for tensor in (t2, t1)]
    t1.__class__, t2.__class__, t1.__dict__, t2.__dict__ = type(t2), type(t1), t2.__dict__, t1.__dict__
    for tensor, taken in zip((t1, t2), values, strict=True):
        for field, value in zip(_fields(type(tensor)).values(), taken, strict=True):
            if value is not _UNSET:
                field.__set__(tensor, value)
        _renew_accumulator(tensor)


@tensor_method
def module_load(self: Tensor, other: Tensor, assign: bool = False) -> Tensor:
    """What `load_state_dict` swaps into a parameter, if `__future__` says to swap. Subclasses may override it."""
    return other.detach() if assign else self.copy_(other).detach()
