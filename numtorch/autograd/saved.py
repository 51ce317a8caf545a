"""Tensors kept for the backward pass.

A node keeps a tensor's fields, not the tensor, which may come to point at that very node. It also keeps the version,
so that a later in-place write is an error rather than a wrong gradient.
"""

from __future__ import annotations

from typing import Any

from numtorch.autograd.node import Edge, Node
from numtorch.core.dispatch_keys import AUTOGRAD
from numtorch.core.spec import Spec
from numtorch.core.storage import Storage
from numtorch.core.tensor import Tensor, wrap

# The last field is an input's edge, or a result's number, or None if it needs no gradient.
SavedTensor = tuple[Spec, Storage, int, int, Edge | int | None]


def save_source(tensor: str, history: str) -> str:
    """The expression that saves a tensor. Generated code has it inline."""
    return f"({tensor}._spec, {tensor}._storage, {tensor}._ptr, {tensor}._storage._version, {history})"


def save(tensor: Tensor, history: Edge | int | None) -> SavedTensor:
    return tensor._spec, tensor._storage, tensor._ptr, tensor._storage._version, history


def restore(node: Node, saved: Any) -> Any:
    """The tensor that was saved. A number or None stands for itself."""
    if type(saved) is not tuple:
        return saved
    spec, storage, ptr, version, history = saved
    if storage._version != version:
        raise RuntimeError(
            f"a tensor that {node.name()} needs for its gradient has been modified by an inplace operation: "
            f"[{spec.dtype} {list(spec.shape)}] is at version {storage._version}; expected version {version}"
        )
    tensor = wrap(spec, storage, ptr)
    if history is not None:
        tensor._edge = (node, history, spec) if type(history) is int else history
        tensor._keys |= AUTOGRAD
    return tensor


def already_freed(node: Node) -> RuntimeError:
    return RuntimeError(
        f"trying to backward through the graph a second time: the tensors that {node.name()} saved were freed by the "
        "first backward() or grad(). Pass retain_graph=True to that call."
    )
