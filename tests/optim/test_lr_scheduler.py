"""Schedules against PyTorch's."""

import copy
import inspect
import pickle

import pytest
import torch
from checkpoints import carried, described
from oracle import compare, compare_errors

import numtorch

SCHEDULES = [
    "LambdaLR(o, Decay(0.5))",
    "MultiplicativeLR(o, [Decay(0.9), lambda epoch: 0.5])",
    "StepLR(o, 3, 0.5)",
    "MultiStepLR(o, [0, 2, 5, 5], 0.5)",
    "ConstantLR(o, 0.25, 7)",
    "LinearLR(o, 0.25, 0.75, 7)",
    "ExponentialLR(o, 0.9)",
    "PolynomialLR(o, 8, 2.0)",
    "CosineAnnealingLR(o, 4, 0.01)",
    "CosineAnnealingWarmRestarts(o, 2, 2, 0.01)",
    "CosineAnnealingWarmRestarts(o, 3)",
    "CyclicLR(o, 0.01, [0.1, 0.2], 2, 3)",
    "CyclicLR(o, 0.01, 0.1, 2, mode='triangular2', base_momentum=[0.1, 0.2])",
    "CyclicLR(o, 0.01, 0.1, 2, mode='exp_range', gamma=0.9, cycle_momentum=False)",
    "CyclicLR(o, 0.01, 0.1, 2, scale_fn=Decay(0.5), scale_mode='iterations')",
    "OneCycleLR(o, [0.1, 0.2], 12)",
    "OneCycleLR(o, 0.1, epochs=3, steps_per_epoch=4, anneal_strategy='linear', three_phase=True)",
    "SWALR(o, 0.01, 7)",
    "SWALR(o, [0.01, 0.02], 0, 'linear')",
]
COMBINED = [
    "ReduceLROnPlateau(o, patience=1, cooldown=2, min_lr=[0.05, 0.0])",
    "ReduceLROnPlateau(o, 'max', 0.5, 0, 1.5, 'abs', eps=0.02)",
    "ChainedScheduler([ConstantLR(o), ExponentialLR(o, 0.9), CosineAnnealingLR(o, 20)])",
    "SequentialLR(o, [LinearLR(o), CosineAnnealingLR(o, 5), StepLR(o, 2)], [3, 7])",
    "SequentialLR(o, [LambdaLR(o, Decay(2)), CosineAnnealingWarmRestarts(o, 2), ConstantLR(o)], [2, 8])",
    "SequentialLR(o, [ChainedScheduler([ConstantLR(o), StepLR(o, 2)]), PolynomialLR(o)], [6])",
]
METRICS = [5, 4, 4, 6, 4, 3, 3, 3, 8, 3, 3]

# Both libraries give this when a SequentialLR starts with a ChainedScheduler.
pytestmark = pytest.mark.filterwarnings("ignore:.*before `optimizer.step")


class Decay:
    def __init__(self, rate):
        self.rate = rate

    def __call__(self, epoch):
        return self.rate**epoch


def make_optimizer(lib, lr=0.5, kind="SGD"):
    first, second = (lib.nn.Parameter(lib.zeros(1)) for _ in range(2))
    return getattr(lib.optim, kind)([{"params": first, "lr": 0.1}, {"params": second}], lr)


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


def build(source, lib, optimizer):
    return eval(source, {**vars(lib.optim.lr_scheduler), **vars(lib.optim.swa_utils), "Decay": Decay, "o": optimizer})


def follow(schedule, steps):
    """All that a checkpoint would hold, before each step and after the last."""
    seen = []
    for step in [*steps, None]:
        seen.append(copy.deepcopy((schedule.state_dict(), schedule.optimizer.state_dict(), schedule.get_last_lr())))
        if step is not None:
            schedule.optimizer.step()
            schedule.step(*[METRICS[step]] * hasattr(schedule, "patience"))
    return described(seen)


@pytest.mark.parametrize("source", SCHEDULES + COMBINED)
@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_rates_and_state(source, kind):
    compare(lambda lib: follow(build(source, lib, make_optimizer(lib, kind=kind)), range(11)), slack=1e-7)


