"""Replacing each occurrence of one computation by another."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from numtorch.core.pytree import leaves
from numtorch.fx._matching import CONSTANT_PREFIX, InternalMatch, Matcher
from numtorch.fx._names import member_at
from numtorch.fx._symbolic_trace import symbolic_trace
from numtorch.fx.graph import Graph
from numtorch.fx.graph_module import GraphModule, _install
from numtorch.fx.node import Node, map_arg

__all__ = ["Match", "ReplacedPatterns", "replace_pattern", "replace_pattern_with_filters"]

_Program = Callable[..., Any] | Graph


class Match(NamedTuple):
    """`anchor` is the pattern's result. `nodes_map` goes from the pattern's nodes to the graph's."""

    anchor: Node
    nodes_map: dict[Node, Any]


@dataclasses.dataclass
class ReplacedPatterns:
    """A match, with the nodes that took its place."""

    anchor: Node
    nodes_map: dict[Node, Any]
    replacements: list[Node]


def _traced(program: Any) -> tuple[Graph, Any]:
    """The graph, and its module, which the graph alone would not keep alive."""
    if isinstance(program, Graph):
        return program, program.owning_module
    module = program if isinstance(program, GraphModule) else symbolic_trace(program)
    return module.graph, module


def _feeds_itself(body: set[Node]) -> bool:
    """Whether a result reaches an input by way of other nodes, so that the match cannot be one step."""
    pending = [user for node in body if node.op != "get_attr" for user in node.users if user not in body]
    seen = set(pending)
    while pending:
        users = pending.pop().users.keys() - seen
        if users & body:
            return True
        seen |= users
        pending += users
    return False


def _hoist_inputs(graph: Graph) -> None:
    """Move each node that comes after a user of it to just before that user."""
    placed: set[Node] = set()
    for node in list(graph.nodes):
        path = [] if node in placed else [node]
        while path:
            late = next((each for each in path[-1]._input_nodes if each not in placed), None)
            if late is None:
                placed.add(path.pop())
            else:
                path[-1].prepend(late)
                path.append(late)


class _Rewriter:
    def __init__(self, gm: GraphModule) -> None:
        self._gm, self._graph = gm, gm.graph
        self._places = {node: place for place, node in enumerate(gm.graph.nodes)}
        self._successors: dict[Node, Any] = {}
        self._constant_names: dict[tuple[Any, str], str] = {}

    def _current(self, value: Any) -> Any:
        """An input of one match may have been the result of another."""
        return map_arg(value, lambda node: self._current(self._successors[node]) if node in self._successors else node)

    def _bring_member(self, node: Node, source: Any) -> None:
        """The module's own members come first, except for constants, whose names mean nothing."""
        if source is not None and node.target.startswith(CONSTANT_PREFIX):
            key, names = (source, node.target), (f"{CONSTANT_PREFIX}{number}" for number in itertools.count())
            if key not in self._constant_names:
                self._constant_names[key] = next(name for name in names if not hasattr(self._gm, name))
                _install(self._gm, self._constant_names[key], member_at(*key))
            node.target = self._constant_names[key]
        try:
            member_at(self._gm, node.target)
        except AttributeError:
            if source is None:
                raise RuntimeError(f"the replacement refers to {node.target!r}, which the module lacks") from None
            _install(self._gm, node.target, member_at(source, node.target))

    def replace(self, match: InternalMatch, replacement: Graph, source: Any) -> list[Node]:
        inputs, old = replacement.find_nodes(op="placeholder"), match.returning_nodes
        counts = len(inputs), len(leaves(replacement.output_node().args))
        if counts != (wanted := (len(match.placeholder_nodes), len(old))):
            raise ValueError(f"the replacement has {counts} inputs and results, but the pattern has {wanted}")
        copies = dict(zip(inputs, self._current(match.placeholder_nodes), strict=True))
        with self._graph.inserting_before(max(old, key=self._places.__getitem__)):
            results = leaves(self._graph.graph_copy(replacement, copies))
        added = list(copies.values())[len(inputs) :]
        for node in added:
            if node.op in ("get_attr", "call_module"):
                self._bring_member(node, source)
        for node, successor in zip(old, results, strict=True):
            node.replace_all_uses_with(successor)
            self._successors[node] = successor
        for node in sorted(match._body(), key=self._places.__getitem__, reverse=True):
            if not node.users:  # others may still read an attribute
                self._graph.erase_node(node)
        return added


def replace_pattern_with_filters(
    gm: GraphModule,
    pattern: _Program,
    replacement: _Program | None = None,
    match_filters: Iterable[Callable[[InternalMatch, Graph, Graph], bool]] | None = None,
    ignore_literals: bool = False,
    replacement_callback: Callable[[InternalMatch, Graph, Graph], _Program] | None = None,
) -> list[ReplacedPatterns]:
    """`replace_pattern`, for the matches that every filter accepts. With `ignore_literals`, constants need not agree.

    Filters and the callback get the match, the graph and the pattern's graph. The callback gives that match's
    replacement.
    """
    if (replacement is None) == (replacement_callback is None):
        raise ValueError("give either a replacement or a replacement_callback")
    (wanted, _pattern_module), filters = _traced(pattern), list(match_filters or ())
    matches = Matcher(wanted, ignore_literals).matches(
        gm.graph, lambda match: all(accepts(match, gm.graph, wanted) for accepts in filters)
    )
    rewriter, replaced, shared = _Rewriter(gm), [], None if replacement is None else _traced(replacement)
    for match in matches:
        if len(match.returning_nodes) == 1 or not _feeds_itself(set(match._body())):
            chosen: Any = _traced(replacement_callback(match, gm.graph, wanted)) if replacement_callback else shared
            replaced.append(ReplacedPatterns(match.anchors[0], match.nodes_map, rewriter.replace(match, *chosen)))
    _hoist_inputs(gm.graph)
    gm.delete_all_unused_submodules()
    gm.recompile()
    return replaced


def replace_pattern(gm: GraphModule, pattern: _Program, replacement: _Program) -> list[Match]:
    """Wherever `gm` computes what `pattern` does, compute `replacement`, which takes the same inputs.

    Nodes match by op, target and arguments, not by name. Only a match's results may be used outside it.
    """
    return [Match(each.anchor, each.nodes_map) for each in replace_pattern_with_filters(gm, pattern, replacement)]
