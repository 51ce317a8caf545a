"""`jit.isinstance`, which also looks into containers."""

from __future__ import annotations

import types
import typing
from typing import Any


def has_type(obj: Any, target_type: Any) -> bool:
    """`isinstance` for annotations such as `list[Tensor]`, `dict[str, int]` and `Tensor | None`."""
    origin, parts = typing.get_origin(target_type), typing.get_args(target_type)
    if isinstance(target_type, tuple) or origin in (typing.Union, types.UnionType):
        return any(has_type(obj, each) for each in parts or target_type)
    if target_type is Any or not isinstance(obj, origin or target_type):
        return target_type is Any
    if origin is tuple and ... not in parts:
        return len(obj) == len(parts) and all(map(has_type, obj, parts))
    members = zip((obj, obj.values()) if origin is dict else (obj,), parts, strict=False)
    return all(has_type(each, kind) for items, kind in members for each in items)
