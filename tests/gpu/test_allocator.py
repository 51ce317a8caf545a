"""The caching allocator: its invariants over a model of a device, then what users see of it."""

import gc
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import numtorch
from numtorch import cuda
from numtorch.kernels.cuda.memory import FREE, GRAIN, MIB, CachingAllocator

pytestmark = pytest.mark.cuda


class Clock:
    """A stream, as a count of the work that was queued and of the work that has run."""

    def __init__(self):
        self.queued = self.done = 0

    def record(self):
        return Mark(self)


class Mark:
    def __init__(self, clock):
        self.clock, self.place = clock, clock.queued

    def query(self):
        return self.clock.done >= self.place

    def synchronize(self):
        self.clock.done = max(self.clock.done, self.place)


class Device:
    def __init__(self, capacity):
        self.capacity, self.segments, self.streams = capacity, {}, [Clock() for _ in range(3)]

    def reserve(self, nbytes):
        """First fit with no gaps, so that a merge across two segments would go unnoticed by addresses alone."""
        if sum(self.segments.values()) + nbytes > self.capacity:
            return None
        start = GRAIN
        for address, size in sorted(self.segments.items()):
            start = start if start + nbytes <= address else max(start, address + size)
        self.segments[start] = nbytes
        return start

    def release(self, addresses):
        for stream in self.streams:
            stream.done = stream.queued
        for address in addresses:
            del self.segments[address]

    def is_capturing(self):
        return False

    def describe(self):
        return "A model."


def overlap(a, b):
    return a.start < b.stop and b.start < a.stop


SIZES = st.sampled_from([1, 512, 513, 300_000, MIB, MIB + 1, 3 * MIB, 10 * MIB, 21 * MIB]) | st.integers(1, 12 * MIB)
STREAMS = st.integers(0, 2)


class Traffic(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.device = Device(72 * MIB)
        self.allocator = CachingAllocator(self.device)
        self.live = []  # (lease, its addresses)
        self.uses = []  # (addresses, the mark after the work that touches them)

    def use(self, addresses, stream):
        stream.queued += 1
        self.uses.append((addresses, stream.record()))

    @rule(nbytes=SIZES, number=STREAMS)
    def allocate(self, nbytes, number):
        stream = self.device.streams[number]
        try:
            lease, address = self.allocator.allocate(nbytes, stream)
        except numtorch.OutOfMemoryError:
            assert all(self.holds_a_tensor(*segment) for segment in self.device.segments.items()), "it gave up early"
            return
        new = range(address, address + nbytes)
        assert address % GRAIN == 0
        assert any(start <= address and new.stop <= start + size for start, size in self.device.segments.items())
        assert not any(overlap(new, addresses) for _, addresses in self.live)
        assert all(mark.clock is stream or mark.query() for addresses, mark in self.uses if overlap(new, addresses))
        self.live.append((lease, new))
        self.use(new, stream)

    def holds_a_tensor(self, start, size):
        return any(overlap(range(start, start + size), addresses) for _, addresses in self.live)

    @precondition(lambda self: self.live)
    @rule(choice=st.integers(0, 99), number=STREAMS)
    def use_on_another_stream(self, choice, number):
        lease, addresses = self.live[choice % len(self.live)]
        lease.record_stream(self.device.streams[number])
        self.use(addresses, self.device.streams[number])

    @precondition(lambda self: self.live)
    @rule(choice=st.integers(0, 99))
    def free(self, choice):
        del self.live[choice % len(self.live)]

    @precondition(lambda self: self.live)
    @rule(choice=st.integers(0, 99), number=STREAMS)
    def replace(self, choice, number):
        self.allocate(len(self.live.pop(choice % len(self.live))[1]), number)

    @rule(number=STREAMS)
    def run(self, number):
        stream = self.device.streams[number]
        stream.done = min(stream.done + 2, stream.queued)

    @rule()
    def empty_cache(self):
        self.allocator.empty_cache()
        assert all(self.holds_a_tensor(*segment) for segment in self.device.segments.items())
        assert self.allocator.tallies.allocated.bytes.current == sum(lease.block.size for lease, _ in self.live)

    @invariant()
    def blocks_tile_their_segments_and_free_ones_are_merged_and_listed(self):
        tiled = {}
        for pool in self.allocator.pools.values():
            segments = [list(first.and_later()) for first in pool.segments]
            for a, b in itertools.chain(*map(itertools.pairwise, segments)):
                assert (a.address + a.size, b.previous) == (b.address, a)
                assert (a.state, b.state) != (FREE, FREE)
            assert pool.free == sorted((b.size, b.address, b) for b in itertools.chain(*segments) if b.state is FREE)
            tiled |= {blocks[0].address: sum(block.size for block in blocks) for blocks in segments}
        assert tiled == self.device.segments
        assert self.allocator.tallies.reserved.bytes.current == sum(tiled.values())

    def teardown(self):
        self.live.clear()
        self.allocator.empty_cache()
        assert self.device.segments == {}
        assert self.allocator.tallies.active.bytes.current == self.allocator.tallies.allocated.count.current == 0


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(
    max_examples=150, stateful_step_count=60, derandomize=True, database=None, deadline=None
)


def test_best_fit_splitting_and_merging():
    allocator, stream = CachingAllocator(Device(2 * MIB)), Clock()
    leases, addresses = map(list, zip(*(allocator.allocate(n, stream) for n in (4096, 1, 1024, 1, 1)), strict=True))
    assert [address - addresses[0] for address in addresses] == [0, 4096, 4608, 5632, 6144]
    leases[0] = leases[2] = None
    assert allocator.allocate(600, stream)[1] == addresses[2]
    leases[1] = None
    assert allocator.allocate(5632, stream)[1] == addresses[0]


def test_threads_never_get_the_same_block():
    allocator, stream, holders = CachingAllocator(Device(64 * MIB)), Clock(), {}

    def churn(thread):
        for turn in range(5000):
            _lease, address = allocator.allocate(512 * (1 + turn % 3), stream)
            assert holders.setdefault(address, thread) == thread
            del holders[address]

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(churn, range(4)))


