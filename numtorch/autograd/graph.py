"""The graph, as users may see and change it."""

from __future__ import annotations

import importlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from numtorch.autograd import engine
from numtorch.autograd.backward import GradientEdge, edges_of
from numtorch.autograd.hooks import RemovableHandle
from numtorch.autograd.node import Node
from numtorch.autograd.saved_hooks import disable_saved_tensors_hooks, save_on_cpu, saved_tensors_hooks
from numtorch.core import Tensor

__all__ = [
    "GradientEdge", "Node", "allow_mutation_on_saved_tensors", "disable_saved_tensors_hooks", "get_gradient_edge",
    "increment_version", "register_multi_grad_hook", "save_on_cpu", "saved_tensors_hooks",
]  # fmt: skip


def get_gradient_edge(tensor: Tensor) -> GradientEdge:
    """Where this tensor's gradient arrives. `grad` takes it in the tensor's place, and it keeps no data alive."""
    return GradientEdge(*edges_of("get_gradient_edge", "its arguments", [tensor])[0])


def increment_version(tensor: Tensor | Iterable[Tensor]) -> None:
    """Tell autograd of a write that it could not see, such as one through a pointer."""
    for each in [tensor] if isinstance(tensor, Tensor) else tensor:
        each._storage._announce_write()
        each._storage._version += 1


def allow_mutation_on_saved_tensors() -> Any:
    """Inside the block, a saved tensor is copied just before it is written to. Run `backward` inside it too."""
    return importlib.import_module("numtorch.utils._saved_copies").copying_on_write()


class _Handles(RemovableHandle):
    def __init__(self, handles: Iterable[RemovableHandle]) -> None:
        self._handles = list(handles)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()


def register_multi_grad_hook(
    tensors: Sequence[Tensor], fn: Callable[[Any], None], *, mode: str = "all"
) -> RemovableHandle:
    """Once in each backward pass, call `fn` with all the tensors' gradients; or with `mode="any"`, with the first."""
    if mode not in ("all", "any"):
        raise ValueError(f"register_multi_grad_hook(): mode must be 'all' or 'any', got {mode!r}")
    nodes = [weakref.ref(edge[0]) for edge in edges_of("register_multi_grad_hook", "tensors", list(tensors))]
    arrived: weakref.WeakKeyDictionary[engine.Task, dict[int, Any]] = weakref.WeakKeyDictionary()

    def hook_for(number: int) -> Callable[[Tensor], None]:
        def hook(gradient: Tensor) -> None:
            task = engine.current_task()
            gradients = arrived.setdefault(task, {})
            gradients[number] = gradient
            if mode == "any" and len(gradients) == 1:
                fn(gradient)
            elif mode == "all" and len(gradients) == sum(task.reaches(node()) for node in nodes):
                fn([gradients.get(place) for place in range(len(nodes))])

        return hook

    return _Handles(tensor.register_hook(hook_for(number)) for number, tensor in enumerate(tensors))
