"""The one autograd node of a compiled graph.

A result that feeds other results also gets a gradient from inside the graph. Where somebody looks at that result, its
whole gradient is worked out first. The graph is then *cut* there, so that only what its hooks return flows on.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from numtorch.autograd import engine, hooks, saved
from numtorch.autograd.grad_mode import is_grad_enabled
from numtorch.autograd.node import Edge, Gradients, Node, next_sequence_number
from numtorch.autograd.views import edge_of
from numtorch.compiler._aot.rewiring import cut_at, nodes_below, redirect
from numtorch.core import Tensor, allocate
from numtorch.kernels.cpu.launch_list import LaunchFailed

if TYPE_CHECKING:
    from numtorch.compiler._aot.plan import Plan


class _CutGradients(list[Any]):
    """Those of the `cuts` are whole already."""

    cuts: tuple[int, ...] = ()


class CompiledFunctionBackward(Node):
    """`_saved` has the plan's saved buffers: as a `SavedTensor` where the program can write to one."""

    __slots__ = ("_plan", "_holds_tensors")
    _plan: Plan

    def register_prehook(self, hook: Callable[..., Any]) -> hooks.RemovableHandle:
        self._require_last_op("register_prehook", with_inputs=False)
        return super().register_prehook(hook)

    def register_hook(self, hook: Callable[..., Any]) -> hooks.RemovableHandle:
        self._require_last_op("register_hook", with_inputs=True)
        return super().register_hook(hook)

    def _require_last_op(self, method: str, with_inputs: bool) -> None:
        if not self._plan.joint.is_like_last_op(with_inputs):
            raise RuntimeError(
                f"{method}(): this grad_fn stands for a whole compiled graph, so the hook would not see one op's "
                "gradients. Use Tensor.register_hook, or run the op under compiler.disable."
            )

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
        if (tensors := self._unchanged(variant.reads)) is None:
            return self._through_eager_graph(gradients, edges, cuts, root)  # each op there follows a change, or raises
        given = [each for each in gradients if each is not None]
        if plan.guards and root is not None:  # a custom backward may write to a gradient, which is needed again
            given = [allocate(each._spec).copy_(each) if each._spec.is_dense else each for each in given]
        try:
            return variant.run(*tensors, *given)
        except LaunchFailed:
            return self._through_eager_graph(gradients, edges, cuts, root)  # which says what is wrong

    def _unchanged(self, places: Sequence[int]) -> list[Tensor] | None:
        """The saved tensors, unless one has been written to or given other `data` since the forward pass."""
        tensors = []
        for place in places:
            tensor = kept = self._saved[place]
            if isinstance(kept, saved.Deferred):
                tensor = kept.restore(self)
            elif type(kept) is not Tensor:
                spec, storage, offset, version, _, _ = kept
                if storage._version != version:
                    return None
                tensor = saved.restore(self, kept)
                if tensor._storage is not storage or tensor._spec is not spec or tensor._offset != offset:
                    return None
            tensors.append(tensor)
        return tensors

    def _original(self, place: int) -> Tensor:
        """What the forward pass read, though the input may have other `data` now."""
        kept = self._saved[place]
        return saved.restore(self, (*kept[:-1], None) if type(kept) is tuple else kept)

    def _through_eager_graph(
        self, gradients: Gradients, edges: Sequence[Edge | None], cuts: Sequence[int], root: int | None
    ) -> Sequence[Tensor | None]:
        """For a gradient that is to have a gradient of its own, or that no compiled pass gives."""
        if self._saved is None and self._plan.joint.kept:
            raise saved.already_freed(self)
        creates_graph, start = is_grad_enabled(), next_sequence_number()
        roots, ends = self._plan.replica(self._saved or (), self._original)
        for node in nodes_below(roots, start) if hasattr(self, "_streams") else ():
            node._streams = self._streams  # type: ignore[attr-defined]
        targets = [end for end, edge in zip(ends, edges, strict=False) if edge] if root is None else [roots[root]]
        arrived = [(edge, each) for edge, each in zip(roots, gradients, strict=True) if each is not None]
        with cut_at([roots[each] for each in cuts], roots, start):
            found = engine.execute(
                [edge for edge, _ in arrived], [each for _, each in arrived], True, creates_graph, targets
            )
        if creates_graph:  # the next derivative passes through the results that the program has, and their hooks
            for end, edge in zip(ends, self._edges, strict=True):
                end[0]._edges = (edge,)
            below = nodes_below([edge_of(each) for each in found if each is not None], start)
            redirect(below, {edge[:2]: (self, number, edge[2]) for number, edge in enumerate(roots)})
        rest = iter(found)
        return [next(rest) if edge else None for edge in edges] if root is None else found
