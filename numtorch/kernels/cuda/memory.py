"""The caching allocator, for a GPU's memory and for pinned memory.

The driver's own calls take from microseconds to milliseconds and wait for the device, so segments are kept and cut into
blocks. A freed block may still be in use by kernels that are queued on its stream. So it is reused on that stream
only, where new work runs after them. If other streams used it (`record_stream`), it waits until they have caught up.

No Python runs when a tensor dies, where it could interrupt the allocator or swallow Ctrl-C. A weak reference only puts
itself on a queue, which the next call drains.
"""

from __future__ import annotations

import threading
import weakref
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterator
from typing import Any, Protocol

from numtorch.errors import OutOfMemoryError
from numtorch.kernels.cuda.tally import Tallies

MIB = 1 << 20
GRAIN = 512
SMALL = MIB  # requests up to this share segments apart from the others, which they would break up
SMALL_SEGMENT, MEDIUM_SEGMENT, MEDIUM = 2 * MIB, 20 * MIB, 10 * MIB
FREE, ALLOCATED, PENDING = "inactive", "active_allocated", "active_pending_free"


class Source(Protocol):
    def reserve(self, nbytes: int) -> int | None:
        """The address of new memory, or None if there is none."""

    def release(self, addresses: list[int]) -> None:
        """Wait for all work, then give these segments back."""

    def is_capturing(self) -> bool:
        """Whether a graph is being captured, so that nothing may wait for the device or record an event."""

    def describe(self) -> str:
        """What the memory is, and how much there is."""


class PrivatePool:
    """Memory for the graphs that hold this. They replay into its addresses, so nothing else may have them."""

    def __init__(self) -> None:
        self.kept: list[Lease] = []  # the pinned memory that they copy from or to


class Pool:
    def __init__(self, stream: Any, is_small: bool, owner: PrivatePool | None, tallies: Tallies) -> None:
        self.stream, self.is_small, self.tallies = stream, is_small, tallies
        self.owner = None if owner is None else weakref.ref(owner)
        self.free: list[tuple[int, int, Block]] = []  # by size, then address
        self.segments: list[Block] = []  # the first block of each


class Block:
    __slots__ = ("pool", "address", "size", "previous", "next", "state", "requested", "users", "watch")

    def __init__(self, pool: Pool, address: int, size: int, previous: Block | None, next: Block | None) -> None:
        self.pool, self.address, self.size, self.previous, self.next = pool, address, size, previous, next
        self.state, self.requested = FREE, 0
        self.users: frozenset[Any] = frozenset()  # other streams
        self.watch: _Watch | None = None

    def and_later(self) -> Iterator[Block]:
        block: Block | None = self
        while block is not None:
            yield block
            block = block.next


class Lease:
    """A block is in use for as long as this lives."""

    __slots__ = ("block", "__weakref__")
    block: Block

    def record_stream(self, stream: Any) -> None:
        if stream is not self.block.pool.stream:
            self.block.users |= {stream}


class _Watch(weakref.ref[Lease]):
    __slots__ = ("block",)
    block: Block


def format_bytes(count: float) -> str:
    scale, unit = next(pair for pair in ((2**30, "GiB"), (MIB, "MiB"), (2**10, "KiB"), (0, "")) if count >= pair[0])
    return f"{count / scale:.2f} {unit}" if scale else f"{count} bytes"


