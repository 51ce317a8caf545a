"""A thread that does a group's waiting, so that the program goes on, and can be interrupted."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

from numtorch.distributed._monitor import Meeting, Monitor


class Job:
    def __init__(self, run: Callable[[], None], monitor: Monitor, meeting: Meeting) -> None:
        self._run: Callable[[], None] | None = run
        self._monitor, self._meeting, self._done = monitor, meeting, threading.Event()
        self._error: Exception | None = None

    def run(self) -> None:
        try:
            assert self._run is not None
            self._run()
            self._run = None  # after a failure its tensors stay, since the engine may still write to them
        except Exception as error:
            self._error = error
        self._done.set()

    def is_done(self) -> bool:
        return self._done.is_set() or self._monitor.failure is not None

    def wait(self) -> None:
        # The job names ranks that do not come. This limit is for one that stops in the middle of a transfer.
        if not self._done.wait(0.05):
            later = self._meeting._replace(timeout=2 * self._meeting.timeout)
            self._monitor.wait(later, lambda: self._done.wait(0.05), pauses=False)
        if self._error is not None:
            raise self._error


class Worker:
    """Runs jobs in the order in which they were given."""

    def __init__(self, name: str, monitor: Monitor) -> None:
        self._monitor, self._jobs = monitor, queue.SimpleQueue[Job | None]()
        self._last: Job | None = None
        self._failed: list[Job] = []
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            job.run()
            if self._monitor.failure is not None:
                self._failed.append(job)

    def submit(self, meeting: Meeting, run: Callable[[], None]) -> Job:
        self._last = job = Job(run, self._monitor, meeting)
        self._jobs.put(job)
        return job

    def close(self) -> None:
        """Once all that was given is done, or has failed."""
        self._jobs.put(None)
        while self._last is not None and not self._last.is_done():
            self._last._done.wait(0.05)
