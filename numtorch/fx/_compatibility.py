"""The mark that PyTorch puts on fx's stable and unstable names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_BACK_COMPAT_OBJECTS: dict[Any, None] = {}
_MARKED_WITH_COMPATIBILITY: dict[Any, None] = {}


def compatibility(is_backward_compatible: bool) -> Callable[[Any], Any]:
    """A decorator that notes whether a function or a class is to stay as it is."""

    def mark(marked: Any) -> Any:
        _MARKED_WITH_COMPATIBILITY[marked] = None
        if is_backward_compatible:
            _BACK_COMPAT_OBJECTS[marked] = None
        return marked

    return mark
