"""DistributedDataParallel, and what goes with it, against one process."""

import contextlib
import copy
import gc
import weakref

import pytest
from models import Block, Net, gradients, loss_of, trained
from ranks import assert_close, on_ranks

import numtorch
import numtorch.distributed as dist
from numtorch import nn
from numtorch.distributed.algorithms.ddp_comm_hooks import default_hooks
from numtorch.nn.parallel import DistributedDataParallel as DDP
from numtorch.utils.checkpoint import checkpoint

TINY = 200 / 2**20  # megabytes in a bucket


@pytest.mark.parametrize(
    "options", [{}, {"bucket_cap_mb": TINY, "gradient_as_bucket_view": True}, {"static_graph": True}], ids=str
)
@on_ranks(2, 4)
def test_training(rank, size, options):
    model = Net()
    for each in model.parameters():
        each.data += rank  # all start from the first rank's
    assert_close(trained(DDP(model, **options)), trained(Net(), is_shared=False))


@on_ranks(2)
def test_buckets_leave_while_backward_runs(rank, size):
    def hook(log, bucket):
        log.append((bucket.index(), bucket.is_last(), model.module.embedding.weight.grad is not None))
        assert [each.shape for each in bucket.gradients()] == [each.shape for each in bucket.parameters()]
        return default_hooks.allreduce_hook(None, bucket)

    model, log, alone = DDP(Net(), bucket_cap_mb=TINY), [], Net()
    model.register_comm_hook(log, hook)
    for step in range(2):
        log.clear(), model.zero_grad()
        loss_of(model, step).backward()
    loss_of(alone, 1, is_shared=False).backward()
    assert_close(gradients(model), gradients(alone))
    assert len(log) > 3
    assert log == [(number, *[number == len(log) - 1] * 2) for number in range(len(log))]


@pytest.mark.parametrize("name", ["fp16_compress_hook", "bf16_compress_hook"])
@on_ranks(2)
def test_compression(rank, size, name):
    model, alone = DDP(Net()), Net()
    model.register_comm_hook(None, getattr(default_hooks, name))
    loss_of(model, 0).backward()
    loss_of(alone, 0, is_shared=False).backward()
    assert_close(gradients(model), gradients(alone), 2e-2)
    half = numtorch.float16 if name.startswith("fp16") else numtorch.bfloat16
    assert all(each.equal(each.to(half).float()) for each in gradients(model))


@on_ranks(2)
def test_no_sync(rank, size):
    model, alone, calls = DDP(Net()), Net(), []
    model.register_comm_hook(None, lambda *given: calls.append(1) or default_hooks.allreduce_hook(*given))
    for step in range(3):
        with model.no_sync() if step < 2 else contextlib.nullcontext():
            loss_of(model, step).backward()
        loss_of(alone, step, is_shared=False).backward()
    assert_close(gradients(model), gradients(alone))
    assert len(calls) == 1


class Branching(nn.Module):
    def __init__(self):
        numtorch.manual_seed(0)
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))

    def forward(self, x, choice):
        return {"out": [x * 2 if choice is None else self.layers[choice](x)]}


@on_ranks(4)
def test_unused_parameters(rank, size):
    """One layer is used on two ranks, one on one, and one on none. One rank uses no parameter."""
    model, alone, choices = (
        DDP(Branching(), find_unused_parameters=True, bucket_cap_mb=1e-6),
        Branching(),
        [0, 0, 1, None],
    )
    for _ in range(2):
        model(numtorch.full((2,), rank + 1.0, requires_grad=True), choices[rank])["out"][0].sum().backward()
        sum(
            alone(numtorch.full((2,), n + 1.0), each)["out"][0].sum() / size for n, each in enumerate(choices)
        ).backward()
        assert_close(gradients(model), gradients(alone))
    assert model.module.layers[2].weight.grad is None


@on_ranks(2)
def test_unused_parameters_are_named(rank, size):
    model = DDP(Branching())
    with pytest.raises(RuntimeError, match=r"4 parameters got no gradient: layers.0.weight.*find_unused_parameters"):
        model(numtorch.ones(2), 1)["out"][0].sum().backward()


