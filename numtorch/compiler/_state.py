"""The compiler's settings, and the functions by which a program asks about it or steers it. Cheap to import."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from numtorch.core import levels
from numtorch.errors import lacking
from numtorch.kernels import recording

AS_IT_IS = "each weight's own"  # as a precision of freezing
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


@dataclasses.dataclass
class Config:
    recompile_limit: int = 8  # for each place from which a function is traced
    suppress_errors: bool = False  # whether an exception from capture or a backend becomes a warning

    @property
    def cache_size_limit(self) -> int:
        """Its older name."""
        return self.recompile_limit

    @cache_size_limit.setter
    def cache_size_limit(self, limit: int) -> None:
        self.recompile_limit = limit

    def __setattr__(self, name: str, value: Any) -> None:
        if not hasattr(type(self), name):
            raise AttributeError(lacking(f"the compiler's setting {name!r}"))
        object.__setattr__(self, name, value)

    @contextlib.contextmanager
    def patch(self, name: str | dict[str, Any] | None = None, value: Any = None, **settings: Any) -> Iterator[None]:
        """Other settings, in a block or a decorated function."""
        settings |= {name: value} if isinstance(name, str) else name or {}
        before = dict(vars(self))
        try:
            for key, each in settings.items():
                setattr(self, key, each)
            yield
        finally:
            vars(self).update(before)


@dataclasses.dataclass
class Stance:
    name: str = "default"
    backend: Any = None


config, stance = Config(), Stance()
_STANCES = (
    "default", "force_eager", "eager_on_recompile", "fail_on_recompile", "eager_then_compile", "aot_eager_then_compile",
)  # fmt: skip


class set_stance:
    """Say what compiled functions do from now on; or only in a `with` block, or a decorated function.

    "force_eager" runs them as Python. Where no compilation fits, "eager_on_recompile" does so and "fail_on_recompile"
    raises. The two "then_compile" stances run the first call as Python. `force_backend` replaces each one's backend.
    """

    def __init__(
        self, stance: str = "default", *, skip_guard_eval_unsafe: bool = False, force_backend: Any = None
    ) -> None:
        """Guards are checked whatever `skip_guard_eval_unsafe` says."""
        if stance not in _STANCES:
            raise RuntimeError(f"set_stance(): expected one of {', '.join(_STANCES)}, got {stance!r}")
        if force_backend is not None and stance != "default":
            raise RuntimeError("set_stance(): force_backend needs the default stance")
        self._own = Stance(stance, force_backend)
        self._before = _swap_stance(self._own)

    def __enter__(self) -> None:
        _swap_stance(self._own)

    def __exit__(self, *exception: object) -> None:
        _swap_stance(self._before)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self.__exit__()

        @functools.wraps(function)
        def in_stance(*args: Any, **kwargs: Any) -> Any:
            with set_stance(self._own.name, force_backend=self._own.backend):
                return function(*args, **kwargs)

        return in_stance


def _swap_stance(new: Stance) -> Stance:
    before = dataclasses.replace(stance)
    vars(stance).update(vars(new))
    return before


def is_compiling() -> bool:
    """Whether the calling code is being traced, by `compile` or `export`. In compiled code it is the constant True."""
    return recording.local.recorder is not None or (bool(levels.current()) and levels.is_tracing())


def is_exporting() -> bool:
    """Whether `export`, or ONNX's exporter, is tracing the calling code."""
    return levels.is_tracing()


def cudagraph_mark_step_begin() -> None:
    """It has nothing to do: a CUDA graph's results are copied out, so no step overwrites an earlier one's."""


def graph_break() -> None:
    """End the graph here."""


def run_outside_graphs(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    recording.needs_values("a function under compiler.disable")
    return function(*args, **kwargs)


def is_users_file(filename: str) -> bool:
    return not filename.startswith(_PACKAGE)


def is_users(code: CodeType) -> bool:
    return is_users_file(code.co_filename)