class CachingAllocator:
    """A stream needs only `record()`, giving an event with `query()` and `synchronize()`."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.limit: int | None = None  # on the reserved bytes
        self.tallies = Tallies()
        self.tallies_by_size = Tallies(self.tallies), Tallies(self.tallies)  # large, small
        self.retries = self.failures = 0
        self.pools: dict[tuple[Any, bool, Any], Pool] = {}
        self.lock = threading.Lock()
        self._dropped: deque[_Watch] = deque()
        self._on_drop = self._dropped.append
        self._pending: list[tuple[Block, list[Any]]] = []  # each with its events; none yet, during a capture

    def allocate(self, nbytes: int, stream: Any, owner: PrivatePool | None = None) -> tuple[Lease | None, int]:
        """A lease and an address, which is a multiple of 512 from its segment's start."""
        if not nbytes:
            return None, 0
        size, lease = (nbytes + GRAIN - 1) & -GRAIN, Lease()
        key = stream, size <= SMALL, owner and weakref.ref(owner)
        with self.lock:
            pool = self.pools.get(key) or self._new_pool(key, owner)
            block = self._dropped[0].block if self._dropped else None
            if block and block.size == size and block.pool is pool and not block.users:
                self._dropped.popleft()  # an exact fit: skip merging it and cutting it again
                pool.tallies.recycled += 1
                pool.tallies.recycled_bytes += size
            else:
                self.collect()
                block = self._take(pool, size)
            lease.block, block.requested = block, nbytes
            block.watch = watch = _Watch(lease, self._on_drop)
            watch.block = block
        return lease, block.address

    def _new_pool(self, key: tuple[Any, bool, Any], owner: PrivatePool | None) -> Pool:
        pool = self.pools[key] = Pool(key[0], key[1], owner, self.tallies_by_size[key[1]])
        return pool

    def _take(self, pool: Pool, size: int) -> Block:
        place = bisect_left(pool.free, (size,))
        block = pool.free.pop(place)[2] if place < len(pool.free) else self._grow(pool, size)
        spare = block.size - size
        if spare > (0 if pool.is_small else SMALL):  # a smaller rest could serve no request in a large pool
            rest = Block(pool, block.address + size, spare, block, block.next)
            if block.next:
                block.next.previous = rest
            block.size, block.next = size, rest
            insort(pool.free, (spare, rest.address, rest))
        block.state = ALLOCATED
        pool.tallies.allocated.add(block.size)
        pool.tallies.active.add(block.size)
        return block

    def _grow(self, pool: Pool, size: int) -> Block:
        wanted = SMALL_SEGMENT if pool.is_small else MEDIUM_SEGMENT if size < MEDIUM else size + -size % SMALL_SEGMENT
        address = self._reserve(wanted)
        if address is None and not self.source.is_capturing():
            self.retries += 1
            self._release()
            if (place := bisect_left(pool.free, (size,))) < len(pool.free):  # one that was pending
                return pool.free.pop(place)[2]
            address = self._reserve(wanted)
        if address is None:
            self.failures += 1
            allocated, reserved = self.tallies.allocated.bytes.current, self.tallies.reserved.bytes.current
            raise OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {format_bytes(wanted)}. {self.source.describe()} Tensors hold "
                f"{format_bytes(allocated)}, and {format_bytes(reserved - allocated)} is reserved but unallocated."
                + (f" This process is limited to {format_bytes(self.limit)}." if self.limit is not None else "")
            )
        pool.segments.append(Block(pool, address, wanted, None, None))
        pool.tallies.reserved.add(wanted)
        return pool.segments[-1]

    def _reserve(self, nbytes: int) -> int | None:
        is_allowed = self.limit is None or self.tallies.reserved.bytes.current + nbytes <= self.limit
        return self.source.reserve(nbytes) if is_allowed else None

    def collect(self) -> None:
        """Take back the blocks whose leases have ended. The caller holds the lock."""
        while self._dropped:
            block = self._dropped.popleft().block
            block.watch = None
            block.pool.tallies.allocated.remove(block.size)
            if block.users:
                block.state = PENDING
                self._pending.append((block, []))
            else:
                self._free(block)
        if self._pending and not self.source.is_capturing():
            pending, self._pending = self._pending, []
            for block, events in pending:
                events = events or [stream.record() for stream in block.users]
                if all(event.query() for event in events):
                    self._free(block)
                else:
                    self._pending.append((block, events))

    def _free(self, block: Block) -> None:
        pool, before, after = block.pool, block.previous, block.next
        pool.tallies.active.remove(block.size)
        block.state, block.users, block.requested = FREE, frozenset(), 0
        if after and after.state is FREE:
            del pool.free[bisect_left(pool.free, (after.size, after.address))]
            _join(block, after)
        if before and before.state is FREE:
            del pool.free[bisect_left(pool.free, (before.size, before.address))]
            block = _join(before, block)
        insort(pool.free, (block.size, block.address, block))

    def empty_cache(self) -> None:
        with self.lock:
            self.collect()
            if not self.source.is_capturing():
                self._release()

    def _release(self) -> None:
        for _, events in self._pending:
            for event in events:
                event.synchronize()
        self.collect()
        idle = []
        for key, pool in list(self.pools.items()):
            if pool.owner is None or pool.owner() is None:
                for segment in [each for each in pool.segments if each.state is FREE and each.next is None]:
                    pool.segments.remove(segment)
                    del pool.free[bisect_left(pool.free, (segment.size, segment.address))]
                    pool.tallies.reserved.remove(segment.size)
                    idle.append(segment.address)
                if pool.owner and not pool.segments:
                    del self.pools[key]
        if idle:
            self.source.release(idle)


def _join(first: Block, second: Block) -> Block:
    first.size, first.next = first.size + second.size, second.next
    if second.next:
        second.next.previous = first
    return first
