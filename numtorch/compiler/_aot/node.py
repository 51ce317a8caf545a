"""The one autograd node of a compiled graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from numtorch.autograd import engine, saved
from numtorch.autograd.grad_mode import is_grad_enabled
from numtorch.autograd.node import Edge, Gradients, Node
from numtorch.autograd.views import edge_of
from numtorch.compiler import _modes
from numtorch.core.generator import Generator
from numtorch.core.tensor import Tensor
from numtorch.kernels.cpu.tape import LaunchFailed
from numtorch.ops.views import alias

if TYPE_CHECKING:
    from numtorch.compiler._aot.plan import Plan


@contextlib.contextmanager
def _rewound(states: Sequence[tuple[Generator, bytes]]) -> Iterator[None]:
    now = [(generator, generator.__getstate__()) for generator, _ in states]
    for generator, state in states:
        generator.__setstate__(state)
    try:
        yield
    finally:
        for generator, state in now:
            generator.__setstate__(state)


class CompiledFunctionBackward(Node):
    """`_saved` has what the backward pass reads; then the inputs and the generators' states, to run the graph again."""

    __slots__ = ("_plan", "_holds_tensors")
    _plan: Plan

    def _apply(self, gradients: Gradients, edges: Sequence[Edge | None]) -> Sequence[Tensor | None]:
        key = (*[None if each is None else each._spec for each in gradients], *map(bool, edges))
        variant = self._plan.variants.get(key) or self._plan.variant(key)
        self._holds_tensors = variant.spends
        if variant.run is None or is_grad_enabled():
            return self._through_eager_graph(gradients, edges)
        if variant.reads and self._saved is None:
            raise saved.already_freed(self)
        kept = [self._saved[0][place] for place in variant.reads]
        tensors = [each if type(each) is Tensor else saved.restore(self, each) for each in kept]
        try:
            return variant.run(*tensors, *[each for each in gradients if each is not None])
        except LaunchFailed:
            return self._through_eager_graph(gradients, edges)  # which says what is wrong

    def _through_eager_graph(self, gradients: Gradients, edges: Sequence[Edge | None]) -> Sequence[Tensor | None]:
        """For a gradient that is to have a gradient of its own."""
        plan, creates_graph, outer = self._plan, is_grad_enabled(), _modes.current()
        if self._saved is None:
            raise saved.already_freed(self)
        _, inputs, states = self._saved
        if any(each is None for each in inputs):
            raise RuntimeError("a compiled graph that writes to a large input cannot be differentiated twice")
        try:
            plan.modes._replace(is_grad_enabled=True).restore()
            # Aliases, so that a gradient stops here even where one input was computed from another.
            aliases = [alias(saved.restore(self, each)) for each in inputs]
            tensors = [each.clone() if number in plan.joint.mutated else each for number, each in enumerate(aliases)]
            plan.modes.restore()
            with _rewound(states):
                outputs = plan.run_eagerly(tensors)
        finally:
            outer.restore()
        arrived = [(name, each) for name, each in zip(plan.joint.roots, gradients, strict=True) if each is not None]
        roots: list[Any] = [edge_of(name.find(tensors, outputs)) for name, _ in arrived]
        targets = [aliases[number]._edge for number, edge in zip(plan.joint.differentiable, edges, strict=True) if edge]
        found = iter(engine.execute(roots, [each for _, each in arrived], creates_graph, creates_graph, targets))
        return [next(found) if edge else None for edge in edges]
