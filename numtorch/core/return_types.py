"""The named tuples of the ops that have several results."""

from __future__ import annotations

import functools
from collections import namedtuple
from typing import Any

FIELDS: dict[str, str] = {}  # for each op that has them, as its decorator gives them


@functools.cache
def named_results(op: str) -> Any:
    """Made on first use, because a named tuple is slow to define."""
    if op not in FIELDS:
        raise AttributeError(f"module 'numtorch.return_types' has no attribute {op!r}")

    def show(self: Any) -> str:
        return f"torch.return_types.{op}(\n" + ",\n".join(f"{k}={v!r}" for k, v in self._asdict().items()) + ")"

    members: Any = {"__slots__": (), "__repr__": show, "__module__": "numtorch.return_types"}  # pickles store the last
    count = len(FIELDS[op].split())
    members |= {"n_fields": count, "n_sequence_fields": count, "n_unnamed_fields": 0}  # as a struct sequence has
    return type(op, (namedtuple(op, FIELDS[op]),), members)
