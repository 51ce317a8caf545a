"""The main process's side of a loader's workers."""

from __future__ import annotations

import itertools
import math
import multiprocessing
import pickle
import time
from collections import deque
from collections.abc import Iterable
from multiprocessing import connection, util
from typing import Any, NamedTuple

from numtorch.core.shared_files import SharedFile
from numtorch.multiprocessing._spawn import ending, join_all, kill_all
from numtorch.utils.data._utils.channel import Allocate, Channel
from numtorch.utils.data._utils.fetch import Recipe
from numtorch.utils.data._utils.worker import CHECK_SECONDS, END, ERROR, WorkerInfo, work

_PATIENCE = 5  # seconds for a worker to finish its batch and exit


class _Worker(NamedTuple):
    number: int
    process: Any
    channel: Channel
    inbox: Any  # the worker's end of a pipe. While it is open here too, a write to a dead worker is no SIGPIPE.


def _stop(workers: list[_Worker], patience: float) -> None:
    try:
        for worker in workers:
            worker.channel.send_stop()
        join_all([worker.process for worker in workers], patience)
    finally:
        kill_all([worker.process for worker in workers])
        for worker in workers:
            worker.channel.close()
            worker.inbox.close()
        workers.clear()


def _death_of(worker: _Worker) -> RuntimeError:
    worker.process.join(_PATIENCE)
    how = "closed its pipe" if worker.process.exitcode is None else ending(worker.process.exitcode)
    hint = ". The system sends that when memory runs out." * how.endswith("SIGKILL")
    return RuntimeError(
        f"DataLoader worker {worker.number} (pid {worker.process.pid}) exited unexpectedly: {how}{hint}"
    )


class Workers:
    """Processes that take turns at an epoch's steps. They stop with `close`, or with this object's last reference."""

    def __init__(self, loader: Any, recipe: Recipe, seed: int) -> None:
        self._depth, self._timeout, self._in_order = loader.prefetch_factor, loader.timeout, loader.in_order
        self._workers: list[_Worker] = []
        self._turns: deque[_Worker] = deque()  # whose answers are awaited, in the order of the steps
        self._epoch = 0
        self.close = util.Finalize(self, _stop, (self._workers, _PATIENCE), exitpriority=0)  # does nothing in a fork
        try:
            for number in range(loader.num_workers):
                self._start(loader, recipe, WorkerInfo(number, loader.num_workers, seed + number, recipe.dataset))
        except BaseException:
            self._abort()
            raise

    def _start(self, loader: Any, recipe: Recipe, info: WorkerInfo) -> None:
        context, files = loader.multiprocessing_context or multiprocessing, [SharedFile() for _ in range(self._depth)]
        (inbox, to_worker), (from_worker, outbox) = context.Pipe(duplex=False), context.Pipe(duplex=False)
        arguments = Channel(files, inbox, outbox), recipe, info, loader.worker_init_fn
        process = context.Process(target=work, args=arguments, daemon=True)
        process.start()
        self._workers.append(_Worker(info.id, process, Channel(files, from_worker, to_worker), inbox))
        outbox.close()

    def _abort(self) -> None:
        _stop(self._workers, 0)

    @property
    def processes(self) -> list[Any]:
        """Those that have not been stopped."""
        return [worker.process for worker in self._workers]

    def begin(self, steps: Iterable[Any]) -> None:
        """Start an epoch, dropping what is left of the one before."""
        for worker in self._workers:
            while worker.channel.received < worker.channel.sent:
                self._receive([worker], None)
        self._steps, self._epoch = itertools.chain(steps), self._epoch + 1
        self._turns.clear()
        for worker in self._workers * self._depth:
            self._assign(worker)

    def _assign(self, worker: _Worker) -> None:
        for step in itertools.islice(self._steps, 1):
            worker.channel.send((self._epoch, step))
            self._turns.append(worker)

    def _await(self, wanted: list[_Worker]) -> _Worker:
        """The first of these to have an answer. The death of any other ends the wait too."""
        deadline = time.monotonic() + (self._timeout or math.inf)
        listeners: dict[Any, _Worker] = {worker.channel: worker for worker in self._workers}
        while not (found := next((worker for worker in wanted if worker.channel.has_message), None)):
            left = deadline - time.monotonic()
            if not (ready := connection.wait(listeners, min(max(left, 0), CHECK_SECONDS))) and left <= 0:
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")
            gone = [listeners[channel] for channel in ready if not listeners[channel].channel.listen()]
            if not ready:
                gone = [worker for worker in self._workers if not worker.process.is_alive()]
            if gone:
                raise _death_of(gone[0])
        return found

    def _receive(self, wanted: list[_Worker], allocate: Allocate | None) -> tuple[_Worker, Any]:
        try:
            worker = self._await(wanted)
            return worker, worker.channel.receive(allocate)
        except BaseException:  # also Ctrl-C, which may have come between a pipe's byte and its count
            self._abort()
            raise

    def next_batch(self, allocate: Allocate) -> Any:
        """Raises what the worker did, after which the epoch can go on, or StopIteration."""
        while self._turns:
            if not self._workers:
                raise RuntimeError("this DataLoader iterator's workers were stopped before its end")
            worker, (kind, value) = self._receive([self._turns[0]] if self._in_order else list(self._turns), allocate)
            if kind == END:
                self._turns = deque(each for each in self._turns if each is not worker)
                continue
            self._turns.remove(worker)
            self._assign(worker)
            if kind == ERROR:
                raise pickle.loads(value)  # under a name, it would be in a cycle that keeps the workers alive
            return value
        raise StopIteration
