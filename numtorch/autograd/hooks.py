"""Hooks on nodes. A node's `_hooks` has a table for each of its results that has tensor hooks, and for these keys."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from numtorch.core import Tensor

BEFORE, AFTER, ACCUMULATED = "before", "after", "accumulated"
RETAINS_GRAD = "retains grad"  # the key of the hook that `retain_grad` adds, which follows a tensor through writes
NEW_DATA = "new data"  # no hooks: for each result whose `data` was replaced, what nodes that saved it now read
_hook_numbers = itertools.count()


class RemovableHandle:
    """Removes a hook: by `remove()`, or at the end of a `with` block."""

    def __init__(self, hooks: dict[Any, Any], hook: Any) -> None:
        self._hooks, self.id = hooks, next(_hook_numbers)
        hooks[self.id] = hook

    def hooks_dict_ref(self) -> dict[Any, Any]:
        """The table that the hook is in."""
        return self._hooks

    def remove(self) -> None:
        self._hooks.pop(self.id, None)

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def table(node: Any, key: int | str) -> dict[Any, Any]:
    node._hooks = node._hooks or {}
    return node._hooks.setdefault(key, {})


def registered(node: Any, key: int | str) -> list[Any]:
    """A copy, because a hook may remove itself."""
    return list(node._hooks.get(key, {}).values()) if node._hooks else []


def is_watched(node: Any) -> bool:
    """Whether any hook waits for this node to run."""
    return bool(registered(node, BEFORE) or registered(node, AFTER))


def _checked(old: Tensor | None, new: Any) -> Any:
    if old is not None and new is not None:
        if not isinstance(new, Tensor):
            raise TypeError(f"a gradient hook must return a Tensor or None, not {type(new).__name__}")
        if (new.shape, new.dtype, new.device) != (old.shape, old.dtype, old.device):
            raise RuntimeError(f"a gradient hook changed a gradient of {old._spec} to one of {new._spec}")
    elif new is not None:
        raise RuntimeError("a gradient hook cannot replace None with a gradient")
    return new


def run_tensor_hooks(node: Any, gradients: list[Any], only: int | None = None) -> None:
    for index, hooks in list(node._hooks.items()):
        if isinstance(index, int) and only in (None, index) and gradients[index] is not None:
            # Numbered hooks come first, so that `retain_grad` sees what they return.
            for _, hook in sorted(hooks.items(), key=lambda item: item[0] == RETAINS_GRAD):
                given = gradients[index]
                before, replacement = given.detach(), hook(given)  # the hook may assign to `data`
                gradients[index] = _checked(before, given if replacement is None else replacement)


def run_node_hooks(node: Any, key: str, gradients: list[Any], *context: Sequence[Any]) -> None:
    for hook in registered(node, key):
        if (replacements := hook(tuple(gradients), *map(tuple, context))) is not None:
            if len(replacements) != len(gradients):
                raise RuntimeError(f"a hook returned {len(replacements)} gradients in the place of {len(gradients)}")
            gradients[:] = map(_checked, gradients, replacements)
