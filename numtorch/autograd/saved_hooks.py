"""Hooks that stand between a node and the tensors that it saves."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from numtorch.autograd import observers
from numtorch.autograd.grad_mode import no_grad
from numtorch.autograd.node import Node
from numtorch.autograd.saved import Deferred, Whole, already_freed, attach_history, restore, with_history
from numtorch.core import Tensor
from numtorch.core.levels import LevelTensor


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.stack: list[saved_tensors_hooks | None] = []
        self.refusal: str | None = None


_local = _PerThread()


class Packed(Deferred):
    __slots__ = ("_value", "_unpack", "_history")

    def __init__(self, hooks: saved_tensors_hooks, tensor: Tensor, history: Any) -> None:
        version = tensor._storage._version
        with suspended(), no_grad():  # the hook itself may record
            self._value = hooks.pack_hook(tensor)
        if tensor._storage._version != version:
            raise RuntimeError("a pack hook modified its tensor in place, and the program may still use that. Copy it.")
        self._unpack, self._history = hooks.unpack_hook, history

    def restore(self, node: Node) -> Tensor:
        tensor = self._unpack(self._value)
        if not isinstance(tensor, Tensor):
            raise TypeError(f"an unpack hook must return a Tensor, not {type(tensor).__name__}")
        tensor = tensor.clone() if tensor._spec.math_bits else tensor
        if self._history is None and tensor._keys == tensor._spec.keys:  # a plain tensor can be the very object
            return tensor
        return attach_history(tensor._shallow_copy(), self._history, node)


def current() -> saved_tensors_hooks | None:
    return _local.stack[-1] if _local.stack else None


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Tensors are saved as they are."""
    depth = len(_local.stack)
    try:
        _local.stack.append(None)
        yield
    finally:
        del _local.stack[depth:]


def _packed(hooks: saved_tensors_hooks, saved: Any, node: Node) -> Any:
    if type(saved) is list:
        return [_packed(hooks, each, node) for each in saved]
    if type(saved) is Whole and not isinstance(saved.tensor, LevelTensor):
        return Packed(hooks, saved.tensor, saved.history)
    if type(saved) is not tuple:
        return saved
    spec, storage, offset, _, history, _ = saved
    # A hook that kept a result with its history would make a cycle.
    tensor = with_history(spec, storage, storage._address + offset, None if type(history) is int else history, node)
    return Packed(hooks, tensor, history)


def _pack_all(node: Node) -> None:
    if (hooks := current()) and node._saved_tensor_places:
        places = node._saved_tensor_places
        node._saved = tuple(_packed(hooks, each, node) if n in places else each for n, each in enumerate(node._saved))


class SavedTensor:
    """One tensor that a node has saved, as `node._raw_saved_<name>` gives it."""

    def __init__(self, node: Node | None = None, holder: list[Any] | None = None, place: int = 0) -> None:
        """`holder` is the list that the tensor is in, if that is not the node's own tuple."""
        if node is None:
            raise RuntimeError("a SavedTensor cannot be made: read it from a node")
        self._node, self._holder, self._place = node, holder, place

    def register_hooks(self, pack_hook: Callable[[Tensor], Any], unpack_hook: Callable[[Any], Tensor]) -> None:
        """Pack this tensor now, as `saved_tensors_hooks` would have."""
        if not (callable(pack_hook) and callable(unpack_hook)):
            raise TypeError("register_hooks(): expected two functions")
        if (node := self._node)._saved is None:
            raise already_freed(node)
        holder = list(node._saved) if self._holder is None else self._holder
        if isinstance(old := holder[self._place], Packed):
            raise RuntimeError("register_hooks(): hooks have already been set for this saved tensor")
        if not isinstance(tensor := restore(node, old), Tensor):
            raise RuntimeError("register_hooks(): the node did not need this tensor, and saved None")
        history = old[4] if type(old) is tuple else tensor._edge
        given = tensor.detach() if type(history) is int else tensor
        holder[self._place] = Packed(saved_tensors_hooks(pack_hook, unpack_hook), given, history)
        if self._holder is None:
            node._saved = tuple(holder)


def raw_property(place: int) -> property:
    """For a node's `_raw_saved_<name>`."""

    def read(node: Node) -> Any:
        if node._saved is not None and type(value := node._saved[place]) is list:
            return tuple(SavedTensor(node, value, number) for number in range(len(value)))
        return SavedTensor(node, None, place)

    return property(read)


class saved_tensors_hooks:
    """Inside the block, on this thread, a node keeps `pack_hook(tensor)`. `unpack_hook` turns that back."""

    def __init__(self, pack_hook: Callable[[Tensor], Any], unpack_hook: Callable[[Any], Tensor]) -> None:
        self.pack_hook, self.unpack_hook = pack_hook, unpack_hook

    def __enter__(self) -> None:
        if _local.refusal is not None:
            raise RuntimeError(_local.refusal)
        observers.enable(_pack_all)
        _local.stack.append(self)

    def __exit__(self, *exception: object) -> None:
        _local.stack.pop()


class save_on_cpu(saved_tensors_hooks):
    """Inside the block, what nodes save waits in the CPU's memory. With `pin_memory`, it returns without a wait."""

    def __init__(self, pin_memory: bool = False, device_type: str = "cuda") -> None:
        def pack(tensor: Tensor) -> Any:
            if not (pin_memory and tensor.device.type == device_type):
                return tensor.device, tensor.detach().cpu()
            return tensor.device, tensor.new_empty(tensor.shape, device="cpu", pin_memory=True).copy_(tensor)

        super().__init__(pack, lambda packed: packed[1].to(packed[0], non_blocking=pin_memory))


@contextlib.contextmanager
def disable_saved_tensors_hooks(error_message: str) -> Iterator[None]:
    """Inside the block, using `saved_tensors_hooks` raises this message."""
    if current():
        raise RuntimeError(error_message)
    outer, _local.refusal = _local.refusal, error_message
    try:
        yield
    finally:
        _local.refusal = outer
