"""`record_function`, and the older way to start the profiler. The rest is in `numtorch.profiler`."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, Self

from numtorch.errors import submodule_or_error as _submodule_or_error

__all__ = ["profile", "record_function"]  # noqa: F822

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


def __getattr__(name: str) -> Any:
    if name != "profile":
        return _submodule_or_error(__name__, name)
    from numtorch.profiler._legacy import profile

    return profile