@pytest.fixture
def start():
    """The allocated and the reserved bytes that earlier tests have left."""
    cuda.init()
    gc.collect()
    cuda.empty_cache()
    cuda.reset_peak_memory_stats()
    cuda.reset_accumulated_memory_stats()
    yield cuda.memory_allocated(), cuda.memory_reserved()
    cuda.set_per_process_memory_fraction(1.0)


def block(nbytes):
    return numtorch.empty(nbytes, dtype=numtorch.uint8, device="cuda")


def test_figures_and_their_peaks(start):
    allocated, reserved = start
    large = block(99 * MIB + 1)
    assert (cuda.memory_allocated() - allocated, cuda.memory_reserved() - reserved) == (100 * MIB, 100 * MIB)
    small = block(1)
    del large
    assert cuda.memory_allocated() == allocated + 512
    assert cuda.max_memory_allocated() == allocated + 100 * MIB + 512
    assert cuda.memory_reserved() >= reserved + 100 * MIB
    stats = cuda.memory_stats()
    assert [stats[f"allocation.{pool}.allocated"] for pool in ("all", "large_pool", "small_pool")] == [2, 1, 1]
    assert stats["allocated_bytes.all.freed"] == 100 * MIB
    assert "100.00 MiB" in cuda.memory_summary()
    del small
    cuda.empty_cache()
    assert (cuda.memory_allocated(), cuda.memory_reserved()) == start
    assert cuda.max_memory_reserved() >= reserved + 100 * MIB
    cuda.reset_peak_memory_stats()
    assert (cuda.max_memory_allocated(), cuda.max_memory_reserved()) == start


def test_a_block_that_is_handed_straight_on_is_counted(start):
    assert len({block(1000).data_ptr() for _ in range(10)}) == 1
    stats = cuda.memory_stats()
    assert stats["allocation.all.allocated"] == stats["allocation.all.freed"] == 10
    assert stats["allocated_bytes.small_pool.allocated"] == 10 * 1024


def test_snapshot(start):
    kept = block(1000)
    segments = [segment for segment in cuda.memory_snapshot() if segment["device"] == 0]
    assert sum(segment["total_size"] for segment in segments) == cuda.memory_reserved()
    assert sum(segment["allocated_size"] for segment in segments) == cuda.memory_allocated()
    described = {"address": kept.data_ptr(), "size": 1024, "requested_size": 1000, "state": "active_allocated"}
    assert [segment["segment_type"] for segment in segments if described in segment["blocks"]] == ["small"]


def test_the_cache_is_released_before_giving_up(start):
    cuda.set_per_process_memory_fraction((start[1] + 200 * MIB) / cuda.mem_get_info()[1])
    block(120 * MIB)
    kept = block(150 * MIB)
    assert (cuda.memory_stats()["num_alloc_retries"], cuda.memory_stats()["num_ooms"]) == (1, 0)
    with pytest.raises(
        cuda.OutOfMemoryError, match=r"allocate 100\.00 MiB\. GPU 0 has .* free\. Tensors hold .* limited"
    ):
        block(100 * MIB)
    assert cuda.memory_stats()["num_ooms"] == 1
    assert kept.fill_(1)[-1].item() == 1


def test_a_graph_can_have_the_memory_of_its_warm_up(start):
    cuda.set_per_process_memory_fraction((start[1] + 150 * MIB) / cuda.mem_get_info()[1])
    block(100 * MIB)
    with cuda.graph(cuda.CUDAGraph()):
        block(100 * MIB)[:1].zero_()
    assert cuda.memory_stats()["num_ooms"] == 0


@pytest.mark.parametrize("nbytes", [2**42, 2**62])
def test_more_than_the_gpu_has(nbytes):
    with pytest.raises(numtorch.OutOfMemoryError, match="CUDA out of memory"):
        block(nbytes)
    assert block(8).zero_().sum().item() == 0


def test_training_leaks_nothing():
    model = numtorch.nn.Sequential(numtorch.nn.Linear(8, 8), numtorch.nn.LayerNorm(8)).cuda()
    optimizer, seen = numtorch.optim.AdamW(model.parameters()), []
    gc.collect()
    for _ in range(4):
        model(numtorch.ones(3, 8, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.append(cuda.memory_allocated())
    assert len(set(seen)) == 1
