"""Giving the node that an op made last another name, at the op's Autograd key."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from numtorch.autograd.node import Node, next_sequence_number
from numtorch.core import DispatchKey, Tensor, codegen
from numtorch.core.dispatcher import Kernel, OperatorEntry

# A name; or a function of some of the op's arguments, by name, that gives one, or None to leave the node as it is.
Naming = str | Callable[..., "str | None"]


@functools.cache
def _renamed(kind: Any, name: str) -> type[Node]:
    return kind if kind.__name__ == name else type(name, (kind,), {"__slots__": ()})


def _rename(result: Any, start: int, name: str | None) -> Any:
    if name:
        for output in (result,) if isinstance(result, Tensor) else result:
            if (edge := output._edge) is not None and start < edge[0]._sequence_number < sys.maxsize:
                edge[0].__class__ = _renamed(edge[0].__class__, name)
    return result


class Renaming:
    """A wrapper around `inner`, which is the op's `AutogradKernel`, or None for a composite."""

    def __init__(self, op: OperatorEntry, naming: Naming) -> None:
        self._op, self._naming, self.inner = op, naming, op.handler(DispatchKey.Autograd)[1]
        op.register_wrapper(DispatchKey.Autograd, self)

    def __call__(self, below: Kernel) -> Kernel:
        schema, naming = self._op.schema, self._naming
        namespace = {"below": self.inner(below) if self.inner else below, "naming": naming, "rename": _rename}
        namespace["next_sequence_number"] = next_sequence_number
        name = "naming"
        if not isinstance(naming, str):
            name += f"({', '.join(naming.__code__.co_varnames[: naming.__code__.co_argcount])})"
        lines = [
            f"def {schema.name}({schema.names}):",
            "    first_number = next_sequence_number()",
            f"    return rename(below({schema.names}), first_number, {name})",
        ]
        return codegen.generate(f"naming {schema.name}", lines, namespace)
