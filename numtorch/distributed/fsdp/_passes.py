"""When a unit's parameters are gathered and freed, and its gradients reduced.

A forward pass puts the gathered parameters in the modules, as results of one node. That node gets all their gradients,
and starts the reduce-scatter. It adds the results to the shards' gradients itself, later; its edges to them only tell
whether a pass wants them. To free the parameters between the passes, what autograd saved of them is replaced by a
promise to gather them again. Whatever else holds one keeps it alive, so no tensor is left without its memory.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Sequence
from typing import Any

from numtorch.autograd import engine, is_grad_enabled, saved
from numtorch.autograd.node import Edge, Gradients, Node, next_sequence_number
from numtorch.autograd.views import edge_of
from numtorch.core import Storage, Tensor
from numtorch.core.pytree import map_tensors
from numtorch.distributed._reducer import outermost_task
from numtorch.distributed._trees import results_in
from numtorch.distributed.fsdp._transfers import Reduction, Withheld, packed
from numtorch.distributed.fsdp._unit import Unit
from numtorch.distributed.tensor._dtensor import DTensor, as_gradient
from numtorch.dtypes import DType, promote_types


class _Progress:
    """Of the forward pass and the backward pass that are running."""

    def __init__(self) -> None:
        self.depth = 0
        self.outermost: Unit | None = None
        self.models: dict[Unit, None] = {}  # the outermost units that the backward pass has entered
        self.last_started: Unit | None = None
        self.last_ended: Use | None = None
        self.prefetching: list[Unit] = []
        self.open: list[Use] = []  # those whose backward passes have begun
        self.reduction: Reduction | None = None
        self.task: weakref.ref[engine.Task] | None = None

    def prefetch(self, units: Sequence[Unit]) -> None:
        for unit in units:
            unit.prefetch()
        self.prefetching += units

    def drop_prefetched(self) -> None:
        while self.prefetching:
            self.prefetching.pop().drop_prefetched()

    def finish_reduction(self) -> None:
        reduction, self.reduction = self.reduction, None
        if reduction is not None:
            reduction.finish()

    def reduce(self, shards: Sequence[DTensor], rows: Tensor, has_all: bool = False) -> None:
        self.finish_reduction()
        self.reduction = Reduction(shards, rows, has_all)

    def reduce_withheld(self, unit: Unit) -> None:
        while unit.syncs and unit.withheld:
            self.reduce((withheld := unit.withheld.pop(0)).shards, withheld.rows())

    def join_backward(self) -> None:
        if self.task is None or self.task() is not outermost_task():
            self.abandon_backward()
            self.task = weakref.ref(task := outermost_task())
            task.callbacks.append(self.end_backward)

    def abandon_backward(self) -> None:
        """After one that ended in an error. By now, its gradients may have been cleared for another step."""
        if self.task is not None:
            self.reduction, self.models = None, {}
            self.end_backward()

    def end_backward(self) -> None:
        self.task = None
        for use in list(self.open):
            use.close()
        self.drop_prefetched()
        models, self.models = self.models, {}
        for model in models:  # some of their units may have run only in passes that did not sync
            for unit in model, *model.inner.values():
                self.reduce_withheld(unit)
        self.finish_reduction()


_progress = _Progress()


class ReduceScatterBackward(Node):
    __slots__ = ()
    _is_opaque = True  # all ranks must take part, whatever they used

    def _apply(self, gradients: Gradients, edges: Sequence[Edge | None]) -> Sequence[Tensor | None]:
        use: Use = self._saved
        gradients[:] = [each if edge else None for each, edge in zip(gradients, edges, strict=True)]
        unit, has_all = use.unit, all(each is not None for each in gradients)
        _progress.join_backward()
        if use.task is not None and use.task() is engine.current_task():  # and not a reentrant checkpoint's
            use.close()
        _progress.finish_reduction()
        rows = packed(use.trained, gradients, use.reduce_dtype, unit.device)
        if not engine.current_task().accumulates:
            pairs = zip(use.trained, Reduction(use.trained, rows, has_all).result(), strict=True)
            return [None if local is None else as_gradient(shard, local) for shard, local in pairs]
        _progress.models[use.model] = None
        if earlier := next((each for each in unit.withheld if each.is_for(use.trained)), None):
            unit.withheld.remove(earlier)
            rows = earlier.rows().add_(rows.detach())
        if unit.syncs:
            _progress.reduce(use.trained, rows, has_all)
        else:
            unit.withheld.append(Withheld(use.trained, rows, unit.obeys_zero_grad))
        return [None] * len(edges)


class _Regathered(saved.Deferred):
    __slots__ = ("_use", "_number", "_spec", "_offset", "_history")

    def __init__(self, use: Use, number: int, fields: saved.SavedTensor) -> None:
        self._use, self._number, (self._spec, _, self._offset, _, self._history, _) = use, number, fields

    def restore(self, node: Node) -> Tensor:
        whole = self._use.open()[self._number]
        return saved.with_history(self._spec, whole._storage, whole._ptr + self._offset, self._history, node)


def _cast(tree: Any, dtype: DType | None) -> Any:
    return tree if dtype is None else map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, tree)


class Use:
    """One call of a unit's module, and the backward pass for it."""

    def __init__(self, unit: Unit) -> None:
        self.unit, self.is_outermost = unit, _progress.depth == 0
        self.model = unit if self.is_outermost else _progress.outermost or unit
        _progress.outermost = self.model
        if self.model is not unit:
            self.model.inner[id(unit)] = unit
        self.task: weakref.ref[engine.Task] | None = None  # that has opened it
        self._earlier: Use | None = None
        self._wholes: list[Tensor] | None = unit.gathered()
        self._versions = [each._version for each in self._wholes]
        self._start = self._end = next_sequence_number()
        shards = unit.shards()
        self._numbers = [number for number, each in enumerate(shards) if each.requires_grad and is_grad_enabled()]
        self.trained = [shards[number] for number in self._numbers]
        node = ReduceScatterBackward(tuple(each._edge for each in self.trained), self, len(self.trained))
        self._node = weakref.ref(node)
        if self.trained:
            dtypes = {self._wholes[number].dtype for number in self._numbers}
            self.reduce_dtype = unit.precision.reduce_dtype or functools.reduce(promote_types, dtypes)
        self._show(self._wholes)

    def _show(self, wholes: list[Tensor]) -> None:
        node, results = self._node(), {number: result for result, number in enumerate(self._numbers)}
        shown = [
            saved.with_history(each._spec, each._storage, each._ptr, results.get(number) if node else None, node)  # type: ignore[arg-type]
            for number, each in enumerate(wholes)
        ]
        self.unit.show(shown, by=self)

    def end_forward(self, outputs: list[Tensor]) -> None:
        unit, self._end = self.unit, next_sequence_number()
        reshards = not self.is_outermost if unit.reshards is None else unit.reshards
        edges = [edge for each in outputs if (edge := edge_of(each))]
        if unit.pinned is not None and not (reshards or edges):
            unit.show(unit.pinned)
        else:
            unit.unpin()
        if reshards:
            self._forget_wholes({edge[0] for edge in edges})
        for each in outputs:
            each.register_hook(self._on_gradient)
        self._earlier, _progress.last_ended = _progress.last_ended, self if edges else _progress.last_ended

    def _on_gradient(self, gradient: Tensor) -> None:
        self.open()

    def _without_wholes(self, value: Any, numbers: dict[Storage, int]) -> Any:
        if type(value) not in (tuple, list):
            return value
        if len(value) == 6 and type(value[1]) is Storage:
            return _Regathered(self, numbers[value[1]], value) if value[1] in numbers else value
        return type(value)([self._without_wholes(each, numbers) for each in value])

    def _forget_wholes(self, last: set[Node]) -> None:
        """One that the module wrote to stays, because gathering it again would lose that."""
        wholes, self._wholes = self._wholes or [], None
        numbers = {each._storage: n for n, each in enumerate(wholes) if each._version == self._versions[n]}
        pending = list(last)
        while pending:
            if self._start < (node := pending.pop())._sequence_number < sys.maxsize:
                node._saved = self._without_wholes(node._saved, numbers)
                below = {edge[0] for edge in node._edges if edge} - last
                last |= below
                pending += below

    def open(self) -> list[Tensor]:
        """For the backward pass. The modules show the parameters too, since a checkpoint may run them again."""
        if self.task is None or self._wholes is None:
            _progress.join_backward()
            # The engine runs later nodes first, so it has finished with what came after this.
            for other in [each for each in _progress.open if each._start > self._end]:
                other.close()
            self._wholes = self.unit.gathered() if self._wholes is None else self._wholes
            self._show(self._wholes)
            self.task = weakref.ref(engine.current_task())
            _progress.open.append(self)
            is_needed = self._earlier is not None and self._earlier._wholes is None and self._earlier.task is None
            _progress.prefetch(self.unit.prefetches.get("backward", [self._earlier.unit] if is_needed else []))  # type: ignore[union-attr]
        return self._wholes

    def close(self) -> None:
        self._wholes = self.task = None
        _progress.open.remove(self)
        if self.unit.shown_by is self:
            self.unit.show(None)


