"""However forward and backward passes are ordered, each parameter ends with the ranks' mean gradient."""

import contextlib
import types

import pytest
from ranks import assert_close, on_ranks

import numtorch
from numtorch import nn
from numtorch.distributed import fsdp
from numtorch.distributed.fsdp import FullyShardedDataParallel as FSDP
from numtorch.nn.parallel import DistributedDataParallel as DDP
from numtorch.utils.checkpoint import checkpoint


class Slotted:
    __slots__ = ("value",)


class Net(nn.Module):
    def __init__(self):
        numtorch.manual_seed(0)
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(3, 3) for _ in range(3))

    def forward(self, x, skips=False, is_reentrant=None, hides=False):
        x = self.first(x).tanh()
        self.penalty = x.square().sum()
        if not skips:
            x = self.second(x) if is_reentrant is None else checkpoint(self.second, x, use_reentrant=is_reentrant)
        loss = self.third(x).square().sum()
        if hides:
            (inner := Slotted()).value = {loss}
            return types.SimpleNamespace(inner=inner)
        return loss


def named_inputs(model, net, x, no_sync):
    model(x).backward(inputs=list(net.parameters()))


def some_inputs(model, net, x, no_sync):
    model(x).backward(inputs=[net.first.bias, net.third.weight])
    model(x).backward(inputs=[net.second.weight])


def only_the_batch(model, net, x, no_sync):
    model(x.requires_grad_()).backward(inputs=[x])


def a_later_forward_under_no_sync(model, net, x, no_sync):
    loss = model(x)
    with no_sync():
        other = model(x * 2)
    (loss + other).backward()


def two_forwards_then_two_backwards(model, net, x, no_sync):
    for loss in [model(x), model(x * 2, skips=True)]:
        loss.backward()


def a_retained_graph_in_an_odd_container(model, net, x, no_sync):
    (loss,) = model(x, hides=True).inner.value
    loss.backward(retain_graph=True)
    loss.backward()


def stored_losses(model, net, x, no_sync):
    model(x).backward(retain_graph=True)
    earlier = net.penalty
    model(x * 2).backward(retain_graph=True)
    net.penalty.backward()
    earlier.backward()


def a_gradient_penalty(model, net, x, no_sync):
    loss = model(x.requires_grad_())
    (slope,) = numtorch.autograd.grad(loss, x, create_graph=True)
    (loss + slope.square().sum()).backward()


def checkpoints(model, net, x, no_sync):
    for loss in [model(x, is_reentrant=True), model(x, is_reentrant=False), checkpoint(model, x, use_reentrant=False)]:
        loss.backward()


def freezing_and_unfreezing(model, net, x, no_sync):
    with no_sync():
        model(x).backward()
    net.second.weight.requires_grad_(False), net.third.requires_grad_(False), net.first.requires_grad_(True)
    model(x * 2).backward()


def a_layer_that_runs_only_under_no_sync(model, net, x, no_sync):
    with no_sync():
        model(x).backward()
    model(x, skips=True).backward()


def clearing_some_under_no_sync(model, net, x, no_sync):
    with no_sync():
        model(x).backward()
    numtorch.optim.SGD([net.first.bias, net.third.weight]).zero_grad(set_to_none=False)
    model(x * 2).backward()


ORDERS = [
    named_inputs, some_inputs, only_the_batch, a_later_forward_under_no_sync, two_forwards_then_two_backwards,
    a_retained_graph_in_an_odd_container, a_gradient_penalty, checkpoints, freezing_and_unfreezing,
    a_layer_that_runs_only_under_no_sync, clearing_some_under_no_sync, stored_losses,
]  # fmt: skip
WRAPPERS = {
    "ddp": lambda net: DDP(net, bucket_cap_mb=1e-5),
    "ddp that finds unused": lambda net: DDP(net, find_unused_parameters=True),
    "one unit": FSDP,
    "units": lambda net: FSDP(net, auto_wrap_policy=fsdp.wrap.always_wrap_policy),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", [each.__name__ for each in ORDERS])
@on_ranks(2)
def test_the_gradients_are_the_mean(rank, size, name, wrapper):
    def prepared():
        (net := Net()).first.requires_grad_(order is not freezing_and_unfreezing)
        return net

    def batch(rank):
        return numtorch.arange(6.0).view(2, 3) / 5 - rank

    order = globals()[name]
    model, alone = WRAPPERS[wrapper](net := prepared()), [prepared() for _ in range(size)]
    if wrapper == "ddp" and order is a_layer_that_runs_only_under_no_sync:
        with pytest.raises(RuntimeError, match="got no gradient"):
            order(model, net, batch(rank), model.no_sync)
        return
    order(model, net, batch(rank), model.no_sync)
    for number, each in enumerate(alone):
        order(each, each, batch(number), contextlib.nullcontext)
    for got, *wanted in zip(net.parameters(), *(each.parameters() for each in alone), strict=True):
        assert_close(got.grad, None if wanted[0].grad is None else sum(each.grad for each in wanted) / size)


@on_ranks(2)
def test_one_rank_may_run_the_bare_module(rank, size):
    model, alone, x = DDP(net := Net()), Net(), numtorch.ones(3)
    model(x).backward()
    if rank:
        net.zero_grad(), net(x * 2).backward(), alone(x * 2).backward()
        assert_close(net.first.weight.grad, alone.first.weight.grad)


@on_ranks(2)
def test_grad_of_sharded_parameters(rank, size):
    def loss_of(net, x):
        return net(x) + net.first.bias.square().sum()  # outside its unit too

    net, alone, x = Net(), Net(), numtorch.arange(6.0).view(2, 3)
    fsdp.fully_shard(net.second), fsdp.fully_shard(net)
    wanted = numtorch.autograd.grad(sum(loss_of(alone, each) for each in x) / size, list(alone.parameters()))
    assert_close(numtorch.autograd.grad(loss_of(net, x[rank]), list(net.parameters())), wanted)
    assert all(each.grad is None for each in net.parameters())
    loss_of(net, x[rank]).backward(inputs=list(net.parameters()))
    assert_close([each.grad for each in net.parameters()], wanted)


@on_ranks(2)
def test_a_layer_that_is_replaced_after_wrapping(rank, size):
    model = DDP(net := Net())
    net.third = nn.Linear(3, 1)
    (model(numtorch.ones(3)) * rank).backward()
    alone = Net()
    alone.third = nn.Linear(3, 1)
    (alone(numtorch.ones(3)) / 2).backward()
    assert_close(net.third.weight.grad, alone.third.weight.grad)


@on_ranks(2)
def test_ranks_that_run_different_units_of_one_size(rank, size):
    experts = fsdp.fully_shard([nn.Linear(2, 2), nn.Linear(2, 2)])
    with pytest.raises(RuntimeError, match="different modules"):
        experts[rank](numtorch.ones(2))
