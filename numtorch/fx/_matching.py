"""Finding the places in a graph that have the form of another graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from numtorch.core import Tensor
from numtorch.core.overloads import OpOverload
from numtorch.core.pytree import leaves
from numtorch.fx._names import member_at
from numtorch.fx.graph import Graph
from numtorch.fx.node import Node

CONSTANT_PREFIX = "_tensor_constant"


@dataclasses.dataclass
class InternalMatch:
    """What a filter is given. `nodes_map` goes from the pattern's nodes to the graph's."""

    anchors: list[Node]
    nodes_map: dict[Node, Any]
    placeholder_nodes: list[Any]
    returning_nodes: list[Node]

    def _body(self) -> list[Node]:
        return [found for wanted, found in self.nodes_map.items() if wanted.op != "placeholder"]


def _is_same_constant(a: Any, b: Any) -> bool:
    """1, 1.0 and True are equal, but give different dtypes."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return (a.dtype, a.device) == (b.dtype, b.device) and a.equal(b)
    return a is b or (type(a) is type(b) and (a == b) is True)


def _is_same_attribute(wanted: Node, found: Node) -> bool:
    """A pattern's own tensor stands for any, but a constant from its code only for an equal one."""
    if wanted.graph.owning_module is None or found.graph.owning_module is None:
        is_own = wanted.graph._owner is not None and not wanted.target.startswith(CONSTANT_PREFIX)  # of a lost module
        return is_own or wanted.target == found.target
    a, b = (member_at(node.graph.owning_module, node.target) for node in (wanted, found))
    if isinstance(a, Tensor) and not wanted.target.startswith(CONSTANT_PREFIX):
        return isinstance(b, Tensor)
    return _is_same_constant(a, b)


def _is_same_call(wanted: Node, found: Any) -> bool:
    if not isinstance(found, Node) or wanted.op != found.op:
        return False
    return _is_same_attribute(wanted, found) if wanted.op == "get_attr" else wanted.target == found.target


def _arguments(node: Node) -> tuple[Any, Any]:
    """The kwargs and the args. An ATen op's are the same however they were passed."""
    is_op = isinstance(node.target, OpOverload)
    normal = node.normalized_arguments(None, normalize_to_only_use_kwargs=True) if is_op else None
    return (node.kwargs, node.args) if normal is None else (normal.kwargs, ())


def _parts(wanted: Any, found: Any) -> list[tuple[Any, Any]] | None:
    """The items of two containers in pairs, or None if they differ in form."""
    if isinstance(wanted, slice):
        is_alike = isinstance(found, slice)
        return _parts(*((each.start, each.stop, each.step) for each in (wanted, found))) if is_alike else None
    if isinstance(wanted, dict):
        is_alike = isinstance(found, dict) and wanted.keys() == found.keys()
        return [(wanted[key], found[key]) for key in wanted] if is_alike else None
    is_alike = isinstance(found, tuple | list) and len(wanted) == len(found)
    return list(zip(wanted, found, strict=True)) if is_alike else None


class Matcher:
    def __init__(self, pattern: Graph, ignore_literals: bool) -> None:
        self._inputs, self._ignore_literals = pattern.find_nodes(op="placeholder"), ignore_literals
        self._results = leaves(pattern.output_node().args)
        if not self._results or any(not isinstance(each, Node) or each.op == "placeholder" for each in self._results):
            raise ValueError("a pattern must return values that it computes")
        if unused := [node for node in pattern.nodes if not node.users and node.op != "output"]:
            raise ValueError(f"a pattern cannot have values that it does not use, but has {unused}")

    def _extended(self, known: dict[Node, Any], start: Node, candidate: Node) -> dict[Node, Any] | None:
        known, pending = dict(known), list[tuple[Any, Any]]([(start, candidate)])
        while pending:
            wanted, found = pending.pop()
            if isinstance(wanted, tuple | list | dict | slice):
                if (parts := _parts(wanted, found)) is None:
                    return None
                pending += reversed(parts)
            elif not isinstance(wanted, Node):
                if isinstance(found, Node) or not (self._ignore_literals or _is_same_constant(wanted, found)):
                    return None
            elif wanted in known:
                if not _is_same_constant(known[wanted], found):
                    return None
            elif wanted.op == "placeholder":
                known[wanted] = found
            elif _is_same_call(wanted, found):
                known[wanted] = found
                pending += zip(_arguments(wanted), _arguments(found), strict=True)
            else:
                return None
        return known

    def _maps(self, known: dict[Node, Any], results: list[Node], nodes: list[Node]) -> Iterator[dict[Node, Any]]:
        if not results:
            yield known
            return
        first, *rest = results
        for candidate in [known[first]] if first in known else nodes:
            if (extended := self._extended(known, first, candidate)) is not None:
                yield from self._maps(extended, rest, nodes)

    def matches(
        self, graph: Graph, accepts: Callable[[InternalMatch], bool], may_overlap: bool = False
    ) -> list[InternalMatch]:
        """In the graph's order. Of two that overlap, the first is kept."""
        kept, taken = [], set[Node]()
        for known in self._maps({}, self._results, list(graph.nodes)):
            inputs, results = ([known[node] for node in nodes] for nodes in (self._inputs, self._results))
            match = InternalMatch(self._results, known, inputs, results)
            body = set(match._body())
            is_one_to_one = len(body) == len(match._body()) and not any(
                isinstance(each, Node) and each in body for each in leaves(inputs)
            )
            is_closed = all(node.users.keys() <= body for node in body - set(results) if node.op != "get_attr")
            if is_one_to_one and is_closed and (may_overlap or not body & taken) and accepts(match):
                kept.append(match)
                taken |= {node for node in body if node.op != "get_attr"}
        return kept
