"""Reverse mode as a function transform. See Note [Levels].

A tensor has one edge, so a `grad` inside another transform wraps tensors, and records its graph on the wrappers with
the ops' own Autograd kernels. Its backward pass runs on the values, where the outer transforms see it. The outermost
`grad` needs no level: it uses the plain graph, and so runs as fast as `backward` does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numtorch.autograd import engine, grad_mode
from numtorch.autograd.node import Edge, Node
from numtorch.autograd.views import edge_of
from numtorch.core import Tag, Tensor, dispatcher, levels
from numtorch.core.dispatch_keys import AUTOGRAD, TRACKED, DispatchKey, DispatchKeySet, local
from numtorch.core.dispatcher import OperatorEntry
from numtorch.core.levels import Arguments, Level, LevelTensor, dispatch, map_arguments, map_results, mark_views


class GradTrackingTensor(LevelTensor):
    __slots__ = ()
    _kind = "a tensor that a function transform differentiates"


def _value_of(tensor: Any) -> Any:
    return tensor._value if type(tensor) is GradTrackingTensor and tensor._level is local.keys.levels[-1] else tensor


class GradLevel(Level):
    def __init__(self) -> None:
        super().__init__()
        self.is_recorded_below = grad_mode.is_grad_enabled()

    def wrap(self, value: Tensor) -> Tensor:
        return GradTrackingTensor._of(value, self, value._spec) if value._spec.is_differentiable else value

    def lift(self, tensor: Tensor) -> Tensor:
        """A tensor from outside keeps one wrapper, which holds the history of what is written to it."""
        if (type(tensor) is GradTrackingTensor and tensor._level is self) or not tensor._spec.is_differentiable:
            return tensor
        notes = self.notes
        if (lifted := notes.get(id(tensor))) is None or lifted._spec is not tensor._spec:
            lifted = notes[id(tensor)] = self.wrap(tensor)
            if tensor._base is not None and tensor._base._spec.is_differentiable:
                mark_views(lifted, self.lift(tensor._base))
                lifted._base_edge = None
        return lifted

    def process(self, op: OperatorEntry, keys: DispatchKeySet, arguments: Arguments) -> Any:
        state = local.keys
        lifted, outer = map_arguments(self.lift, op, arguments), state.grad_mode_of_call
        try:
            state.grad_mode_of_call = mode = state.allowed & AUTOGRAD
            result = op.lookup(int(keys) | mode | TRACKED)(*lifted)
        finally:
            state.grad_mode_of_call = outer
        return arguments[0] if op.writes and result is lifted[0] else result

    process_composite = process

    def on_values(self, mode: int, function: Callable[..., Any], *arguments: Any) -> Any:
        """`below`, in the grad mode that both the program and this level's caller allow."""
        state = local.keys
        allowed = state.allowed
        try:
            state.allowed = allowed | AUTOGRAD if mode and self.is_recorded_below else allowed & ~AUTOGRAD
            return self.below(function, *arguments)
        finally:
            state.allowed = allowed


def _for_tracked_key(op: OperatorEntry, keys: DispatchKeySet, *arguments: Any) -> Any:
    state = local.keys
    level, values = state.levels[-1], map_arguments(_value_of, op, arguments)
    result = level.on_values(state.grad_mode_of_call, dispatch, op, *values)
    if op.writes and result is values[0]:
        return arguments[0]
    result = map_results(level.wrap, result)
    if Tag.view in op.tags and not op.hides_base and level.owns(arguments[0]):
        mark_views(result, arguments[0])
    return result


dispatcher.register_fallback(DispatchKey.Tracked, _for_tracked_key)


class Linearization:
    """One run of a function, from which cotangents can then be pulled back to its primals."""

    def __init__(self) -> None:
        self.level = GradLevel() if levels.current() else None
        self._was_enabled = grad_mode.is_grad_enabled()
        self._targets: list[Edge] = []
        self._private: set[Node] = set()  # the nodes that lead to no leaf but its own
        self._is_seen_outside = False
        self.roots: list[Edge | None] = []

    def track(self, primal: Tensor) -> Tensor:
        """The tensor to call the function with."""
        if self.level:
            tracked = self.level.wrap(levels.alive(primal)).requires_grad_()
        elif primal.requires_grad and self._was_enabled:
            tracked = primal.view_as(primal)
        else:
            tracked = primal.detach().requires_grad_()
            self._private.add(tracked._edge[0])
        self._targets.append(tracked._edge)
        return tracked

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with grad_mode.inference_mode(False):  # which turns grad mode on, whatever the caller has
            if self.level is None:
                return function(*arguments)
            with self.level:
                return function(*arguments)

    def _is_private(self, edge: Edge) -> bool:
        found, pending = set[Node](), [edge[0]]
        while pending:
            if (node := pending.pop()) not in self._private and node not in found:
                if not node._edges:
                    return False
                found.add(node)
                pending += [each[0] for each in node._edges if each]
        self._private |= found
        return True

    def release(self, result: Tensor) -> Tensor:
        """A tensor that the function returned, as its caller is to see it."""
        if self.level:
            return result._value if self.level.owns(result) else result
        edge = edge_of(result)
        return result.detach() if edge and (not self._was_enabled or self._is_private(edge)) else result

    def output(self, result: Tensor) -> Tensor:
        """`release`, for a result that gets a cotangent."""
        self.roots.append(edge_of(self.level.lift(result) if self.level else result))
        released = self.release(result)
        self._is_seen_outside |= released.requires_grad
        return released

    def close(self) -> None:
        if self.level:
            self.level.close()

    def pull_back(self, cotangents: Sequence[Tensor | None], retain_graph: bool, create_graph: bool) -> list[Any]:
        """A gradient for each primal, or None for one that no output depends on."""
        live = [(root, seed) for root, seed in zip(self.roots, cotangents, strict=True) if root and seed is not None]
        if not live:
            return [None] * len(self._targets)
        roots, seeds = zip(*live, strict=True)
        if create_graph and not self.level and not self._is_seen_outside:
            create_graph = any(each.requires_grad for seed in seeds for each in levels.layers(seed))
        return engine.execute(roots, seeds, retain_graph or create_graph, create_graph, self._targets)


def linearized(function: Callable[..., Sequence[Any]], primals: Sequence[Tensor]) -> tuple[list[Any], Linearization]:
    """The results of a function that takes tensors and gives a flat list, and what pulls back from those."""
    run = Linearization()
    try:
        results = list(run.call(function, *map(run.track, primals)))
        for number, each in enumerate(results):
            if isinstance(each, Tensor):
                results[number] = run.output(each)
            else:
                run.roots.append(None)
    finally:
        run.close()
    return results, run