def begin_forward(unit: Unit, args: Any, kwargs: Any) -> tuple[Use | None, Any, Any]:
    """No use if the parameters are in place, as when a checkpoint runs the module again."""
    is_in_backward, use = engine.is_running(), None
    if not is_in_backward:
        _progress.abandon_backward()
    if unit.device.type == "cuda" and not _progress.depth:
        args, kwargs = map_tensors(lambda each: each.to(unit.device), (args, kwargs))
    if unit.precision.cast_forward_inputs:
        args, kwargs = _cast((args, kwargs), unit.precision.param_dtype)
    if unit.shown_by is None:
        use = Use(unit)
        _progress.depth += 1
        if not is_in_backward:
            # Units are expected in the order of the last pass.
            following, unit.next_in_forward = unit.next_in_forward and unit.next_in_forward(), None
            _progress.prefetch(unit.prefetches.get("forward", [following] if following else []))
            if _progress.last_started is not None:
                _progress.last_started.next_in_forward = weakref.ref(unit)
            _progress.last_started = unit
    return use, args, kwargs


def end_forward(unit: Unit, use: Use | None, output: Any) -> Any:
    output = _cast(output, unit.precision.output_dtype)
    if use is not None:
        _progress.depth -= 1
        use.end_forward(results_in(output))
        if use.is_outermost:
            _progress.last_started = _progress.last_ended = _progress.outermost = None
            if not engine.is_running():
                _progress.drop_prefetched()
    return output
