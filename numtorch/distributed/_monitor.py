"""Waiting for other ranks, and saying which of them failed or did not come.

MPI and NCCL would wait for ever, so ranks keep each other informed through the store, though only when one is late:

| Key | Holds |
| --- | --- |
| outcome | the job's first failure, or that all ranks have left. The store itself sets it for a rank that dies. |
| at/RANK | how far a rank that has waited for long has come, in each sequence of meetings |
| left | a line for each rank that has finished, with the same |
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numtorch.distributed import _table
from numtorch.distributed._errors import DistBackendError, DistError, DistNetworkError
from numtorch.distributed._store import Store

_OUTCOME, ALL_LEFT = "outcome", "all ranks have left"
_SPIN = 200e-6  # seconds without a sleep
_LONGEST_SLEEP = 1e-3  # MPI moves data only while it is asked
_LATE = 0.5  # seconds after which a wait looks at the store, and between its looks
_MOST_NAMED = 16


class Meeting(NamedTuple):
    """Something that some ranks must all come to. A message between two has no sequence."""

    what: str
    ranks: Sequence[int]
    timeout: float
    sequence: str | None = None
    number: int = 0


def named(ranks: Sequence[int], role: str = "rank") -> str:
    more = f" and {len(ranks) - _MOST_NAMED} more" * (len(ranks) > _MOST_NAMED)
    return f"{role}{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_MOST_NAMED]))}{more}"


def _lines(text: bytes | None) -> dict[int, Any]:
    return dict(map(json.loads, (text or b"").splitlines()))


class Monitor:
    def __init__(self, store: Store, rank: int, size: int, host: str, role: str = "rank") -> None:
        """`host` says whose failure it is if the store is lost. Launchers watch each other as "node"s."""
        self._role, self._name = role, f"{role} {rank}"
        self.rank, self.size, self._store, self._host = rank, size, store, host
        self.failure: str | None = None
        self.ended = threading.Event()  # by a failure, or because all have left
        self.has_left = False
        self._reached: dict[str, int] = {}
        self._leave_will(f"{self._name} died")
        self._watcher = threading.Thread(target=self._watch, name="numtorch monitor", daemon=True)
        self._watcher.start()

    def _leave_will(self, text: str) -> None:
        self._store._ask(_table.WILL, _OUTCOME.encode(), text.encode())

    def _watch(self) -> None:
        try:
            while (outcome := self._store._await(_OUTCOME.encode(), 60)) is None:
                pass
        except DistError as error:
            outcome = (ALL_LEFT if self.has_left else f"{self._host} is gone: {error}").encode()
        if outcome.decode() != ALL_LEFT:
            self.failure = self.failure or outcome.decode()
        self.ended.set()

    def fail(self, text: str) -> None:
        """Tell all ranks, unless an earlier failure is known."""
        with contextlib.suppress(DistError):
            text = self._store.compare_set(_OUTCOME, "", text).decode(errors="replace")
        self.failure = self.failure or text

    def check(self, what: str) -> None:
        if self.failure is not None:
            raise DistBackendError(f"{what}() failed on {self._name}, because {self.failure}")

    def leave(self) -> None:
        """This rank will come to no more meetings."""
        if not self.has_left:
            self.has_left = True
            with contextlib.suppress(DistError):
                self._store.append("left", json.dumps([self.rank, self._reached]) + "\n")
                self._leave_will("")
                if self._store.add("leavers", 1) == self.size:
                    self._store.compare_set(_OUTCOME, "", ALL_LEFT)

    def meeting(self, what: str, ranks: Sequence[int], timeout: float, sequence: str) -> Meeting:
        """The next one in a sequence, which this rank has now come to."""
        self.check(what)
        self._reached[sequence] = number = self._reached.get(sequence, 0) + 1
        return Meeting(what, ranks, timeout, sequence, number)

    def _peek(self, key: str) -> bytes | None:
        return self._store._ask(_table.GET, key.encode())

    def _has_come(self, meeting: Meeting, reached: dict[str, int]) -> bool:
        return meeting.sequence is not None and reached.get(meeting.sequence, 0) >= meeting.number

    def _investigate(self, meeting: Meeting, waited: float, left_before: dict[int, Any]) -> dict[int, Any]:
        """Ranks count as gone from the second look on, since what they sent may have been on its way."""
        others = [rank for rank in meeting.ranks if rank != self.rank]
        self._store.set(f"at/{self.rank}", json.dumps(self._reached.copy()))
        left = _lines(self._peek("left"))
        gone = [rank for rank in others if rank in left_before and not self._has_come(meeting, left[rank])]
        if gone and (meeting.sequence is not None or gone == others):
            self.fail(f"{named(gone, self._role)} finished without coming to the {meeting.what}() of {self._name}")
        elif waited >= meeting.timeout:
            reached = {rank: left.get(rank) or json.loads(self._peek(f"at/{rank}") or "{}") for rank in others}
            absent = [rank for rank in others if not self._has_come(meeting, reached[rank])]
            verb = "did not come to" if absent else "did not complete"
            late = named(absent or meeting.ranks, self._role)
            self.fail(f"{late} {verb} the {meeting.what}() of {self._name} within {meeting.timeout:g} s")
        return left

    def wait(self, meeting: Meeting, is_done: Callable[[], Any], pauses: bool = True) -> None:
        """Ask until the answer is yes. Without `pauses`, `is_done` itself blocks for a moment."""
        start, left = time.monotonic(), dict[int, Any]()
        next_look = min(_LATE, meeting.timeout / 4)
        try:
            while not is_done():
                self.check(meeting.what)
                if (waited := time.monotonic() - start) >= next_look:
                    left, next_look = self._investigate(meeting, waited, left), min(waited + _LATE, meeting.timeout)
                elif pauses and waited < _SPIN:
                    os.sched_yield()
                elif pauses:
                    time.sleep(min(waited / 8, _LONGEST_SLEEP))
        except DistNetworkError:
            self.ended.wait(1)  # the store was lost, and the watcher knows what that means
            self.check(meeting.what)
            raise

    def gather(self, what: str, ranks: Sequence[int], timeout: float, sequence: str, value: Any = None) -> list[Any]:
        """Each rank's value, which JSON can hold. This goes through the store, so it is for setting things up."""
        meeting, store = self.meeting(what, ranks, timeout, sequence), self._store
        key = f"{sequence}/{meeting.number}"
        store.append(key, json.dumps([self.rank, value]) + "\n")
        if store.add(f"{key}/count", 1) == len(ranks):
            store.set(f"{key}/full", "")
        self.wait(meeting, lambda: store._await(f"{key}/full".encode(), 0.05) is not None, pauses=False)
        values = _lines(self._peek(key))
        if store.add(f"{key}/count", 1) == 2 * len(ranks):
            for each in key, f"{key}/count", f"{key}/full":
                store.delete_key(each)
        return [values[rank] for rank in ranks]
