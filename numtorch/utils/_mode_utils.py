"""Helpers for dispatch modes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from numtorch.core.dispatch_keys import SUBCLASS, local_keys
from numtorch.utils._python_dispatch import _disable_current_modes

__all__ = ["no_dispatch"]


@contextlib.contextmanager
def no_dispatch() -> Iterator[None]:
    """No mode's and no subclass's `__torch_dispatch__` sees the ops in this block."""
    with _disable_current_modes(), local_keys(exclude=SUBCLASS):
        yield
