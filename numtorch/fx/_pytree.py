"""Flattening a tree in the order of a given spec, whatever order its own dicts have."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numtorch.utils._pytree import TreeSpec

FlattenFuncSpec = Callable[[Any, TreeSpec], list[Any]]
FlattenFuncExactMatchSpec = Callable[[Any, TreeSpec], bool]

SUPPORTED_NODES: dict[type, FlattenFuncSpec] = {}
SUPPORTED_NODES_EXACT_MATCH: dict[type, FlattenFuncExactMatchSpec | None] = {}


def register_pytree_flatten_spec(
    cls: type, flatten_fn_spec: FlattenFuncSpec, flatten_fn_exact_match_spec: FlattenFuncExactMatchSpec | None = None
) -> None:
    """`flatten_fn_spec(container, spec)` gives the children that the spec lists."""
    SUPPORTED_NODES[cls], SUPPORTED_NODES_EXACT_MATCH[cls] = flatten_fn_spec, flatten_fn_exact_match_spec


def _deregister_pytree_flatten_spec(cls: type) -> None:
    del SUPPORTED_NODES[cls], SUPPORTED_NODES_EXACT_MATCH[cls]


def tree_flatten_spec(pytree: Any, spec: TreeSpec) -> list[Any]:
    """The parts of a tree that stand where `spec` has leaves. Members that the spec does not list are left out."""
    if spec.is_leaf():
        return [pytree]
    flatten = SUPPORTED_NODES.get(spec.type)
    children = flatten(pytree, spec) if flatten else spec._children_of(pytree)
    pairs = zip(children, spec.children(), strict=False)
    return [leaf for child, child_spec in pairs for leaf in tree_flatten_spec(child, child_spec)]


def _dict_flatten_spec(d: Any, spec: TreeSpec) -> list[Any]:
    return [d[key] for key in spec.context]


def _list_flatten_spec(d: Any, spec: TreeSpec) -> list[Any]:
    return [d[place] for place in range(spec.num_children)]


_tuple_flatten_spec = _namedtuple_flatten_spec = _list_flatten_spec
for _kind, _flatten in ((dict, _dict_flatten_spec), (list, _list_flatten_spec), (tuple, _tuple_flatten_spec)):
    register_pytree_flatten_spec(_kind, _flatten, lambda container, spec: len(container) == spec.num_children)
