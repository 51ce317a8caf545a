"""A store in a file: a log of requests, which each process applies to a table of its own.

The first byte's lock guards the log. A process that leaves a will locks the byte at that will's place, and the system
lets go of it when the process ends.
"""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import threading

from numtorch.distributed import _table
from numtorch.distributed._errors import DistStoreError
from numtorch.distributed._store import Store


class _Log:
    """One for each file. It is never closed, because closing any descriptor drops all of a process's locks on it."""

    def __init__(self, path: str) -> None:
        self._path, self.descriptor = path, os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._lock, self._table, self._end = threading.Lock(), _table.Table(), 0
        self._wills: dict[bytes, tuple[bytes, bytes]] = {}  # by the place of their locks
        self._own: dict[bytes, bytes] = {}  # that place, by the key

    def _apply(self, operation: bytes, key: bytes, value: bytes, expected: bytes) -> bytes | None:
        if operation != _table.WILL:
            return self._table.apply(operation, key, value, expected)
        self._wills[expected] = key, value
        return None

    def _catch_up(self) -> None:
        news = io.BytesIO(os.pread(self.descriptor, os.fstat(self.descriptor).st_size - self._end, self._end))
        start = self._end
        try:
            while self._end - start < len(news.getbuffer()):
                self._apply(*_table.read_frame(news.read))
                self._end = start + news.tell()
        except (ValueError, EOFError):
            raise DistStoreError(f"{self._path} is damaged, or is not a store's file. Give a new path.") from None

    def _record(self, *request: bytes) -> bytes | None:
        self._end += os.pwrite(self.descriptor, _table.packed(*request), self._end)
        return self._apply(*request)

    def _is_held(self, place: bytes) -> bool:
        try:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, int(place))
        except (BlockingIOError, PermissionError):
            return True
        fcntl.lockf(self.descriptor, fcntl.LOCK_UN, 1, int(place))
        return False

    def ask(self, operation: bytes, key: bytes, value: bytes, expected: bytes) -> bytes | None:
        with self._lock, contextlib.ExitStack() as stack:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX, 1)
            stack.callback(fcntl.lockf, self.descriptor, fcntl.LOCK_UN, 1)
            self._catch_up()
            if operation == _table.WILL:
                expected = self._own.setdefault(key, b"%d" % (self._end + 1))
                fcntl.lockf(self.descriptor, fcntl.LOCK_EX, 1, int(expected))
            elif operation == _table.GET and self._table.apply(operation, key) is None:
                for place, (subject, text) in list(self._wills.items()):
                    if subject == key and text and place not in self._own.values() and not self._is_held(place):
                        return self._record(_table.COMPARE_SET, key, text, b"")
            reads = operation in (_table.GET, _table.COUNT)
            return (self._apply if reads else self._record)(operation, key, value, expected)


_logs: dict[tuple[int, int], _Log] = {}
os.register_at_fork(after_in_child=_logs.clear)


def _identity(file: str | int) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_dev, status.st_ino


class FileStore(Store):
    """Processes share the file, which needs a file system with locks. It must not be left from an earlier run.

    `world_size` is accepted for PyTorch's sake. A process group removes the file when its job ends.
    """

    def __init__(self, file_name: str | os.PathLike[str], world_size: int = -1) -> None:
        self.path = os.path.abspath(file_name)
        if not (log := os.path.exists(self.path) and _logs.get(_identity(self.path))):
            log = _Log(self.path)
            _logs[_identity(log.descriptor)] = log
        self._log = log

    def _ask(self, operation: bytes, key: bytes, value: bytes = b"", expected: bytes = b"") -> bytes | None:
        return self._log.ask(operation, key, value, expected)

    def _remove(self) -> None:
        """Those who have it open go on using it. A file that is no store's stays."""
        with contextlib.suppress(OSError, DistStoreError):
            if self.num_keys() and _identity(self.path) == _identity(self._log.descriptor):
                os.remove(self.path)
