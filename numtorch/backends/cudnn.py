"""Switches for cuDNN, which runs a GPU's convolutions where it is installed. Assign to them here.

enabled: whether to use it.
benchmark: whether to time its engines on each new shape, and keep the fastest.
benchmark_limit: how many engines to time; 0 for all.
deterministic: whether to avoid the engines whose results vary from run to run.
allow_tf32: whether float32 operands may be rounded to TF32. `fp32_precision`, "tf32" or "ieee", says the same.
"""

from __future__ import annotations

import contextlib as _contextlib
import sys as _sys
from collections.abc import Iterator as _Iterator
from types import ModuleType as _ModuleType
from typing import Any as _Any

from numtorch.backends.cuda import is_built as _has_cuda_extra
from numtorch.kernels import switches as _switches

__all__ = ["flags", "is_available", "version"]

enabled: bool
benchmark: bool
benchmark_limit: int
deterministic: bool
allow_tf32: bool
fp32_precision: str


def version() -> int | None:
    """The installed cuDNN's, such as 92000 for 9.20.0. None without one for CUDA 13, or without the `cuda` extra."""
    if not _has_cuda_extra():
        return None
    from numtorch.kernels.cuda.cudnn import library

    return library() and library().cudnnGetVersion()


def is_available() -> bool:
    """Whether cuDNN is installed."""
    return version() is not None


def _assign(name: str, value: _Any) -> None:
    kind = type(getattr(_switches.cudnn, name))
    if type(value) is not kind or value < 0:
        wanted = "a bool" if kind is bool else "an int, 0 or more"
        raise RuntimeError(f"backends.cudnn.{name} must be {wanted}, got {value!r}")
    _switches.cudnn = _switches.cudnn._replace(**{name: value})


@_contextlib.contextmanager
def flags(
    enabled: bool | None = False,
    benchmark: bool | None = False,
    benchmark_limit: int | None = 10,
    deterministic: bool | None = False,
    allow_tf32: bool | None = True,
) -> _Iterator[None]:
    """Set the switches until the end of the block. None leaves one as it is. Note that `enabled` defaults to False."""
    outer = _switches.cudnn
    try:
        for name, value in zip(
            outer._fields, (enabled, benchmark, benchmark_limit, deterministic, allow_tf32), strict=True
        ):
            if value is not None:
                _assign(name, value)
        yield
    finally:
        _switches.cudnn = outer


class _Switchboard(_ModuleType):
    @property
    def fp32_precision(self) -> str:
        return "tf32" if _switches.cudnn.allow_tf32 else "ieee"

    @fp32_precision.setter
    def fp32_precision(self, precision: str) -> None:
        if precision not in ("tf32", "ieee"):
            raise RuntimeError(f"backends.cudnn.fp32_precision must be 'tf32' or 'ieee', got {precision!r}")
        _assign("allow_tf32", precision == "tf32")


def _switch(name: str) -> property:
    return property(lambda _: getattr(_switches.cudnn, name), lambda _, value: _assign(name, value))


for _name in _switches.Cudnn._fields:
    setattr(_Switchboard, _name, _switch(_name))
_sys.modules[__name__].__class__ = _Switchboard
