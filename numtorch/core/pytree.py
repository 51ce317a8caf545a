"""Walking nested containers.

The `tree_` functions are PyTorch's, for which only registered classes and named tuples are containers. `map_leaves` is
how numtorch itself finds and replaces the tensors in arguments and results.
"""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, NamedTuple, TypeAlias

from numtorch.core.shapes import Size
from numtorch.core.tensor import Tensor

Context: TypeAlias = Any
PyTree: TypeAlias = Any
IsLeaf = Callable[[Any], bool] | None


class NodeDef(NamedTuple):
    type: type
    flatten_fn: Callable[[Any], tuple[list[Any], Context]]
    unflatten_fn: Callable[[Iterable[Any], Context], Any]


SUPPORTED_NODES: dict[Any, NodeDef] = {}


def register_pytree_node(
    cls: type,
    flatten_fn: Callable[[Any], tuple[list[Any], Context]],
    unflatten_fn: Callable[[Iterable[Any], Context], Any],
    *,
    serialized_type_name: str | None = None,
    to_dumpable_context: object = None,
    from_dumpable_context: object = None,
    flatten_with_keys_fn: object = None,
) -> None:
    """Make a class a container. The keywords serve paths and the saving of specs, which no function here offers."""
    if cls in SUPPORTED_NODES:
        raise ValueError(f"{cls} is already registered as pytree node.")
    SUPPORTED_NODES[cls] = NodeDef(cls, flatten_fn, unflatten_fn)


@dataclasses.dataclass(frozen=True)
class MappingKey:
    key: Any


def _dict_flatten(mapping: dict[Any, Any]) -> tuple[list[Any], Context]:
    return list(mapping.values()), list(mapping)


def _dict_flatten_with_keys(mapping: dict[Any, Any]) -> tuple[list[tuple[MappingKey, Any]], Context]:
    return [(MappingKey(key), value) for key, value in mapping.items()], list(mapping)


def _dict_unflatten(values: Iterable[Any], keys: Context) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


register_pytree_node(tuple, lambda items: (list(items), None), lambda items, _: tuple(items))
register_pytree_node(list, lambda items: (list(items), None), lambda items, _: list(items))
register_pytree_node(deque, lambda items: (list(items), items.maxlen), deque)
register_pytree_node(dict, _dict_flatten, _dict_unflatten)
register_pytree_node(OrderedDict, _dict_flatten, lambda values, keys: OrderedDict(_dict_unflatten(values, keys)))
register_pytree_node(
    defaultdict,
    lambda mapping: (list(mapping.values()), [mapping.default_factory, list(mapping)]),
    lambda values, context: defaultdict(context[0], _dict_unflatten(values, context[1])),
)
_NAMED_TUPLES = NodeDef(tuple, lambda items: (list(items), type(items)), lambda items, cls: cls(*items))


def _node_of(cls: type) -> NodeDef | None:
    return SUPPORTED_NODES.get(cls) or (_NAMED_TUPLES if issubclass(cls, tuple) and hasattr(cls, "_fields") else None)


@dataclasses.dataclass(frozen=True)
class TreeSpec:
    """A tree without its leaves. That of a leaf has no type."""

    type: Any = None
    context: Context = None
    children_specs: tuple[TreeSpec, ...] = ()

    @property
    def num_leaves(self) -> int:
        return 1 if self.is_leaf() else sum(child.num_leaves for child in self.children_specs)

    @property
    def num_children(self) -> int:
        return len(self.children_specs)

    def is_leaf(self) -> bool:
        return self.type is None

    def unflatten(self, leaves: Iterable[Any]) -> PyTree:
        if len(leaves := list(leaves)) != self.num_leaves:
            raise ValueError(f"tree_unflatten(): got {len(leaves)} leaves for a tree of {self.num_leaves}")
        return self._build(iter(leaves))

    def _build(self, leaves: Iterator[Any]) -> PyTree:
        if self.is_leaf() or (node := _node_of(self.type)) is None:
            return next(leaves)
        return node.unflatten_fn([child._build(leaves) for child in self.children_specs], self.context)

    def flatten_up_to(self, tree: PyTree) -> list[PyTree]:
        """The parts of a tree, which may be deeper than this one, that stand where this one has leaves."""
        if self.is_leaf():
            return [tree]
        node = _node_of(type(tree))
        children, context = node.flatten_fn(tree) if node else ([], None)
        if isinstance(tree, dict) and self.type in (dict, OrderedDict) and tree.keys() == set(self.context):
            children = [tree[key] for key in self.context]
        elif (type(tree), context, len(children)) != (self.type, self.context, self.num_children):
            raise ValueError(f"the trees differ: expected a {self.type.__name__} of {self.num_children}, got {tree!r}")
        pairs = zip(self.children_specs, children, strict=True)
        return [part for spec, child in pairs for part in spec.flatten_up_to(child)]


