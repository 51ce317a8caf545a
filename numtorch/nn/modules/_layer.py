"""What the built-in layers share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numtorch.aten.factories.constants import empty
from numtorch.nn.modules.module import Module
from numtorch.nn.parameter import Parameter

Sizes = int | Sequence[int]  # one for all spatial dimensions, or one for each


def new_parameter(shape: Sizes, device: Any, dtype: Any, is_wanted: bool = True) -> Any:
    return Parameter(empty(shape, device=device, dtype=dtype)) if is_wanted else None


def factory_kwargs(kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """The options for `empty` among a constructor's keywords: given singly, or in a dict named "factory_kwargs"."""
    single = dict(kwargs or {})
    together = single.pop("factory_kwargs", {})
    if unknown := single.keys() - {"device", "dtype", "memory_format"}:
        raise TypeError(f"factory_kwargs(): unknown options {sorted(unknown)}")
    if twice := single.keys() & together.keys():
        raise TypeError(f"factory_kwargs(): {sorted(twice)} given both singly and in factory_kwargs")
    return dict(together) | single


class Layer(Module):
    """A module whose `repr` shows some of its attributes."""

    _shown: tuple[str, ...] = ()

    def _settings(self, *names: str) -> list[str]:
        return [f"{name}={getattr(self, name)}" for name in names]

    def _changed(self, **defaults: Any) -> list[str]:
        return self._settings(*[name for name, usual in defaults.items() if getattr(self, name) != usual])

    def extra_repr(self) -> str:
        return ", ".join(self._settings(*self._shown))
