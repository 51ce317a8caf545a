"""Constant folding: what depends on no input is computed once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numtorch.core import Tensor
from numtorch.fx._names import member_at
from numtorch.fx._symbolic_trace import symbolic_trace
from numtorch.fx.graph import Graph
from numtorch.fx.graph_module import GraphModule
from numtorch.fx.node import Node
from numtorch.nn.modules.module import Module
from numtorch.nn.parameter import Parameter

__all__ = ["FoldedGraphModule", "split_const_subgraphs"]

_FOLDED = "_FX_CONST_FOLDED_ATTRS"


class FoldedGraphModule(GraphModule):
    """Its first call runs `const_subgraph_module`, and stores the results as attributes that its own graph reads."""

    const_subgraph_module: GraphModule | None
    has_folding_been_run = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.has_folding_been_run:
            self.run_folding()
        return super().__call__(*args, **kwargs)

    def run_folding(self) -> None:
        """Compute the constants from the parameters as they are now."""
        for name, value in self.const_subgraph_module().items() if self.const_subgraph_module else ():
            is_tensor = isinstance(value, Tensor)
            setattr(self, name, Parameter(value.detach().clone(), value.requires_grad) if is_tensor else value)
        self.has_folding_been_run = True


def _constant_nodes(graph: Graph, skips: Callable[[Node], bool] | None) -> dict[Node, None]:
    """In order. What an impure node uses may be written to, and so may all that it is a view of."""
    varying: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in varying or (node.op != "output" and node.is_impure()):
            varying.add(node)
            written = [*node.args[:1], node.kwargs.get("out")] if node.op != "placeholder" else []
            varying.update(each for each in written if isinstance(each, Node))
    changed = {node.target for node in varying if node.op == "get_attr"}
    found: dict[Node, None] = {}
    for node in graph.nodes:
        is_excluded = node in varying or node.op == "output" or (node.op == "get_attr" and node.target in changed)
        if not is_excluded and all(each in found for each in node.all_input_nodes) and not (skips and skips(node)):
            found[node] = None
    return found


def split_const_subgraphs(
    module: Module, skip_folding_node_fn: Callable[[Node], bool] | None = None, device_for_folded_attrs: str = "cpu"
) -> FoldedGraphModule:
    """A module that computes the same, with its constant part apart. Numbers stay numbers, and so need no device."""
    traced = module if isinstance(module, GraphModule) else symbolic_trace(module)
    constant = _constant_nodes(traced.graph, skip_folding_node_fn)
    once, each_time, results = Graph(), Graph(), dict[str, Node]()
    early, late = dict[Node, Node](), dict[Node, Node]()
    for node in traced.graph.nodes:
        if node in constant:
            early[node] = once.node_copy(node, early.__getitem__)
            if node.users.keys() <= constant.keys():
                continue
        if node not in constant or node.op == "get_attr":
            late[node] = each_time.node_copy(node, late.__getitem__)
        else:
            results[name := f"{_FOLDED}_{node.name}"] = early[node]
            late[node] = each_time.get_attr(name)
            late[node].meta = dict(node.meta)
    once.output(results)
    members: dict[str, Any] = dict.fromkeys(results)
    for node in each_time.nodes:
        if node.op in ("get_attr", "call_module") and node.target not in results:
            members[node.target] = member_at(traced, node.target)
    each_time.set_codegen(traced.graph._codegen)
    folded = FoldedGraphModule(members, each_time)
    folded.training, folded.const_subgraph_module = traced.training, None
    if results:
        folded.const_subgraph_module = GraphModule(traced, once)
        folded.const_subgraph_module.graph.eliminate_dead_code()
        folded.const_subgraph_module.recompile()
    return folded
