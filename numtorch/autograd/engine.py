"""The backward pass: count each node's dependencies, then run nodes from a ready queue, latest first.

It runs on the calling thread, keeps all its state in locals, and never recurses over the graph.
"""

from __future__ import annotations

import operator
import sys
import threading
from collections.abc import Callable, Container, Sequence
from heapq import heappop, heappush
from typing import Any

from numtorch.autograd import anomaly_mode, grad_mode, hooks, streams
from numtorch.autograd.node import AccumulateGrad, Edge, Gradients, Node, is_disposable
from numtorch.core import Spec, Tensor, shapes
from numtorch.core.dispatch_keys import AUTOGRAD, WRAPPERS, local
from numtorch.dtypes import HALVES, DType

_node_of = operator.itemgetter(0)
_SHALLOW, _DEEPEST = 8, 4096  # of backward passes within each other; more could overflow the C stack


class GraphRoot(Node):
    """Feeds the given gradients into the graph."""

    __slots__ = ()

    def _apply(self, gradients: Gradients, edges: Sequence[Edge | None]) -> Sequence[Tensor | None]:
        return self._saved


def _count_dependencies(root: Node) -> dict[Node, int]:
    counts: dict[Node, int] = {}
    pending = [root]
    while pending:
        for edge in pending.pop()._edges:
            if edge is not None:
                node = edge[0]
                if node in counts:
                    counts[node] += 1
                else:
                    counts[node] = 1
                    pending.append(node)
    return counts


def _prune(root: Node, counts: dict[Node, int], ends: Container[Node]) -> dict[Node, list[Edge | None]]:
    """For each node, its edges, less those that lead to no target. Empty if all lead to one."""
    for node in counts:
        if node not in ends and not any(node._edges):
            break
    else:
        return {}
    order, waiting = [root], dict(counts)
    for node in order:
        for edge in node._edges:
            if edge is not None:
                waiting[edge[0]] -= 1
                if not waiting[edge[0]]:
                    order.append(edge[0])
    kept: dict[Node, list[Edge | None]] = {}
    for node in reversed(order):
        kept[node] = [edge if edge and (edge[0] in ends or any(kept[edge[0]])) else None for edge in node._edges]
    return kept


def _fit(gradient: Tensor, spec: Spec, node: Node) -> Tensor:
    """Undo the forward op's broadcasting, promotion and moves between devices."""
    given = gradient._spec
    if given.math_bits:  # some formulas read memory themselves
        gradient = gradient.clone()
    if given.shape != spec.shape:
        if not shapes.expands_to(spec.shape, given.shape):
            raise RuntimeError(
                f"{type(node).__name__} gave a gradient of shape {list(given.shape)} for a {list(spec.shape)} input"
            )
        gradient = gradient.sum_to_size(spec.shape)
    if given.dtype is not spec.dtype:
        gradient = (gradient if spec.dtype.is_complex else gradient.real).to(spec.dtype)
    return gradient if given.device is spec.device else gradient.to(spec.device)


class Task:
    """One backward pass, as hooks and users' nodes may see it."""

    __slots__ = ("_counts", "_pruned", "_captured", "accumulates", "callbacks", "outer", "depth", "__weakref__")

    def __init__(self, counts: dict[Node, int], pruned: dict[Node, Any] | None, captured: dict[Node, Any]) -> None:
        self._counts, self._pruned, self._captured = counts, pruned, captured
        self.accumulates = pruned is None  # into leaves' `grad`, as `backward` does and `grad` does not
        self.callbacks: list[Callable[[], None]] = []  # for its end
        self.outer = _local.task  # the pass from which this one was started, as a reentrant checkpoint does
        self.depth: int = 0 if self.outer is None else self.outer.depth + 1

    @property
    def has_targets(self) -> bool:
        return self._pruned is not None

    def reaches(self, node: Any) -> bool:
        return node in self._counts and (not self._pruned or node in self._captured or any(self._pruned[node]))


class _PerThread(threading.local):
    task: Task | None = None


_local = _PerThread()


def is_running() -> bool:
    return _local.task is not None


def current_task() -> Task:
    if _local.task is None:
        raise RuntimeError("this can be called only during a backward pass")
    return _local.task


def _runs_as_target(node: Node) -> bool:
    """Whether a node at which `backward(inputs=)` stops has work to do: for a leaf, or for its hooks."""
    return type(node) is AccumulateGrad or hooks.is_watched(node)


def _make_room(task: Task) -> int:
    """Raise Python's recursion limit by the frames between this pass and the outer one. Returns how many they are."""
    if task.depth > _DEEPEST:
        raise RecursionError(f"more than {_DEEPEST} backward passes were started within each other")
    frame, count = sys._getframe(2), 1
    while frame.f_code is not execute.__code__ and frame.f_back:
        frame, count = frame.f_back, count + 1
    count *= 2  # a call through C may count too
    sys.setrecursionlimit(sys.getrecursionlimit() + count)
    return count


