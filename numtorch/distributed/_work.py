"""A collective or a message that is under way."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

from numtorch.core import Tensor
from numtorch.distributed._errors import DistBackendError
from numtorch.futures import Future


class Transfer(Protocol):
    """An engine's side of a `Work`."""

    def is_done(self) -> bool: ...

    def wait(self) -> Any:
        """After this, the current thread and stream may use the results. Raises if it failed.

        For a message from any rank, returns that rank.
        """


class Work:
    """Its tensors must not be used until `wait` has returned, or `is_completed` has said yes."""

    def __init__(
        self, transfer: Transfer, finish: Callable[[], None], results: list[Tensor], source: int | None = None
    ) -> None:
        self._transfer: Transfer | None = transfer
        self._finish: Callable[[], None] | None = finish
        self._results, self._lock = results, threading.RLock()
        self._futures: list[Future[list[Tensor]]] = []
        self._error: Exception | None = None
        self._source = source

    def _advance(self, blocks: bool) -> bool:
        with self._lock:
            if self._transfer is not None and self._finish is not None and (blocks or self._transfer.is_done()):
                try:
                    if (source := self._transfer.wait()) is not None:
                        self._source = source
                    self._finish()
                except Exception as error:
                    self._error = error
                self._transfer = self._finish = None
            while self._transfer is None and self._futures:
                future = self._futures.pop(0)
                future.set_result(self._results) if self._error is None else future.set_exception(self._error)
            return self._transfer is None

    def is_completed(self) -> bool:
        return self._advance(False)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """For NCCL, it is the current stream that waits. With a `timeout` the thread does, for at most that long."""
        deadline = time.monotonic() + timeout.total_seconds() if timeout else 0
        while not self._advance(blocks=not timeout):
            if time.monotonic() > deadline:
                raise DistBackendError(f"wait(): the work is not complete after {timeout}")
            time.sleep(0.001)
        if self._error is not None:
            raise self._error
        return True

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[Tensor]:
        """The tensors that it writes."""
        self.wait()
        return self._results

    def source_rank(self) -> int:
        """For a message that was received, its sender's rank in the group."""
        self.wait()
        if self._source is None:
            raise RuntimeError("source_rank(): this work is not that of irecv()")
        return self._source

    _source_rank = source_rank

    def get_future(self) -> Future[list[Tensor]]:
        """The future of `result()`."""
        future: Future[list[Tensor]] = Future()
        future._advance = self._advance
        self._futures.append(future)
        if self._transfer is None:
            self._advance(False)
        return future


Work.__module__ = "numtorch.distributed"
