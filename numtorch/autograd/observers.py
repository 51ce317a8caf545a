"""What may have to be added to each new node: its CUDA streams, its traceback, hooks on what it saves.

Until a program first uses one of these, `ALL` is empty, and a recorded op pays one test for them all.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

ALL: list[Callable[[Any], None]] = []


def enable(observer: Callable[[Any], None]) -> None:
    if observer not in ALL:
        ALL.append(observer)


def notify(node: Any) -> None:
    for observer in ALL:
        observer(node)
