"""A copy of a trace's autograd graph that holds real tensors, and so is the graph that eager mode would have made."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from numtorch.autograd import saved
from numtorch.autograd.forward_level import SavedDual
from numtorch.autograd.node import Edge, Gradients, Node, next_sequence_number
from numtorch.core import Storage, Tensor

_NOT_COPIED = frozenset({"_sequence_number", "_hooks", "_streams", "_metadata", "__weakref__", "__dict__"})


class Memory(NamedTuple):
    """What stands for a storage of the trace. The fields are those of a `SavedTensor`."""

    storage: Storage
    offset: int
    version: int
    origin: Any


class Input(Node):
    """Where a gradient leaves the copy. It leads nowhere until it is given an edge."""

    __slots__ = ()

    def _apply(self, gradients: Gradients, edges: Sequence[Edge | None]) -> Sequence[Tensor | None]:
        return gradients


class Replica:
    def __init__(
        self,
        nodes: Iterable[Node],
        ends: Iterable[Edge],
        inputs: Iterable[Any],
        memory: Callable[[Storage, bool], Memory],
    ) -> None:
        """Each of the `nodes` stands after those that it leads to. `inputs` has the input tensors and their edges.

        `memory` is told whether the storage is that of an input that was saved as it is.
        """
        self._memory, self._inputs = memory, {*map(id, inputs)}
        self.held: list[Storage] = []  # of tensors that nodes hold as attributes, with no check of their versions
        self.copies: dict[Node, Node] = {edge[0]: Input(()) for edge in ends}
        for node in nodes:
            self.of(node)

    def of(self, value: Any) -> Any:
        """The counterpart of a node, of an edge, or of anything that a node holds."""
        if isinstance(value, Node):
            return self.copies.get(value) or self._node(value)
        if isinstance(value, Tensor):
            self.held.append(value._storage)
            storage, offset, _, origin = self._memory(value._storage, id(value) in self._inputs)
            now = value._spec, storage, offset + value._offset, storage._version, self.of(value._edge), origin
            return saved.restore(None, now)  # type: ignore[arg-type]
        if isinstance(value, SavedDual):  # whose tangent went with its level
            return self.of(value.plain)
        if isinstance(value, saved.Deferred):  # a leaf that a Function saved
            leaf: Tensor = value.tensor  # type: ignore[attr-defined]
            return self._saved(*saved.save(leaf, leaf._edge, follows_data=True))
        if type(value) is tuple and len(value) == 6 and isinstance(value[1], Storage):
            return self._saved(*value)
        if type(value) is dict:
            return {key: self.of(each) for key, each in value.items()}
        if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
            return getattr(value, "_make", type(value))([*map(self.of, value)])
        return value

    def _saved(self, spec: Any, storage: Storage, offset: int, version: int, history: Any, origin: Any) -> Any:
        real, writes_since = self._memory(storage, id(origin) in self._inputs), storage._version - version
        return spec, real.storage, real.offset + offset, real.version - writes_since, self.of(history), real.origin

    def _node(self, node: Node) -> Node:
        copy = self.copies[node] = object.__new__(type(node))
        slots = (name for kind in type(node).__mro__ for name in vars(kind).get("__slots__", ()))
        for name in (*slots, *getattr(node, "__dict__", ())):
            if name not in _NOT_COPIED and hasattr(node, name):
                setattr(copy, name, self.of(getattr(node, name)))
        copy._sequence_number, copy._hooks = next_sequence_number(), None
        return copy
