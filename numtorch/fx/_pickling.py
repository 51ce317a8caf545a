"""Graphs in pickles. Files name the two `rebuild_` functions, so these stay, and read every version: see docs/fx.md."""

from __future__ import annotations

import pickle
from typing import Any

from numtorch.core import Size
from numtorch.fx._names import public_path, resolve
from numtorch.fx.graph import Graph
from numtorch.fx.graph_module import GraphModule
from numtorch.fx.node import _PLAIN_CONTAINERS, Node

VERSION = 1


def _encoded(value: Any, numbers: dict[Node, int]) -> tuple[str, Any]:
    def each(items: Any) -> list[Any]:
        return [_encoded(item, numbers) for item in items]

    if isinstance(value, Node):
        return "node", numbers[value]
    if isinstance(value, slice):
        return "slice", each([value.start, value.stop, value.step])
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return "namedtuple", each([type(value), list(value)])
    if type(value) is Size:
        return "size", each(value)
    if type(value) in _PLAIN_CONTAINERS:
        if isinstance(value, dict):
            return "dict", each(value.items())
        return "list" if isinstance(value, list) else "tuple", each(value)
    path = public_path(value)
    return ("public", path) if path else ("constant", value)


_BUILDERS: dict[str, Any] = {
    "tuple": tuple, "list": list, "dict": dict, "size": Size,
    "slice": lambda parts: slice(*parts), "namedtuple": lambda parts: parts[0]._make(parts[1]),
}  # fmt: skip


def _decoded(encoded: tuple[str, Any], nodes: list[Node]) -> Any:
    kind, content = encoded
    if kind in _BUILDERS:
        return _BUILDERS[kind]([_decoded(item, nodes) for item in content])
    return nodes[content] if kind == "node" else resolve(content) if kind == "public" else content


def records_of(graph: Graph) -> list[tuple[Any, ...]]:
    """A flat list, because pickle would recurse from each node to the next."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    return [
        (
            node.op,
            node.name,
            bool(node.meta.get("is_wrapped")),
            *(_encoded(part, numbers) for part in (node.target, node.args, node.kwargs, node.type)),
        )
        for node in numbers
    ]


def _check(version: int) -> None:
    if version != VERSION:
        raise pickle.UnpicklingError(f"this graph has format version {version}: it needs a newer numtorch")


def rebuild_graph(version: int, records: list[tuple[Any, ...]]) -> Graph:
    _check(version)
    graph, nodes = Graph(), list[Node]()
    for op, name, is_wrapped, *parts in records:
        target, args, kwargs, annotation = (_decoded(part, nodes) for part in parts)
        nodes.append(graph.create_node(op, target, args, kwargs, name, annotation))
        if is_wrapped:
            nodes[-1].meta["is_wrapped"] = True
    return graph


def rebuild_graph_module(version: int, cls: type[GraphModule], class_name: str) -> GraphModule:
    """An empty module. Pickle then gives it its state, which holds the graph."""
    _check(version)
    return cls._blank(class_name)
