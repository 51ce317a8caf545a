"""Tensors kept for the backward pass.

A node keeps a tensor's fields, not the tensor, which may come to point at that very node. It also keeps the version,
so that a later in-place write is an error rather than a wrong gradient.
"""

from __future__ import annotations

from typing import Any

from numtorch.autograd import hooks
from numtorch.autograd.node import AccumulateGrad, Edge, Node
from numtorch.core import Spec, Storage
from numtorch.core.dispatch_keys import AUTOGRAD, WRAPPERS, local
from numtorch.core.levels import LevelTensor
from numtorch.core.tensor import Tensor, wrap, wrap_at

# An input's edge, or a result's number, or None if it needs no gradient.
History = Edge | int | None
# Spec, storage, offset, version and history. Last is what leads to an input, in case its `data` is replaced: its edge,
# or the tensor itself if it has none.
SavedTensor = tuple[Spec, Storage, int, int, History, Edge | Tensor | None]


def save_source(tensor: str, history: str, follows_data: bool = False) -> str:
    """The expression that saves a tensor. Generated code has it inline."""
    origin = f"{tensor}._edge or {tensor}" if follows_data else "None"
    return f"({tensor}._spec, {tensor}._storage, {tensor}._offset, {tensor}._storage._version, {history}, {origin})"


def save(tensor: Tensor, history: History, follows_data: bool = False) -> SavedTensor:
    origin = (tensor._edge or tensor) if follows_data else None
    return tensor._spec, tensor._storage, tensor._offset, tensor._storage._version, history, origin


class Deferred:
    """Stands in the place of a SavedTensor, and knows how to get the tensor back."""

    __slots__ = ()

    def restore(self, node: Node) -> Tensor:
        raise NotImplementedError


class Whole(Deferred):
    """A wrapper, whose fields do not lead to its elements."""

    __slots__ = ("tensor", "version", "history")

    def __init__(self, tensor: Tensor, history: History) -> None:
        self.tensor, self.version, self.history = tensor._shallow_copy(), tensor._storage._version, history

    def restore(self, node: Node) -> Tensor:
        kept: Any = self.tensor
        check_version(node, kept._spec, kept._storage, self.version)
        if isinstance(kept, LevelTensor) and kept._level not in local.keys.levels:
            return kept._value  # the backward pass of a `func.grad` runs on the levels below it
        return attach_history(kept._shallow_copy(), self.history, node)


def save_whole(tensor: Tensor, history: History, follows_data: bool = False) -> SavedTensor | Whole:
    return Whole(tensor, history) if tensor._keys & WRAPPERS else save(tensor, history, follows_data)


def stands_for(kept: Any, tensor: Tensor) -> bool:
    """Whether this is what a node has saved of the tensor."""
    if type(kept) is tuple:
        return len(kept) == 6 and kept[1] is tensor._storage and kept[0] is tensor._spec and kept[2] == tensor._offset
    original = getattr(kept, "tensor", None)
    return original is not None and stands_for(save(original, None), tensor)


def check_version(node: Node, spec: Spec, storage: Storage, version: int) -> None:
    if storage._version != version:
        raise RuntimeError(
            f"a tensor that {type(node).__name__} needs for its gradient has been modified by an inplace operation: "
            f"[{spec.dtype} {list(spec.shape)}] is at version {storage._version}; expected version {version}"
        )


def attach_history(tensor: Tensor, history: History, node: Node) -> Tensor:
    if history is not None:
        tensor._edge = (node, history, tensor._spec) if type(history) is int else history
        tensor._keys |= AUTOGRAD
    return tensor


def with_history(spec: Spec, storage: Storage, ptr: int, history: History, node: Node) -> Tensor:
    return attach_history(wrap(spec, storage, ptr), history, node)


def restore(node: Node, saved: Any) -> Any:
    """The tensor that was saved. A number or None stands for itself."""
    if type(saved) is not tuple:
        return saved.restore(node) if isinstance(saved, Deferred) else saved
    spec, storage, offset, version, history, origin = saved
    if type(origin) is tuple:
        maker = origin[0]
        if type(maker) is AccumulateGrad:
            origin = maker._leaf()
        else:
            origin = maker._hooks.get(hooks.NEW_DATA, {}).get(origin[1]) if maker._hooks else None
    # What a hook unpacked has the edge of the tensor that it stands for, but never had its memory.
    if origin is not None and (origin._storage is storage or origin._storage._succeeds(storage)):
        spec, storage, offset = origin._spec, origin._storage, origin._offset
    if storage._version != version:
        check_version(node, spec, storage, version)
    tensor = wrap_at(spec, storage, offset)
    if history is not None:  # `with_history`, inline
        tensor._edge = (node, history, spec) if type(history) is int else history
        tensor._keys |= AUTOGRAD
    return tensor


def saved_property(place: int, is_tensor: bool) -> property:
    """For a node's `_saved_<name>`."""

    def read(node: Node) -> Any:
        if node._saved is None:
            raise already_freed(node)
        value = node._saved[place]
        if not is_tensor:
            return value
        return tuple(restore(node, each) for each in value) if type(value) is list else restore(node, value)

    return property(read)


def already_freed(node: Node) -> RuntimeError:
    return RuntimeError(
        f"trying to backward through the graph a second time: the tensors that {type(node).__name__} saved were freed "
        "by the first backward() or grad(). Pass retain_graph=True to that call."
    )
