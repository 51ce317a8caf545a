"""L-BFGS against PyTorch's, in float64: the iterations amplify rounding."""

import pytest
import torch
from checkpoints import carried, described
from oracle import compare, sample

import numtorch

START = [sample(4, dtype="float64"), sample(2, 3, dtype="complex128"), sample(2, dtype="float64")]
OPTIONS = [
    {"lr": 0.05, "max_iter": 4, "history_size": 3},
    {"line_search_fn": "strong_wolfe", "max_iter": 6},
    {"line_search_fn": "strong_wolfe", "lr": 1e-3, "max_iter": 3, "max_eval": 20},
    {"line_search_fn": "strong_wolfe", "lr": 30, "max_eval": 7},
    {"line_search_fn": "strong_wolfe", "tolerance_grad": 0.5, "tolerance_change": 1e-2},
]


def build(lib, start, options):
    parameters = [tensor.detach().clone().requires_grad_() for tensor in start]
    return parameters, lib.optim.LBFGS(parameters, **options)


def minimize(parameters, optimizer, steps):
    """Every loss that was evaluated, and what each step returned. The last parameter takes no part."""
    losses, (x, z, _) = [], parameters

    def closure():
        optimizer.zero_grad()
        loss = (10 * (x[1:] - x[:-1] * x[:-1]).square() + (1 - x[:-1]).square()).sum() + (z - 1j).abs().square().sum()
        loss.backward()
        losses.append(loss.detach())
        return loss.detach()

    return losses, [optimizer.step(closure) for _ in range(steps)]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_trajectory_and_state(options):
    def run(lib, start):
        parameters, optimizer = build(lib, start, options)
        seen, saved = minimize(parameters, optimizer, 3), optimizer.state_dict()
        saved["state"][0]["t"] = float(saved["state"][0]["t"])  # PyTorch's is now a number, now a tensor
        return seen, parameters, described(saved)

    compare(run, START, slack=100)


@pytest.mark.parametrize("options", OPTIONS[:2], ids=str)
@pytest.mark.parametrize(("first", "second"), [(numtorch, numtorch), (torch, numtorch), (numtorch, torch)])
def test_resuming(options, first, second):
    parameters, optimizer = build(first, carried(START, first), options)
    minimize(parameters, optimizer, 1)
    resumed = build(second, carried(parameters, second), {})
    resumed[1].load_state_dict(carried(optimizer.state_dict(), second))
    got, want = ([loss.item() for loss in minimize(*run, 1)[0]] for run in (resumed, (parameters, optimizer)))
    assert got == pytest.approx(want, rel=0 if first is second else 1e-9, abs=0)
