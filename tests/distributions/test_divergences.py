"""`kl_divergence` has each rule that PyTorch has, with the same values and gradients."""

import itertools

import pytest
import torch
from cases import check, check_error, lines
from oracle import sample

import numtorch
from numtorch import distributions as D

# Members of each family, from a real `r`, a positive `s` and a probability `c`.
MEMBERS = {
    "Bernoulli": "(c)", "Beta": "(s, 3 * c)", "Binomial": "(4, c)", "Categorical": "(c)", "Cauchy": "(r, s)",
    "ContinuousBernoulli": "(c)", "Dirichlet": "(s)", "Exponential": "(s)", "Gamma": "(s, c)", "Geometric": "(c)",
    "Gumbel": "(r, s)", "HalfNormal": "(s)", "Laplace": "(r, s)", "Normal": "(r, s)", "OneHotCategorical": "(c)",
    "Pareto": "(c / 4, s + 2)", "Poisson": "(s)", "Uniform": "(c / 2, c / 2 + s / 8)", "LogNormal": "(r, s)",
    "Independent": "(D.Normal(r, s), 1)",
    "MultivariateNormal": "(r, s.diag_embed() + c[..., None] * c[..., None, :])",
    "LowRankMultivariateNormal": "(r, torch.stack([c, r], -1), s)",
}  # fmt: skip
ARGUMENTS = {
    f"{name}{side}": sample(3, 4, dtype="float64", low=low, high=high, seed=seed, grad=True)
    for side in (1, 2)
    for seed, (name, low, high) in enumerate([("r", -2, 2), ("s", 0.5, 3), ("c", 0.05, 0.95)], 3 * side)
}


def has_rule(p, q):
    kinds = getattr(torch.distributions, p), getattr(torch.distributions, q)
    return kinds in torch.distributions.kl._KL_REGISTRY or p == q


def member(name, side):
    return f"(lambda r, s, c: D.{name}{MEMBERS[name]})(r{side}, s{side}, c{side})"


@pytest.mark.parametrize(("p", "q"), [pair for pair in itertools.product(MEMBERS, repeat=2) if has_rule(*pair)])
def test_rule(p, q):
    """An infinite divergence has no gradient to compare."""
    line = f"D = torch.distributions; kl = D.kl_divergence({member(p, 1)}, {member(q, 2)})"
    line += "; kl.detach(), kl[kl.isfinite()] + 0 * r1.sum()"
    check(line, meta=False, strides=False, order=1, slack=1000, **ARGUMENTS)


@lines("""
D.Normal(row, 1), D.Normal(column, 2)  |  D.Bernoulli(edges.repeat(3)), D.Bernoulli(edges.repeat_interleave(3))
D.Categorical(ties.detach().abs()), D.Categorical(ties.detach().abs()[:, None])
D.Binomial(5, logits=x.detach()), D.Binomial(index[:, None] + 3, logits=row.detach())
D.Uniform(edges, 2), D.Uniform(0.25, 2 + edges[:, None])  |  D.Uniform(edges - 0.25, 1.5), D.Exponential(edges + 1)
D.Pareto(1, edges * 2 + 0.5), D.Normal(edges, 1)  |  D.Pareto(1, edges * 2 + 0.5), D.Gamma(edges + 1, 1)
D.Chi2(positive), D.Gamma(row.exp(), 2)  |  D.Poisson(positive), D.Poisson(row.exp())
""")
def test_limits_and_broadcasting(line):
    edges = torch.tensor([0, 0.5, 1], dtype=torch.float64)
    line = f"D = torch.distributions; D.kl_divergence({line})"
    check(line, meta=False, strides=False, order=1, slack=1000, edges=edges)


@lines("""
D.Cauchy(0, 1), D.Normal(0, 1)  |  D.Dirichlet(positive), D.Normal(0, 1)  |  D.Binomial(2, 0.5), D.Binomial(3, 0.5)
D.LogNormal(0, 1), D.Weibull(1, 1)  |  D.Independent(D.Normal(x, 1), 1), D.Independent(D.Normal(x, 1), 2)
D.MultivariateNormal(a[0], torch.eye(4)), D.MultivariateNormal(a[:, 0], torch.eye(3))
""")
def test_refusals(line):
    check_error(f"D = torch.distributions; D.kl_divergence({line})")


def test_exponential_families_need_no_rule():
    """PyTorch's value has a history, though no parameter has."""
    line = "D.kl_divergence(D.Wishart(5, a[0].exp().diag()), D.Wishart(6, b[0].exp().diag())).detach()"
    check(f"D = torch.distributions; {line}", meta=False, slack=10)


def test_users_rules_go_before_inherited_ones():
    class Narrow(D.Normal):
        pass

    plain, narrow = D.Normal(0, 1), Narrow(1, 1)
    assert D.kl_divergence(narrow, plain) == 0.5
    D.register_kl(Narrow, D.Normal)(lambda p, q: numtorch.tensor(1.0))
    D.register_kl(D.Normal, Narrow)(lambda p, q: numtorch.tensor(2.0))
    assert [D.kl_divergence(*pair) for pair in ((narrow, plain), (plain, narrow), (plain, plain))] == [1, 2, 0]
    with pytest.warns(RuntimeWarning, match=r"register_kl\(Narrow, Narrow\)"):
        assert D.kl_divergence(narrow, narrow) == 1
