"""What is built on the collectives: their derivatives, ZeRO, local SGD and the checkpoint wrappers."""

import copy
import importlib

import pytest
import torch
from ranks import assert_close, on_ranks

import numtorch
import numtorch.distributed as dist
from numtorch import nn
from numtorch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from numtorch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from numtorch.distributed.nn import functional
from numtorch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from numtorch.nn.parallel import DistributedDataParallel as DDP

stack, empty = numtorch.stack, numtorch.empty
# Each on one rank's 2x3 tensor; and what rank `r` gets, from all of them in one process.
COLLECTIVES = {
    "broadcast": (lambda x: functional.broadcast(x, 1), lambda xs, r: xs[1]),
    "reduce": (lambda x: functional.reduce(x, 1) * dist.get_rank(), lambda xs, r: xs.sum(0) * r),
    "sum": (functional.all_reduce, lambda xs, r: xs.sum(0)),
    "mean": (lambda x: functional.all_reduce(x, dist.ReduceOp.AVG), lambda xs, r: xs.mean(0)),
    "max": (lambda x: functional.all_reduce(x, dist.ReduceOp.MAX), lambda xs, r: xs.amax(0)),
    "gather": (lambda x: stack(functional.gather(x, 1)), lambda xs, r: xs * r),
    "scatter": (lambda x: functional.scatter(x.unbind(), 1), lambda xs, r: xs[1, r]),
    "all_gather": (lambda x: stack(functional.all_gather(x)), lambda xs, r: xs),
    "flat": (lambda x: functional._all_gather_base(empty(4, 3), x), lambda xs, r: xs.flatten(0, 1)),
    "reduce_scatter": (lambda x: functional.reduce_scatter(empty(3), x.unbind()), lambda xs, r: xs.sum(0)[r]),
    "all_to_all": (lambda x: stack(functional.all_to_all([empty(3), empty(3)], x.unbind())), lambda xs, r: xs[:, r]),
    "single": (lambda x: functional.all_to_all_single(empty(2, 3), x), lambda xs, r: xs[:, r]),
}


@pytest.mark.parametrize("name", COLLECTIVES)
@on_ranks(2)
def test_derivatives_of_collectives(rank, size, name):
    collective, alone = COLLECTIVES[name]
    xs = numtorch.randn(2, 2, 3, requires_grad=True)
    x = xs[rank].detach().requires_grad_()
    assert_close(y := collective(x), alone(xs, rank))
    (got,) = numtorch.autograd.grad((y + rank).sin().sum(), x, create_graph=True)
    (want,) = numtorch.autograd.grad(sum((alone(xs, r) + r).sin().sum() for r in range(2)), xs, create_graph=True)
    assert_close(got, want[rank])
    assert_close(
        numtorch.autograd.grad(got.square().sum(), x)[0], numtorch.autograd.grad(want.square().sum(), xs)[0][rank]
    )


def network(lib=numtorch):
    lib.manual_seed(0)
    return lib.nn.Sequential(lib.nn.Linear(3, 5), lib.nn.Tanh(), lib.nn.Linear(5, 2))


def train(model, optimizer, steps=3, shift=0):
    scheduler = numtorch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for step in range(steps):
        optimizer.zero_grad()
        model(numtorch.full((2, 3), step + 1.0 + shift)).square().sum().backward()
        optimizer.step()
        scheduler.step()


@on_ranks(2, 4)
def test_zero_is_the_plain_optimizer(rank, size):
    def groups(model):
        return [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.3}]

    model, alone = network(), network()
    zero, plain = (
        ZeroRedundancyOptimizer(groups(model), numtorch.optim.Adam, lr=0.1),
        numtorch.optim.Adam(groups(alone), 0.1),
    )
    train(model, zero)
    train(alone, plain)
    assert_close(model.state_dict(), alone.state_dict())
    assert 0 < len(zero.optim.state) < 4
    zero.consolidate_state_dict(to=1)
    if rank == 1:
        assert_close(zero.state_dict()["state"], plain.state_dict()["state"])
        assert zero.state_dict()["param_groups"] == plain.state_dict()["param_groups"]
    else:
        with pytest.raises(RuntimeError, match="consolidated"):
            zero.state_dict()
    resumed = ZeroRedundancyOptimizer(groups(model), numtorch.optim.Adam, lr=5.0)
    resumed.load_state_dict(copy.deepcopy(plain.state_dict()))
    train(model, resumed)
    train(alone, plain)
    assert_close(model.state_dict(), alone.state_dict())


@on_ranks(2)
def test_local_sgd(rank, size):
    model, agreements = DDP(network()), []
    model.register_comm_hook(PostLocalSGDState(None, None, 1, post_local_gradient_allreduce=False), post_localSGD_hook)
    optimizer = PostLocalSGDOptimizer(numtorch.optim.SGD(model.parameters(), 0.1), PeriodicModelAverager(2, 0))
    for _ in range(4):
        train(model, optimizer, 1, shift=rank)
        agreements.append(numtorch.equal(*functional.all_gather(model.module[0].weight.detach())))
    assert agreements == [True, False, True, False] and optimizer.state_dict()["step"] == 4
    assert model._get_ddp_logging_data()["can_set_static_graph"]


@on_ranks(2)
def test_a_backward_pass_that_the_reducer_was_told_of(rank, size):
    model = DDP(nn.Linear(1, 1, bias=False))
    loss = model.module(numtorch.tensor([rank + 1.0])).sum()
    model.reducer.prepare_for_backward([])
    loss.backward()
    assert model.module.weight.grad.item() == 1.5


@pytest.mark.parametrize("kind", ["REENTRANT", "NO_REENTRANT"])
def test_checkpoint_wrappers(kind):
    def observe(lib):
        wrappers = importlib.import_module(f"{lib.__name__}.distributed.algorithms._checkpoint.checkpoint_wrapper")
        model, calls = network(lib), []
        model[0].register_forward_pre_hook(lambda *_: calls.append(1))
        wrappers.apply_activation_checkpointing(
            model,
            lambda each: wrappers.checkpoint_wrapper(each, wrappers.CheckpointImpl[kind]),
            lambda each: isinstance(each, lib.nn.Linear),
        )
        model.load_state_dict({name: lib.full_like(each, 0.25) for name, each in network(lib).state_dict().items()})
        model[0](input=lib.ones(3, requires_grad=True)).sin().sum().backward()
        names = [*model.state_dict(), *dict(model.named_parameters()), *dict(model[0].named_parameters())]
        return names, calls, model[0].weight.grad.round(decimals=4).tolist()

    assert observe(numtorch) == observe(torch)


@pytest.mark.parametrize("lib", ["numtorch", "torch"])
def test_recorded_errors(lib, tmp_path, monkeypatch):
    errors = importlib.import_module(f"{lib}.distributed.elastic.multiprocessing.errors")
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", path := str(tmp_path / "error.json"))
    monkeypatch.setattr(errors.ErrorHandler, "initialize", lambda self: None)  # pytest has the fault handler
    with pytest.raises(KeyError):
        errors.record(lambda: {}["a typo"])()
    failure = errors.ProcessFailure(0, 1, 1, path)
    assert failure.message["message"] == "KeyError: 'a typo'"
    assert "a typo" in str(errors.ChildFailedError("train", {0: failure}))