@on_ranks(2)
def test_models_that_differ(rank, size):
    with pytest.raises(RuntimeError, match=r"rank 1 has weight torch.float32 \[3, 2\] where the first has .* \[2, 2\]"):
        DDP(nn.Linear(2, 2 + rank))
    with pytest.raises(RuntimeError, match="no parameter that requires grad"):
        DDP(nn.Identity())
    with pytest.raises(ValueError, match="device_ids"):
        DDP(nn.Linear(2, 2), device_ids=[0, 1])


@on_ranks(2)
def test_buffers(rank, size):
    for broadcasts in True, False:
        model = DDP(nn.BatchNorm1d(1, momentum=0.5), broadcast_buffers=broadcasts)
        x = numtorch.tensor([[0.0], [8.0]]) * (rank + 1)
        (model(x) + model(x)).sum().backward()  # the second call's broadcast must not spoil the first's graph
        own = 4 * (rank + 1)
        assert model.module.running_mean.item() == ((2 if broadcasts else own / 2) + own) / 2


class Checkpointed(Block):
    is_reentrant = True

    def forward(self, x):
        """Its parameters get gradients twice."""
        return checkpoint(self.inner, x, use_reentrant=self.is_reentrant) * self.gain + checkpoint(
            self.inner, x * 2, use_reentrant=self.is_reentrant
        )


@pytest.mark.parametrize("finds_unused", [False, True])
@on_ranks(2)
def test_reentrant_checkpoints(rank, size, finds_unused):
    model = DDP(Net(block=Checkpointed), bucket_cap_mb=TINY, find_unused_parameters=finds_unused)
    assert_close(trained(model), trained(Net(block=Checkpointed), is_shared=False))


@pytest.mark.parametrize("order", ["inside", "outside"])
@on_ranks(2)
def test_with_compile(rank, size, order):
    model = (
        DDP(compiled := numtorch.compile(Net())) if order == "inside" else (compiled := numtorch.compile(DDP(Net())))
    )
    assert_close(trained(model), trained(Net(), is_shared=False))
    explanation = numtorch.compiler.explain(compiled)(numtorch.zeros(4, 5, dtype=numtorch.int64))
    assert (explanation.graph_count, explanation.eager_reasons) == (1, [])
    assert any("gemm" in text for text in explanation.kernels)


@on_ranks(2)
def test_what_is_not_reduced(rank, size):
    """Other passes may run on one rank alone, and a wrapper that is dropped leaves nothing behind."""
    model = DDP(Net())
    twin = copy.deepcopy(model)
    assert_close(trained(twin), trained(model))
    if rank:
        loss_of(model.module, 0).backward()
        numtorch.autograd.grad(loss_of(model, 0), model.module.head.weight)
    module, reference = model.module, weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    if rank:
        loss_of(module, 0).backward()


@pytest.mark.parametrize("affine", [True, False])
@on_ranks(4)
def test_sync_batch_norm(rank, size, affine):
    """The ranks' shares are uneven, and one is empty."""
    x, weights = numtorch.randn(8, 3, 5) * 2 + 100, numtorch.randn(8, 3, 5)
    alone = nn.Sequential(nn.BatchNorm1d(3, affine=affine, momentum=None))
    if affine:
        nn.init.normal_(alone[0].weight)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone))

    def observed(model, rows):
        output = model(given := x[rows].clone().requires_grad_())
        (output * weights[rows]).sum().backward()
        return output, given.grad

    rows = [slice(0, 1), slice(1, 1), slice(1, 6), slice(6, 8)][rank]
    assert_close(observed(synced, rows), [each[rows] for each in observed(alone, slice(None))], 1e-4)
    for each in gradients(synced):
        dist.all_reduce(each)
    assert_close((gradients(synced), list(synced.buffers())), (gradients(alone), list(alone.buffers())), 1e-4)
    if rank == 2:  # in evaluation, ranks are on their own
        assert_close(synced.eval()(x), alone.eval()(x), 1e-4)


@on_ranks(4)
def test_the_sampler_asks_the_group(rank, size):
    sampler = numtorch.utils.data.DistributedSampler(range(8), shuffle=False)
    assert list(sampler) == [rank, rank + 4]
