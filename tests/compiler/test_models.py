"""Whole models are one graph each, and train to eager mode's losses."""

import networks
import pytest
from processes import run_python
from training import gpt_example
from versus_eager import assert_same, randn

import numtorch
import numtorch.nn.functional as F
from numtorch import nn


def gpt(**options):
    tokens = numtorch.randint(20, (4, 17))
    return gpt_example(numtorch).GPT(20, 2, 32, 2, 16, **options), tokens[:, :-1], tokens[:, 1:]


MODELS = {
    "MLP": lambda: (
        nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 5)),
        randn(16, 20),
        numtorch.randint(5, (16,)),
    ),
    "GPT": gpt,
    "GPT with dropout and hand-written attention": lambda: gpt(dropout=0.1, manual_attention=True),
    "ResNet-18": lambda: (networks.resnet18(numtorch, 5, False), randn(8, 3, 32, 32), numtorch.randint(5, (8,))),
}


def trained(name, wrap):
    numtorch.manual_seed(0)
    model, inputs, targets = MODELS[name]()
    optimizer, runner, losses = (
        numtorch.optim.SGD(model.parameters(), 1e-3 if name == "ResNet-18" else 0.1),
        wrap(model),
        [],
    )
    for _ in range(5):
        optimizer.zero_grad()
        loss = F.cross_entropy(runner(inputs).flatten(0, -2), targets.flatten())
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return runner, inputs, (numtorch.stack(losses), list(model.buffers()))


@pytest.mark.parametrize("name", MODELS)
def test_training(name):
    compiled, inputs, got = trained(name, lambda model: numtorch.compile(model, fullgraph=True))
    assert_same(got, trained(name, lambda model: model)[2], 1e-3)
    assert got[0][-1] < got[0][0]
    explanation = numtorch.compiler.explain(compiled)(inputs)
    assert (explanation.graph_count, explanation.break_reasons, explanation.eager_reasons) == (1, [], [])
    assert explanation.kernels


def test_a_second_process_finds_the_kernels_in_the_cache():
    source = """
        import sys, numtorch
        x = numtorch.ones(40, requires_grad=True)
        numtorch.compile(lambda x: (x * 3 + 1).square().sum())(x).backward()
        print(x.grad[0].item(), "numba" in sys.modules)
    """
    run_python(source)
    assert run_python(source).split() == ["24.0", "False"]
