"""Changing what a whole op keeps for its gradient, at its Autograd key, where its steps would keep something else."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from numtorch.autograd.node import Node, next_sequence_number
from numtorch.core import DispatchKey, Tensor
from numtorch.core.dispatcher import Kernel, OperatorEntry

Condition = Callable[..., bool]  # of the op's arguments


class AutogradWrapper:
    """Puts `outer` around `inner`, which is the op's `AutogradKernel`, or None for a composite."""

    def __init__(self, op: OperatorEntry, outer: Callable[[Kernel], Kernel]) -> None:
        self._outer, self.inner = outer, op.handler(DispatchKey.Autograd)[1]
        op.register_wrapper(DispatchKey.Autograd, self)

    def __call__(self, below: Kernel) -> Kernel:
        return self._outer(self.inner(below) if self.inner else below)


def _is_recorded(value: Any) -> bool:
    return isinstance(value, Tensor) and (value._edge is not None or value.requires_grad)


def save_copies(op: OperatorEntry, names: tuple[str, ...]) -> None:
    """The op's nodes get copies of these arguments, so the program may write to its own before backward."""

    def wrapper(below: Kernel) -> Kernel:
        places = [place for place, argument in enumerate(op.schema.arguments) if argument.name in names]

        def kernel(*arguments: Any) -> Any:
            if not any(map(_is_recorded, arguments)):
                return below(*arguments)
            return below(*[x.clone() if n in places and isinstance(x, Tensor) else x for n, x in enumerate(arguments)])

        return kernel

    AutogradWrapper(op, wrapper)


@functools.cache
def _never_freed(kind: Any) -> type[Node]:
    return type(kind.__name__, (kind,), {"__slots__": (), "_holds_tensors": False})


def keep_constants(op: OperatorEntry, when: Condition | None = None) -> None:
    """For a linear op, whose nodes save only constants. Backward leaves those, so it can cross the op again."""

    def wrapper(below: Kernel) -> Kernel:
        def kernel(*arguments: Any) -> Any:
            start, result = next_sequence_number(), below(*arguments)
            if when is None or when(*arguments):
                edges, seen = [each._edge for each in ([result] if isinstance(result, Tensor) else result)], set()
                while edges:
                    if (edge := edges.pop()) and start < edge[0]._sequence_number < sys.maxsize and edge[0] not in seen:
                        seen.add(node := edge[0])
                        edges += node._edges
                        node.__class__ = _never_freed(node.__class__) if node._holds_tensors else node.__class__
            return result

        return kernel

    AutogradWrapper(op, wrapper)
