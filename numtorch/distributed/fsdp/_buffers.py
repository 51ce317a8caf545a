"""Buffers in `MixedPrecision.buffer_dtype`, which a state dict still has in their own dtype, and unrounded."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from numtorch.core import DType, Tensor
from numtorch.nn.modules.batchnorm import _BatchNorm
from numtorch.nn.modules.module import Module


class _Originals:
    def __init__(self, originals: dict[str, Tensor]) -> None:
        self._originals = originals

    def save(self, module: Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        """Elements that the module has changed have only the low precision."""
        for name, original in self._originals.items():
            if (low := state.get(prefix + name)) is not None:
                original, widened = original.to(low.device), low.to(original.dtype)
                is_alike = original.shape == low.shape
                state[prefix + name] = original.where(original.to(low.dtype) == low, widened) if is_alike else widened

    def load(self, module: Module, state: dict[str, Any], prefix: str, *others: Any) -> None:
        for name, original in self._originals.items():
            if isinstance(given := state.get(prefix + name), Tensor):
                self._originals[name] = given.detach().to(original.dtype, copy=True)


def lower_buffers(module: Module, dtype: DType, skipped: Collection[Module]) -> None:
    """Batch norms keep their precision, as their statistics need."""
    originals: dict[Tensor, Tensor] = {}  # a buffer may have several owners
    for owner in module.modules():
        if owner in skipped or isinstance(owner, _BatchNorm):
            continue
        named = {name: each for name, each in owner._buffers.items() if each is not None and each.is_floating_point()}
        for buffer in named.values():
            if buffer.dtype is not dtype:
                originals[buffer], buffer.data = buffer.detach(), buffer.to(dtype)
        saved = named.keys() - owner._non_persistent_buffers_set
        if own := {name: originals[named[name]] for name in saved if named[name] in originals}:
            hooks = _Originals(own)
            owner._register_state_dict_hook(hooks.save)
            owner.register_load_state_dict_pre_hook(hooks.load)
