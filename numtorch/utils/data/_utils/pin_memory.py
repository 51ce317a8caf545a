"""Moving a batch to pinned memory."""

from __future__ import annotations

from typing import Any

from numtorch.utils.data._utils.collate import _mapped


def pin_memory(data: Any, device: Any = None) -> Any:
    """The batch, with all that has a `pin_memory` method in pinned memory. That serves every device."""
    return data.pin_memory() if hasattr(data, "pin_memory") else _mapped(pin_memory, data)
