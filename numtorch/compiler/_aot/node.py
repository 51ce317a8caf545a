"""The one autograd node of a compiled graph.

A result that feeds other results also gets a gradient from inside the graph. Where somebody looks at that result, its
whole gradient is worked out first. The graph is then *cut* there, so that only what its hooks return flows on.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from numtorch.autograd import engine, hooks, saved
from numtorch.autograd.grad_mode import is_grad_enabled, no_grad
from numtorch.autograd.node import Edge, Gradients, Node, next_sequence_number
from numtorch.autograd.views import edge_of
from numtorch.compiler import _modes
from numtorch.compiler._aot.rewiring import cut_at, nodes_below, redirect
from numtorch.core.generator import Generator
from numtorch.core.spec import Spec
from numtorch.core.tensor import Tensor, allocate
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


class _CutGradients(list[Any]):
    """Those of the `cuts` are whole already."""

    cuts: tuple[int, ...] = ()


def _input_again(node: Node, kept: tuple[Any, ...]) -> Tensor:
    """Of one on whose values no gradient depends, only the spec and the edge were kept."""
    if type(kept) is not tuple or len(kept) != 2:
        return saved.restore(node, kept)
    spec: Spec = kept[0]
    with no_grad():
        memory = allocate(spec.restrided((spec.nbytes // spec.dtype.itemsize,), (1,))).zero_()
    return saved.with_history(spec, memory._storage, memory._ptr, kept[1], node)


def _laid_out_as(spec: Spec, tensor: Tensor) -> Tensor:
    """For an input whose `data` has been replaced since the forward pass."""
    if (tensor.shape, tensor.dtype, tensor.device) != (spec.shape, spec.dtype, spec.device):
        raise RuntimeError(f"a tensor of {spec} that is needed for a gradient now has the data {tensor._spec}")
    return (
        tensor
        if (tensor.stride(), tensor._spec.math_bits) == (spec.strides, spec.math_bits)
        else allocate(spec).copy_(tensor)
    )


class CompiledFunctionBackward(Node):
    """`_saved` has what the backward pass reads; then the inputs and the generators' states, to run the graph again."""

    __slots__ = ("_plan", "_holds_tensors")
    _plan: Plan

    def _shown(self, gradients: Gradients, targets: Sequence[Edge]) -> Gradients:
        joint, asked = self._plan.joint, {index for node, index, _ in targets if node is self}
        if not joint.feeding:
            return super()._shown(gradients, targets)
        gradients = _CutGradients(gradients)
        for root in joint.latest_first:
            has_hooks = bool(self._hooks and self._hooks.get(root))
            if root in joint.feeding and (has_hooks or root in asked):
                (gradients[root],) = self._run(gradients, (), root)
                gradients.cuts += (root,)
            if has_hooks:
                hooks.run_tensor_hooks(self, gradients, only=root)
        return gradients

    def _apply(self, gradients: Gradients, edges: Sequence[Edge | None]) -> Sequence[Tensor | None]:
        return self._run(gradients, edges, None)

    def _run(self, gradients: Gradients, edges: Sequence[Edge | None], root: int | None) -> Sequence[Tensor | None]:
        """The gradients for these edges, or else the whole gradient of that root."""
        plan, cuts = self._plan, () if type(gradients) is list else gradients.cuts  # type: ignore[attr-defined]
        key = (cuts, root, *[None if each is None else each._spec for each in gradients], *map(bool, edges))
        if plan.guards and any(guard() for guard in plan.guards):  # a custom backward would do something else now
            self._holds_tensors = plan.spends(key)
            return self._through_eager_graph(gradients, edges, cuts, root)
        variant = plan.variants.get(key) or plan.variant(key)
        self._holds_tensors = variant.spends
        if variant.run is None or is_grad_enabled():
            return self._through_eager_graph(gradients, edges, cuts, root)
        if variant.reads and self._saved is None:
            raise saved.already_freed(self)
        kept = [self._saved[0][place] for place in variant.reads]
        tensors = [each if type(each) is Tensor else saved.restore(self, each) for each in kept]
        for place, tensor in zip(variant.reads, tensors, strict=True):
            if (spec := plan.followed[place]) and tensor._spec is not spec:
                tensors[variant.reads.index(place)] = _laid_out_as(spec, tensor)
        given = [each for each in gradients if each is not None]
        if plan.guards and root is not None:  # a custom backward may write to a gradient, which is needed again
            given = [allocate(each._spec).copy_(each) if each._spec.is_dense else each for each in given]
        try:
            return variant.run(*tensors, *given)
        except LaunchFailed:
            return self._through_eager_graph(gradients, edges, cuts, root)  # which says what is wrong

    def _run_again(self) -> tuple[list[Tensor], list[Any]]:
        """In eager mode. Gives the inputs, and the edges of the roots."""
        plan, outer = self._plan, _modes.current()
        if self._saved is None:
            raise saved.already_freed(self)
        _, inputs, states = self._saved
        try:
            plan.modes._replace(is_grad_enabled=True).restore()
            # Aliases, so that a gradient stops here even where one input was computed from another.
            aliases = [alias(_input_again(self, each)) for each in inputs]
            tensors = [each.clone() if number in plan.joint.mutated else each for number, each in enumerate(aliases)]
            plan.modes.restore()
            with _rewound(states):
                outputs = plan.run_eagerly(tensors)
        finally:
            outer.restore()
        return aliases, [edge_of(name.find(tensors, outputs)) for name in plan.joint.roots]

    def _through_eager_graph(
        self, gradients: Gradients, edges: Sequence[Edge | None], cuts: Sequence[int], root: int | None
    ) -> Sequence[Tensor | None]:
        """For a gradient that is to have a gradient of its own, or that no compiled pass gives."""
        creates_graph, start = is_grad_enabled(), next_sequence_number()
        aliases, roots = self._run_again()
        numbers = [number for number, edge in zip(self._plan.joint.differentiable, edges, strict=False) if edge]
        targets = [aliases[number]._edge for number in numbers] if root is None else [roots[root]]
        arrived = [(edge, each) for edge, each in zip(roots, gradients, strict=True) if each is not None]
        with cut_at([roots[each] for each in cuts], roots, start):
            found = engine.execute(
                [edge for edge, _ in arrived], [each for _, each in arrived], creates_graph, creates_graph, targets
            )
        if creates_graph:  # the next derivative passes through the results that the program has, and their hooks
            below = nodes_below([edge_of(each) for each in found if each is not None], start)
            redirect(below, {edge[:2]: (self, number, edge[2]) for number, edge in enumerate(roots)})
        rest = iter(found)
        return [next(rest) if edge else None for edge in edges] if root is None else found
