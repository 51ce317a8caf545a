"""Common subexpression elimination."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from numtorch import ops
from numtorch.core import Device, Tag
from numtorch.core.dispatcher import BUILT_IN, OPERATORS
from numtorch.fx import _effects
from numtorch.fx.graph import Graph
from numtorch.fx.graph_module import GraphModule
from numtorch.fx.node import Node, map_arg
from numtorch.fx.passes.infra.pass_base import PassBase, PassResult

__all__ = ["CSEPass", "get_CSE_banned_ops"]


def get_CSE_banned_ops() -> set[Any]:
    """The ops that draw random numbers or write to a tensor."""
    built_in = [op for op in OPERATORS.values() if op.namespace == BUILT_IN]
    names = {op.base_name for op in built_in if op.writes or Tag.nondeterministic_seeded in op.tags}
    return {getattr(ops.aten, name) for name in names if hasattr(ops.aten, name)}


def _key(value: Any) -> Any:
    """Equal for arguments that mean the same: 1, 1.0 and True differ, and so do the two zeros."""
    if isinstance(value, dict):
        return dict, _key(sorted(value.items(), key=lambda item: repr(item[0])))
    if isinstance(value, list | tuple):
        return isinstance(value, list), *map(_key, value)
    if isinstance(value, slice):
        return slice, _key((value.start, value.stop, value.step))
    return (type(value), repr(value)) if isinstance(value, int | float | complex | str | Device) else id(value)


class CSEPass(PassBase):
    """Gives a module in which equal calls are one. It is meant for graphs that write to no tensor."""

    def __init__(self, banned_ops: Iterable[Any] | None = None) -> None:
        self.banned_ops = set(banned_ops or ())

    def _may_merge(self, node: Node) -> bool:
        is_banned = getattr(node.target, "overloadpacket", node.target) in self.banned_ops
        return node.op == "call_function" and not is_banned and not _effects.has_effect(node.target, node.kwargs, True)

    def call(self, graph_module: GraphModule) -> PassResult:
        graph, copies, seen = Graph(), dict[Node, Node](), dict[Any, Node]()
        for node in graph_module.graph.nodes:
            arguments = map_arg((node.args, node.kwargs), copies.__getitem__)
            key = (node.target, _key(arguments)) if self._may_merge(node) else node
            if key not in seen:
                seen[key] = graph.node_copy(node, copies.__getitem__)
            copies[node] = seen[key]
        graph.set_codegen(graph_module.graph._codegen)
        return PassResult(GraphModule(graph_module, graph), len(seen) < len(copies))
