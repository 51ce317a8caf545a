"""Each random op draws from the distribution that it names, on both devices. The seeds are fixed."""

import math

import numpy as np
import pytest
from scipy import stats

import numtorch

COUNT, LEVEL = 20_000, 1e-4


def draw(line, device):
    numtorch.manual_seed(0)
    with numtorch.device(device):
        scope = {"torch": numtorch, "n": COUNT, "x": numtorch.ones(COUNT, dtype=numtorch.float64)}
        return eval(line, scope).double().cpu().numpy()


CONTINUOUS = {
    "x.uniform_(-1, 3)": stats.uniform(-1, 4),
    "torch.randn(n)": stats.norm(),
    "torch.normal(2 * x, 3 * x)": stats.norm(2, 3),
    "x.float().exponential_(4)": stats.expon(scale=0.25),
    "x.float().cauchy_(1, 2)": stats.cauchy(1, 2),
    "x.log_normal_(0.5, 0.3)": stats.lognorm(0.3, scale=math.exp(0.5)),
}
DISCRETE = {
    "torch.randint(3, 10, (n,))": stats.randint(3, 10),
    "torch.bernoulli(0.3 * x)": stats.bernoulli(0.3),
    "x.long().geometric_(0.2)": stats.geom(0.2),
    "torch.multinomial(torch.tensor([1.0, 3, 3, 1]), n, True)": stats.binom(3, 0.5),
    **{f"torch.poisson({rate} * x)": stats.poisson(rate) for rate in (0.2, 9.9, 10, 300, 1e7)},
    **{
        f"torch.binomial({n} * x, {p} * x)": stats.binom(n, p)
        for n, p in ((1, 0.5), (19, 0.5), (20, 0.5), (1000, 0.995), (500, 0.8), (10**7, 0.1))
    },
}


@pytest.mark.parametrize("line", CONTINUOUS)
def test_continuous(line, device):
    assert stats.kstest(draw(line, device), CONTINUOUS[line].cdf).pvalue > LEVEL


@pytest.mark.parametrize("line", DISCRETE)
def test_discrete(line, device):
    """A uniform share of each count's own mass makes its rank exactly uniform."""
    counts, law = draw(line, device), DISCRETE[line]
    assert (law.pmf(counts) > 0).all()
    ranks = law.cdf(counts) - np.random.default_rng(0).random(COUNT) * law.pmf(counts)
    assert stats.kstest(ranks, "uniform").pvalue > LEVEL


def test_each_element_has_its_own_parameters(device):
    rates = numtorch.tensor([[0.0], [3], [1e4], [math.inf]], device=device).expand(4, 500)
    means = numtorch.poisson(rates).mean(1).tolist()
    assert means == [0, pytest.approx(3, abs=0.4), pytest.approx(1e4, abs=25), math.inf]
    trials, chances = numtorch.tensor([[0, 50, 50, 50], [0.5, 0, 1, math.nan]], device=device)
    np.testing.assert_array_equal(numtorch.binomial(trials, chances).cpu().numpy(), [0, 0, 50, math.nan])
