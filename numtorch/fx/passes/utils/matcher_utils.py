"""Searching a graph for a pattern."""

from __future__ import annotations

from numtorch.fx._matching import InternalMatch, Matcher
from numtorch.fx.graph import Graph
from numtorch.fx.node import Node

__all__ = ["InternalMatch", "SubgraphMatcher"]


class SubgraphMatcher:
    """With `match_output` or `match_placeholder`, the pattern's results or inputs must be the graph's own."""

    def __init__(
        self,
        pattern: Graph,
        match_output: bool = False,
        match_placeholder: bool = False,
        remove_overlapping_matches: bool = True,
        ignore_literals: bool = False,
    ) -> None:
        self.pattern, self.match_output, self.match_placeholder = pattern, match_output, match_placeholder
        self.remove_overlapping_matches, self._matcher = remove_overlapping_matches, Matcher(pattern, ignore_literals)

    def match(self, graph: Graph, node_name_match: str = "") -> list[InternalMatch]:
        """The matches, in the graph's order. With `node_name_match`, those that have a node with it in its name."""

        def accepts(match: InternalMatch) -> bool:
            are_inputs = all(isinstance(each, Node) and each.op == "placeholder" for each in match.placeholder_nodes)
            return (
                (are_inputs or not self.match_placeholder)
                and (not self.match_output or match.returning_nodes == graph.output_node().all_input_nodes)
                and any(node_name_match in node.name for node in match._body())
            )

        return self._matcher.matches(graph, accepts, may_overlap=not self.remove_overlapping_matches)
