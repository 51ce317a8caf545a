"""Knowing which modules are running, in the forward and the backward pass."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Self

from numtorch.autograd import engine, is_grad_enabled
from numtorch.autograd.graph import register_multi_grad_hook
from numtorch.core.pytree import tensors_in
from numtorch.nn.modules.module import Module, register_module_forward_hook, register_module_forward_pre_hook

__all__ = ["ModuleTracker"]


class ModuleTracker:
    """Inside its `with` block, `parents` has "Global" and the dotted names of the modules that are running."""

    def __init__(self) -> None:
        self.parents = {"Global"}
        self._names: weakref.WeakKeyDictionary[Module, str] = weakref.WeakKeyDictionary()
        self._handles: list[Any] = []

    @property
    def is_bw(self) -> bool:
        return engine.is_running()

    def _name(self, module: Module) -> str:
        if module not in self._names:
            for name, each in module.named_modules(prefix=type(module).__name__):
                self._names.setdefault(each, name)
        return self._names[module]

    def _on_gradients(self, values: Any, hook: Any, name: str) -> None:
        tensors = [each for each in tensors_in(values) if each.requires_grad]
        if tensors and is_grad_enabled():
            # The results of one node get their gradients together, though some may get none.
            mode = "any" if all(each.grad_fn is tensors[0].grad_fn is not None for each in tensors) else "all"
            self._handles.append(register_multi_grad_hook(tensors, functools.partial(hook, name), mode=mode))

    def _before_forward(self, module: Module, inputs: Any) -> None:
        self.parents.add(name := self._name(module))
        self._on_gradients(inputs, self._after_backward, name)

    def _after_forward(self, module: Module, inputs: Any, output: Any) -> None:
        self.parents.discard(name := self._name(module))
        self._on_gradients(output, self._before_backward, name)

    def _before_backward(self, name: str, gradients: Any) -> None:
        self.parents.add(name)
        # A module whose inputs need no gradient is left only when the pass ends.
        if self._reset not in (callbacks := engine.current_task().callbacks):
            callbacks.append(self._reset)

    def _after_backward(self, name: str, gradients: Any) -> None:
        self.parents.discard(name)

    def _reset(self) -> None:
        self.parents = {"Global"}

    def __enter__(self) -> Self:
        self._handles += [
            register_module_forward_pre_hook(self._before_forward),
            register_module_forward_hook(self._after_forward, always_call=True),
        ]
        return self

    def __exit__(self, *exception: object) -> None:
        while self._handles:
            self._handles.pop().remove()
