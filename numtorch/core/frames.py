"""Room for deep Python calls.

CPython keeps frames in chunks of 16 KB, and unmaps a chunk as soon as its first frame returns. Code that calls to and
fro across a chunk's end so pays two system calls each time, which can triple the time of nested transforms. A frame
that is too large for a chunk gets one of the next power of two, and the frames above it use the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def with_room(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


with_room.__code__ = with_room.__code__.replace(co_stacksize=1 << 14)  # words, which are never touched
