"""The switch for the CPU's fastest convolutions. numtorch does not use oneDNN, but answers to its name.

enabled: whether large float32 convolutions may use Winograd's algorithm, where a check shows it to be accurate.
deterministic, allow_tf32, and `fp32_precision` here and in `matmul`, `conv` and `rnn`: only remembered. The CPU's
    results are always repeatable, and float32 is never rounded.
"""

from __future__ import annotations

import contextlib as _contextlib
import sys as _sys
from collections.abc import Iterator as _Iterator
from types import ModuleType as _ModuleType

from numtorch.aten.cpu import convolution_winograd as _winograd
from numtorch.backends import _precision
from numtorch.core import replay as _replay

__all__ = ["conv", "flags", "is_available", "matmul", "rnn", "set_flags"]

deterministic = False
allow_tf32: bool | None = None
matmul, conv, rnn = _precision.MKLDNN_MATMUL, _precision.MKLDNN_CONV, _precision.MKLDNN_RNN


def is_available() -> bool:
    """False: there are no tensors in oneDNN's layout."""
    return False


def _enable(value: bool) -> None:
    if type(value) is not bool:
        raise RuntimeError(f"backends.mkldnn.enabled must be a bool, got {value!r}")
    _winograd.enabled = value
    _replay.clear_all()


def set_flags(
    _enabled: bool | None = None,
    _deterministic: bool | None = None,
    _allow_tf32: bool | None = None,
    _fp32_precision: str | None = "none",
) -> tuple[bool, bool, bool | None, str]:
    """Set the switches that are not None, and return what all were. `_allow_tf32` concerns Intel's GPUs alone."""
    global deterministic
    outer = _winograd.enabled, deterministic, allow_tf32, _precision.MKLDNN.saved()[0]
    _enable(outer[0] if _enabled is None else _enabled)
    deterministic = deterministic if _deterministic is None else _deterministic
    _precision.MKLDNN.fp32_precision = _fp32_precision or outer[3]
    return outer


@_contextlib.contextmanager
def flags(
    enabled: bool | None = False,
    deterministic: bool | None = False,
    allow_tf32: bool | None = True,
    fp32_precision: str | None = "none",
) -> _Iterator[None]:
    """Set the switches until the end of the block. None leaves one as it is."""
    outer = set_flags(_fp32_precision=None)
    try:
        set_flags(enabled, deterministic, allow_tf32, fp32_precision)
        yield
    finally:
        set_flags(*outer)


class _Switchboard(_ModuleType):
    fp32_precision = _precision.MKLDNN.as_property()
    enabled = property(lambda _: _winograd.enabled, lambda _, value: _enable(value))


_sys.modules[__name__].__class__ = _Switchboard
