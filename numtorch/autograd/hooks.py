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
    """Removes the entry under its `id` from a table of hooks: by `remove()`, or at the end of a `with` block.

    `extra_dict` is one or more tables of the hooks' options, from which it removes that entry too.
    """

    _options: Sequence[dict[Any, Any]] = ()

    def __init__(self, hooks_dict: dict[Any, Any], *, extra_dict: Any = None) -> None:
        self._hooks, self.id = hooks_dict, next(_hook_numbers)
        self._options = [extra_dict] if isinstance(extra_dict, dict) else list(extra_dict or ())

    def hooks_dict_ref(self) -> dict[Any, Any]:
        """The table that the hook is in."""
        return self._hooks

    def remove(self) -> None:
        for each in (self._hooks, *self._options):
            each.pop(self.id, None)

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def add_hook(hooks: dict[Any, Any], hook: Any) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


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
