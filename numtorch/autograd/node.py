"""The autograd graph: nodes, and the edges along which gradients flow from an op's results back to its inputs.

References run one way, from a tensor to its node to earlier nodes, and no node holds a tensor that leads back to it.
So a graph has no cycles, and is freed when its last tensor is.
"""

from __future__ import annotations

import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from numtorch.autograd import hooks, observers, streams
from numtorch.autograd.grad_mode import is_grad_enabled
from numtorch.core import Spec, Storage, Tensor, allocate
from numtorch.core.dispatch_keys import SPARSE, WRAPPERS

# The node that takes a tensor's gradient, which of its op's results the tensor is, and the tensor's spec.
Edge = tuple["Node", int, Spec]
Gradients = list[Any]  # a Tensor or None for each result
Hook = Callable[[Tensor], "Tensor | None"]

next_sequence_number = itertools.count().__next__

# Threads may run backward passes into one leaf, and the kernel that adds to its gradient releases the GIL.
_accumulating = threading.RLock()
os.register_at_fork(after_in_child=_accumulating._at_fork_reinit)  # type: ignore[attr-defined]


class Node:
    """The backward step of one op."""

    __slots__ = (
        "_edges", "_sequence_number", "_saved", "_result_count", "_hooks", "_streams", "_metadata", "__weakref__",
    )  # fmt: skip
    _holds_tensors = False  # whether `_saved` is dropped after a backward pass
    _saved_tensor_places: tuple[int, ...] = ()  # in `_saved`, for hooks to pack
    _is_opaque = False  # a user's: it runs even if no gradient arrives, and a view that it made cannot be derived anew

    def __init__(self, edges: tuple[Edge | None, ...], saved: Any = (), result_count: int = 1) -> None:
        self._edges = edges  # one for each differentiable input, None where no gradient is wanted
        self._sequence_number = next_sequence_number()
        self._saved = saved
        self._result_count = result_count
        self._hooks: dict[int | str, dict[Any, Any]] | None = None  # see `hooks`
        if observers.ALL:
            observers.notify(self)

    def _apply(self, gradients: Gradients, edges: Sequence[Edge | None]) -> Sequence[Tensor | None]:
        """From the results' gradients, a gradient for each of `edges` that is not None."""
        raise NotImplementedError

    def _shown(self, gradients: Gradients, targets: Sequence[Edge]) -> Gradients:
        """The results' gradients after their hooks, as the pass's `targets` get them. A compiled graph adds to them."""
        if self._hooks is not None:
            hooks.run_tensor_hooks(self, gradients)
        return gradients

    def name(self) -> str:
        return type(self).__name__

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        return tuple((None, 0) if edge is None else edge[:2] for edge in self._edges)

    @property
    def metadata(self) -> dict[Any, Any]:
        """A dict for users' notes."""
        if not hasattr(self, "_metadata"):
            self._metadata: dict[Any, Any] = {}
        return self._metadata

    def register_prehook(self, hook: Callable[..., Any]) -> hooks.RemovableHandle:
        """Call `hook(grad_outputs)` before this node runs. It may return a tuple to replace them."""
        return hooks.add_hook(hooks.table(self, hooks.BEFORE), hook)

    def register_hook(self, hook: Callable[..., Any]) -> hooks.RemovableHandle:
        """Call `hook(grad_inputs, grad_outputs)` after this node has run. It may return new `grad_inputs`."""
        return hooks.add_hook(hooks.table(self, hooks.AFTER), hook)

    def _sequence_nr(self) -> int:
        return self._sequence_number

    def __call__(self, *gradients: Tensor | None) -> Any:
        """Run this step alone, with no hooks."""
        if len(gradients) != self._result_count:
            raise TypeError(f"{self.name()}: expected {self._result_count} arguments, got {len(gradients)} instead")
        found = tuple(self._apply(list(gradients), self._edges))
        return found[0] if len(found) == 1 else found

    def __repr__(self) -> str:
        return f"<{type(self).__name__} object at {id(self):#x}>"


def _references(gradients: Gradients, index: int) -> tuple[int, int]:
    return sys.getrefcount(gradients[index]), sys.getrefcount(gradients[index]._storage)


class _Probe:
    def __init__(self) -> None:
        self._storage = object()


_UNSHARED = _references([_Probe()], 0)  # measured, because Python versions count temporaries differently


def is_disposable(gradients: Gradients, index: int) -> bool:
    """Whether only this list can reach the gradient's memory, so that it may be kept or overwritten, not copied."""
    return _references(gradients, index) == _UNSHARED and type(gradients[index]._storage) is Storage


class AccumulateGrad(Node):
    """The end of a path: adds what arrives to a leaf's `grad`."""

    __slots__ = ("_leaf",)

    def __init__(self, leaf: Tensor) -> None:
        super().__init__(())
        self._sequence_number = sys.maxsize  # as soon as it is ready, so that gradients do not pile up
        self._streams = streams.CALLERS
        self._leaf = weakref.ref(leaf)

    @property
    def variable(self) -> Tensor | None:
        return self._leaf()

    def name(self) -> str:
        return "torch::autograd::AccumulateGrad"

    def _apply(self, gradients: Gradients, edges: Sequence[Edge | None]) -> Sequence[Tensor | None]:
        leaf = self._leaf()
        if leaf is not None and leaf._edge is not None:
            accumulate(leaf, gradients, 0)
            for hook in hooks.registered(self, hooks.ACCUMULATED) if self._hooks else ():
                if hook(leaf) is not None:
                    raise RuntimeError("a hook that runs after a gradient is accumulated must return None")
        return ()


def _can_add_to(total: Tensor, gradient: Tensor) -> bool:
    return not is_grad_enabled() and (gradient._keys & SPARSE or not total._keys & SPARSE)  # type: ignore[return-value]


def accumulate(tensor: Tensor, gradients: Gradients, index: int) -> None:
    """Add to `tensor.grad`, which gets the tensor's own strides and shares memory with nothing else."""
    spec, given = tensor._spec, gradients[index]._spec
    if spec.shape != given.shape:
        raise RuntimeError(
            f"a gradient of shape {list(given.shape)} reached a tensor whose shape is now {list(spec.shape)}"
        )
    # Equal specs are as a rule one object, but a plan may hold one from before their table was last emptied.
    is_alike = given is spec or (given.strides, given.dtype, given.device, given.math_bits) == (
        spec.strides,
        spec.dtype,
        spec.device,
        spec.math_bits,
    )
    with _accumulating:
        if (total := tensor._grad) is not None:
            tensor._grad = (
                total.add_(gradients[index]) if _can_add_to(total, gradients[index]) else total + gradients[index]
            )
        elif (tensor._keys | gradients[index]._keys) & WRAPPERS:
            tensor._grad = gradients[index].clone()
        elif is_alike and spec.is_dense and gradients[index]._base is None and is_disposable(gradients, index):
            tensor._grad = gradients[index]
        else:
            tensor._grad = allocate(spec if spec.is_dense else spec.reshaped(spec.shape)).copy_(gradients[index])