def run_watched(node: Node, inputs: Gradients, edges: Sequence[Edge | None]) -> Gradients:
    """The slow way to run a node: with its hooks, and with anomaly detection."""
    hooks.run_node_hooks(node, hooks.BEFORE, inputs)
    outputs: Gradients = [None] * len(edges)
    # A hook that will see the inputs holds them now, so that none is taken for disposable.
    seen = tuple(inputs) if hooks.registered(node, hooks.AFTER) else ()
    try:
        if node._is_opaque or not inputs or any(each is not None for each in inputs):
            outputs[:] = node._apply(inputs, edges)
        for number, edge in enumerate(edges):
            outputs[number] = None if edge is None or outputs[number] is None else _fit(outputs[number], edge[2], node)
        if anomaly_mode.is_enabled:
            anomaly_mode.check(node, outputs)
    except Exception as error:
        if anomaly_mode.is_enabled:
            anomaly_mode.explain(node, error)
        raise
    hooks.run_node_hooks(node, hooks.AFTER, outputs, seen)
    return outputs


def execute(
    roots: Sequence[Edge],
    gradients: Sequence[Tensor],
    retain_graph: bool,
    create_graph: bool,
    targets: Sequence[Edge] | None = None,
    accumulates: bool = False,
) -> Gradients:
    """Run the graph below `roots` into the leaves' `grad`. With `targets`, return their gradients instead.

    If it still `accumulates`, the leaves among them get theirs within the pass, where their hooks expect that.
    """
    root = GraphRoot(tuple(roots), gradients)
    counts = _count_dependencies(root)
    captured: dict[Node, Gradients | None] = dict.fromkeys(map(_node_of, targets)) if targets else {}
    pruned = None if targets is None else _prune(root, counts, captured)
    buffers: dict[Node, Gradients] = {root: []}
    ready: list[tuple[int, int, Node]] = [(0, 0, root)]
    widened: dict[Node, dict[int, DType]] = {}  # the buffers that hold sums of halves in float32
    arrivals = 0  # breaks ties in the queue
    tracker = streams.runtime and streams.StreamTracker()
    outer_task, task, is_watched = _local.task, Task(counts, pruned, captured), anomaly_mode.is_enabled
    state = local.keys
    was_enabled, extra_frames = state.allowed & AUTOGRAD, 0
    try:
        task.accumulates |= accumulates
        _local.task = task
        grad_mode.switch(create_graph)
        if task.depth > _SHALLOW:
            extra_frames = _make_room(task)
        while ready:
            node = heappop(ready)[2]
            inputs = buffers.pop(node, None)
            edges = pruned[node] if pruned else node._edges
            outputs: Gradients = []
            if inputs is None and node._is_opaque:
                inputs = [None] * node._result_count
            if inputs is not None:
                if tracker:
                    tracker.enter(node)
                if widened and node in widened:
                    for index, dtype in widened.pop(node).items():
                        inputs[index] = inputs[index].to(dtype)
                if node._hooks is not None or node in captured:
                    inputs = node._shown(inputs, targets or ())
                    if node in captured:
                        captured[node] = list(inputs)
                if pruned is None or any(edges) or (accumulates and node in captured and _runs_as_target(node)):
                    if node._hooks is None and not is_watched:
                        outputs += node._apply(inputs, edges)
                    else:
                        outputs = run_watched(node, inputs, edges)
                    if node._holds_tensors and not retain_graph:
                        node._saved = None
                del inputs
            for number, edge in enumerate(edges):
                if edge is None:
                    continue
                target, index, spec = edge
                if outputs and outputs[number] is not None:
                    if outputs[number]._spec is not spec:
                        outputs[number] = _fit(outputs[number], spec, node)
                    if tracker:
                        tracker.hand_over(outputs[number], target)
                    buffer = buffers.get(target)
                    if buffer is None:
                        buffer = buffers[target] = [None] * target._result_count
                    if buffer[index] is None:
                        buffer[index] = outputs[number]
                    elif spec.dtype in HALVES and (counts[target] > 1 or target in widened):  # not for a lone pair
                        widened.setdefault(target, {})[index] = spec.dtype
                        buffer[index] = buffer[index].float() + outputs[number]
                    else:
                        buffer[index] = _add(buffer, index, outputs, number, not (create_graph or tracker))
                    if tracker:
                        tracker.enter(node)
                waiting = counts[target] = counts[target] - 1
                if not waiting:
                    arrivals += 1
                    heappush(ready, (-target._sequence_number, arrivals, target))
        for callback in task.callbacks:
            callback()
    finally:
        _local.task = outer_task
        state.allowed = state.allowed & ~AUTOGRAD | was_enabled  # no call, which Ctrl-C could cut short
        if extra_frames:
            sys.setrecursionlimit(sys.getrecursionlimit() - extra_frames)
        if tracker:
            tracker.finish()
    results = [found[index] if (found := captured[node]) else None for node, index, _ in targets or ()]
    return tracker.for_caller(results) if tracker else results


def _add(buffer: Gradients, index: int, outputs: Gradients, number: int, may_overwrite: bool) -> Tensor:
    """The sum of two gradients, in the memory of one of them if nothing else can see it."""
    if may_overwrite and not (buffer[index]._keys | outputs[number]._keys) & WRAPPERS:
        # Not if a graph is being built, or if another stream may still have to read it
        if outputs[number]._spec.is_dense and is_disposable(outputs, number):
            return outputs[number].add_(buffer[index])
        if buffer[index]._spec.is_dense and is_disposable(buffer, index):
            return buffer[index].add_(outputs[number])
    return buffer[index] + outputs[number]
