"""`record_function`, and the older way to start the profiler. The rest is in `numtorch.profiler`."""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any, Self

from numtorch.errors import submodule_or_error as _submodule_or_error

__all__ = ["EventList", "FunctionEvent", "emit_itt", "emit_nvtx", "profile", "record_function"]  # noqa: F822

# The modules of `numtorch.profiler` that hold the other names. They are imported on first use.
_HOMES = {
    "_legacy": "profile emit_nvtx emit_itt",
    "_events": "DeviceType EventList FunctionEvent FunctionEventAvg Interval Kernel",
    "_profile": "ProfilerActivity kineto_available stop_running",
    "_table": "format_time",
}

_recorders: dict[int, Any] = {}  # by thread; empty unless a profiler is recording


class record_function:
    """Give a block or a function a name in the profile."""

    def __init__(self, name: str, args: str | None = None) -> None:
        if not isinstance(name, str):
            raise TypeError(f"record_function(): name must be a str, not {type(name).__name__}")
        self.name, self.args = name, args
        self._entered: list[tuple[int, Any, Any]] = []

    def __enter__(self) -> Self:
        if _recorders and (recorder := _recorders.get(thread := threading.get_ident())):
            self._entered.append((thread, recorder, recorder.annotate(self.name, self.args)))
        return self

    def __exit__(self, *exception: object) -> None:
        if self._entered and self._entered[-1][0] == threading.get_ident():
            _, recorder, event = self._entered.pop()
            recorder.close(event)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if not _recorders:
                return function(*args, **kwargs)
            with record_function(self.name, self.args):
                return function(*args, **kwargs)

        return recorded


def _profiler_enabled() -> bool:
    """Whether this thread is being recorded."""
    return threading.get_ident() in _recorders


def _disable_profiler() -> None:
    __getattr__("stop_running")()


def __getattr__(name: str) -> Any:
    if name == "_is_profiler_enabled":
        return bool(_recorders)
    home = next((module for module, names in _HOMES.items() if name in names.split()), None)
    if home is None:
        return _submodule_or_error(__name__, name)
    return getattr(importlib.import_module(f"numtorch.profiler.{home}"), name)
