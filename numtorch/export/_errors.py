"""What export raises, and where in the user's code that happened."""

from __future__ import annotations

import linecache
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

_PACKAGE = f"{Path(__file__).parents[1]}/"


class UserError(RuntimeError):
    """The model, or what was said of its sizes, cannot be exported."""


class NoForm(NotImplementedError):
    """An op cannot be written in the ops that the graph may have."""


def is_own(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith((_PACKAGE, "<numtorch"))


def _place(frames: Iterable[tuple[FrameType, int]]) -> str:
    for frame, line in frames:
        if not is_own(frame):
            file = frame.f_code.co_filename
            return f'File "{file}", line {line}, in {frame.f_code.co_name}\n    {linecache.getline(file, line).strip()}'
    return ""


def users_line(error: BaseException | None = None) -> str:
    """The innermost frame outside numtorch: of the error, or else of this call."""
    return _place(reversed(list(traceback.walk_tb(error.__traceback__ if error else None)))) or _place(
        traceback.walk_stack(sys._getframe())
    )


def refusal(why: str, error: BaseException | None = None) -> UserError:
    return UserError(f"export: {why}\n  {users_line(error)}")
