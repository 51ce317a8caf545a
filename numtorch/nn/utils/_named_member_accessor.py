"""Reading and replacing a module's tensors and children by name, past `__setattr__` and its checks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from numtorch.core import Tensor
from numtorch.nn.modules.module import Module

_MISSING: Any = object()  # given, it deletes; returned, there was nothing


def _table_of(module: Module, name: str, value: Any) -> Any:
    if not isinstance(module, Module):
        raise TypeError(f"expected a Module, got {type(module).__name__}")
    if value is not _MISSING and not isinstance(value, Tensor | None):
        raise TypeError(f"expected a Tensor for {name!r}, got {type(value).__name__}")
    if not name or "." in name:
        raise KeyError(f"the name of a tensor cannot be empty or contain '.', got {name!r}")
    return next((table for table in (module._parameters, module._buffers) if name in table), None)


def set_tensor(module: Module, name: str, tensor: Tensor) -> None:
    """Put a tensor in the place of a parameter, a buffer or an attribute."""
    if (table := _table_of(module, name, tensor)) is None:
        setattr(module, name, tensor)
    else:
        table[name] = tensor


def swap_tensor(module: Module, name: str, tensor: Tensor, allow_missing: bool = False) -> Tensor:
    """`set_tensor`, which returns what was there."""
    table = _table_of(module, name, tensor)
    old = table[name] if table else getattr(module, name, _MISSING) if allow_missing else getattr(module, name)
    if old is not _MISSING and not isinstance(old, Tensor | None):
        raise TypeError(f"{name!r} is a {type(old).__name__}, not a Tensor")
    if tensor is not _MISSING:
        set_tensor(module, name, tensor)
    elif old is not _MISSING:
        delattr(module, name)
    return old


def swap_submodule(module: Module, name: str, submodule: Module) -> Module:
    """Replace a child, and return it."""
    if not (isinstance(module, Module) and isinstance(submodule, Module)):
        raise TypeError(f"expected two Modules, got {type(module).__name__} and {type(submodule).__name__}")
    old, module._modules[name] = module._modules[name], submodule
    return old


class NamedMemberAccessor:
    """The same by dotted paths."""

    def __init__(self, module: Module) -> None:
        self.module = module

    def _place(self, path: str) -> tuple[Module, str]:
        parent, _, name = path.rpartition(".")
        return self.get_submodule(parent), name

    def get_submodule(self, name: str) -> Module:
        return self.module.get_submodule(name)

    def swap_submodule(self, path: str, value: Module) -> Module:
        return swap_submodule(*self._place(path), value)

    def get_tensor(self, name: str) -> Tensor:
        if not isinstance(tensor := getattr(*self._place(name)), Tensor | None):
            raise TypeError(f"{name!r} is a {type(tensor).__name__}, not a Tensor")
        return tensor  # type: ignore[return-value]

    def set_tensor(self, name: str, value: Tensor) -> None:
        set_tensor(*self._place(name), value)

    def del_tensor(self, name: str) -> None:
        delattr(*self._place(name))

    def swap_tensor(self, name: str, value: Tensor, allow_missing: bool = False) -> Tensor:
        return swap_tensor(*self._place(name), value, allow_missing)

    def get_tensors(self, names: Iterable[str]) -> list[Tensor]:
        return list(map(self.get_tensor, names))

    def set_tensors(self, names: Iterable[str], values: Iterable[Tensor]) -> None:
        self.set_tensors_dict(dict(zip(names, values, strict=True)))

    def set_tensors_dict(self, named_tensors: dict[str, Tensor]) -> None:
        for name, value in named_tensors.items():
            self.set_tensor(name, value)

    def del_tensors(self, names: Iterable[str]) -> None:
        for name in names:
            self.del_tensor(name)

    def swap_tensors(self, names: Iterable[str], values: Iterable[Tensor], allow_missing: bool = False) -> list[Tensor]:
        return list(self.swap_tensors_dict(dict(zip(names, values, strict=True)), allow_missing)[0].values())

    def swap_tensors_dict(
        self, named_tensors: dict[str, Tensor], allow_missing: bool = False
    ) -> tuple[dict[str, Tensor], list[str]]:
        """All are swapped, or none. Returns the old tensors, and the names that had none."""
        old: dict[str, Tensor] = {}
        try:
            for name, value in named_tensors.items():
                old[name] = self.swap_tensor(name, value, allow_missing=True)
            if (missing := [name for name in old if old[name] is _MISSING]) and not allow_missing:
                raise RuntimeError(f"the module has no tensors named {missing}")
        except Exception:
            for name, value in old.items():
                self.swap_tensor(name, value, allow_missing=True)
            raise
        return old, missing

    def check_keys(self, keys: Iterable[str]) -> tuple[list[str], list[str]]:
        """The module's tensors that these names leave out, and the names that are none of them."""
        given, own = set(keys), {name for name, _ in self.named_tensors(remove_duplicate=False)}
        return sorted(own - given), sorted(given - own)

    def named_parameters(self, remove_duplicate: bool = True) -> Iterator[tuple[str, Tensor]]:
        return self.module.named_parameters(remove_duplicate=remove_duplicate)

    def named_buffers(self, remove_duplicate: bool = True) -> Iterator[tuple[str, Tensor]]:
        return self.module.named_buffers(remove_duplicate=remove_duplicate)

    def named_tensors(self, remove_duplicate: bool = True) -> Iterator[tuple[str, Tensor]]:
        yield from self.named_parameters(remove_duplicate)
        yield from self.named_buffers(remove_duplicate)

    def named_modules(self, remove_duplicate: bool = True) -> Iterator[tuple[str, Module]]:
        return self.module.named_modules(remove_duplicate=remove_duplicate)
