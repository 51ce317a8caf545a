"""Reporting the failures of ranks."""

from __future__ import annotations

import dataclasses
import faulthandler
import functools
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

__all__ = ["ChildFailedError", "ErrorHandler", "ProcessFailure", "get_error_handler", "record"]


@dataclasses.dataclass
class ProcessFailure:
    """A rank that ended badly. Its `message` is what it left in `error_file`, or else how it ended."""

    local_rank: int
    pid: int
    exitcode: int
    error_file: str

    def __post_init__(self) -> None:
        self.message: Any = f"Signal {-self.exitcode} ({self.signal_name()})" if self.exitcode < 0 else "see its output"
        self.timestamp, self.error_file_data = int(time.time()), {}
        if os.path.isfile(self.error_file):
            self.error_file_data = json.loads(Path(self.error_file).read_text())
            self.message = self.error_file_data["message"]
            self.timestamp = int(self.message["extraInfo"]["timestamp"])

    def signal_name(self) -> str:
        return next((each.name for each in signal.Signals if each == -self.exitcode), "<N/A>")

    def timestamp_isoformat(self) -> str:
        return datetime.fromtimestamp(self.timestamp).isoformat(sep="_")


class ChildFailedError(Exception):
    """The program `name` failed on some ranks. `failures` has them by rank."""

    def __init__(self, name: str, failures: dict[int, ProcessFailure]) -> None:
        if not failures:
            raise AssertionError("ChildFailedError needs at least one failure")
        self.name, self.failures = name, failures
        super().__init__(self.format_msg())

    def get_first_failure(self) -> tuple[int, ProcessFailure]:
        return min(self.failures.items(), key=lambda pair: pair[1].timestamp)

    def format_msg(self) -> str:
        lines = [f"{self.name} FAILED"]
        for rank, each in sorted(self.failures.items(), key=lambda pair: pair[1].timestamp):
            said = each.message["extraInfo"]["py_callstack"] if isinstance(each.message, dict) else each.message
            lines.append(f"rank {rank} (pid {each.pid}) had the exit code {each.exitcode}: {said}")
        return "\n".join(lines)


class ErrorHandler:
    """Writes an exception to the file that TORCHELASTIC_ERROR_FILE names, if any."""

    def initialize(self) -> None:
        """Have a crash print the stacks of all threads."""
        if sys.__stderr__ is not None:
            faulthandler.enable(sys.__stderr__)

    def record_exception(self, e: BaseException) -> None:
        if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
            extra = {"py_callstack": "".join(traceback.format_exception(e)), "timestamp": str(int(time.time()))}
            Path(path).write_text(json.dumps({"message": {"message": f"{type(e).__name__}: {e}", "extraInfo": extra}}))


get_error_handler = ErrorHandler


def record(fn: Callable[..., Any], error_handler: ErrorHandler | None = None) -> Callable[..., Any]:
    """A decorator for a rank's main function, which tells the handler of any exception that leaves it."""
    handler = error_handler or ErrorHandler()

    @functools.wraps(fn)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        handler.initialize()
        try:
            return fn(*args, **kwargs)
        except Exception as error:
            handler.record_exception(error)
            raise

    return recorded
