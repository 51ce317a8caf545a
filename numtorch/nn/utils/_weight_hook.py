"""What the older weight norm and spectral norm share: a hook that computes a weight before each call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numtorch.core import Tensor
from numtorch.nn.parameter import Parameter, is_lazy


class WeightHook:
    name: str
    _suffixes: tuple[str, ...]  # of the tensors from which the weight is computed
    compute_weight: Callable[..., Tensor]

    @classmethod
    def _keys(cls, module: Any, name: str) -> list[int]:
        return [key for key, hook in module._forward_pre_hooks.items() if isinstance(hook, cls) and hook.name == name]

    @classmethod
    def _checked_weight(cls, module: Any, name: str) -> Parameter:
        if cls._keys(module, name):
            raise RuntimeError(f"{name!r} already has a {cls.__name__}")
        if (weight := getattr(module, name)) is None or is_lazy(weight):
            raise ValueError(f"{cls.__name__}: {name!r} is None, or has no shape until its module's first call")
        if name not in module._parameters:
            raise KeyError(f"{cls.__name__}: {name!r} is not a parameter")
        return weight

    @classmethod
    def _remove_from(cls, module: Any, name: str) -> Any:
        if not (keys := cls._keys(module, name)):
            raise ValueError(f"{name!r} of this {type(module).__name__} has no {cls.__name__}")
        module._forward_pre_hooks[keys[0]].remove(module)
        del module._forward_pre_hooks[keys[0]]
        return module

    def remove(self, module: Any) -> None:
        """Make the weight a parameter again, with its present value."""
        weight = Parameter(self.compute_weight(module))
        for suffix in ("", *self._suffixes):
            delattr(module, self.name + suffix)
        module.register_parameter(self.name, weight)
