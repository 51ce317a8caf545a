"""The shape of a tree, without its leaves."""

from __future__ import annotations

import textwrap
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

from numtorch.utils._pytree._nodes import STANDARD_DICT_TYPES, SUPPORTED_NODES, Context, PyTree, _get_node_type


class TreeSpec:
    """A tree without its leaves. That of a leaf has no type."""

    def __init__(self, type: Any, context: Context, children_specs: Iterable[TreeSpec]) -> None:
        self.type, self._context, self._children = type, context, list(children_specs)
        self.num_children = len(self._children)
        self.num_nodes: int = 1 + sum([child.num_nodes for child in self._children])
        self.num_leaves: int = 1 if type is None else sum([child.num_leaves for child in self._children])

    @property
    def context(self) -> Context:
        return self._context

    @property
    def children_specs(self) -> list[TreeSpec]:
        return self._children

    def children(self) -> list[TreeSpec]:
        return list(self._children)

    def child(self, index: int) -> TreeSpec:
        return self._children[index]

    def is_leaf(self) -> bool:
        return self.type is None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TreeSpec):
            return NotImplemented
        if (
            self.type is not other.type
            or self._context != other._context
            or len(self._children) != len(other._children)
        ):
            return False
        return all(own == theirs for own, theirs in zip(self._children, other._children, strict=True))

    def __hash__(self) -> int:
        return hash((self.type, tuple(self._children)))  # a context may be a list

    def __repr__(self) -> str:
        if self.is_leaf():
            return "*"
        children = textwrap.indent(",\n".join(map(repr, self._children)), "  ").lstrip()
        return f"TreeSpec({self.type.__name__}, {self._context}, [{children}])"

    def unflatten(self, leaves: Iterable[Any]) -> PyTree:
        if len(leaves := list(leaves)) != self.num_leaves:
            raise ValueError(f"tree_unflatten(): got {len(leaves)} leaves for a tree of {self.num_leaves}")
        return self._build(iter(leaves))

    def _build(self, leaves: Iterator[Any]) -> PyTree:
        if self.type is None:
            return next(leaves)
        children = [child._build(leaves) for child in self._children]
        return SUPPORTED_NODES[self.type].unflatten_fn(children, self._context)

    def _children_of(self, tree: PyTree) -> list[PyTree]:
        """Those of a container like this one. Dicts may differ in their kind and order, and deques in their limit."""
        kind = _get_node_type(tree)
        if kind in STANDARD_DICT_TYPES and self.type in STANDARD_DICT_TYPES:
            keys = self._context[1] if self.type is defaultdict else self._context
            if set(keys) != set(tree):
                raise ValueError(f"Node keys mismatch: expected {keys}, got {list(tree)}")
            return [tree[key] for key in keys]
        if kind is not self.type:
            raise ValueError(f"Node type mismatch: expected {self.type!r}, got {kind!r}")
        children, context = SUPPORTED_NODES[kind].flatten_fn(tree)
        if len(children) != self.num_children:
            raise ValueError(f"Node arity mismatch: expected {self.num_children}, got {len(children)}")
        if kind is not deque and context != self._context:
            raise ValueError(f"Node context mismatch: expected {self._context!r}, got {context!r}")
        return children

    def flatten_up_to(self, tree: PyTree) -> list[PyTree]:
        """The parts of a tree, which may be deeper than this one, that stand where this one has leaves."""
        if self.type is None:
            return [tree]
        pairs = zip(self._children, self._children_of(tree), strict=True)
        return [part for spec, child in pairs for part in spec.flatten_up_to(child)]


class LeafSpec(TreeSpec):
    def __init__(self) -> None:
        super().__init__(None, None, ())


PyTreeSpec = TreeSpec
_LEAF_SPEC = LeafSpec()


def checked(treespec: Any) -> TreeSpec:
    if not isinstance(treespec, TreeSpec):
        raise TypeError(f"Expected `treespec` to be an instance of PyTreeSpec, got {type(treespec)}")
    return treespec


def treespec_leaf() -> LeafSpec:
    return _LEAF_SPEC


def treespec_tuple(iterable: Iterable[TreeSpec] = (), /) -> TreeSpec:
    return TreeSpec(tuple, None, map(checked, iterable))


def treespec_dict(mapping: Any = (), /, **kwargs: TreeSpec) -> TreeSpec:
    children = dict(mapping, **kwargs)
    return TreeSpec(dict, list(children), map(checked, children.values()))


def treespec_pprint(treespec: TreeSpec) -> str:
    """The tree as Python prints it, with a star for each leaf."""
    return repr(treespec.unflatten([_LEAF_SPEC] * treespec.num_leaves))
