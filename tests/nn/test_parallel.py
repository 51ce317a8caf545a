"""`DataParallel` gives what PyTorch's module does on the same chunks."""

import io

import pytest
import torch
from gpus import need_two_gpus
from oracle import assert_same, carry, sample

import numtorch

pytestmark = pytest.mark.cuda


def network(lib):
    class Network(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = lib.nn.Linear(4, 4), lib.nn.Linear(4, 4, bias=False)
            self.second.weight = self.first.weight
            self.register_buffer("calls", lib.zeros(1))

        def forward(self, x, scale):
            self.calls += 1
            y = self.second(self.first(x)) * scale
            return {"y": [y, None], "total": y.sum()}

    lib.manual_seed(0)
    return Network()


@pytest.mark.parametrize("batch", [5, 1])
def test_results_and_gradients(batch):
    need_two_gpus()
    x, reference = sample(batch, 4), network(torch)
    parts = [reference(chunk, 2) for chunk in x.chunk(2)]
    want = torch.cat([part["y"][0] for part in parts]), torch.stack([part["total"] for part in parts])
    want[1].sum().backward()

    parallel, current = numtorch.nn.DataParallel(network(numtorch).cuda(), [0, 1], output_device=1), []
    parallel.module.register_forward_pre_hook(lambda *_: current.append(numtorch.cuda.current_device()))
    got = parallel(carry(x, numtorch), scale=2)
    got["total"].sum().backward()
    assert (current, numtorch.cuda.current_device()) == ([0, 1][:batch], 0)
    assert (got["total"].device.index, got["y"][1], parallel.module.calls.item()) == (1, None, 1)
    assert_same([got["y"][0].cpu(), got["total"].cpu()], want)
    assert_same([each.grad.cpu() for each in parallel.parameters()], [each.grad for each in reference.parameters()])
    assert list(parallel.state_dict()) == [f"module.{key}" for key in reference.state_dict()]


def test_one_gpu_takes_the_module_and_its_inputs():
    layer = numtorch.nn.Linear(4, 4)
    assert numtorch.nn.parallel.data_parallel(layer, numtorch.ones(5, 4), [0]).is_cuda
    assert layer.weight.is_cuda


def test_misuse_is_refused():
    need_two_gpus()
    with pytest.raises(RuntimeError, match="must be on cuda:0, but 'weight' is on cpu"):
        numtorch.nn.DataParallel(numtorch.nn.Linear(4, 4))(numtorch.ones(5, 4))
    with pytest.raises(TypeError, match=r"expected tensors.*got str"):
        numtorch.nn.DataParallel(numtorch.nn.Identity())("text")


def test_a_whole_wrapper_goes_to_pytorch():
    numtorch.save(numtorch.nn.DataParallel(numtorch.nn.Tanh()), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert (type(loaded), type(loaded.module)) == (torch.nn.DataParallel, torch.nn.Tanh)
