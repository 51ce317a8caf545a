"""The debug level. At DETAIL, ranks compare each collective's name, dtypes and shapes before it starts."""

from __future__ import annotations

import enum
import os


class DebugLevel(enum.Enum):
    OFF, INFO, DETAIL = range(3)


_level: DebugLevel | None = None


def set_debug_level(level: DebugLevel) -> None:
    """It must be the same on all ranks."""
    global _level
    _level = DebugLevel(level)


def set_debug_level_from_env() -> None:
    name = os.environ.get("TORCH_DISTRIBUTED_DEBUG") or "OFF"
    if name.upper() not in DebugLevel.__members__:
        raise ValueError(f"TORCH_DISTRIBUTED_DEBUG must be OFF, INFO or DETAIL, got {name!r}")
    set_debug_level(DebugLevel[name.upper()])


def get_debug_level() -> DebugLevel:
    if _level is None:
        set_debug_level_from_env()
    return _level or DebugLevel.OFF
