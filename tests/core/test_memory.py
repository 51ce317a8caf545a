import gc
import mmap
import os
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
from processes import run_python

import numtorch
from numtorch.core import plan_cache
from numtorch.core.backend import BACKENDS
from numtorch.core.device import CPU
from numtorch.kernels.cpu import heap, resources


@pytest.fixture(autouse=True)
def no_cycle_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_blocks_are_aligned_disjoint_and_large_enough():
    sizes = [*range(1, 700, 13), *np.random.default_rng(0).integers(700, 3_000_000, 40).tolist()]
    tensors = [numtorch.full((size,), number, dtype=numtorch.uint8) for number, size in enumerate(sizes)]
    assert all(tensor.data_ptr() % 64 == 0 for tensor in tensors)
    assert all((tensor.numpy() == number).all() for number, tensor in enumerate(tensors))


def test_a_block_is_reused_when_its_last_view_dies():
    whole = numtorch.empty(12_345)
    address, view = whole.data_ptr(), whole[5:].numpy()
    del whole
    assert numtorch.empty(12_345).data_ptr() != address
    del view
    assert numtorch.empty(12_345).data_ptr() == address


def test_idle_memory_is_capped():
    program = """
        import numtorch
        from numtorch.kernels.cpu import heap

        tensors = [numtorch.empty(size) for size in [*range(1000, 1_000_000, 9000), 10_000_000]]
        idle = []
        while tensors:
            tensors.pop()
            idle.append(heap.usage().idle_bytes)
        print(max(idle), heap.usage().live_bytes)
    """
    most, live = map(int, run_python(program, NUMTORCH_IDLE_MEMORY_MB=8).split())
    assert 4 << 20 < most <= 8 << 20
    assert live == 0


def test_empty_cache():
    numtorch.empty(1000)
    assert heap.usage().idle_bytes > 0
    BACKENDS[CPU].allocator.empty_cache()
    assert heap.usage().idle_bytes == 0


@pytest.mark.parametrize("shape", [(2**50,), (2**60,), (2**40, 2**40), (2**70,), (-1,)])
def test_an_impossible_allocation_raises(shape):
    with pytest.raises(RuntimeError):
        numtorch.zeros(shape)


