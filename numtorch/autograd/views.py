"""History across views and in-place writes.

A write through a view changes part of its base, so the base gets a `CopySlices` node. Its other views are not told.
Each notices, when it is next used, that the base's edge is no longer the one it remembers, and derives a new history.
"""

from __future__ import annotations

from collections.abc import Sequence

from numtorch.autograd import hooks
from numtorch.autograd.node import AccumulateGrad, Edge, Gradients, Node
from numtorch.autograd.saved import already_freed, with_history
from numtorch.core import Spec, Storage, Tensor
from numtorch.core.dispatch_keys import AUTOGRAD
from numtorch.core.dispatcher import OPERATORS
from numtorch.core.levels import dispatch
from numtorch.core.wrappers import is_wrapper


def _alias(tensor: Tensor, spec: Spec, offset: int) -> Tensor:
    """Any view at all, differentiably. `aten` defines it, with its derivative."""
    return dispatch(OPERATORS["_alias"], tensor, spec, offset)


def _check_not_opaque(view: Tensor) -> None:
    if view._edge is not None and view._edge[0]._is_opaque:
        raise RuntimeError(
            f"a result of {type(view._edge[0]).__name__} is a view of its input, and one of them is being modified "
            "inplace. That would bypass the Function's backward, so clone the result."
        )


def move_history(tensor: Tensor, edge: Edge | None) -> None:
    """Give the tensor a new edge. `retain_grad` goes along, and other hooks stay with the old value."""
    old, tensor._edge = tensor._edge, edge
    if old and edge and old[0]._hooks and (retain := old[0]._hooks.get(old[1], {}).pop(hooks.RETAINS_GRAD, None)):
        hooks.table(*edge[:2])[hooks.RETAINS_GRAD] = retain


def _was_only_detached(base: Tensor) -> bool:
    """Whether it lost its history with no write since, so that its views' histories still hold."""
    is_leaf = base._edge is None or type(base._edge[0]) is AccumulateGrad
    return is_leaf and getattr(base, "_detached_at", None) == base._storage._version


def _outline(wrapper: Tensor) -> Tensor:
    """A plain tensor with its history and with no elements, of which a view can be taken for the sake of the node."""
    memory = Storage(None, 0, wrapper._storage._nbytes, wrapper.device)
    return with_history(wrapper._spec, memory, wrapper._offset, wrapper._edge, None)  # type: ignore[arg-type]


def edge_of(tensor: Tensor) -> Edge | None:
    base = tensor._base
    if base is not None and base._edge is not tensor._base_edge:
        if tensor._edge is not None and _was_only_detached(base):
            return tensor._edge
        _check_not_opaque(tensor)
        tensor._base_edge = base._edge
        if base._storage == tensor._storage and tensor._spec.is_differentiable:  # else `base.data` was replaced
            alias = OPERATORS["_alias"].redispatch(
                base._spec.keys | AUTOGRAD,
                _outline(base) if is_wrapper(base) else base,
                tensor._spec,
                tensor._offset - base._offset,
            )
            move_history(tensor, alias._edge)
    return tensor._edge


def check_in_place(op: str, tensor: Tensor) -> None:
    """Refuse a write that the graph could not account for. Called only where some operand requires grad."""
    base = tensor._base
    edge = (tensor if base is None else base)._edge
    if edge is None:
        return
    if base is not None:
        _check_not_opaque(tensor)
    if base is not None and tensor._edge is None:
        raise RuntimeError(
            f"{op}(): a view was created in no_grad mode and is being modified inplace with grad mode enabled. "
            "Put both the view and the write inside no_grad, or both outside."
        )
    if type(edge[0]) is AccumulateGrad:
        what = "a leaf Variable that requires grad" if base is None else "a view of a leaf Variable that requires grad"
        raise RuntimeError(f"{op}(): {what} is being used in an in-place operation")


def record_in_place(tensor: Tensor, node: Node, number: int = 0) -> None:
    """Make `node`, whose first edge is the tensor's old one, the history of what was written."""
    base = tensor._base
    if base is not None and base._storage == tensor._storage:
        node, tensor = CopySlices(base, tensor, node), base
    move_history(tensor, (node, number, tensor._spec))
    tensor._keys |= AUTOGRAD


class CopySlices(Node):
    """Runs an in-place op's node on the part of the base's gradient that the view covers, and passes the rest on."""

    __slots__ = ("_base_spec", "_view_spec", "_offset")
    _holds_tensors = True

    def __init__(self, base: Tensor, view: Tensor, write: Node) -> None:
        super().__init__((base._edge, *write._edges[1:]), write)
        self._base_spec, self._view_spec, self._offset = base._spec, view._spec, view._offset - base._offset

    def name(self) -> str:
        return "torch::autograd::CopySlices"

    def _apply(self, gradients: Gradients, edges: Sequence[Edge | None]) -> Sequence[Tensor | None]:
        write = self._saved
        if write is None:
            raise already_freed(self)
        whole = gradients[0].new_empty_strided(self._base_spec.shape, self._base_spec.strides).copy_(gradients[0])
        part = _alias(whole, self._view_spec, self._offset)
        written, *others = write._apply([part.clone()], (edges[0] and write._edges[0], *edges[1:]))
        if written is None:
            part.zero_()
        else:
            part.copy_(written if part.is_complex() else written.real)
        return (whole, *others)
