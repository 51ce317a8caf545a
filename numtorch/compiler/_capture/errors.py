"""What the compiler says when it cannot compile something."""

from __future__ import annotations

from typing import NamedTuple


class Unsupported(RuntimeError):
    """With `fullgraph=True`, the function could not be compiled as one graph."""


class CannotTrace(BaseException):
    """Ends a trace. It is no `Exception`, so that nothing on its way handles it."""

    def __init__(self, reason: str, is_final: bool = False, is_error: bool = False, is_fused: bool = False) -> None:
        super().__init__(reason)
        self.reason = reason
        self.is_final = is_final  # what was traced before it is of no use either
        self.is_error = is_error  # eager mode raises here too
        self.is_fused = is_fused  # the call compiles itself, so even `fullgraph` allows this break


class GraphBreak(NamedTuple):
    reason: str
    filename: str
    line: int

    def __str__(self) -> str:
        return f"{self.filename}:{self.line}: {self.reason}"
