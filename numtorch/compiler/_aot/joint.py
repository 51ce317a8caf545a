"""Tracing a graph's forward and backward passes together, for inputs of given specs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numtorch.autograd import engine
from numtorch.autograd.node import Edge, Node
from numtorch.autograd.views import edge_of
from numtorch.compiler import _modes
from numtorch.compiler._aot.mutation import Versions, without_mutation
from numtorch.compiler._aot.recorder import Recorder
from numtorch.compiler._fusion.schedule import without_dead_steps
from numtorch.compiler._steps import Buffer, Placed, Step, moved
from numtorch.core.dispatch_keys import AUTOCAST, local_keys
from numtorch.core.spec import Spec
from numtorch.core.tensor import Tensor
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


def _holders(edge: Edge) -> set[Node]:
    """The nodes below an edge that can run only once, unless the graph is retained."""
    found, pending = {edge[0]}, [edge[0]]
    while pending:
        below = {each[0] for each in pending.pop()._edges if each} - found
        found |= below
        pending += below
    return {node for node in found if node._holds_tensors}


class Joint:
    """It keeps the autograd graph of its trace, so that a backward pass can be traced for whatever gradients arrive."""

    def __init__(self, graph: Callable[..., Sequence[Tensor]], examples: Sequence[Any]) -> None:
        self.recorder = recorder = Recorder()
        arguments = [recorder.stand_in(each) if isinstance(each, Tensor) else each for each in examples]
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
        self.mutated = [n for n, buffer in enumerate(self.given) if n in self.bumped or recorder.mutates(buffer)]
        rewritten = {Name("input", n): each._edge for n, each in enumerate(inputs) if each._edge is not before[n]}
        real = [each for each in examples if isinstance(each, Tensor)]
        if any(real[name.number]._base is not None for name in rewritten):
            raise NeedsValues("an input that is a view is given a new history by a write")
        self.roots: dict[Name, Edge] = rewritten | {name: edge for name, edge in edges.items() if edge is not None}

        self._versions = Versions()
        self.forward = without_mutation(recorder.steps, set(self.given), self._versions)
        placed = [recorder.place(name.find(inputs, outputs)) for name in self.made]
        self.results: list[Placed] = moved(placed, self._versions.__getitem__)
        self._known = {*self.given, *(buffer for step in self.forward for buffer in step.touches)}

    def _name_tensors(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Where outputs share memory, their base is made too: autograd follows a later write to one through it."""
        names = {id(each): Name("input", number) for number, each in enumerate(inputs)}
        self.returned = [names.setdefault(id(each), Name("output", number)) for number, each in enumerate(outputs)]
        self.bases: dict[Name, Name] = {}
        for name in dict.fromkeys(self.returned):
            tensor = name.find(inputs, outputs)
            is_shared = any(each._storage is tensor._storage and each is not tensor for each in (*inputs, *outputs))
            if tensor._base is not None and is_shared:
                self.bases[name] = names.setdefault(id(tensor._base), Name("base", name.number))
        self.made = [name for name in names.values() if name.kind != "input"]

    def backward(self, specs: Sequence[Spec | None], wanted: Sequence[bool]) -> Backward:
        """For gradients of the roots with these specs, and for those of the differentiable inputs that are wanted."""
        recorder, versions = self.recorder, Versions(self._versions)
        recorder.steps = []
        roots = [root for root, spec in zip(self.roots.values(), specs, strict=True) if spec]
        seeds = [recorder.empty(spec) for spec in specs if spec]
        targets = [edge for edge, is_wanted in zip(self._targets, wanted, strict=True) if is_wanted]
        with _modes.isolated(), local_keys(exclude=AUTOCAST), recorder.recording():
            found = iter(engine.execute(roots, seeds, True, False, targets))
        tangents = [recorder.place(each).buffer for each in seeds]
        steps = without_mutation(recorder.steps, tangents, versions)
        gradients = [next(found) if is_wanted else None for is_wanted in wanted]
        placed = moved([None if each is None else recorder.place(each) for each in gradients], versions.__getitem__)
        steps = without_dead_steps(steps, {each.buffer for each in placed if each})
        touched = [*(buffer for step in steps for buffer in step.touches), *(each.buffer for each in placed if each)]
        return Backward(steps, tangents, placed, [each for each in dict.fromkeys(touched) if each in self._known])

    def is_spent_by(self, specs: Sequence[Spec | None]) -> bool:
        """Whether in eager mode no root with saved tensors could be differentiated after a pass from these."""
        holders = [_holders(edge) for edge in self.roots.values()]
        spent = set[Node]().union(*(each for each, spec in zip(holders, specs, strict=True) if spec))
        return all(each & spent for each in holders if each)
