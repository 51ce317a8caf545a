"""The parts of printing that tensor subclasses and other packages call."""

from __future__ import annotations

import dataclasses
from typing import Any

from numtorch.aten.tensor import printing
from numtorch.aten.tensor.printing import _contents as _tensor_str
from numtorch.aten.tensor.printing import set_printoptions

__all__ = ["PRINT_OPTS", "_tensor_str", "get_printoptions", "set_printoptions"]


class _CurrentOptions:
    def __getattr__(self, name: str) -> Any:
        return getattr(printing._options, name)

    def __setattr__(self, name: str, value: Any) -> None:
        printing._options = dataclasses.replace(printing._options, **{name: value})


PRINT_OPTS = _CurrentOptions()


def get_printoptions() -> dict[str, Any]:
    """The arguments for `set_printoptions` that restore today's settings."""
    return dataclasses.asdict(printing._options)