def _take_apart(tree: PyTree, is_leaf: IsLeaf, leaves: list[Any]) -> TreeSpec:
    if (is_leaf is not None and is_leaf(tree)) or (node := _node_of(type(tree))) is None:
        leaves.append(tree)
        return TreeSpec()
    children, context = node.flatten_fn(tree)
    return TreeSpec(type(tree), context, tuple([_take_apart(child, is_leaf, leaves) for child in children]))


def tree_flatten(tree: PyTree, is_leaf: IsLeaf = None) -> tuple[list[Any], TreeSpec]:
    """The leaves, and what `tree_unflatten` needs to make the tree from them."""
    leaves: list[Any] = []
    return leaves, _take_apart(tree, is_leaf, leaves)


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> PyTree:
    return treespec.unflatten(leaves)


def tree_leaves(tree: PyTree, is_leaf: IsLeaf = None) -> list[Any]:
    return tree_flatten(tree, is_leaf)[0]


def tree_structure(tree: PyTree, is_leaf: IsLeaf = None) -> TreeSpec:
    return tree_flatten(tree, is_leaf)[1]


def tree_map(func: Callable[..., Any], tree: PyTree, *rests: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    """The same tree, with the results of `func` for each leaf and what the other trees have in its place."""
    leaves, spec = tree_flatten(tree, is_leaf)
    return spec.unflatten(map(func, leaves, *map(spec.flatten_up_to, rests)))


def tree_map_only(kinds: Any, func: Callable[[Any], Any], tree: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    """`tree_map` over the leaves of some classes, or those for which a predicate holds."""
    is_predicate = callable(kinds) and not isinstance(kinds, type)
    is_chosen = kinds if is_predicate else lambda leaf: isinstance(leaf, kinds)
    return tree_map(lambda leaf: func(leaf) if is_chosen(leaf) else leaf, tree, is_leaf=is_leaf)


CONTAINERS = tuple, list, dict, slice


def _is_no_container(value: Any) -> bool:
    return not isinstance(value, CONTAINERS)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def map_leaves(function: Callable[[Any], Any], tree: PyTree, is_leaf: Callable[[Any], bool] = _is_no_container) -> Any:
    """The tree with `function(leaf)` for each leaf. It enters tuples, lists, slices, mappings and dataclasses.

    A container in which nothing changes stays the same object.
    """
    if is_leaf(tree):
        return function(tree)
    if isinstance(tree, slice):
        return slice(*map_leaves(function, (tree.start, tree.stop, tree.step), is_leaf))
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, each, is_leaf) for each in tree]
        if all(map(operator.is_, items, tree)):
            return tree
        # The constructor of a Size would refuse a symbol.
        return tuple.__new__(Size, items) if type(tree) is Size else getattr(tree, "_make", type(tree))(items)
    if isinstance(tree, MutableMapping):
        members, assign = dict(tree), operator.setitem
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        members = {field.name: getattr(tree, field.name, None) for field in dataclasses.fields(tree)}
        assign = object.__setattr__  # type: ignore[assignment]
    else:
        return tree
    changed = {key: new for key, old in members.items() if (new := map_leaves(function, old, is_leaf)) is not old}
    twin = copy.copy(tree) if changed else tree
    for key, value in changed.items():
        assign(twin, key, value)
    return twin


def leaves(tree: PyTree, is_leaf: Callable[[Any], bool] = _is_no_container) -> list[Any]:
    found: list[Any] = []
    map_leaves(lambda leaf: found.append(leaf) or leaf, tree, is_leaf)  # type: ignore[func-returns-value]
    return found


def map_tensors(function: Callable[[Tensor], Any], tree: PyTree) -> Any:
    return map_leaves(function, tree, _is_tensor)


def tensors_in(tree: PyTree) -> list[Tensor]:
    return leaves(tree, _is_tensor)
