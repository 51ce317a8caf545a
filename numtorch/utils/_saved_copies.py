"""`autograd.graph.allow_mutation_on_saved_tensors`. It is here because it needs a dispatch mode."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from numtorch.autograd.saved_hooks import saved_tensors_hooks
from numtorch.core import Tensor
from numtorch.core.pytree import leaves
from numtorch.utils._python_dispatch import TorchDispatchMode

_local = threading.local()


class _Saved:
    """Shared by the nodes that saved the same elements at the same time."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()


class CopyOnWrite(TorchDispatchMode):
    """Before an op writes to a storage, what was saved from that storage is copied."""

    def __init__(self) -> None:
        super().__init__()
        self.is_open = True
        self.tid_to_weakhandle = weakref.WeakValueDictionary[tuple[Any, ...], _Saved]()  # those not yet copied
        self.cloned = weakref.WeakKeyDictionary[_Saved, Tensor]()

    def pack(self, tensor: Tensor) -> _Saved:
        place = id(tensor._storage._root()), tensor._offset, tensor._spec
        return self.tid_to_weakhandle.setdefault(place, _Saved(tensor))

    def unpack(self, saved: _Saved) -> Tensor:
        if not self.is_open:
            raise AssertionError(
                "backward must run inside the allow_mutation_on_saved_tensors block that recorded its graph, "
                "since later writes are not seen"
            )
        return saved.tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        written = [
            given.get(each.name) for each in func._schema.arguments if each.alias_info and each.alias_info.is_write
        ]
        if storages := {id(each._storage._root()) for each in leaves(written) if isinstance(each, Tensor)}:
            for place, saved in list(self.tid_to_weakhandle.items()):
                if place[0] in storages:
                    saved.tensor = self.cloned[saved] = saved.tensor.clone()
                    del self.tid_to_weakhandle[place]
        return func(*args, **kwargs)


@contextlib.contextmanager
def copying_on_write() -> Iterator[CopyOnWrite]:
    if getattr(_local, "is_inside", False):
        raise RuntimeError("allow_mutation_on_saved_tensors contexts cannot be nested")
    mode, _local.is_inside = CopyOnWrite(), True
    try:
        with saved_tensors_hooks(mode.pack, mode.unpack), mode:
            yield mode
    finally:
        mode.is_open = _local.is_inside = False
        mode.cloned.clear()
        mode.tid_to_weakhandle.clear()
