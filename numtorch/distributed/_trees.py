"""The computed tensors that a module's result leads to."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from types import MemberDescriptorType, ModuleType
from typing import Any

from numtorch.core import Tensor
from numtorch.nn.modules.module import Module

_DEEPEST = 10  # an object may lead to all of the program's data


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
