"""The tensors in a module's arguments and results."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

from numtorch.core.tensor import Tensor


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Looks into tuples, lists, mappings and dataclasses. Those in which nothing changes stay the same objects."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, MutableMapping | tuple | list):
        items: dict[Any, Any] = dict(tree if isinstance(tree, MutableMapping) else enumerate(tree))
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        items = {field.name: getattr(tree, field.name, None) for field in dataclasses.fields(tree)}
    else:
        return tree
    changed = {key: new for key, old in items.items() if (new := map_tensors(function, old)) is not old}
    if not changed:
        return tree
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))((items | changed).values())
    twin = copy.copy(tree)
    for key, value in changed.items():
        twin.__setitem__(key, value) if isinstance(twin, MutableMapping) else object.__setattr__(twin, key, value)
    return twin


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(lambda each: found.append(each) or each, tree)  # type: ignore[func-returns-value]
    return found
