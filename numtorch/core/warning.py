"""Warnings that a loop would otherwise pay for, or print, at every step."""

import warnings

is_always = False  # see `set_warn_always`
_given: set[str] = set()


def warn_once(message: str, stacklevel: int = 2) -> None:
    if is_always or message not in _given:
        _given.add(message)
        warnings.warn(message, stacklevel=stacklevel + 1)
