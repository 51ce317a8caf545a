"""A whole training step as one graph, against eager mode."""

import copy

import pytest

import numtorch as torch
from numtorch import nn

OPTIMIZERS = {
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, 0.01),
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.05, 0.9),
    "RAdam": lambda parameters: torch.optim.RAdam(parameters, 0.01),
}


class Run:
    def __init__(self, optimizer="SGD"):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 3))
        self.optimizer, self.losses = OPTIMIZERS[optimizer](self.model.parameters()), []
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 9)
        self.average = copy.deepcopy(self.model[4].weight.detach())

    def loss(self, x, y):
        return nn.functional.cross_entropy(self.model(x), y)


def usual(run, x, y):
    run.optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        loss = run.loss(x, y)
    loss.backward()
    norm = nn.utils.clip_grad_norm_(run.model.parameters(), 0.5)
    run.optimizer.step()
    run.scheduler.step()
    return loss, norm


def clearing_last(run, x, y):
    scores = run.model(x)
    nn.functional.cross_entropy(scores, y).backward()
    run.optimizer.step()
    run.optimizer.zero_grad()
    run.model.zero_grad()
    run.losses.append(scores.detach().sum())
    return (scores.argmax(1) == y).float().mean()


def accumulating(run, x, y):
    run.model.zero_grad(set_to_none=False)
    for part in (slice(0, 2), slice(2, None)):
        run.loss(x[part], y[part]).backward(torch.full((), 0.5))
    for group in run.optimizer.param_groups:
        group["momentum"] = 0.5
    run.optimizer.step()
    return run.model[0].bias.grad


def by_hand(run, x, y):
    run.loss(x, y).backward()
    with torch.no_grad():
        for parameter in run.model.parameters():
            parameter -= 0.1 * parameter.grad
            parameter.grad = None


def scaled(run, x, y, scaler=torch.amp.GradScaler("cpu", enabled=False)):  # noqa: B008
    run.optimizer.zero_grad()
    scaler.scale(run.loss(x, y)).backward()
    scaler.unscale_(run.optimizer)
    scaler.step(run.optimizer)
    scaler.update()


def reading_what_the_step_changed(run, x, y):
    run.optimizer.zero_grad()
    run.loss(x, y).backward()
    run.optimizer.step()
    run.average.lerp_(run.model[4].weight.detach(), 0.5)
    run.optimizer.step()
    run.scheduler.step()
    rate = run.optimizer.param_groups[0]["lr"]
    run.optimizer.step()
    run.optimizer.param_groups[0]["lr"] = rate / 2
    run.optimizer.step()
    run.optimizer.zero_grad()
    return run.loss(x, y).detach(), rate, run.model[0].bias.grad


def history(step, optimizer="SGD", sizes=(4,) * 6, prepare=lambda run: None):
    run, found = Run(optimizer), []
    prepare(run)
    for size in sizes:
        found.append(
            copy.deepcopy(
                torch.utils._pytree.tree_map_only(
                    torch.Tensor, torch.detach, step(run, torch.randn(size, 2, 5, 5), torch.randint(3, (size,)))
                )
            )
        )
    grads = [(each.grad, each.grad is None or each.grad.stride()) for each in run.model.parameters()]
    return found, run.model.state_dict(), grads, run.losses, run.average, run.optimizer.param_groups[0]["lr"]


def check(step, compiled, **options):
    torch.testing.assert_close(history(compiled, **options), history(step, **options), rtol=1e-4, atol=1e-5)


@pytest.fixture(autouse=True)
def no_compilations():
    torch.compiler.reset()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_changing_rate_costs_no_compilation(optimizer):
    check(usual, compiled := torch.compile(usual, fullgraph=True), optimizer=optimizer)
    report = torch.compiler.explain(compiled)(Run(optimizer), torch.ones(4, 2, 5, 5), torch.arange(4) % 3)
    assert (len(report.graphs), report.break_reasons, report.eager_reasons) == (1, [], [])


@pytest.mark.parametrize("backend", ["inductor", "eager"])
@pytest.mark.parametrize("step", [usual, clearing_last, accumulating, by_hand, scaled])
def test_a_step_is_one_graph(step, backend):
    check(step, torch.compile(step, fullgraph=True, backend=backend), sizes=(4, 4, 4, 5, 6, 6, 5))


def test_using_what_a_step_changed_breaks_the_graph():
    check(reading_what_the_step_changed, torch.compile(reading_what_the_step_changed))


def test_hooks_still_run():
    def add_hooks(run):
        run.model[0].weight.register_hook(lambda grad: 2 * grad)
        run.optimizer.register_step_post_hook(lambda *_: run.average.add_(1))

    compiled = torch.compile(clearing_last)
    check(clearing_last, compiled)
    check(clearing_last, compiled, prepare=add_hooks)


def test_a_spent_loss_cannot_be_differentiated_again():
    loss, _ = torch.compile(usual, fullgraph=True)(Run(), torch.ones(4, 2, 5, 5), torch.arange(4) % 3)
    assert loss.requires_grad
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_failing_step_changes_nothing_more_than_in_eager_mode():
    def failed(step):
        run = Run()
        step(run, torch.ones(4, 2, 5, 5), torch.arange(4) % 3)
        with pytest.raises(IndexError):
            step(run, torch.ones(4, 2, 5, 5), torch.arange(4))
        return run.model.state_dict(), [each.grad for each in run.model.parameters()], run.scheduler.last_epoch

    torch.testing.assert_close(failed(torch.compile(usual, fullgraph=True)), failed(usual), rtol=1e-4, atol=1e-5)


def test_gradients_share_no_memory():
    a, b = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    seed = torch.arange(3.0)
    torch.compile(lambda: (a + b).backward(seed), fullgraph=True)()
    a.grad.zero_()
    assert b.grad.tolist() == seed.tolist() == [0, 1, 2]


def test_a_decorator_of_grad_mode_breaks_no_graph():
    """Clipping has one, and batch norm writes to inputs of the graph."""
    run, inputs = Run(), (torch.randn(4, 2, 5, 5), torch.arange(4) % 3)
    explained = torch.compiler.explain(usual)(run, *inputs)
    assert len(explained.graphs) == 1 and not explained.break_reasons


def test_resizing_stays_native_and_batch_norm_fuses(monkeypatch):
    norm, x = nn.BatchNorm2d(4).eval(), torch.randn(2, 4, 9, 9, requires_grad=True)

    def block(x):
        return nn.functional.interpolate((norm(x) + x).relu(), scale_factor=1.5, mode="bicubic")

    def both_passes(function):
        return (result := function(x)), torch.autograd.grad(result.square().sum(), x)

    with torch.no_grad():
        assert any(each.startswith("# normalise+add+relu") for each in torch.compiler.explain(block)(x).kernels)
    want, compiled = both_passes(block), torch.compile(block, fullgraph=True)
    both_passes(compiled)
    monkeypatch.delattr("numtorch.aten.cpu.upsample._taps")  # which Python would call
    torch.testing.assert_close(both_passes(compiled), want)
