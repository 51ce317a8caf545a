"""The tensors in a module's arguments and results."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from types import MemberDescriptorType, ModuleType
from typing import Any

from numtorch.core.tensor import Tensor
from numtorch.nn.modules.module import Module

_DEEPEST = 10  # an object may lead to all of the program's data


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


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, tuple | list | set | frozenset | deque):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, type | ModuleType | Module) or type(value).__module__ == "builtins":
        return []
    classes = [vars(each) for each in type(value).__mro__ if "__slots__" in vars(each)]
    slots = [name for own in classes for name, each in own.items() if type(each) is MemberDescriptorType]
    return [*getattr(value, "__dict__", {}).values(), *(getattr(value, name, None) for name in slots)]


def results_in(output: Any) -> list[Tensor]:
    """The computed tensors that require grad, in any container or object, such as a distribution."""
    seen, level, found = {id(output): output}, [output], []
    for _ in range(_DEEPEST):
        found += [each for each in level if isinstance(each, Tensor) and each.grad_fn is not None]
        below = {
            id(x): x for each in level if not isinstance(each, Tensor) for x in _held_by(each) if id(x) not in seen
        }
        if not (level := list(below.values())):
            break
        seen |= below
    return found
