"""Attention on keys and values whose heads a program has repeated, for grouped queries, reads them unrepeated."""

from __future__ import annotations

from typing import Any

from numtorch.aten.nn.attention import scaled_dot_product_attention
from numtorch.compiler._freezing.rewriting import arguments_of, name_of
from numtorch.fx import Graph, Node


def _is_whole_subscript(node: Node) -> bool:
    items = node.args[1] if name_of(node) == "__getitem__" else ()
    return isinstance(items, tuple) and all(each in (None, ..., slice(None)) for each in items)


def _repeating(node: Node) -> list[Any]:
    """The nodes from a tensor to this one, if they only repeat each of its heads."""
    steps: list[Any] = [node]
    while len(steps) < 4 and steps[0].args and isinstance(steps[0].args[0], Node):
        steps.insert(0, steps[0].args[0])
    if name_of(node) == "repeat_interleave" and len(steps) > 1 and node.meta["spec"].ndim == 4:
        is_of_heads = (*node.args[2:], *node.kwargs.values()) in ((1,), (-3,)) and [*map(type, node.args[1:2])] == [int]
        return steps[-2:] if is_of_heads else []
    names, specs = [name_of(each) for each in steps[1:]], [each.meta.get("spec") for each in steps]
    if len(steps) < 4 or names[0] not in ("__getitem__", "unsqueeze") or names[1:] != ["expand", "reshape"]:
        return []
    if None in specs or (specs[0].ndim, specs[2].ndim) != (4, 5) or not _is_whole_subscript(steps[1]):
        return []
    (samples, heads, *rest), group = specs[0].shape, specs[2].shape[2]
    wanted = [(samples, heads, 1, *rest), (samples, heads, group, *rest), (samples, heads * group, *rest)]
    return steps if [each.shape for each in specs[1:]] == wanted else []


def _is_private(steps: list[Node], reader: Node) -> bool:
    node, buffers = steps[1], {each.meta["buffer"] for each in steps}
    while node is not reader and buffers.isdisjoint(node.meta.get("writes", ())):
        node = node.next
    return node is reader and all(len(each.users) == 1 for each in steps[1:])


def share_heads(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        given = arguments_of(node, scaled_dot_product_attention)
        keys, values = _repeating(given["key"]), _repeating(given["value"])
        if not (keys and values) or keys[-1] is values[-1] or not all(_is_private(x, node) for x in (keys, values)):
            continue
        if len({given[name].meta["spec"].shape[:-2] for name in ("query", "key", "value")}) == 1:
            node.args, node.kwargs = (), given | {"key": keys[0], "value": values[0], "enable_gqa": True}
            for step in reversed(keys[1:] + values[1:]):
                graph.erase_node(step)
