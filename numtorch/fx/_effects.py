"""Which calls do more than give a result."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

from numtorch.core import Tag
from numtorch.core.dispatcher import BUILT_IN, OPERATORS
from numtorch.core.overloads import OpOverload
from numtorch.fx._names import name_of, public_path

_IN_PLACE = "iadd iand iconcat ifloordiv ilshift imatmul imod imul ior ipow irshift isub itruediv ixor setitem delitem"
_WRITERS = frozenset([*_IN_PLACE.split(), "setattr", "delattr", "print", "backward", "_assert", "_assert_async"])
_WRITERS |= {"_assert_scalar"}

DECLARED: dict[int, Any] = {}  # by id: what `has_side_effect` was given


def has_effect(target: Any, kwargs: Mapping[str, Any], counts_draws: bool) -> bool:
    """`target` is a function or the name of a method."""
    if id(target) in DECLARED or kwargs.get("out") is not None or kwargs.get("inplace") is True:
        return True
    if isinstance(target, OpOverload) and (target.namespace != BUILT_IN or target._op.writes):
        return True  # a user's op may write to its arguments
    name = target if isinstance(target, str) else name_of(target).partition(".")[0]
    if name.startswith("__") and name.endswith("__"):
        return name[2:-2] in _WRITERS
    is_ours = isinstance(target, str) or public_path(target) is not None
    writes = name in _WRITERS or (name.endswith("_") and getattr(operator, name, None) is not target)
    draws = name in OPERATORS and Tag.nondeterministic_seeded in OPERATORS[name].tags
    return writes or (counts_draws and draws and (is_ours or isinstance(target, OpOverload)))