def test_training_holds_no_more_memory_with_each_step():
    model = numtorch.nn.Sequential(numtorch.nn.Linear(8, 8), numtorch.nn.LayerNorm(8), numtorch.nn.Tanh())
    optimizer = numtorch.optim.AdamW(model.parameters())

    def after(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            hidden = model(numtorch.ones(4, 8)) + 1
            hidden[:, 0] *= 2
            numtorch.nn.functional.cross_entropy(hidden, numtorch.arange(4)).backward()
            optimizer.step()
        return heap.usage().live_bytes

    after(1)
    gc.collect()  # compiling leaves cycles
    assert after(2) == after(50)
    gc.collect()  # and so does making replays, once, unless an earlier test has made them
    after(50)
    assert gc.collect() == 0


def test_a_whole_training_loop_is_flat_with_the_collector_off(request):
    nn, utils = numtorch.nn, numtorch.utils
    images = nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.Dropout(), nn.Flatten(2)
    )
    model = nn.ModuleList(
        [images, nn.LSTM(9, 4, batch_first=True), nn.TransformerEncoderLayer(4, 2, 4), nn.Linear(4, 3)]
    )
    model[3].register_full_backward_hook(lambda *_: None)
    optimizer, scaler = numtorch.optim.SGD(model.parameters(), 0.01, 0.9), numtorch.amp.GradScaler("cpu")
    scheduler = numtorch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    examples = utils.data.TensorDataset(numtorch.randn(10, 1, 8, 8), numtorch.randint(3, (10,)))
    loader = utils.data.DataLoader(examples, 2, shuffle=True)

    def after(steps):
        for x, target in (batch for _ in range(steps // len(loader)) for batch in loader):
            optimizer.zero_grad()
            hidden = model[2](model[1](images(x))[0])[:, -1]
            with numtorch.autocast("cpu"):
                loss = nn.functional.cross_entropy(model[3](hidden), target)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
        return heap.usage().live_bytes, gc.collect(), sys.getallocatedblocks()  # collecting empties Python's free lists

    after(10)
    gc.disable()
    try:
        before, later = after(20), after(5000 if request.config.getoption("--all") else 200)
    finally:
        gc.enable()
    assert later[:2] == (before[0], 0)
    assert later[2] - before[2] < 100  # a counter that passes 256 becomes an object; a leak would be one each step


def test_a_graph_is_freed_with_its_last_tensor():
    def forward():
        weight, x = numtorch.ones(8, requires_grad=True), numtorch.ones(4, 8)
        y = (x * weight).exp().softmax(1)
        y += y.sin()  # the node of `sin` saves y, whose history now leads to that node
        return weakref.ref(x.untyped_storage()), weakref.ref(y), weakref.ref(weight), weakref.ref(y.grad_fn)

    forward()
    assert [reference() for reference in forward()] == [None] * 4


def test_a_read_only_array_is_not_written_to(tmp_path):
    (tmp_path / "data").write_bytes(bytes(64))
    with open(tmp_path / "data", "rb") as file:
        tensor = numtorch.from_numpy(np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.float32))
    assert (tensor + 1).sum().item() == 16
    for write in (tensor.zero_, tensor.exp_, tensor.data.normal_, lambda: tensor.__setitem__([0], 1.0)):
        with pytest.raises(RuntimeError, match="read-only"):
            write()


RESIDENT = """
        import os, time, numtorch
        from numtorch.kernels.cpu import heap

        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20

        numtorch.ones(1 << 20)
        start = resident()
"""


def test_idle_blocks_go_before_the_process_grows_and_with_age():
    program = """
        for count in (1600, 200, 25, 3):  # the same 200 MB, in blocks of other sizes
            held = [numtorch.ones((50 << 20) // count) for _ in range(count)]
            print(resident() - start)
            del held
        if not (child := os.fork()):  # which has no sweeper, and needs one of its own
            numtorch.ones(20 << 20)
        for _ in range(600):
            time.sleep(0.1 * (heap.usage().idle_bytes > heap.ALWAYS_KEPT))
        time.sleep(0.5)
        print(resident() - start, flush=True)
        child and os.wait()
    """
    *peaks, child, parent = map(int, run_python(RESIDENT + program).split())
    assert len(peaks) == 4 and all(150 < peak < 260 for peak in peaks)
    assert max(child, parent) < 40


def test_a_loop_that_alternates_between_sizes_stops_taking_fresh_memory():
    program = """
        import resource

        for step in range(6):
            faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            weights = numtorch.ones(30 << 20)
            for size in (1 << 18, 3 << 16):
                held = [numtorch.ones(size) for _ in range(60)]
                del held
            del weights
            print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults)
    """
    first, *_, last = map(int, run_python(RESIDENT + program).split())
    assert last < first / 50


def test_scratch_that_does_not_fit_says_so():
    keys = numtorch.zeros(1, 1, 16).expand(1, 2**44, 16)
    with pytest.raises(RuntimeError, match=r"not enough memory: tried to allocate \d+ bytes"):
        numtorch.nn.functional.scaled_dot_product_attention(numtorch.zeros(1, 8, 16), keys, keys)


@pytest.mark.parametrize("op", ["stack", "cat", "unbind"])
def test_plans_of_ever_longer_lists_are_not_all_kept(op, monkeypatch):
    monkeypatch.setattr(plan_cache, "MAX_BYTES", 1 << 19)
    one = numtorch.zeros(1)

    def run(count):
        numtorch.zeros(count).unbind() if op == "unbind" else getattr(numtorch, op)([one] * count)

    run(99)
    tracemalloc.start()
    try:
        for count in range(100, 300):
            run(count)
        assert tracemalloc.get_traced_memory()[0] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("files", "megabytes", "cores"),
    [
        ({"proc/self/cgroup": "0::/", "memory.max": "max", "cpu.max": "max 100000"}, None, 8),
        ({"proc/self/cgroup": "0::/", "memory.max": 300 << 20, "cpu.max": "250000 100000"}, 300, 3),
        ({"proc/self/cgroup": "0::/a/b", "a/b/memory.max": "max", "a/memory.high": 2 << 20, "a/cpu.max": "1 9"}, 2, 1),
        (  # version 1, in a container that sees only its own group
            {
                "proc/self/cgroup": "5:memory:/docker/c\n3:cpu,cpuacct:/docker/c",
                "memory/memory.limit_in_bytes": 64 << 20,
                "cpu,cpuacct/cpu.cfs_quota_us": 200000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
            },
            64,
            2,
        ),
        ({"proc/self/cgroup": "3:cpu:/", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, None, 8),
        ({}, None, 8),
    ],
)
def test_limits_follow_the_container(files, megabytes, cores, tmp_path, monkeypatch):
    files = {name if name.startswith("proc") else f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(resources, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert resources.core_count() == cores
    assert resources.memory_bytes() == (megabytes << 20 if megabytes else os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
