"""Whichever way a convolution is computed, each result's error is bounded by its own products."""

import math
import random

import numpy as np
import pytest
import torch
from guard_pages import at_the_edge, check, functional
from oracle import sample

import numtorch
from numtorch.aten.cpu import convolution_winograd
from numtorch.core import plan_cache
from numtorch.kernels.cpu import winograd

BOUND = 2.0**-16  # times the sum of the magnitudes of a result's products


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(600 if metafunc.config.getoption("--all") else 24))


@pytest.fixture
def served(monkeypatch):
    """For each product that Winograd's algorithm runs: None if it gave up, else whether it redid some results."""
    seen, to_redo, plan_winograd = [], convolution_winograd._to_redo, winograd.plan_winograd

    def spy_on_doubts(doubts):
        redone = to_redo(doubts)
        seen[-1] = None if redone is None else True
        return redone

    def spy_on_launches(*arguments):
        parts, launch = plan_winograd(*arguments)
        return parts, lambda *addresses: seen.append(False) or launch(*addresses)

    monkeypatch.setattr(convolution_winograd, "_to_redo", spy_on_doubts)
    monkeypatch.setattr(winograd, "plan_winograd", spy_on_launches)
    plan_cache.clear_all()  # and with them the choices of kernels
    yield seen
    plan_cache.clear_all()


@pytest.fixture
def always(monkeypatch, served):
    """The choice of algorithm depends on the machine's vector width, and only the kernel's own check may be trusted."""
    for name in ("LEAST_WORK", "LEAST_GAIN", "FEWEST_SAMPLED"):
        monkeypatch.setattr(convolution_winograd, name, 0)
    monkeypatch.setattr(convolution_winograd, "MOST_REDONE", 2)
    monkeypatch.setattr(convolution_winograd, "_would_be_doubted", lambda *_: False)


@pytest.mark.parametrize(("shape", "outcome"), [((8, 128, 28, 28), [False] * 3), ((1, 4, 8, 8), [])])
def test_ordinary_large_layers_are_served_whole(shape, outcome, served):
    numtorch.manual_seed(0)
    x, layer = numtorch.randn(shape).relu().requires_grad_(), numtorch.nn.Conv2d(shape[1], shape[1], 3, padding=1)
    layer(x).backward(numtorch.randn(shape))
    assert served == outcome


def test_the_switch(served):
    with numtorch.backends.mkldnn.flags(enabled=False):
        assert not numtorch.backends.mkldnn.enabled
        numtorch.conv2d(numtorch.rand(8, 128, 28, 28), numtorch.rand(128, 128, 3, 3))
    assert numtorch.backends.mkldnn.enabled and not served
    with pytest.raises(RuntimeError, match="must be a bool"):
        numtorch.backends.mkldnn.enabled = "no"


@pytest.mark.parametrize(
    ("shape", "outputs", "taps", "padding"),
    [
        ((3, 70, 13, 18), 90, 3, (1, 1)),
        ((1, 40, 9, 250), 50, 3, (0, 3)),  # rows of tiles that are cut, and more padding than the window reaches
        ((37, 70, 4, 3), 64, 3, (1, 1)),  # several samples in a box
        ((60, 130, 2, 2), 130, 3, (1, 1)),  # the small tile
        ((2, 60, 19, 17), 70, 5, (2, 1)),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_shapes(shape, outputs, taps, padding, layout, always, served):
    x, weight = (sample(*each).contiguous(memory_format=layout) for each in (shape, (outputs, shape[1], taps, taps)))
    check(functional("conv2d", 1, padding), x, weight, sample(outputs))
    assert None not in served


def test_infinities_and_nan_stay_where_they_belong(always, served):
    x = sample(3, 70, 13, 18)
    x[0, 3, 5, 5], x[2, 69, 12, 17] = math.inf, math.nan
    check(functional("conv2d", None, 1, 1), x, sample(90, 70, 3, 3))
    assert served == [True, False, True] * 2


def hostile(chance, shape):
    """Random numbers, with holes, spikes and other scales in some boxes of them."""
    numbers = np.random.default_rng(chance.getrandbits(32))
    values = numbers.standard_normal(shape) * chance.choice([1, 1, 1, 1e-12, 1e6])
    values = chance.choice([values, values, np.maximum(values, 0), values * np.exp(2 * numbers.standard_normal(shape))])
    for _ in range(chance.choice([0, 1, 1, 2, 5])):
        starts = [chance.randrange(size) for size in shape]
        box = tuple(chance.choice([slice(None), slice(at, at + 1), slice(at, at + 4)]) for at in starts)
        values[box] *= chance.choice([0, 0, 1e-4, 10 ** chance.uniform(1, 4.5), 1e7])
    return values


def three_products(lib, carry, padding, x, weight, grad):
    x, weight = carry(x).requires_grad_(), carry(weight).requires_grad_()
    result = lib.conv2d(x, weight, None, 1, padding)
    return [each.double().numpy(force=True) for each in (result, *lib.autograd.grad(result, (x, weight), carry(grad)))]


def relative_errors(seed):
    """Over the sums of the products' magnitudes. Also checks what must hold exactly."""
    chance = random.Random(seed)
    batch, inputs, outputs = chance.choice([1, 5]), chance.choice([3, 24, 70]), chance.choice([40, 70])
    taps, padding, sizes = chance.choice([3, 3, 3, 5]), chance.randint(0, 3), [chance.randint(7, 26) for _ in "yx"]
    counts = [size + 2 * padding - taps + 1 for size in sizes]
    shapes = (batch, inputs, *sizes), (outputs, inputs, taps, taps), (batch, outputs, *counts)
    operands = [torch.tensor(hostile(chance, shape)).clamp(-1e12, 1e12).float() for shape in shapes]
    kind = chance.choice(["any", "any", "positive", "whole"])
    if kind != "any":
        operands = [each.abs() if kind == "positive" else (each * 9).clamp(-60, 60).round() for each in operands]
    got = three_products(numtorch, at_the_edge, padding, *operands)
    want = three_products(torch, torch.Tensor.double, padding, *operands)
    scales = three_products(torch, lambda each: each.double().abs(), padding, *operands)
    errors = []
    for found, exact, scale in zip(got, want, scales, strict=True):
        assert not found[scale == 0].any()
        assert kind != "positive" or (found >= 0).all()
        assert kind != "whole" or (found == exact).all()
        errors.append((np.abs(found - exact) / np.maximum(scale, 1e-36)).max())
    return errors


def test_hostile_operands(seed, always):
    assert max(relative_errors(seed)) < BOUND
