"""Seeing what the dispatcher does."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple, Self

from numtorch.core import DispatchKey, dispatcher
from numtorch.core.dispatcher import Kernel, OperatorEntry
from numtorch.library._library import find_op


def _origin(handler: Any) -> str:
    named = handler if hasattr(handler, "__qualname__") else type(handler)
    return f"{named.__module__}.{named.__qualname__}" if named.__module__ else f"generated {named.__qualname__}"


def dispatch_table(op: Any) -> str:
    """An op's schema, then for each key, from the first to be dispatched to the last, what serves it."""
    entry = find_op(op)
    lines = [f"{entry.namespace}::{entry.schema}"]
    for key in reversed(DispatchKey):
        kind, handler = entry.handler(key)
        lines.append(f"  {key.name:10} {kind:15} {'' if kind in ('missing', 'fallthrough') else _origin(handler)}")
    return "\n".join(map(str.rstrip, lines))


class Step(NamedTuple):
    depth: int
    op: str
    key: str
    kind: str


class trace_dispatch:
    """Inside the block, `steps` gets each key that this thread's calls stop at. Printing it shows how they nest."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._depth = 0

    def _observe(self, op: OperatorEntry, key: DispatchKey, kind: str, kernel: Kernel) -> Kernel:
        def traced(*arguments: Any) -> Any:
            if threading.get_ident() != self._thread:
                return kernel(*arguments)
            self.steps.append(Step(self._depth, op.full_name, key.name, kind))
            self._depth += 1
            try:
                return kernel(*arguments)
            finally:
                self._depth -= 1

        return traced

    def __enter__(self) -> Self:
        self._thread = threading.get_ident()
        dispatcher.set_observing(self._observe, True)
        return self

    def __exit__(self, *exception: object) -> None:
        dispatcher.set_observing(self._observe, False)

    def __str__(self) -> str:
        return "\n".join(f"{'  ' * depth}{op}: {key} ({kind})" for depth, op, key, kind in self.steps)
