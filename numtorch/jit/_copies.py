"""A scripted or traced module shares its original's tensors, and nothing else."""

from __future__ import annotations

import copy
from types import MethodType
from typing import Any

from numtorch.nn.modules.module import Module
from numtorch.nn.parameter import is_lazy


def twin(original: Any, has_fixed_mode: bool) -> Any:
    """What is no module stays itself. So does a sharded one, since its parameters are gathered into its own layers."""
    if not isinstance(original, Module) or any("_fsdp_unit" in vars(each) for each in original.modules()):
        return original
    if any(map(is_lazy, (*original.parameters(), *original.buffers()))):
        raise RuntimeError("a module with lazy parameters cannot be scripted or traced. Call it once first.")
    copies = {id(each): object.__new__(type(each)) for each in original.modules()}

    def carried(value: Any) -> Any:
        if isinstance(value, MethodType):
            return MethodType(value.__func__, copies.get(id(value.__self__), value.__self__))
        if type(value) in (list, tuple, set):
            return type(value)(map(carried, value))
        if isinstance(value, dict) and type(value).__module__.partition(".")[0] in (
            "builtins",
            "collections",
            "numtorch",
        ):
            (entries := copy.copy(value)).update({key: carried(item) for key, item in value.items()})
            return entries
        return copies.get(id(value), value)

    for each in original.modules():
        state = {name: carried(value) for name, value in Module.__getstate__(each).items()}
        Module.__setstate__(copies[id(each)], state | {"_has_fixed_mode": True} if has_fixed_mode else state)
    for each in copies.values():
        if "_orig_mod" in each._modules:  # a compiled module, whose `forward` would still call the original
            each._compile()
    return copies[id(original)]
