"""A store for a job that `mpiexec` started, where no address is known. Rank 0 serves it over MPI."""

from __future__ import annotations

import io
import threading
import time
from collections.abc import Callable
from typing import Any

from numtorch.distributed import _mpi_runtime, _table
from numtorch.distributed._errors import DistNetworkError
from numtorch.distributed._store import HashStore, Store

_REQUEST, _ANSWER = 1, 2
_LONGEST_SLEEP = 0.02


class MpiStore(Store):
    """It keeps no wills: when a rank dies, `mpiexec` ends the job."""

    def __init__(self, world: Any) -> None:
        self._communicator, self._served = world.Dup(), HashStore() if world.rank == 0 else None
        self._lock, self._is_closed = threading.Lock(), False
        self._server = threading.Thread(target=self._serve, name="numtorch store", daemon=True)
        if self._served is not None:
            self._server.start()

    def _receive(self, source: int, tag: int, gives_up: Callable[[float], bool]) -> tuple[int, _table.Frame] | None:
        status, start = _mpi_runtime.library().Status(), time.monotonic()
        while not (message := self._communicator.Improbe(source, tag, status)):
            if gives_up(waited := time.monotonic() - start):
                return None
            time.sleep(min(waited / 8, _LONGEST_SLEEP))
        message.Recv(data := bytearray(status.count))
        return status.source, _table.read_frame(io.BytesIO(data).read)

    def _serve(self) -> None:
        assert self._served is not None
        while found := self._receive(_mpi_runtime.library().ANY_SOURCE, _REQUEST, lambda _: self._is_closed):
            self._communicator.Send(_table.packed_answer(self._served._ask(*found[1])), found[0], _ANSWER)

    def _ask(self, operation: bytes, key: bytes, value: bytes = b"", expected: bytes = b"") -> bytes | None:
        if self._served is not None:
            return self._served._ask(operation, key, value, expected)
        with self._lock:
            self._communicator.Send(_table.packed(operation, key, value, expected), 0, _REQUEST)
            found = self._receive(0, _ANSWER, lambda waited: waited > self.timeout.total_seconds())
        if found is None:
            raise DistNetworkError("the store does not answer")
        mark, answer, *_ = found[1]
        return answer if mark == _table.FOUND else None

    def finish(self) -> None:
        """End MPI, once no rank has more to ask."""
        self._communicator.Barrier()
        self._is_closed = True
        if self._served is not None:
            self._server.join()
        _mpi_runtime.library().Finalize()
