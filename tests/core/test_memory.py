import gc
import mmap
import sys
import weakref

import numpy as np
import pytest
from processes import run_python

import numtorch
from numtorch.core.backend import BACKENDS
from numtorch.core.device import CPU
from numtorch.kernels.cpu import heap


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
