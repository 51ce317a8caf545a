"""`cond` in a graph, and the other ops of PyTorch's that call a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numtorch import amp, ops
from numtorch._higher_order_ops.cond import check_alike, choose
from numtorch.autograd import set_grad_enabled
from numtorch.core import Tensor
from numtorch.export._errors import refusal
from numtorch.fx import Graph, GraphModule, Node


def cond(pred: Any, true_fn: Any, false_fn: Any, operands: Sequence[Any]) -> Any:
    if isinstance(pred, Tensor):
        return tuple(choose(pred, true_fn, false_fn, operands))
    return (true_fn if pred else false_fn)(*operands)


def wrap_with_set_grad_enabled(is_enabled: bool, body: Any, *operands: Any) -> Any:
    with set_grad_enabled(is_enabled):
        return body(*operands)


def wrap_with_autocast(
    device_type: str, dtype: Any, enabled: bool, cache_enabled: Any, body: Any, *operands: Any
) -> Any:
    with amp.autocast(device_type, dtype, enabled, cache_enabled):
        return body(*operands)


HIGHER_ORDER = {each.__name__: each for each in (cond, wrap_with_set_grad_enabled, wrap_with_autocast)}
vars(ops.higher_order).update(HIGHER_ORDER)


def _cut_out(tracer: Any, nodes: list[Node], results: list[Node], captured: list[Node]) -> GraphModule:
    body, inner = Graph(), {}
    for node in captured:
        inner[node] = body.placeholder(node.name)
        inner[node].meta.update(node.meta)
    for node in nodes:
        inner[node] = body.node_copy(node, inner.__getitem__)
    body.output(tuple(inner[each] for each in results))
    return GraphModule({node.target: tracer.branches.pop(node.target) for node in nodes if node.op == "get_attr"}, body)


def traced_cond(tracer: Any, pred: Tensor, branches: Sequence[Callable[..., Any]], operands: Sequence[Any]) -> Any:
    """Both branches are traced in the graph itself, and then moved to graphs of their own, with the same inputs."""
    graph, test, outer, traced = tracer.graph, tracer.argument(pred), tracer.numbers, []
    for branch in branches:
        start = graph.call_function(tuple)
        tracer.numbers, tracer.depth = {}, tracer.depth + 1  # so that it captures only tensors
        results = branch(*operands)
        if not all(isinstance(each, Tensor) for each in results):
            raise refusal("the branches of cond() must return tensors")
        results = [each.clone() for each in results]  # none may be an input, or a view of one
        returned, nodes = list(map(tracer.argument, results)), list(graph.nodes)
        traced.append((nodes[nodes.index(start) + 1 :], returned, results))
        graph.erase_node(start)
        tracer.numbers, tracer.depth = outer, tracer.depth - 1
    check_alike(traced[0][2], traced[1][2])
    inside = dict.fromkeys([*traced[0][0], *traced[1][0]])
    captured = list(dict.fromkeys(each for node in inside for each in node.all_input_nodes if each not in inside))
    bodies = [_cut_out(tracer, nodes, returned, captured) for nodes, returned, _ in traced]
    for node in reversed(inside):
        graph.erase_node(node)
    names = [graph.create_node("get_attr", "graph", name=f"{side}_graph_0") for side in ("true", "false")]
    for node, body in zip(names, bodies, strict=True):
        node.target, tracer.branches[node.name] = node.name, body
    node = tracer.call(cond, test, *names, tuple(captured))
    return tracer.unpacked(node, traced[0][2], lambda model, part, _: tracer.tensor(part, model._spec))
