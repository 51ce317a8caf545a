"""Graphs as text for people."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from numtorch.fx._names import qualified_name
from numtorch.fx.node import Node

_SHORTER = {"bfloat": "bf", "float": "f", "complex": "c", "uint": "u", "int": "i", "bool": "b8"}


def tensor_text(node: Node) -> str | None:
    """Such as "f32[2, 3]", if the node's meta describes a tensor."""
    value: Any = node.meta.get("val", node.meta.get("tensor_meta"))
    if not (hasattr(value, "dtype") and hasattr(value, "shape")):
        return None
    dtype = str(value.dtype).removeprefix("torch.")
    for long, short in _SHORTER.items():
        dtype = dtype.replace(long, short)
    return f"{dtype}{list(value.shape)}"


def table(nodes: Iterable[Node]) -> str:
    rows = [["opcode", "name", "target", "args", "kwargs"]]
    rows += [[node.op, node.name, qualified_name(node.target), str(node.args), str(node.kwargs)] for node in nodes]
    rows = [[" ".join(cell.split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
