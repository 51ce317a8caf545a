"""The switch for the CPU's fastest convolutions. numtorch does not use oneDNN, but answers to its name.

enabled: whether large float32 convolutions may use Winograd's algorithm, where a check shows it to be accurate.
"""

from __future__ import annotations

import contextlib as _contextlib
import sys as _sys
from collections.abc import Iterator as _Iterator
from types import ModuleType as _ModuleType

from numtorch.aten.cpu import convolution_winograd as _winograd

__all__ = ["flags", "is_available"]


def is_available() -> bool:
    """False: there are no tensors in oneDNN's layout."""
    return False


def _enable(value: bool) -> None:
    if type(value) is not bool:
        raise RuntimeError(f"backends.mkldnn.enabled must be a bool, got {value!r}")
    _winograd.enabled = value


@_contextlib.contextmanager
def flags(enabled: bool | None = False) -> _Iterator[None]:
    """Set the switch until the end of the block. None leaves it as it is."""
    outer = _winograd.enabled
    try:
        _enable(outer if enabled is None else enabled)
        yield
    finally:
        _enable(outer)


class _Switchboard(_ModuleType):
    enabled = property(lambda _: _winograd.enabled, lambda _, value: _enable(value))


_sys.modules[__name__].__class__ = _Switchboard
