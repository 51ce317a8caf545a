"""The switches for the package opt_einsum. They are only remembered: `einsum` picks its own order of contraction."""

from __future__ import annotations

import contextlib as _contextlib
from collections.abc import Iterator as _Iterator
from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from typing import Any as _Any

__all__ = ["flags", "get_opt_einsum", "is_available", "set_flags"]


def is_available() -> bool:
    """Whether the package is installed."""
    return _find_spec("opt_einsum") is not None


def get_opt_einsum() -> _Any:
    """The package, or None."""
    return _import_module("opt_einsum") if is_available() else None


enabled = is_available()
strategy = "auto" if enabled else None


def set_flags(_enabled: bool | None = None, _strategy: str | None = None) -> tuple[bool, str | None]:
    """Set those that are not None, and return what both were."""
    global enabled, strategy
    if (_enabled or _strategy is not None) and not is_available():
        raise ValueError("backends.opt_einsum: the package opt_einsum is not installed")
    if _strategy not in (None, "auto", "greedy", "optimal"):
        raise ValueError(f"backends.opt_einsum: the strategy must be 'auto', 'greedy' or 'optimal', got {_strategy!r}")
    outer = enabled, strategy
    enabled, strategy = enabled if _enabled is None else _enabled, _strategy or strategy
    return outer


@_contextlib.contextmanager
def flags(enabled: bool | None = None, strategy: str | None = None) -> _Iterator[None]:
    """`set_flags`, until the end of the block."""
    outer = set_flags(enabled, strategy)
    try:
        yield
    finally:
        set_flags(*outer)
