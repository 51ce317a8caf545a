"""The compiler's settings, and the functions by which a program asks about it or steers it. Cheap to import."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from types import CodeType
from typing import Any

from numtorch.errors import lacking
from numtorch.kernels import recording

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


config = Config()


def is_compiling() -> bool:
    """Whether the calling code is being traced. In compiled code it is the constant True."""
    return recording.local.recorder is not None


def is_exporting() -> bool:
    """False: numtorch has no `export`."""
    return False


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
