"""`save` and `load`, in PyTorch's file format. docs/checkpoints.md describes it."""

from numtorch.serialization._loading import (
    FILE_LIKE,
    MAP_LOCATION,
    default_restore_location,
    get_unsafe_globals_in_checkpoint,
    load,
)
from numtorch.serialization._safe_globals import add_safe_globals, clear_safe_globals, get_safe_globals, safe_globals
from numtorch.serialization._saving import DEFAULT_PROTOCOL, save

__all__ = [
    "save", "load", "default_restore_location", "DEFAULT_PROTOCOL", "FILE_LIKE", "MAP_LOCATION",
    "add_safe_globals", "clear_safe_globals", "get_safe_globals", "safe_globals", "get_unsafe_globals_in_checkpoint",
]  # fmt: skip
