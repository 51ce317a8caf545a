"""Steps in an order that can be changed, and which of them depend on which."""

from __future__ import annotations

import bisect
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from numtorch.compiler._fusion.loops import only
from numtorch.compiler._steps import Buffer, Loop, Step
from numtorch.kernels.cpu import walk


class Schedule:
    def __init__(self, steps: Iterable[Step], kept: Collection[Buffer], given: Collection[Buffer] = ()) -> None:
        """What is written to the `kept` buffers is seen afterwards, and to the `given` ones even after a failure."""
        self.kept, self._given = kept, given
        self.most_cost = 0  # of a loop that fusion makes
        self.cost = functools.cache(lambda loop: walk.cost(loop.program))
        self.part = functools.cache(lambda loop, buffer: only(loop, lambda each: each is buffer))
        self.places: dict[Step, int] = {}
        self._touching: dict[Buffer, dict[Step, None]] = defaultdict(dict)
        self._writing: dict[Buffer, dict[Step, None]] = defaultdict(dict)  # few, where thousands may read
        for place, step in enumerate(steps):
            self.add(step, place)
        self._checks = [place for step, place in self.places.items() if step.may_fail]  # these never move
        for step in reversed(self.steps()):
            self.prune(step)

    def steps(self) -> list[Step]:
        return sorted(self.places, key=self.places.__getitem__)

    def loops(self) -> Iterator[Loop]:
        """In order, less those that are replaced before their turn."""
        return (step for step in self.steps() if isinstance(step, Loop) and step in self.places)

    def add(self, step: Step, place: int) -> None:
        self.places[step] = place
        for buffer in step.touches:
            self._touching[buffer][step] = None
        for buffer in step.writes:
            self._writing[buffer][step] = None

    def remove(self, step: Step) -> int:
        for buffer in step.touches:
            del self._touching[buffer][step]
            self._writing[buffer].pop(step, None)
        return self.places.pop(step)

    def touching(self, buffer: Buffer) -> list[Step]:
        return sorted(self._touching[buffer], key=self.places.__getitem__)

    def last_writer(self, buffer: Buffer, before: Step) -> Step | None:
        earlier = (each for each in self._writing[buffer] if self.places[each] < self.places[before])
        return max(earlier, key=self.places.__getitem__, default=None)

    def readers(self, buffer: Buffer, after: Step) -> list[Step]:
        return [
            each for each in self.touching(buffer) if self.places[each] > self.places[after] and buffer in each.reads
        ]

    def is_last_reader(self, buffer: Buffer, after: Step, reader: Step) -> bool:
        later = (each for each in self._touching[buffer] if self.places[each] > self.places[after])
        return all(each is reader for each in later if buffer in each.reads)

    def _between(self, first: Step, second: Step, buffers: Iterable[Buffer]) -> Iterator[tuple[Buffer, Step]]:
        low, high = self.places[first], self.places[second]
        return (
            (buffer, each) for buffer in buffers for each in self._touching[buffer] if low < self.places[each] < high
        )

    def is_written_between(self, first: Step, second: Step, buffers: Iterable[Buffer]) -> bool:
        low, high = self.places[first], self.places[second]
        return any(low < self.places[each] < high for buffer in buffers for each in self._writing[buffer])

    def _would_precede_a_check(self, step: Step, earlier: Step) -> bool:
        """For a write to an input, which must not be made if a check before it fails."""
        low, high = (bisect.bisect(self._checks, self.places[each]) for each in (earlier, step))
        return low != high and any(buffer in self._given for buffer in step.writes)

    def meeting_place(self, first: Step, second: Step) -> int | None:
        """The place of one of them, if the other can move there."""
        for moving, staying in (first, second), (second, first):
            is_seen = any(self._between(first, second, moving.writes))
            is_early = moving is second and self._would_precede_a_check(second, first)
            if not (is_seen or is_early) and not self.is_written_between(first, second, moving.reads):
                return self.places[staying]
        return None

    def prune(self, step: Step) -> Step | None:
        """Drop the outputs of a loop that nothing reads. Returns what is left of it."""
        if not isinstance(step, Loop):
            return step
        live = [buffer for buffer in step.writes if buffer in self.kept or self.readers(buffer, step)]
        if len(live) == len(step.writes):
            return step
        place = self.remove(step)
        if not live:
            return None
        self.add(rest := only(step, live.__contains__), place)
        return rest


def without_dead_steps(steps: Iterable[Step], kept: Collection[Buffer]) -> list[Step]:
    return Schedule(steps, kept).steps()
