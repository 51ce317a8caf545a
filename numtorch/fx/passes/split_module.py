"""Cutting a graph into submodules."""

from __future__ import annotations

import graphlib
import operator
from collections.abc import Callable
from typing import Any

from numtorch.fx._names import member_at
from numtorch.fx.graph import Graph
from numtorch.fx.graph_module import GraphModule
from numtorch.fx.node import Node
from numtorch.nn.modules.module import Module

__all__ = ["split_module"]


def _flat_name(path: str) -> str:
    return path.replace(".", "_")


def _part(m: GraphModule, nodes: dict[Node, None]) -> tuple[GraphModule, list[Node], list[Node]]:
    """The module for some nodes, the values that it takes, and those that it gives."""
    inputs = list({used: None for node in nodes for used in node.all_input_nodes if used not in nodes})
    outputs = [node for node in nodes if not node.users.keys() <= nodes.keys()]
    graph, members = Graph(), dict[str, Any]()
    copies = {node: graph.placeholder(node.name, node.type) for node in inputs}
    for node in inputs:
        copies[node].meta = dict(node.meta)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if node.op == "call_module":
            name = _flat_name(node.target)
            while members.setdefault(name, member := member_at(m, node.target)) is not member:
                name += "_"
            copies[node].target = name
    results = tuple(copies[node] for node in outputs)
    graph.output(results[0] if len(results) == 1 else results)
    return GraphModule(members, graph), inputs, outputs


def split_module(
    m: GraphModule,
    root_m: Module,
    split_callback: Callable[[Node], Any],
    qualname_map: dict[str, str] | None = None,
    keep_original_order: bool = False,
) -> GraphModule:
    """A module that calls `submod_0`, `submod_1` and so on. `split_callback` gives each call's number.

    `qualname_map` is filled with each layer's old path, by its new one. The parts run in the order of their first
    nodes as far as their inputs allow, whatever `keep_original_order` says.
    """
    owners = {node: f"submod_{split_callback(node)}" for node in m.graph.nodes if node.op.startswith("call_")}
    parts: dict[str, dict[Node, None]] = {}
    for node, name in owners.items():
        parts.setdefault(name, {})[node] = None
    needs = {
        name: {owners[used] for node in nodes for used in node.all_input_nodes if used in owners} - {name}
        for name, nodes in parts.items()
    }
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        raise RuntimeError(f"split_module(): these parts need each other's results: {error.args[1]}") from None
    graph, members, copies = Graph(), dict[str, Any](), dict[Node, Node]()
    for node in (*m.graph.find_nodes(op="placeholder"), *m.graph.find_nodes(op="get_attr")):
        copies[node] = graph.node_copy(node)
        if node.op == "get_attr":
            members[node.target] = member_at(m, node.target)
    while parts:
        name = next(name for name in parts if not needs[name] & parts.keys())
        members[name], inputs, outputs = _part(m, nodes := parts.pop(name))
        call = graph.call_module(name, tuple(copies[node] for node in inputs))
        for number, node in enumerate(outputs):
            copies[node] = call if len(outputs) == 1 else graph.call_function(operator.getitem, (call, number))
        if qualname_map is not None:
            qualname_map |= {f"{name}.{_flat_name(x.target)}": x.target for x in nodes if x.op == "call_module"}
    graph.node_copy(m.graph.output_node(), copies.__getitem__)
    graph.set_codegen(m.graph._codegen)
    return GraphModule(members, graph)
