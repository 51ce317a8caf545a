"""What registering a hook on a module returns."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from numtorch.autograd.hooks import RemovableHandle

Hook = Callable[..., Any]
Hooks = OrderedDict[int, Hook]


class HookHandle(RemovableHandle):
    """Adds a module's hook and its options, which are kept as PyTorch keeps them: in a dict each, by the hook's id."""

    def __init__(self, hooks: Hooks, hook: Hook, prepend: bool = False, *options: tuple[Any, bool]) -> None:
        super().__init__(hooks, extra_dict=[option for option, is_on in options if is_on])
        hooks[self.id] = hook
        hooks.move_to_end(self.id, last=not prepend)
        for option in self._options:
            option[self.id] = True
