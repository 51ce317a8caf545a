"""Averaging gradients over ranks, a bucket at a time, while the backward pass goes on.

All ranks must start their buckets in one order. At first that is the reverse of the parameters'. From the second step
on it is the order in which the first rank's gradients came.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from array import array
from bisect import bisect
from collections.abc import Callable, Sequence
from typing import Any

from numtorch import dtypes
from numtorch.aten.tensor.construction import tensor
from numtorch.autograd import engine, no_grad
from numtorch.autograd.hooks import RemovableHandle
from numtorch.core import Tensor, allocate, wrap
from numtorch.distributed._collectives import all_reduce, broadcast
from numtorch.distributed._group import ProcessGroup
from numtorch.distributed._reduce_op import ReduceOp
from numtorch.distributed._replicas import in_runs
from numtorch.futures import Future

Hook = Callable[["GradBucket"], Future[Any]]


def _slots(flat: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """A part for each parameter, laid out like it."""
    specs = [each._spec if each._spec.is_dense else each._spec.reshaped(each.shape) for each in parameters]
    starts = itertools.accumulate([spec.nbytes for spec in specs], initial=flat._ptr)
    return [wrap(spec, flat._storage, start) for spec, start in zip(specs, starts, strict=False)]


class GradBucket:
    """The gradients of some parameters, one after another, as a communication hook gets them."""

    def __init__(self, index: int, is_last: bool, parameters: list[Tensor]) -> None:
        self._index, self._is_last, self._parameters = index, is_last, parameters
        self._buffer = allocate(parameters[0]._spec.reshaped([sum(each.numel() for each in parameters)]))

    def index(self) -> int:
        return self._index

    def is_last(self) -> bool:
        return self._is_last

    def parameters(self) -> list[Tensor]:
        return list(self._parameters)

    def buffer(self) -> Tensor:
        return self._buffer

    def set_buffer(self, buffer: Tensor) -> None:
        self._buffer = buffer

    def gradients(self) -> list[Tensor]:
        """Views of the buffer."""
        return _slots(self._buffer, self._parameters)


GradBucket.__module__ = "numtorch.distributed"


def average(group: ProcessGroup, bucket: GradBucket) -> Future[Any]:
    work: Any = all_reduce(bucket.buffer(), ReduceOp.AVG, group, async_op=True)
    return work.get_future()


def outermost_task() -> engine.Task:
    task = engine.current_task()
    while task.outer is not None:
        task = task.outer
    return task


class Pass:
    """One backward pass. A bucket has memory only from its start to the pass's end."""

    def __init__(self, reducer: Reducer, task: engine.Task) -> None:
        self._reducer, self.task, self.arrived = reducer, weakref.ref(task), dict[Tensor, None]()
        # One that names its inputs, or is a second for one forward pass, is often meant for a part of the model.
        self._may_be_partial = reducer.finds_unused or task.has_targets or not reducer.is_armed
        self._awaited = [
            {each for each in run if each.requires_grad and (not self._may_be_partial or task.reaches(each._edge[0]))}
            for run in reducer.runs
        ]
        self._futures: list[Future[Any]] = []
        self._stale: set[int] = set()
        task.callbacks.append(self._finish)

    def note(self, parameter: Tensor) -> None:
        number = self._reducer.numbers[parameter]
        self.arrived[parameter] = None
        self._awaited[number].discard(parameter)
        if number < len(self._futures):  # a reentrant checkpoint adds to gradients in several goes
            if self._reducer.grads_are_views:
                raise RuntimeError(
                    "DistributedDataParallel: a gradient changed after its bucket had left, as under a reentrant "
                    "checkpoint. Pass gradient_as_bucket_view=False, or use_reentrant=False."
                )
            self._stale.add(number)
        while len(self._futures) < len(self._awaited) and not self._awaited[len(self._futures)]:
            self._futures.append(self._start(len(self._futures)))

    @no_grad()
    def _start(self, number: int) -> Future[Any]:
        reducer = self._reducer
        bucket = GradBucket(number, number == len(reducer.runs) - 1, reducer.runs[number])
        for parameter, slot in zip(reducer.runs[number], bucket.gradients(), strict=True):
            if parameter._grad is None:
                slot.zero_()
                continue
            slot.copy_(parameter._grad)
            if reducer.grads_are_views and parameter in self.arrived:
                parameter._grad = slot
        if not isinstance(future := reducer.hook(bucket), Future):
            raise TypeError(f"a communication hook must return a Future, not {type(future).__name__}")
        return future

    def _used_anywhere(self) -> set[Tensor]:
        """The others keep their gradients as they are, as in one process."""
        reducer = self._reducer
        flags = [each in reducer.used and each._grad is not None for each in reducer.parameters]
        anywhere = tensor(flags, dtype=dtypes.uint8, device=reducer.group._own_device())
        all_reduce(anywhere, ReduceOp.MAX, reducer.group)
        return set(itertools.compress(reducer.parameters, flags if all(flags) else anywhere.tolist()))

    @no_grad()
    def _finish(self) -> None:
        reducer = self._reducer
        reducer.current, reducer.is_armed = None, False
        missing = [name for each, name in reducer.names.items() if each not in self.arrived and each.requires_grad]
        if missing and not self._may_be_partial:
            raise RuntimeError(
                f"DistributedDataParallel: on rank {reducer.group._members.monitor.rank}, {len(missing)} parameters "
                f"got no gradient: {', '.join(missing[:8])}. If that is meant, pass find_unused_parameters=True."
            )
        self._futures += map(self._start, range(len(self._futures), len(reducer.runs)))
        for number in sorted(self._stale):
            self._futures[number].wait()
            self._futures[number] = self._start(number)
        used = self._used_anywhere() if self._may_be_partial else {x for x in reducer.used if x._grad is not None}
        for run in reducer.runs:
            for parameter, slot in zip(run, _slots(_flat_result(self._futures.pop(0), run), run), strict=True):
                if parameter not in used:
                    continue
                if parameter._grad is None or reducer.grads_are_views:
                    parameter._grad = slot if reducer.grads_are_views else slot.clone()
                else:
                    parameter._grad.copy_(slot)
        reducer.used.clear()
        reducer.note_usage(used)
        reducer.learn_order(list(self.arrived))


