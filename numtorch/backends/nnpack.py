"""NNPACK, which numtorch does not use. Its switch is only remembered."""

import contextlib as _contextlib
from collections.abc import Iterator as _Iterator

__all__ = ["flags", "is_available", "set_flags"]

_is_enabled = True


def is_available() -> bool:
    """Always False."""
    return False


def set_flags(_enabled: bool) -> tuple[bool]:
    """Set the switch, and return what it was."""
    global _is_enabled
    outer, _is_enabled = _is_enabled, _enabled
    return (outer,)


@_contextlib.contextmanager
def flags(enabled: bool = False) -> _Iterator[None]:
    """`set_flags`, until the end of the block."""
    outer = set_flags(enabled)
    try:
        yield
    finally:
        set_flags(*outer)
