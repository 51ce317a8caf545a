"""Warnings from inside ops."""

from __future__ import annotations

import warnings

from numtorch.kernels import recording

is_always = False  # see `set_warn_always`
_given: set[str] = set()


def warn(message: str, category: type[Warning] = UserWarning, stacklevel: int = 1) -> None:
    """`warnings.warn`. A call that warns gets no replay, which would be silent."""
    recording.needs_python("a warning")
    warnings.warn(message, category, stacklevel + 1)


def warn_once(message: str, stacklevel: int = 2) -> None:
    """For what a loop would otherwise pay for, or print, at every step."""
    if is_always or message not in _given:
        _given.add(message)
        warn(message, stacklevel=stacklevel + 1)
