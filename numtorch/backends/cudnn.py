"""Switches for cuDNN, which runs a GPU's convolutions where it is installed. Assign to them here.

enabled: whether to use it.
benchmark: whether to time its engines on each new shape, and keep the fastest.
benchmark_limit: how many engines to time; 0 for all.
deterministic: whether to avoid the engines whose results vary from run to run.
allow_tf32: whether float32 operands may be rounded to TF32. `conv.fp32_precision`, "tf32" or "ieee", says the same.
fp32_precision: the default for `conv`, `rnn` and `backends.cuda.matmul`.
"""

from __future__ import annotations

import contextlib as _contextlib
import sys as _sys
from collections.abc import Iterator as _Iterator
from types import ModuleType as _ModuleType
from typing import Any as _Any

from numtorch.backends import _precision
from numtorch.backends.cuda import is_built as _has_cuda_extra
from numtorch.kernels import switches as _switches

__all__ = ["conv", "flags", "is_acceptable", "is_available", "rnn", "set_flags", "version"]

enabled: bool
benchmark: bool
benchmark_limit: int
deterministic: bool
allow_tf32: bool
fp32_precision: str
conv, rnn = _precision.CUDNN_CONV, _precision.CUDNN_RNN


def version() -> int | None:
    """The installed cuDNN's, such as 92000 for 9.20.0. None without one for CUDA 13, or without the `cuda` extra."""
    if not _has_cuda_extra():
        return None
    from numtorch.kernels.cuda.cudnn import library

    return library() and library().cudnnGetVersion()


def is_available() -> bool:
    """Whether cuDNN is installed."""
    return version() is not None


def is_acceptable(tensor: _Any) -> bool:
    """Whether cuDNN may be given this tensor."""
    return _switches.cudnn.enabled and tensor.is_cuda and tensor.is_floating_point() and is_available()


def _assign(name: str, value: _Any) -> None:
    kind = type(getattr(_switches.cudnn, name))
    if type(value) is not kind or value < 0:
        wanted = "a bool" if kind is bool else "an int, 0 or more"
        raise RuntimeError(f"backends.cudnn.{name} must be {wanted}, got {value!r}")
    if name == "allow_tf32":
        for level in (conv, rnn):  # as far as can be, a later request for "ieee" above them still holds
            level.restore(("none", "tf32" if value else "none"))
            if (level.fp32_precision == "tf32") != value:
                level.fp32_precision = "tf32" if value else "ieee"
    _switches.cudnn = _switches.cudnn._replace(**{name: value})


def set_flags(
    _enabled: bool | None = None,
    _benchmark: bool | None = None,
    _benchmark_limit: int | None = None,
    _deterministic: bool | None = None,
    _allow_tf32: bool | None = None,
    _fp32_precision: str | None = "none",
) -> tuple[_Any, ...]:
    """Set the switches that are not None, and return what all were."""
    outer = *_switches.cudnn, _precision.CUDA.fp32_precision
    if _fp32_precision is not None:
        _precision.CUDA.fp32_precision = _fp32_precision
    given = _enabled, _benchmark, _benchmark_limit, _deterministic, _allow_tf32
    for name, value in zip(_switches.Cudnn._fields, given, strict=True):
        if value is not None:
            _assign(name, value)
    return outer


@_contextlib.contextmanager
def flags(
    enabled: bool | None = False,
    benchmark: bool | None = False,
    benchmark_limit: int | None = 10,
    deterministic: bool | None = False,
    allow_tf32: bool | None = True,
    fp32_precision: str | None = "none",
) -> _Iterator[None]:
    """Set the switches until the end of the block. None leaves one as it is. Note that `enabled` defaults to False."""
    outer, levels = _switches.cudnn, {level: level.saved() for level in (_precision.CUDA, conv, rnn)}
    try:
        set_flags(enabled, benchmark, benchmark_limit, deterministic, allow_tf32, fp32_precision)
        yield
    finally:
        for level, saved in levels.items():
            level.restore(saved)
        _switches.cudnn = outer


class _Switchboard(_ModuleType):
    fp32_precision = _precision.CUDA.as_property()


def _switch(name: str) -> property:
    return property(lambda _: getattr(_switches.cudnn, name), lambda _, value: _assign(name, value))


for _name in _switches.Cudnn._fields:
    setattr(_Switchboard, _name, _switch(_name))
_sys.modules[__name__].__class__ = _Switchboard
