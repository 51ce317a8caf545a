"""Walking and changing an autograd graph that the compiler made for itself."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

from numtorch.autograd.node import Edge, Node


def nodes_below(edges: Iterable[Edge | None], since: int = 0) -> list[Node]:
    """Those from that sequence number on. Each stands after the nodes that it leads to, leaves apart."""
    found: dict[Node, None] = {}
    pending = list(edges)
    while pending:
        if (edge := pending.pop()) and edge[0] not in found and edge[0]._sequence_number >= since:
            found[edge[0]] = None
            pending += edge[0]._edges
    return sorted(found, key=lambda node: (bool(node._edges), node._sequence_number))


def redirect(nodes: Iterable[Node], ends: Mapping[tuple[Node, int], Edge | None]) -> None:
    for node in nodes:
        node._edges = tuple(edge and ends.get(edge[:2], edge) for edge in node._edges)


@contextlib.contextmanager
def cut_at(cuts: Sequence[Edge], roots: Iterable[Edge], since: int = 0) -> Iterator[None]:
    """In the block, no node below the roots passes a gradient to the cuts."""
    before = {node: node._edges for node in nodes_below(roots, since)} if cuts else {}
    redirect(before, {edge[:2]: None for edge in cuts})
    try:
        yield
    finally:
        for node, edges in before.items():
            node._edges = edges
