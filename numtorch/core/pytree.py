"""Finding and replacing the tensors in arguments and results. PyTorch's `tree_` functions are in `utils/_pytree`."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Callable, MutableMapping
from typing import Any, TypeAlias

from numtorch.core.shapes import Size
from numtorch.core.tensor import Tensor

PyTree: TypeAlias = Any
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
