"""Schedules against PyTorch's."""

import copy

import pytest
from oracle import compare, compare_errors


class Decay:
    def __init__(self, rate):
        self.rate = rate

    def __call__(self, epoch):
        return self.rate**epoch


def make_optimizer(lib, lr=0.5):
    first, second = (lib.nn.Parameter(lib.zeros(1)) for _ in range(2))
    return lib.optim.SGD([{"params": first, "lr": 0.1}, {"params": second}], lr)


def rates(schedule, steps=4):
    seen = [schedule.get_last_lr()]
    for _ in range(steps):
        schedule.optimizer.step()
        schedule.step()
        seen += [schedule.get_last_lr(), [float(group["lr"]) for group in schedule.optimizer.param_groups]]
    return seen, schedule.last_epoch, schedule.base_lrs


@pytest.mark.parametrize("factor", [lambda epoch: 1 / (2 + epoch), [Decay(0.5), lambda epoch: epoch]])
@pytest.mark.parametrize("in_tensor", [False, True])
def test_lambda(factor, in_tensor):
    def run(lib):
        return rates(
            lib.optim.lr_scheduler.LambdaLR(make_optimizer(lib, lib.tensor(0.5) if in_tensor else 0.5), factor)
        )

    compare(run)


@pytest.mark.parametrize("by_epoch", [False, True])
def test_resuming(by_epoch):
    def run(lib):
        make = lib.optim.lr_scheduler.LambdaLR
        first, optimizer = make(make_optimizer(lib), [Decay(0.5), lambda epoch: epoch]), make_optimizer(lib, 9.0)
        rates(first)
        if by_epoch:
            optimizer.load_state_dict(first.optimizer.state_dict())
            return rates(make(optimizer, Decay(0.5), last_epoch=4))
        second = make(optimizer, [Decay(0.9), lambda epoch: epoch])
        second.load_state_dict(copy.deepcopy(first.state_dict()))
        return rates(second), first.state_dict()["lr_lambdas"]

    compare(run)


def test_a_users_own_schedule():
    def run(lib):
        class Halving(lib.optim.lr_scheduler._LRScheduler):
            def get_lr(self):
                return [group["lr"] / 2 for group in self.optimizer.param_groups]

        return rates(Halving(make_optimizer(lib)))

    compare(run)


@pytest.mark.parametrize(
    "source",
    ["LambdaLR(o, [abs])", "LambdaLR(o, abs, last_epoch=3)", "LambdaLR(o, 0.5)", "LRScheduler([])", "LRScheduler(o)"],
)
def test_bad_arguments(source):
    compare_errors(lambda lib: eval(source, {**vars(lib.optim.lr_scheduler), "o": make_optimizer(lib)}))
