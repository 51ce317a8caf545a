"""Draws by rejection follow their laws, and their gradients are right. The seeds are fixed."""

import numpy as np
import pytest
from scipy import special, stats

import numtorch
from numtorch import distributions as D

COUNT, LEVEL = 20_000, 1e-4
SCALE = [[2.0, 0.5], [0.5, 1.0]]


def real(value, **options):
    return numtorch.tensor(value, dtype=numtorch.float64, **options)


LAWS = {
    **{f"D.Gamma(real({a}), 2).sample(n)": stats.gamma(a, scale=0.5) for a in (0.02, 0.7, 1, 4.5, 1e6)},
    **{f"D.Beta(real({a}), {b}).sample(n)": stats.beta(a, b) for a, b in ((0.3, 0.5), (0.05, 9), (40, 2))},
    "D.Dirichlet(real([0.5, 2, 3])).sample(n)[:, 1]": stats.beta(2, 3.5),
    "D.Chi2(real(3)).sample(n)": stats.chi2(3),
    "D.FisherSnedecor(real(3), 7).sample(n)": stats.f(3, 7),
    "D.InverseGamma(real(3), 2).sample(n)": stats.invgamma(3, scale=2),
    "D.StudentT(real(2.5), 1, 3).sample(n)": stats.t(2.5, 1, 3),
    "D.Wishart(3.5, real(SCALE)).sample(n).sum((1, 2))": stats.chi2(3.5, scale=np.sum(SCALE)),
    "((L := D.LKJCholesky(4, real(1.5)).sample(n))[:, 3] * L[:, 2]).sum(1)": stats.beta(2.5, 2.5, -1, 2),
}
COUNTS = {
    "D.NegativeBinomial(2.5, real(0.7)).sample(n)": stats.nbinom(2.5, 0.3),
    "D.Binomial(30, real(0.7)).sample(n)": stats.binom(30, 0.7),
    "D.Poisson(real(4)).sample(n)": stats.poisson(4),
}


def draw(line):
    numtorch.manual_seed(0)
    return eval(line, globals() | {"n": (COUNT,)}).cpu().numpy()


@pytest.mark.parametrize("line", LAWS)
def test_continuous(line):
    assert stats.kstest(draw(line), LAWS[line].cdf).pvalue > LEVEL


@pytest.mark.parametrize("line", COUNTS)
def test_discrete(line):
    counts, law = draw(line), COUNTS[line]
    ranks = law.cdf(counts) - np.random.default_rng(0).random(COUNT) * law.pmf(counts)
    assert stats.kstest(ranks, "uniform").pvalue > LEVEL


def test_a_gamma_draw_moves_so_as_to_keep_its_quantile():
    numtorch.manual_seed(0)
    shape = real(np.geomspace(0.05, 1e4, 2000), requires_grad=True)
    draws = D.Gamma(shape, 1).rsample()
    draws.sum().backward()
    a = shape.detach().numpy()
    tail = special.gammainc(a, draws.detach().numpy())
    above, below = (special.gammaincinv(a * (1 + step), tail) for step in (1e-6, -1e-6))
    np.testing.assert_allclose(shape.grad.numpy(), (above - below) / (2e-6 * a), rtol=1e-6)


@pytest.mark.parametrize(
    "family",
    [
        lambda t: D.Beta(t / 10, t),
        lambda t: D.Dirichlet(numtorch.stack([t * t / 50, t, 6 - t], -1)),
        lambda t: D.InverseGamma(t + 2, t * t),
        lambda t: D.Wishart(t, real(SCALE)),
    ],
)
def test_gradients_of_draws_average_to_the_means(family):
    numtorch.manual_seed(0)
    many, one = real([4.0] * COUNT, requires_grad=True), real(4.0, requires_grad=True)
    family(many).rsample().view(COUNT, -1)[:, 0].sum().backward()
    family(one).mean.view(-1)[0].backward()
    assert abs(many.grad.mean() - one.grad) < 4 * many.grad.std() / COUNT**0.5


def test_tiny_concentrations_stay_inside_the_support():
    numtorch.manual_seed(0)
    shape = real([[1e-4, 1e-4, 2e-4]] * 4000, requires_grad=True)
    for law in (D.Gamma(shape, 1), D.Dirichlet(shape)):
        draws = law.rsample()
        assert law.log_prob(draws).isfinite().all()
        assert numtorch.autograd.grad(draws[:, 0].sum(), shape)[0].isfinite().all()
    assert draws.mean(0).tolist() == pytest.approx([0.25, 0.25, 0.5], abs=0.03)


def test_a_beta_draw_moves_so_as_to_keep_its_quantile():
    numtorch.manual_seed(0)
    a, b = np.exp(np.random.default_rng(0).uniform(np.log(0.2), np.log(1e4), (2, 2000)))
    first, second = real(a, requires_grad=True), real(b, requires_grad=True)
    draws = D.Beta(first, second).rsample()
    draws.sum().backward()
    tail, is_clear = special.betainc(a, b, draws.detach().numpy()), draws.detach().numpy() < 0.999
    for grad, value, (da, db) in (first.grad, a, (1e-5, 0)), (second.grad, b, (0, 1e-5)):
        above, below = (special.betaincinv(a * (1 + sign * da), b * (1 + sign * db), tail) for sign in (1, -1))
        np.testing.assert_allclose(grad.numpy()[is_clear], ((above - below) / (2e-5 * value))[is_clear], rtol=1e-5)


@pytest.mark.parametrize("logit", [3.0, 1e4, 1e8])
def test_a_mirrored_bernoulli_density_is_the_same(logit):
    high, low = (D.ContinuousBernoulli(logits=numtorch.tensor(each)) for each in (logit, -logit))
    peak = np.log(logit / -np.expm1(-logit))
    assert [high.log_prob(numtorch.tensor(1.0)).item(), low.log_prob(numtorch.tensor(0.0)).item()] == pytest.approx(
        [peak] * 2
    )
    assert high.entropy().item() == low.entropy().item()
