"""Tell someone at a terminal that the wait is a compilation."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

enabled = True


@contextlib.contextmanager
def compiling(name: str, number: int) -> Iterator[None]:
    """Show a note after the cursor while the block runs, then erase it, leaving the program's own output alone."""
    stream = sys.stderr
    if not (enabled and stream and stream.isatty()):
        yield
        return
    # Wrapping is off while the note is written, so that the saved cursor position stays valid.
    print(f"\x1b7\x1b[?7l[numtorch: compiling kernel {number}, {name}]\x1b[?7h\x1b8", end="", file=stream, flush=True)
    try:
        yield
    finally:
        print("\x1b[K", end="", file=stream, flush=True)
