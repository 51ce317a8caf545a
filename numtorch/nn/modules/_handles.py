"""What registering a hook on a module returns."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from numtorch.autograd.hooks import RemovableHandle

Hook = Callable[..., Any]
Hooks = OrderedDict[int, Hook]


class HookHandle(RemovableHandle):
    """Also removes the hook's options, which are kept as PyTorch keeps them: in a dict each, by the hook's id."""

    def __init__(self, hooks: Hooks, hook: Hook, prepend: bool = False, *options: tuple[Any, bool]) -> None:
        super().__init__(hooks, hook)
        hooks.move_to_end(self.id, last=not prepend)
        self._options = [option for option, is_on in options if is_on]
        for option in self._options:
            option[self.id] = True

    def remove(self) -> None:
        super().remove()
        for option in self._options:
            option.pop(self.id, None)
