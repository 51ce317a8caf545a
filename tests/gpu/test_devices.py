"""Tensors on their way to, from and between GPUs."""

import copy
import pickle
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import lines
from gpus import fall_behind, need_two_gpus
from oracle import DTYPES, assert_same, carry, sample

import numtorch
from numtorch import cuda
from numtorch.kernels.cuda import driver, gpu
from numtorch.utils.data import DataLoader, TensorDataset

pytestmark = pytest.mark.cuda
LAYOUTS = {
    "contiguous": lambda x: x,
    "permuted": lambda x: x.permute(2, 0, 1),
    "gaps": lambda x: x[1:, ::2, 1:],
    "expanded": lambda x: x[:1].expand(3, 4, 5),
    "0-dim": lambda x: x[1, 2, 3],
    "empty": lambda x: x[:0],
}


def test_properties():
    properties = cuda.get_device_properties(0)
    assert (properties.name, properties[1:3]) == (cuda.get_device_name(), cuda.get_device_capability("cuda:0"))
    assert 0 < cuda.mem_get_info()[0] <= properties.total_memory
    x = numtorch.zeros(1).cuda()
    assert (str(x.device), x.is_cuda, x.is_cpu, x.get_device(), cuda.is_initialized()) == (
        "cuda:0",
        True,
        False,
        0,
        True,
    )
    assert x.cuda() is x.to("cuda") is x.to(0) is x
    assert (x.type(), isinstance(x, cuda.FloatTensor)) == ("torch.cuda.FloatTensor", True)
    assert cuda.LongTensor([1]).is_cuda


def test_printing():
    x = numtorch.ones(2, dtype=numtorch.float64, device="cuda", requires_grad=True)
    assert repr(x) == "tensor([1., 1.], device='cuda:0', dtype=torch.float64, requires_grad=True)"
    assert repr(x.sum().float().detach()) == "tensor(2., device='cuda:0')"
    assert "...,  9997,  9998,  9999]" in repr(numtorch.arange(10_000, device="cuda")).replace(", 9", ",  9")


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_round_trips(layout, non_blocking):
    for dtype in DTYPES:
        want = sample(3, 4, 5, dtype=dtype)
        sent_whole = layout(carry(want, numtorch).to("cuda", non_blocking=non_blocking))
        sent_in_part = layout(carry(want, numtorch)).cuda(non_blocking=non_blocking)
        back = [each.to("cpu", non_blocking=non_blocking) for each in (sent_whole, sent_in_part)]
        cuda.synchronize()
        assert_same(back, [layout(want).clone()] * 2, slack=0)


@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda"), ("cuda", "cpu"), ("cuda:0", "cuda:1")])
@lines("""
    to.copy_(x)  |  to[:, ::2].copy_(x[0, :2])  |  to.t().copy_(x.t().int())  |  to[1:].copy_(x[0, 0])
    to[1] = x[2]  |  to.copy_(x.to(to.device, lib.float16), non_blocking=True)
""")
def test_copies_that_broadcast_and_convert(source, target, line):
    if target == "cuda:1":
        need_two_gpus()
    want, x = sample(3, 4, seed=1), sample(3, 4, dtype="float64")
    got = carry(want, numtorch).to(target)
    exec(line, {"lib": numtorch, "to": got, "x": carry(x, numtorch).to(source)})
    exec(line, {"lib": torch, "to": want, "x": x})
    assert_same(got.cpu(), want, slack=0)


def test_gradients_cross_devices():
    x, scale = numtorch.ones(3, requires_grad=True), numtorch.tensor(2.0, requires_grad=True)
    (x.cuda().double() * scale).cpu().sum().backward()
    assert_same([x.grad, scale.grad], [torch.full((3,), 2.0), torch.tensor(3.0)])


def test_a_module_moves_with_its_gradients_and_buffers():
    layer = numtorch.nn.Linear(2, 2)
    layer.register_buffer("count", numtorch.zeros(1, dtype=numtorch.int64))
    layer(numtorch.ones(2)).sum().backward()
    weight, saved = layer.weight, copy.deepcopy(layer.state_dict())
    assert layer.cuda().weight is weight
    layer.load_state_dict(saved)
    assert all(tensor.is_cuda for tensor in (weight, weight.grad, layer.count))
    assert layer.cpu().weight.tolist() == saved["weight"].tolist()


