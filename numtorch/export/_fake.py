"""The tensors that a model is given while it is traced."""

from __future__ import annotations

from typing import Any

from numtorch.core import META, Spec, Tensor, allocate, make_spec
from numtorch.core.dispatcher import OPERATORS, OperatorEntry
from numtorch.core.formats import MemoryFormat, contiguous_format
from numtorch.core.functionalization import Step
from numtorch.core.levels import Arguments, LevelTensor
from numtorch.export._errors import refusal
from numtorch.fx import Node


def on_meta(spec: Spec) -> Tensor:
    return allocate(make_spec(spec.shape, spec.strides, spec.dtype, META, spec.math_bits))


class Memory:
    """What a tensor shares with its views. In a functional graph, a write gives it a new node."""

    __slots__ = ("node", "spec", "is_written", "depth")

    def __init__(self, node: Node, spec: Spec, depth: int) -> None:
        self.node, self.spec, self.is_written = node, spec, False
        self.depth = depth  # in branches of `cond`


class FakeTensor(LevelTensor):
    """Its sizes may be symbols, and its `_value` is on meta."""

    __slots__ = ("_node", "_memory", "_steps", "_seen", "_origin")
    _kind = "a tensor that is being exported"
    _node: Node
    _memory: Memory
    _steps: tuple[Step, ...]  # from its memory's own tensor
    _seen: Node  # the memory's node when its own was made
    _origin: Tensor | tuple[OperatorEntry, Arguments, int | None] | None  # a constant, or the call that gave it

    def _shallow_copy(self) -> Any:
        twin = super()._shallow_copy()
        twin._memory = self._memory
        twin._become(self)
        return twin

    def _become(self, view: Any) -> None:
        super()._become(view)
        self._node, self._steps, self._seen, self._origin = view._node, view._steps, view._seen, view._origin

    def _after_its_level(self) -> Tensor:
        raise RuntimeError("a tensor has escaped from a model that was exported. It has no values.")

    def _known(self, what: str) -> Tensor:
        """Its values, if they follow from constants."""
        if (known := self._level.evaluated(self)) is None:
            raise refusal(
                f"{what} needs a tensor's values, which depend on the inputs or the weights. "
                "In the place of a branch on them, use cond() or where()."
            )
        return known

    def item(self) -> Any:
        return self._level.outside(self._known("item()").item)

    def tolist(self) -> Any:
        return self._level.outside(self._known("tolist()").tolist)

    def __bool__(self) -> bool:
        return self._level.outside(bool, self._known("a branch on data"))

    def numpy(self, *, force: bool = False) -> Any:
        return self._level.outside(lambda known: known.clone().numpy(force=True), self._known("numpy()"))

    def contiguous(self, memory_format: MemoryFormat = contiguous_format) -> Tensor:
        """Always an op, since the graph's inputs may lie in another way than the examples do."""
        return OPERATORS["contiguous"].entry(self, memory_format=memory_format)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        return self

    requires_grad = property(lambda self: False, requires_grad_)  # type: ignore[arg-type]
    data = property(lambda self: self.detach(), lambda self, value: self.copy_(value))

    def __repr__(self) -> str:
        return f"FakeTensor(..., size={tuple(self.shape)}, dtype={self.dtype})"