@pytest.mark.parametrize("source", SCHEDULES + COMBINED)
def test_a_rate_in_a_tensor_stays_that_tensor(source):
    def run(lib):
        schedule = build(source, lib, make_optimizer(lib, lr := lib.tensor(0.5)))
        follow(schedule, range(5))
        return schedule.optimizer.param_groups[1]["lr"] is lr, lr, schedule.get_last_lr()

    compare(run)


@pytest.mark.parametrize("source", SCHEDULES + COMBINED)
@pytest.mark.parametrize(("first", "second"), [(numtorch, numtorch), (torch, numtorch), (numtorch, torch)])
def test_resuming_from_state(source, first, second):
    schedule, resumed = build(source, first, make_optimizer(first)), build(source, second, make_optimizer(second, 9.0))
    follow(schedule, range(4))
    resumed.optimizer.load_state_dict(carried(schedule.optimizer.state_dict(), second))
    resumed.load_state_dict(pickle.loads(pickle.dumps(schedule.state_dict())))
    for step in range(4, 11):
        follow(schedule, [step])
        follow(resumed, [step])
        assert resumed.get_last_lr() == pytest.approx(
            schedule.get_last_lr(), rel=0 if first is second else 1e-12, abs=0
        )


@pytest.mark.parametrize("source", SCHEDULES)
@pytest.mark.parametrize("last_epoch", [2, 4, 6])
def test_resuming_from_last_epoch(source, last_epoch):
    def run(lib):
        follow(build(source, lib, optimizer := make_optimizer(lib)), range(last_epoch + 1))
        return follow(build(f"{source[:-1]}, last_epoch={last_epoch})", lib, optimizer), range(3))

    compare(run, slack=1e-7)


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("source", SCHEDULES)
def test_stepping_to_an_epoch(source):
    def run(lib):
        schedule = build(source, lib, make_optimizer(lib))
        schedule.optimizer.step()
        epochs = 5, 0, 9, 2.5 if "Warm" in source else 2, None
        return [schedule.step(epoch) or follow(schedule, []) for epoch in epochs]

    compare(run, slack=1e-7)


def test_stepping_before_the_optimizer_warns():
    with pytest.warns(UserWarning, match="skips"):
        build("StepLR(o, 1)", numtorch, make_optimizer(numtorch)).step()


@pytest.mark.parametrize("name", torch.optim.lr_scheduler.__all__)
def test_signature(name):
    got, want = (inspect.signature(build(name, lib, None)).parameters.values() for lib in (numtorch, torch))
    assert [(p.name, p.kind, p.default) for p in got] == [(p.name, p.kind, p.default) for p in want]


@pytest.mark.parametrize(
    "source",
    [
        "LambdaLR(o, [abs])",
        "LambdaLR(o, abs, last_epoch=3)",
        "LambdaLR(o, 0.5)",
        "LRScheduler([])",
        "LRScheduler(o)",
        "ConstantLR(o, 2)",
        "LinearLR(o, 0)",
        "CosineAnnealingWarmRestarts(o, 0)",
        "CosineAnnealingWarmRestarts(o, 2).step(-1)",
        "CyclicLR(o, 0.1, 1, mode='square')",
        "OneCycleLR(o, 1)",
        "OneCycleLR(o, 1, 10, pct_start=1.5)",
        "[s.step() for s in [OneCycleLR(o, 1, 5)] * 6]",
        "ReduceLROnPlateau(o, factor=1)",
        "ReduceLROnPlateau(o, 'least')",
        "ChainedScheduler([])",
        "ChainedScheduler([ReduceLROnPlateau(o)])",
        "SequentialLR(o, [StepLR(o, 1)], [1])",
        "SWALR(o, [0.1])",
    ],
)
def test_bad_arguments(source):
    compare_errors(lambda lib: build(source, lib, make_optimizer(lib)))


def test_stepping_to_an_epoch_warns():
    def run(lib):
        schedule = lib.optim.lr_scheduler.StepLR(make_optimizer(lib), 2)
        schedule.optimizer.step()
        with pytest.warns(UserWarning, match="The epoch parameter"):
            schedule.step(4)
        return schedule.get_last_lr()

    compare(run)