@lines("""
    here + there  |  there + here  |  here.add_(there)  |  here @ there  |  lib.cat([here, there])
    lib.where(here > 0, there, there)  |  lib.add(here, here, out=there)  |  here.gather(0, there.long())
    F.linear(here, here, there[0])  |  F.layer_norm(here, (2,), there[0])  |  F.embedding(there.long(), here)
    F.cross_entropy(here, there[0].long())  |  F.scaled_dot_product_attention(here, there, here)
    here.masked_fill(there > 0, 1)  |  here.scatter_add(0, here.long(), there)  |  lib.equal(here, there)
    here.index_add(0, here[0].long(), there)  |  setattr(here, "grad", there)  |  lib.normal(here, there)
    here.index_put((here[0].long(),), there)  |  lib.stack([here, there])  |  lib.sum(here, 0, out=there[0])
""")
@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_mixed_devices_raise_and_are_named(line, other):
    if other != "cpu":
        need_two_gpus()
    here, there = (numtorch.zeros(2, 2, device=device) for device in ("cuda:0", other))
    with pytest.raises(RuntimeError, match=f"cuda:0.*{other}|{other}.*cuda:0"):
        exec(line, {"lib": numtorch, "F": numtorch.nn.functional, "here": here, "there": there})


def test_what_may_stay_on_the_cpu():
    x, scale = numtorch.arange(4.0, device="cuda"), numtorch.tensor(2, dtype=numtorch.int16)
    scaled = scale * x
    scale.fill_(9)  # too late: the launch has taken its value
    assert scaled.tolist() == [0, 2, 4, 6]
    x[numtorch.tensor([0])] = numtorch.tensor(5.0)
    assert x[numtorch.tensor([True, False, False, True])].tolist() == x[[0, 3]].tolist() == [5, 3]
    with pytest.raises(RuntimeError, match=r"cpu.*cuda:0|cuda:0.*cpu"):
        numtorch.zeros(4)[x.long() * 0]
    with pytest.raises(TypeError, match=r"cpu\(\)"):
        x.numpy()


def test_a_device_that_is_not_there():
    with pytest.raises(RuntimeError, match="no device cuda:99"):
        numtorch.zeros(1, device="cuda:99")
    with pytest.raises(ValueError, match="expected a CUDA device"):
        cuda.set_device("cpu")


def test_the_current_device_belongs_to_its_thread():
    need_two_gpus()
    first = numtorch.ones(3, 3, device="cuda")
    with cuda.device(1), ThreadPoolExecutor() as executor:
        second = numtorch.ones(3, 3, device="cuda")
        assert executor.submit(lambda: (cuda.current_device(), (second @ second).sum().item())).result() == (0, 27)
        assert [(x @ x + x).device.index for x in (first, second)] == [0, 1]
    assert cuda.current_device() == 0


def test_another_library_may_switch_the_context():
    need_two_gpus()
    x = numtorch.ones(2, device="cuda:0")
    driver.call("cuCtxSetCurrent", gpu.find_gpu(1).context)
    assert (x + x).tolist() == [2, 2]


def test_pinned_memory():
    plain = numtorch.arange(4.0)
    pinned = plain.pin_memory()
    assert (plain.is_pinned(), pinned.is_pinned(), pinned[1:].is_pinned()) == (False, True, True)
    assert pinned.pin_memory() is pinned
    assert numtorch.zeros(2, pin_memory=True).is_pinned()
    (batch,) = next(iter(DataLoader(TensorDataset(plain), batch_size=4, pin_memory=True)))
    assert (batch.is_pinned(), batch.tolist()) == (True, plain.tolist())
    with pytest.raises(RuntimeError, match="only the CPU's memory"):
        plain.cuda().pin_memory()


@pytest.mark.parametrize("pin_memory", [False, True])
def test_memory_that_is_being_sent_may_be_dropped(pin_memory):
    fall_behind()
    sent = [numtorch.full((100,), n, pin_memory=pin_memory).cuda(non_blocking=True) for n in range(3)]
    assert [each.sum().item() for each in sent] == [0, 100, 200]


def test_a_non_blocking_copy_only_queues():
    values, landing = numtorch.ones(4, device="cuda"), numtorch.zeros(4, pin_memory=True)
    fall_behind()
    landing.copy_(values, non_blocking=True)
    assert landing.tolist() == [0] * 4
    cuda.current_stream().synchronize()
    assert landing.tolist() == [1] * 4


def test_copies_and_pickles_keep_their_device():
    x = numtorch.arange(6, device="cuda").view(2, 3).t()
    for twin in (copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert (twin.device, twin.stride(), twin.tolist()) == (x.device, x.stride(), x.tolist())


def test_the_cuda_array_interface():
    x = numtorch.zeros(3, 4, device="cuda")
    interface = x[1:, ::2].__cuda_array_interface__
    assert interface == {
        "version": 3, "shape": (2, 2), "typestr": "<f4", "strides": (16, 8), "data": (x.data_ptr() + 16, False),
        "stream": 1,
    }  # fmt: skip
    numtorch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface)).fill_(1)
    assert x.sum(0).tolist() == [2, 0, 2, 0]
    assert not any(hasattr(each, "__cuda_array_interface__") for each in (x.cpu(), x.bfloat16()))


def test_an_imported_array_is_read_after_its_stream_has_written_it():
    with cuda.stream(cuda.Stream()):
        fall_behind()
        x = numtorch.full((3,), 4, device="cuda")
        foreign = types.SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__)
    assert numtorch.as_tensor(foreign).tolist() == [4] * 3
