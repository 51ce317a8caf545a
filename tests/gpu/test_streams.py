"""Streams, events, graphs, and the streams of a backward pass."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
from gpus import fall_behind, need_two_gpus

import numtorch
from numtorch import cuda

pytestmark = pytest.mark.cuda


def settled(*values, **options):
    tensor = numtorch.tensor(values, device="cuda", **options)
    cuda.synchronize()
    return tensor


def test_the_current_stream_nests_and_belongs_to_its_thread():
    outer, inner = cuda.Stream(), cuda.Stream(priority=-1)
    assert (inner.priority, inner.device, outer == inner) == (-1, numtorch.device("cuda:0"), False)
    with cuda.stream(outer), ThreadPoolExecutor() as executor:
        with inner, cuda.stream(None):
            assert cuda.current_stream() == inner
        assert cuda.current_stream() == outer
        assert executor.submit(cuda.current_stream).result() == cuda.default_stream()
    assert cuda.current_stream().cuda_stream == 0


def test_a_stream_brings_its_device():
    need_two_gpus()
    with cuda.stream(side := cuda.Stream(1)):
        assert (cuda.current_device(), cuda.current_stream(), cuda.current_stream(0).cuda_stream) == (1, side, 0)
    assert (cuda.current_device(), cuda.current_stream(1)) == (0, cuda.default_stream(1))


def poll(side):
    while not side.query():
        pass


@pytest.mark.parametrize(
    "wait",
    [
        lambda side: cuda.current_stream().wait_stream(side),
        lambda side: side.record_event().wait(),
        lambda side: cuda.current_stream().wait_event(side.record_event()),
        lambda side: side.record_event(cuda.Event(blocking=True)).synchronize(),
        lambda side: side.synchronize(),
        lambda side: cuda.synchronize(),
        poll,
    ],
)
def test_each_way_to_wait(wait):
    x, side = settled(1.0, 2.0), cuda.Stream()
    with side:
        fall_behind()
        y = x[:, None] @ x[None] + 1
    wait(side)
    assert y.tolist() == [[2, 3], [3, 5]]


def test_events():
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    assert start.query()
    start.record()
    fall_behind()
    end.record()
    assert not end.query()
    end.synchronize()
    assert end.query()
    assert start.elapsed_time(end) > 0
    with pytest.raises(ValueError, match="enable_timing"):
        start.elapsed_time(cuda.current_stream().record_event())


def test_record_stream_keeps_memory_until_the_stream_has_caught_up():
    numtorch.zeros(300, device="cuda").sum()  # compiling these later would let the stream catch up
    x, side = settled(*[1.0] * 300), cuda.Stream()
    with side:
        fall_behind()
        total = x.sum()
    x.record_stream(side)
    address = x.data_ptr()
    del x
    assert numtorch.zeros(300, device="cuda").data_ptr() != address
    cuda.synchronize()
    assert total.item() == 300
    stats = cuda.memory_stats()
    assert stats["active_bytes.all.current"] == stats["allocated_bytes.all.current"]


def test_each_backward_op_runs_on_its_forward_ops_stream():
    x, sides, seen = settled(1.0, 2.0, requires_grad=True), [cuda.Stream(), cuda.Stream()], []
    shared, branches = x * 3, []
    for side in sides:
        side.wait_stream(cuda.current_stream())
        with side:
            branches.append(shared * shared)
        branches[-1].register_hook(lambda _: seen.append(cuda.current_stream()) or fall_behind())
        cuda.current_stream().wait_stream(side)
    (branches[0] + branches[1]).sum().backward()
    assert (seen, cuda.current_stream()) == (sides[::-1], cuda.default_stream())
    assert x.grad.tolist() == [36, 72]


def test_gradients_are_ready_on_the_stream_that_asked_for_them():
    x, side = settled(1.0, 2.0, requires_grad=True), cuda.Stream()
    y = x * x
    y.register_hook(lambda _: fall_behind())
    loss = y.sum()
    side.wait_stream(cuda.current_stream())
    with side:
        assert numtorch.autograd.grad(loss, x)[0].tolist() == [2, 4]


def test_a_graph_replays_into_the_same_tensors():
    x, total, graph = settled(1.0, 2.0), settled(0.0), cuda.CUDAGraph()
    fall_behind()  # starts cuBLAS
    with cuda.graph(graph):
        assert cuda.is_current_stream_capturing()
        y = (x[:, None] @ x[None]).sum(0) + 1
        total += 1
    assert (cuda.is_current_stream_capturing(), total.item()) == (False, 0)
    bystanders = [numtorch.zeros(4, device="cuda") for _ in range(20)]
    for value in (1, 2):
        x.fill_(value)
        cuda.empty_cache()
        graph.replay()
        assert (y.tolist(), total.item()) == ([2 * value**2 + 1] * 2, value)
    assert not numtorch.stack(bystanders).any()


def test_a_graph_of_a_training_step_gives_what_eager_steps_do():
    def train(is_captured):
        numtorch.manual_seed(0)
        nn, x, target = numtorch.nn, numtorch.randn(16, 8, device="cuda"), numtorch.arange(16, device="cuda") % 4
        model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.5), nn.LayerNorm(32), nn.Linear(32, 4)).cuda()
        optimizer, graph = numtorch.optim.SGD(model.parameters(), 0.1, momentum=0.5), cuda.CUDAGraph()

        def step():
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), target).backward()
            optimizer.step()

        step()
        if is_captured:
            with cuda.graph(graph):
                step()
        for _ in range(3):
            graph.replay() if is_captured else step()
        return [parameter.tolist() for parameter in model.parameters()], numtorch.rand(2, device="cuda").tolist()

    assert train(True) == train(False)


def test_a_graph_may_fork_to_another_stream():
    x, side, graph = settled(1.0), cuda.Stream(), cuda.CUDAGraph()
    with cuda.graph(graph):
        side.wait_stream(cuda.current_stream())
        with side:
            y = x * 2
        cuda.current_stream().wait_stream(side)
        z = y + x
    x.fill_(5)
    graph.replay()
    assert z.item() == 15


def test_graphs_share_a_pool_and_give_it_back():
    x, graphs = settled(1.0), [cuda.CUDAGraph(), cuda.CUDAGraph()]
    fall_behind()  # starts cuBLAS
    gc.collect()
    cuda.empty_cache()
    before, pool = cuda.memory_reserved(), cuda.graph_pool_handle()
    for graph in graphs:
        with cuda.graph(graph, pool=pool):
            x.add_(x.expand(16 << 20).contiguous()[-1])
            x[None] @ x[None]
    cuda.empty_cache()
    assert 64 << 20 <= cuda.memory_reserved() - before < 128 << 20
    for graph in graphs:
        graph.replay()
    assert x.item() == 4
    for graph in graphs:
        graph.reset()
    del pool
    cuda.empty_cache()
    assert cuda.memory_reserved() == before


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: x.item(), "pinned memory"),
        (lambda x: x + numtorch.ones(1).cuda(), "pinned memory"),
        (lambda x: cuda.current_stream().synchronize(), "CAPTURE_UNSUPPORTED"),
        (lambda x: x.uniform_(generator=numtorch.Generator("cuda")), "register_generator_state"),
        (lambda x: numtorch.optim.Adam([x]).step(), "cannot capture"),
    ],
)
def test_what_cannot_be_captured_raises_and_leaves_the_gpu_usable(action, message):
    x, graph = settled(1.0), cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match=message), cuda.graph(graph):
        action(x)
    with pytest.raises(RuntimeError, match="no finished capture"):
        graph.replay()
    with cuda.graph(graph):
        x += 1
    graph.replay()
    assert x.item() == 2


def test_generic_and_external_streams():
    side, event = numtorch.Stream("cuda", priority=-1), numtorch.Event("cuda", enable_timing=True)
    assert isinstance(side, cuda.Stream) and isinstance(cuda.Event(), numtorch.Event) and side.priority == -1
    with cuda.ExternalStream(side.cuda_stream):
        assert cuda.current_stream() == side
        doubled = settled(1.0) * 2
        event.record()
    event.synchronize()
    assert doubled.tolist() == [2.0] and cuda.get_arch_list()[0].startswith("sm_")


def test_graphed_callables_replay_both_passes():
    layer = numtorch.nn.Linear(2, 3, device="cuda")
    eager = copy.deepcopy(layer)
    samples = (settled([0.0, 0.0]),), (settled([0.0] * 3, requires_grad=True),)
    graphed, squared = cuda.make_graphed_callables((layer, lambda y: {"y": y * y}), samples, num_warmup_iters=1)
    for row in ([1.0, 2.0], [-3.0, 0.5]):
        losses = squared(graphed(settled(row)))["y"].sum(), eager(settled(row)).square().sum()
        numtorch.autograd.backward(losses)
        numtorch.testing.assert_close((losses[0], layer.weight.grad), (losses[1], eager.weight.grad))
        layer.zero_grad(), eager.zero_grad()
