"""The counts that an allocator keeps."""

from __future__ import annotations


class Stat:
    __slots__ = ("current", "peak", "allocated", "freed")

    def __init__(self) -> None:
        self.current = self.peak = self.allocated = self.freed = 0


class Tally:
    """Blocks and their bytes. A change also counts in the tally of the whole that this is a part of."""

    __slots__ = ("count", "bytes", "whole")

    def __init__(self, whole: Tally | None) -> None:
        self.count, self.bytes, self.whole = Stat(), Stat(), whole

    def add(self, size: int) -> None:
        count, nbytes = self.count, self.bytes
        count.allocated += 1
        count.current += 1
        nbytes.allocated += size
        nbytes.current += size
        if count.current > count.peak:
            count.peak = count.current
        if nbytes.current > nbytes.peak:
            nbytes.peak = nbytes.current
        if self.whole:
            self.whole.add(size)

    def remove(self, size: int) -> None:
        count, nbytes = self.count, self.bytes
        count.freed += 1
        count.current -= 1
        nbytes.freed += size
        nbytes.current -= size
        if self.whole:
            self.whole.remove(size)


class Tallies:
    """`active` also has the blocks that wait for another stream. `reserved` counts segments."""

    def __init__(self, whole: Tallies | None = None) -> None:
        self.allocated: Tally = Tally(whole.allocated if whole else None)
        self.active: Tally = Tally(whole.active if whole else None)
        self.reserved: Tally = Tally(whole.reserved if whole else None)
        self.recycled = self.recycled_bytes = 0  # handed straight from one lease to the next; see `settle`

    def settle(self) -> None:
        """Count the recycled blocks as freed and allocated again."""
        for tally in filter(None, (self.allocated, self.active, self.allocated.whole, self.active.whole)):
            for stat, amount in (tally.count, self.recycled), (tally.bytes, self.recycled_bytes):
                stat.allocated += amount
                stat.freed += amount
        self.recycled = self.recycled_bytes = 0
