"""State that one graph leaves, and that a later one or an optimizer's step reads or changes."""

import pytest

import numtorch as torch


@pytest.fixture(autouse=True)
def no_compilations():
    torch.compiler.reset()


def test_a_scaler_unscales_once():
    weight = torch.ones(3, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], 0.25), torch.amp.GradScaler("cpu")

    @torch.compile
    def step(x):
        optimizer.zero_grad()
        scaler.scale((weight * x).sum()).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()

    for _ in range(3):
        step(torch.arange(3.0))
    assert weight.tolist() == [1, 0.25, -0.5]


@pytest.mark.parametrize(
    ("keep", "is_kept"),
    [
        (lambda x: {id(x): 1}, lambda kept, x: id(x) in kept),
        (lambda x: {(id(x), 0): 1}, lambda kept, x: (id(x), 0) in kept),
        (lambda x: {id(x)}, lambda kept, x: id(x) in kept),
        (lambda x: frozenset([id(x)]), lambda kept, x: id(x) in kept),
        (lambda x: [id(x)], lambda kept, x: id(x) in kept),
        (id, lambda kept, x: kept == id(x)),
    ],
)
def test_an_id_equals_one_from_outside_the_graph(keep, is_kept):
    compiled = torch.compile(lambda kept, x: x + 1 if is_kept(kept, x) else x - 1)
    a, b = torch.zeros(()), torch.zeros(())
    assert [compiled(keep(a), each).item() for each in (b, a, b, a)] == [-1, 1, -1, 1]


def test_a_rate_that_is_a_tensor_is_read_after_the_scheduler_changed_it():
    weight = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.Adam([weight], torch.tensor(1.0))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    @torch.compile
    def step():
        rate = optimizer.param_groups[0]["lr"]
        weight.sum().backward()
        optimizer.step()
        scheduler.step()
        return rate * 1

    assert [step().item() for _ in range(3)] == [0.5, 0.25, 0.125]


# What follows `weight.square().sum().backward(); optimizer.step()`.
AFTER_A_STEP = [
    "weight.grad.zero_()",
    "weight.grad.mul_(0.5)",
    "return torch.nn.utils.clip_grad_norm_([weight], 0.01)",
    "optimizer.zero_grad(set_to_none=False); return grad * 1",
    "rate.mul_(0.5)",
    "total.add_(1); plateau.step(total); total.zero_()",
    "by_lambda.step(); state['n'] += 1",
    "state['n'] += 1; by_lambda.step(); state['n'] += 1",
    "state['n'] += 1; by_lambda.step()",
    "by_lambda.step(); return state['calls'], len(log)",
    "by_lambda.step(); log.append(-1)",
    "chained.step(); return inner.last_epoch, inner.get_last_lr()[0] * 1",
    "by_lambda.step(); bases[0] = 0.01",
    "return x * 1",
    "return shared * 1",
    "cycle.step(); state['n'] += 1; total.add_(1)",
]
SETTING = """
weight, rate, total, state, log = torch.ones(1, requires_grad=True), torch.tensor(0.1), torch.zeros(()), {}, []
state.update(n=0, calls=0)
weight.grad = grad = torch.zeros(1)
shared, schedulers = torch.from_numpy(weight.detach().numpy()), torch.optim.lr_scheduler
optimizer = torch.optim.SGD([weight], rate if "rate" in line else 0.1)

def factor(epoch):
    state["calls"] += 1
    log.append(epoch)
    return 1 / (1 + state["n"])

by_lambda, plateau = schedulers.LambdaLR(optimizer, factor), schedulers.ReduceLROnPlateau(optimizer, patience=0)
inner, bases = schedulers.ExponentialLR(optimizer, 0.5), by_lambda.base_lrs
chained = schedulers.ChainedScheduler([inner])
cycle = schedulers.OneCycleLR(optimizer, 0.1, total_steps=2) if "cycle" in line else None
"""


@pytest.mark.parametrize("line", AFTER_A_STEP)
def test_nothing_moves_ahead_of_an_optimizers_step(line):
    def history(prepare):
        scope, found = {"torch": torch, "line": line}, []
        exec(f"{SETTING}def step(x):\n    weight.square().sum().backward(); optimizer.step(); {line}", scope)
        step = prepare(scope["step"])
        for x in (torch.ones(1), torch.ones(1), scope["weight"].detach(), scope["weight"].detach()):
            try:
                found.append(step(x))
            except ValueError as error:
                found.append(type(error))
        return repr([found, *(scope[name] for name in ("weight", "grad", "total", "state", "log"))])

    assert history(torch.compile) == history(lambda step: step)


def test_a_step_with_a_schedule_of_the_programs_own_is_one_graph():
    weight, losses = torch.ones(3, requires_grad=True), []
    optimizer = torch.optim.SGD([weight], 0.25)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch)

    @torch.compile(fullgraph=True)
    def step(x):
        (loss := (weight * x).sum()).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    for _ in range(3):
        step(torch.ones(3))
    assert [each.item() for each in losses] == [3, 2.25, 1.875]
