"""Subclasses of Tensor. Their instances carry the Function key, so ops on plain tensors pay nothing for them."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from numtorch.aten.memory.views import alias
from numtorch.aten.tensor import wrapper_subclasses
from numtorch.core import interception
from numtorch.core.dispatch_keys import FUNCTION
from numtorch.core.overrides import disabled_torch_function, intercept, skipping
from numtorch.core.pytree import map_tensors
from numtorch.core.tensor import Tensor, tensor_method, wrap_at
from numtorch.core.wrappers import is_wrapper

_PLAIN_KEYS: Any = vars(Tensor)["_keys"]
_KEYS_WITH_FUNCTION = property(lambda self: _PLAIN_KEYS.__get__(self) | FUNCTION, _PLAIN_KEYS.__set__)
_INTERCEPTED_SPECIAL_METHODS = ("__getitem__", "__setitem__")


def _checked(cls: Any) -> Any:
    if not (isinstance(cls, type) and issubclass(cls, Tensor)):
        raise TypeError(f"expected a subclass of Tensor, got {cls!r}")
    return cls


@tensor_method
def as_subclass(self: Tensor, cls: type[Tensor]) -> Any:
    """A view of this tensor, with its history, as an instance of `cls`."""
    with skipping(modes=True):
        view = alias(self)
    if not is_wrapper(view):  # whose own class alone knows where the elements are
        view.__class__ = _checked(cls)
    return view


def _make_subclass(cls: type[Tensor], data: Tensor, require_grad: bool = False) -> Any:
    """A leaf of class `cls` over the memory of `data`."""
    with skipping(modes=True):
        return wrap_at(data._spec, data._storage, data._offset, _checked(cls)).requires_grad_(require_grad)


def _convert(ret: Any, cls: type[Tensor]) -> Any:
    """A result, with its tensors as instances of the subclass."""
    return map_tensors(lambda each: each if isinstance(each, cls) else as_subclass(each, cls), ret)


def _torch_function(cls: type[Tensor], func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """The default handler, by which an op on a subclass gives that subclass."""
    if not all(issubclass(cls, each) for each in types):
        return NotImplemented
    with skipping(modes=False):
        return _convert(func(*args, **(kwargs or {})), cls)


def plain_methods() -> Iterator[tuple[str, Any]]:
    """Tensor's own public methods that are no ops. As in PyTorch, no handler sees one that a program has added."""
    for name, member in vars(Tensor).items():
        is_public = not name.startswith("_") or name in _INTERCEPTED_SPECIAL_METHODS
        if is_public and isinstance(member, FunctionType) and not hasattr(member, "_op") and member is not as_subclass:
            yield from [(name, member)] if member.__globals__.get("__name__", "").startswith("numtorch.") else []


def _intercepting(name: str, method: Any) -> Any:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        current = vars(Tensor)[name]  # a program may have replaced it since
        return intercept(method, method, args, kwargs) if current is method else current(*args, **kwargs)

    return call


def _init_subclass(cls: Any, **options: Any) -> None:
    super(Tensor, cls).__init_subclass__(**options)
    if wrapper_subclasses.has_dispatch(cls):
        wrapper_subclasses.prepare(cls)
    else:
        cls._keys = _PLAIN_KEYS if cls.__torch_function__ is disabled_torch_function else _KEYS_WITH_FUNCTION
    if (handler := cls.__torch_function__) is not disabled_torch_function:
        for name, method in plain_methods():
            if getattr(cls, name) is method:
                setattr(cls, name, _intercepting(name, method))
        if not handler.__module__.startswith("numtorch."):  # our own handlers need see only ops and methods
            interception.start_for_subclasses()


for _name, _member in {
    "__init_subclass__": classmethod(_init_subclass),
    "__torch_function__": classmethod(_torch_function),
    "_make_subclass": staticmethod(_make_subclass),
}.items():
    setattr(Tensor, _name, _member)