def _flat_result(future: Future[Any], run: list[Tensor]) -> Tensor:
    result, count = future.wait(), sum(each.numel() for each in run)
    flat = result[0] if isinstance(result, list | tuple) and result else result
    if not isinstance(flat, Tensor) or flat.numel() != count:
        raise RuntimeError(f"the future of a communication hook must give a tensor of the bucket's {count} elements")
    return flat.to(run[0].device, run[0].dtype).contiguous()


def _remove_all(handles: dict[Tensor, RemovableHandle]) -> None:
    for handle in handles.values():
        handle.remove()


class Reducer:
    def __init__(
        self,
        names: dict[Tensor, str],
        group: ProcessGroup,
        limits: Sequence[int],
        finds_unused: bool,
        grads_are_views: bool,
    ) -> None:
        """`limits` has the bytes of the first buckets, and its last is for all the rest."""
        self.names, self.group, self._limits = dict[Tensor, str](), group, limits
        self.finds_unused, self.grads_are_views = finds_unused, grads_are_views
        self.hook: Hook = functools.partial(average, group)
        self.is_armed = False  # from a forward pass outside `no_sync` to the next reduction
        self.current: Pass | None = None
        self.used: set[Tensor] = set()  # since the last reduction
        self._entered: weakref.ref[engine.Task] | None = None
        self._passed_over: weakref.ref[engine.Task] | None = None
        self.synced_spans = array("q")  # the sequence numbers before and after each forward pass outside `no_sync`
        self.syncs_now: Callable[[], bool] = lambda: True
        self._handles: dict[Tensor, RemovableHandle] = {}
        weakref.finalize(self, _remove_all, self._handles)
        self.iterations, self.is_static, self.last_used = 0, True, set[Tensor]()
        self.include(names)

    def include(self, names: dict[Tensor, str]) -> None:
        """Take on parameters that have been unfrozen, added or replaced. Frozen ones keep their places."""
        if self.names and names.keys() <= self.names.keys():
            return
        self.names = {each: name for each, name in self.names.items() if not each.requires_grad} | names
        self.parameters, self._knows_order = list(self.names), False
        self._arrange(self.parameters[::-1])
        self.used &= self.names.keys()
        note = weakref.WeakMethod(self._note)  # the parameters must not keep a wrapper's reducer alive
        _remove_all({each: self._handles.pop(each) for each in self._handles.keys() - self.names.keys()})
        for each in names.keys() - self._handles.keys():
            self._handles[each] = each.register_post_accumulate_grad_hook(lambda leaf: note()(leaf))  # type: ignore[misc]

    def _arrange(self, order: list[Tensor]) -> None:
        self.runs = in_runs(order, itertools.chain(self._limits, itertools.repeat(self._limits[-1])))
        self.numbers = {parameter: number for number, run in enumerate(self.runs) for parameter in run}

    def learn_order(self, arrived: list[Tensor]) -> None:
        if not self._knows_order:
            self._knows_order, places = True, {each: place for place, each in enumerate(self.parameters)}
            own = [places[each] for each in dict.fromkeys([*arrived, *self.parameters[::-1]])]
            order = tensor(own, dtype=dtypes.int64, device=self.group._own_device())
            broadcast(order, group=self.group, group_src=0)
            self._arrange([self.parameters[place] for place in order.tolist()])

    def note_usage(self, used: set[Tensor]) -> None:
        self.is_static &= not self.iterations or used == self.last_used
        self.iterations, self.last_used = self.iterations + 1, used

    def prepare_for_backward(self, outputs: Sequence[Tensor]) -> None:
        """Have the next backward pass reduced. Libraries call it when they run one inside `forward`."""
        self.is_armed = True

    def _rebuild_buckets(self) -> bool:
        """False: buckets are rearranged as the first backward pass ends."""
        return False

    def _delay_all_reduce(self) -> None:
        """It has nothing to do: PyTorch puts off the first reduction of a static graph, and this does not."""

    def _has_synced_nodes(self, task: engine.Task) -> bool:
        """A loss may leave a forward pass by another way than its result, say as an attribute of a module."""
        if not self.syncs_now() or (self._passed_over is not None and self._passed_over() is task):
            return False
        if any(bisect(self.synced_spans, node._sequence_number) % 2 for node in task._counts):
            return True
        self._passed_over = weakref.ref(task)
        return False

    def _running(self, task: engine.Task) -> Pass | None:
        """The pass, if its gradients are to be reduced."""
        if self.current is None or self.current.task() is not task:  # an earlier one may have ended in an error
            is_entered = self._entered is not None and self._entered() is task
            self.current = Pass(self, task) if self.is_armed or is_entered or self._has_synced_nodes(task) else None
        return self.current

    def enter_results(self, syncs: bool) -> None:
        """A pass has reached what a forward pass outside `no_sync` gave. It `syncs` unless it runs under `no_sync`."""
        task = outermost_task()
        if syncs:
            self._entered = weakref.ref(task)
        if self.finds_unused and task.accumulates:  # even a rank that used no parameter must take part
            edges = [each._edge for each in self.parameters if each._edge]
            if not task.has_targets or any(edge[0] in task._captured for edge in edges):
                self._running(task)

    def _note(self, parameter: Tensor) -> None:
        self.used.add(parameter)
        if running := self._running(outermost_task()):
            running.note(parameter)
