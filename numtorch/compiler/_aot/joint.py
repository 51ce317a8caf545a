"""Tracing a graph's forward and backward passes together, for inputs of given specs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numtorch.autograd import engine
from numtorch.autograd.node import Edge, Node
from numtorch.autograd.views import edge_of
from numtorch.compiler import _modes
from numtorch.compiler._aot.mutation import Versions, without_mutation
from numtorch.compiler._aot.recorder import StepRecorder
from numtorch.compiler._aot.replica import Memory, Replica
from numtorch.compiler._aot.rewiring import cut_at, nodes_below
from numtorch.compiler._fusion.schedule import without_dead_steps
from numtorch.compiler._steps import At, Buffer, Placed, Step, moved
from numtorch.core import Spec, Storage, Tensor
from numtorch.core.dispatch_keys import AUTOCAST, local_keys
from numtorch.kernels.recording import NeedsValues


class Name(NamedTuple):
    """One of the graph's tensors."""

    kind: str  # "input", "output", or "base" of an output
    number: int

    def find(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Any:
        if self.kind == "input":
            return inputs[self.number]
        return outputs[self.number] if self.kind == "output" else outputs[self.number]._base

    def __str__(self) -> str:
        return f"{self.kind}{self.number}"


class Backward(NamedTuple):
    steps: list[Step]
    tangents: list[Buffer]
    gradients: list[Placed | None]  # for each differentiable input
    needed: list[Buffer]  # from the forward pass


class Joint:
    """It keeps the autograd graph of its trace, so that a backward pass can be traced for whatever gradients arrive."""

    def __init__(self, graph: Callable[..., Sequence[Tensor]], examples: Sequence[Any]) -> None:
        self.recorder = recorder = StepRecorder()
        arguments = [recorder.fake_tensor(each) if isinstance(each, Tensor) else each for each in examples]
        inputs = [each for each in arguments if isinstance(each, Tensor)]
        self.given = [recorder.place(each).buffer for each in inputs]
        before = [each._edge for each in inputs]
        self.differentiable = [number for number, edge in enumerate(before) if edge is not None]
        self._targets = [edge for edge in before if edge is not None]
        with _modes.isolated(), recorder.recording():
            outputs = graph(*arguments)
            self._name_tensors(inputs, outputs)
            edges = {name: edge_of(name.find(inputs, outputs)) for name in self.made}
        if any(each.is_meta for each in (*inputs, *outputs)):
            raise NeedsValues("tensors on meta have nothing to compute")

        self.bumped = [number for number, each in enumerate(inputs) if each._version]
        written = recorder.written_since()
        self.mutated = [n for n, buffer in enumerate(self.given) if n in self.bumped or buffer in written]
        rewritten = {Name("input", n): each._edge for n, each in enumerate(inputs) if each._edge is not before[n]}
        real = [each for each in examples if isinstance(each, Tensor)]
        if any(real[name.number]._base is not None for name in rewritten):
            raise NeedsValues("an input that is a view is given a new history by a write")
        self.roots: dict[Name, Edge] = rewritten | {name: edge for name, edge in edges.items() if edge is not None}

        self._edges = list(self.roots.values())
        self._nodes = nodes_below(self._edges)
        self.is_spent = any(node._saved is None for node in self._nodes)  # by a `backward` inside the graph
        fed = {edge[:2] for node in self._nodes for edge in node._edges if edge}
        self.feeding = {number for number, edge in enumerate(self._edges) if edge[:2] in fed}  # other roots
        self.latest_first = sorted(range(len(self._edges)), key=lambda number: -self._edges[number][0]._sequence_number)

        self._inputs = [*inputs, *self._targets]

        self._versions = Versions()
        self.forward = without_mutation(recorder.steps, set(self.given), self._versions)
        placed = [recorder.place(name.find(inputs, outputs)) for name in self.made]
        self.results: list[Placed] = moved(placed, self._versions.__getitem__)
        self._known = {*self.given, *(buffer for step in self.forward for buffer in step.touches)}
        self.kept: dict[Buffer, None] = {}  # what eager mode saves
        self.followed: set[Buffer] = set()  # the inputs among that whose `data` it finds anew in the backward pass
        self.held = self._find_kept()  # what a `ctx` has as attributes, which the program may write to

    def buffer_of(self, storage: Storage) -> Buffer | None:
        """The one that holds its content after the forward pass, if that pass wrote it or was given it."""
        at = self.recorder.locate(storage._address)
        return self._versions[at.buffer] if isinstance(at, At) and self._versions[at.buffer] in self._known else None

    def replica(self, memory: Callable[[Storage, bool], Memory]) -> tuple[list[Edge], list[Edge]]:
        """The edges of the roots and of the differentiable inputs, in a copy of the autograd graph."""
        copy = Replica(self._nodes, self._targets, self._inputs, memory)
        return copy.of(self._edges), copy.of(self._targets)

    def _find_kept(self) -> set[Buffer | None]:
        def noting(storage: Storage, is_followed: bool) -> Memory:
            if (buffer := self.buffer_of(storage)) is not None:
                self.kept[buffer] = None
                if is_followed and buffer in self.given:
                    self.followed.add(buffer)
            return Memory(storage, 0, storage._version, None)

        return {*map(self.buffer_of, Replica(self._nodes, self._targets, self._inputs, noting).held)}

    def is_like_last_op(self, with_inputs: bool) -> bool:
        """Whether the graph has the results of its last op and no others, and if that is asked, its inputs too."""
        last = self._edges[0][0]
        if [edge[:2] for edge in self._edges] != [(last, number) for number in range(last._result_count)]:
            return False
        return not with_inputs or [edge and edge[:2] for edge in last._edges] == [edge[:2] for edge in self._targets]

    def _name_tensors(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Where outputs share memory, their base is made too: autograd follows a later write to one through it."""
        names = {id(each): Name("input", number) for number, each in enumerate(inputs)}
        self.returned = [names.setdefault(id(each), Name("output", number)) for number, each in enumerate(outputs)]
        self.bases: dict[Name, Name] = {}
        sharers = Counter({id(each): id(each._storage) for each in (*inputs, *outputs)}.values())
        for name in dict.fromkeys(self.returned):
            tensor = name.find(inputs, outputs)
            if tensor._base is not None and sharers[id(tensor._storage)] > 1:
                self.bases[name] = names.setdefault(id(tensor._base), Name("base", name.number))
        self.made = [name for name in names.values() if name.kind != "input"]

    def backward(
        self, specs: Sequence[Spec | None], wanted: Sequence[bool], cuts: Sequence[int] = (), root: int | None = None
    ) -> Backward:
        """From gradients of the roots with these specs, to the differentiable inputs that are wanted, or to a root."""
        recorder, versions = self.recorder, Versions(self._versions)
        recorder.steps = []
        roots = [edge for edge, spec in zip(self._edges, specs, strict=True) if spec]
        seeds = [recorder.empty(spec) for spec in specs if spec]
        ends, wanted = (self._targets, wanted) if root is None else ([self._edges[root]], [True])
        targets = [edge for edge, is_wanted in zip(ends, wanted, strict=True) if is_wanted]
        cut = cut_at([self._edges[each] for each in cuts], self._edges)
        with cut, _modes.isolated(), local_keys(exclude=AUTOCAST), recorder.recording():
            found = iter(engine.execute(roots, seeds, True, False, targets))
        tangents = [recorder.place(each).buffer for each in seeds]
        steps = without_mutation(recorder.steps, tangents, versions)
        gradients = [next(found) if is_wanted else None for is_wanted in wanted]
        placed = moved([None if each is None else recorder.place(each) for each in gradients], versions.__getitem__)
        steps = without_dead_steps(steps, {each.buffer for each in placed if each})
        touched = [*(buffer for step in steps for buffer in step.touches), *(each.buffer for each in placed if each)]
        return Backward(steps, tangents, placed, [each for each in dict.fromkeys(touched) if each in self._known])

    def _leading_to(self, ends: set[Node]) -> set[Node]:
        found = set(ends)
        for node in self._nodes:
            if any(edge and edge[0] in found for edge in node._edges):
                found.add(node)
        return found

    def is_spent_by(self, specs: Sequence[Spec | None], wanted: Sequence[bool]) -> bool:
        """Whether eager mode would have no use left for what was saved, after such a pass."""
        holders = {node for node in self._nodes if node._holds_tensors}
        spent = holders.intersection(nodes_below(edge for edge, spec in zip(self._edges, specs, strict=True) if spec))
        if not all(wanted):
            ends = {edge[0] for edge, is_wanted in zip(self._targets, wanted, strict=True) if is_wanted}
            return holders <= spent & self._leading_to(ends)
        holding, blocked = self._leading_to(holders), self._leading_to(spent)
        return all(edge[0] in blocked for edge in self._edges if edge[0] in holding)
