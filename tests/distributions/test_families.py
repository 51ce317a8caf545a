"""Every family against PyTorch: shapes, moments, densities, gradients, draws and refusals."""

import contextlib

import pytest
import torch
from cases import check, check_error, lines, program
from oracle import carry, compare, compare_errors, sample
from scenarios import agrees

import numtorch
from numtorch import distributions as D

PARAMETERS = {
    "wide": sample(3, 4, dtype="float64", low=0.3, high=6.0, seed=5, grad=True),
    "chance": sample(3, 4, dtype="float64", low=0.05, high=0.95, grad=True),
    "edges": torch.tensor([[0, 1, 0.5, 0.4995], [1e-3, 0, 0.6, 0.999]], dtype=torch.float64),
    "vector": sample(4, 1, 3, dtype="float64", grad=True),
    "square": sample(2, 3, 3, dtype="float64", grad=True),
}
PREFIX = "D = torch.distributions; spd = lambda m: m @ m.mT + torch.eye(3); "

# These take from the generator what PyTorch's do.
SAME_DRAWS = """
Bernoulli(chance)  |  Bernoulli(logits=x)  |  Bernoulli(edges)  |  Bernoulli(0.3)
Categorical(positive)  |  Categorical(logits=cube)  |  Categorical(edges)  |  Categorical(logits=edges.log())
Cauchy(row, positive)  |  HalfCauchy(positive)  |  HalfNormal(positive)  |  Exponential(positive)
ContinuousBernoulli(chance)  |  ContinuousBernoulli(logits=x)  |  ContinuousBernoulli(edges[0, 2:])
GeneralizedPareto(row, positive, x / 2)  |  GeneralizedPareto(row, positive, 0)
Geometric(chance)  |  Geometric(logits=x)  |  Gumbel(row, positive)  |  Kumaraswamy(positive + 1, wide)
Laplace(column, positive)  |  LogNormal(row, positive)  |  LogisticNormal(x, positive)  |  LogisticNormal(point, 1)
Multinomial(5, positive)  |  Multinomial(3, logits=row)
MultivariateNormal(vector, spd(square))  |  MultivariateNormal(vector[0, 0], precision_matrix=spd(square))
MultivariateNormal(vector, scale_tril=torch.linalg.cholesky(spd(square[0])))
LowRankMultivariateNormal(vector, square[..., :2], positive[:, 0])
Normal(x, positive)  |  Normal(column, 2)  |  Normal(0, 1)  |  Normal(hollow, 1)
OneHotCategorical(positive)  |  OneHotCategoricalStraightThrough(logits=cube)
Pareto(positive, wide + 2)  |  Pareto(2, wide.detach())  |  Uniform(x, x + positive)
Weibull(positive, wide + 1)  |  VonMises(row, wide)
RelaxedBernoulli(positive[0, 0], chance)  |  RelaxedOneHotCategorical(positive[0, 0], logits=x)
relaxed_bernoulli.LogitRelaxedBernoulli(positive[0, 0], logits=x)
relaxed_categorical.ExpRelaxedCategorical(positive[0, 0], chance)
Independent(D.Normal(cube, positive), 2)  |  Independent(D.Bernoulli(chance), 0)
MixtureSameFamily(D.Categorical(chance), D.Normal(x, positive))
MixtureSameFamily(D.Categorical(chance[0, :3]), D.Independent(D.Laplace(x, 1), 1))
TransformedDistribution(D.Normal(row, 1), [D.AffineTransform(column, -positive), D.ExpTransform()])
TransformedDistribution(D.Normal(x, 0.5), D.TanhTransform(cache_size=1))
TransformedDistribution(D.Normal(cube, 1), [D.ReshapeTransform([3, 4], [12]), D.StickBreakingTransform()])
"""
# These too. PyTorch approximates the gradients of their draws, so `test_draws` checks those.
BY_REJECTION = """
Beta(positive, wide)  |  Beta(2, 3)  |  Dirichlet(wide)  |  Gamma(wide, positive)  |  Chi2(wide)
Binomial(7, chance)  |  Binomial(index[:, None] + 1, logits=x)  |  Binomial(3, edges)
FisherSnedecor(positive * 2, wide + 4)  |  FisherSnedecor(3, wide.detach())
InverseGamma(wide, positive)  |  StudentT(wide, row, positive)
NegativeBinomial(wide, chance)  |  NegativeBinomial(3, logits=x)  |  Poisson(wide)
"""
# PyTorch's first has the wrong law, and its second draws each sample again.
OTHER_DRAWS = """
LKJCholesky(4, positive)
Wishart(wide[:, :1] + 3, spd(square))  |  Wishart(wide[0, 0] + 4, precision_matrix=spd(square[0]))
"""
# PyTorch's are always NaN, or have no derivative in the concentration.
SKIPPED = {"Kumaraswamy": "d.mode"}
VALUE_ONLY = dict.fromkeys(("Gamma", "Chi2", "InverseGamma"), "d.cdf(v)")


@pytest.fixture(autouse=True)
def numbers_become_float64():
    """Some of PyTorch's families take no other dtype than the default."""
    for lib in (torch, numtorch):
        lib.set_default_dtype(lib.float64)
    yield
    for lib in (torch, numtorch):
        lib.set_default_dtype(lib.float32)


def check_family(line, expressions, dtype=torch.float64, slack=10_000):
    """Each expression is of the distribution `d` and two of its draws `v`. It may be undefined, in both libraries."""
    make, *inputs = program(f"{PREFIX}D.{line}", **PARAMETERS)
    inputs = [t.detach().to(dtype).requires_grad_(t.requires_grad) if t.is_floating_point() else t for t in inputs]
    torch.manual_seed(0)
    value, name = make(torch, *inputs).sample((2,)), line.partition("(")[0]

    def function(lib, value, *inputs):
        lib.manual_seed(1)
        return eval(expression, {"d": make(lib, *inputs), "v": value, "torch": lib})

    for expression in expressions:
        try:
            function(torch, value, *inputs)
        except NotImplementedError:
            compare_errors(function, value, *inputs)
            continue
        if SKIPPED.get(name) != expression:
            with noted(expression):
                order = int(VALUE_ONLY.get(name) != expression)
                compare(function, value, *inputs, order=order, strides=False, slack=slack)


@contextlib.contextmanager
def noted(text):
    try:
        yield
    except Exception as error:
        error.add_note(text)
        raise


STATISTICS = ["d.mean", "d.mode", "d.variance", "d.stddev", "d.entropy()", "d.log_prob(v)", "d.cdf(v)"]
OTHER_METHODS = [
    "d.icdf(torch.tensor(0.3))",
    "d.enumerate_support(), d.enumerate_support(False)",
    "[getattr(d, name) for name in d.arg_constraints]",
    "d.batch_shape, d.event_shape, d.has_rsample, d.has_enumerate_support, d.support.check(v)",
    "(wider := d.expand((2, *d.batch_shape))).batch_shape, wider.log_prob(v[0]), wider._extended_shape()",
]


@lines(SAME_DRAWS + BY_REJECTION.lstrip() + OTHER_DRAWS.lstrip())
def test_statistics_and_densities(line):
    check_family(line, STATISTICS + OTHER_METHODS)


@lines(SAME_DRAWS)
def test_draws_equal_pytorchs(line):
    check_family(line, ["d.sample(), d.sample((5, 2)), d.expand((2, *d.batch_shape)).sample()", "d.rsample((3,))"])


@lines(BY_REJECTION)
def test_draws_by_rejection_equal_pytorchs(line):
    check_family(line, ["d.sample(), d.sample((5, 2)), d.expand((2, *d.batch_shape)).sample()"])


@lines(BY_REJECTION + OTHER_DRAWS.lstrip())
def test_draws_by_rejection_have_pytorchs_form(line):
    form = "(s := d.{}).shape, str(s.dtype), s.requires_grad, d.support.check(s)"
    check_family(line, map(form.format, ["sample()", "expand((2, *d.batch_shape)).sample((5,))", "rsample((3,))"]))


@lines(SAME_DRAWS + BY_REJECTION.lstrip() + OTHER_DRAWS.lstrip())
def test_in_float32_and_on_a_gpu(line, device):
    """The gamma functions work in float64, which the stand-in for a GPU refuses for narrower tensors."""
    dtype = torch.float32 if device == "cpu" else torch.float64
    for lib in (torch, numtorch):
        lib.set_default_dtype(carry(dtype, lib))
    draws = "(s := d.sample((2,))).shape, str(s.dtype), d.support.check(s)"
    check_family(line, [*STATISTICS, draws], dtype, slack=100 if device == "cpu" else 10_000)


@lines("""
repr(D.Normal(0, 1)), repr(D.Normal(x, 1)), repr(D.Categorical(logits=x)), repr(D.Bernoulli(0.25))
repr(D.Independent(D.Normal(x, 1), 1)), repr(D.MixtureSameFamily(D.Categorical(positive), D.Normal(x, 1)))
D.Normal(a, 1).loc, D.Uniform(0, a.exp()).low, D.Binomial(ints.abs(), a.sigmoid()).total_count
D.Normal(x, 1).perplexity(), D.Categorical(positive).param_shape, D.Bernoulli(logits=x).param_shape
D.Uniform(0, 1, validate_args=False).log_prob(x), D.HalfNormal(1, validate_args=False).log_prob(x)
D.Normal(0, 1, validate_args=False).log_prob(0.5), D.Gamma(2, positive).cdf(y.exp()), D.Gamma(2, 1).log_prob(3)
D.Geometric(1.0).log_prob(torch.tensor([0.0, 1])), D.Poisson(0).log_prob(torch.tensor([0.0, 1]))
d = D.GeneralizedPareto(0, positive, x / 9); d.log_cdf(row.abs() / 9), d.log_survival_function(row.abs() / 9)
d = D.Categorical(logits=x); torch.no_grad()(lambda: d.probs)(); d.probs
import copy, pickle; d = D.LogNormal(a, 1); pickle.loads(pickle.dumps(d)).mean, copy.deepcopy(d).log_prob(b.exp())
[D.utils.tril_matrix_to_vec(square, k) for k in (-1, 0)], [D.utils.vec_to_tril_matrix(vector, k) for k in (-1, 0)]
D.utils.probs_to_logits(edges), D.utils.probs_to_logits(edges, True), D.utils.broadcast_all(2, row, column)
""")
def test_particulars(line):
    check(PREFIX + line, meta=False, strides=False, order=1, slack=100, **PARAMETERS)


@lines("""
Normal(x, x)  |  Normal(nan, 1)  |  Normal("0", 1)  |  Normal(x, row[:3])  |  Uniform(1, 1)  |  Geometric(0.0)
Bernoulli()  |  Bernoulli(0.5, 0.5)  |  Bernoulli(1.5)  |  Beta(0, 1)  |  Chi2(-1)  |  Poisson(-1)  |  Gumbel(0, -1)
Categorical(x)  |  Categorical(point)  |  Categorical(logits=special)  |  Dirichlet(point)  |  Binomial(1.5, 0.5)
HalfNormal(0)  |  LogNormal(0, -1)  |  NegativeBinomial(3, 1.0)  |  Multinomial(point, positive)  |  LKJCholesky(1)
MultivariateNormal(vector, square)  |  MultivariateNormal(vector)  |  MultivariateNormal(point, spd(square))
MultivariateNormal(vector, scale_tril=square)  |  MultivariateNormal(vector, row)  |  Wishart(1.5, spd(square))
LowRankMultivariateNormal(vector, x, row)  |  LowRankMultivariateNormal(vector, row, row)
Independent(D.Normal(x, 1), 3)  |  MixtureSameFamily(D.Categorical(positive), D.Normal(column, 1))
TransformedDistribution(D.Normal(0, 1), abs)  |  TransformedDistribution(D.Normal(0, 1), D.SoftmaxTransform())
Normal(x, 1).log_prob(row[:3])  |  Normal(0, 1).log_prob(0.5)  |  Exponential(1).cdf(x)  |  Normal(x, 1).expand([5])
Categorical(positive).log_prob(index + 2)  |  Bernoulli(0.5).log_prob(chance)  |  Dirichlet(positive).log_prob(chance)
Multinomial(2, positive).log_prob(ties.abs())  |  MultivariateNormal(vector, spd(square)).log_prob(column)
Distribution.set_default_validate_args("no")
""")
def test_refusals(line, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)  # importing its compiler turns it off
    check_error(f"{PREFIX}D.{line}", **PARAMETERS)


def test_validation_can_be_turned_off_for_all(monkeypatch):
    monkeypatch.setattr(D.Distribution, "_validate_args", True)
    D.Distribution.set_default_validate_args(False)
    assert D.Normal(0, -1).scale == -1
    with pytest.raises(ValueError, match="parameter scale"):
        D.Normal(0, -1, validate_args=True)


@lines("""
Bernoulli(logits=x)  |  ContinuousBernoulli(chance)  |  Exponential(positive)  |  Gamma(wide, positive)
Normal(1, positive)  |  Wishart(wide[0, :2] + 3, spd(square))
""")
def test_entropy_follows_from_the_log_normalizer(line):
    """So does its gradient, which PyTorch leaves at zero."""

    def function(lib, *inputs):
        law = make(lib, *inputs)
        return law.entropy() if lib is torch else D.ExponentialFamily.entropy(law)

    make, *inputs = program(f"{PREFIX}D.{line}", **PARAMETERS)
    compare(function, *inputs, strides=False, slack=1000)


def test_the_mode_of_kumaraswamy_is_its_peak():
    law, grid = D.Kumaraswamy(2, 5), numtorch.linspace(0.001, 0.999, 999)
    assert law.mode.item() == pytest.approx(grid[law.log_prob(grid).argmax()].item(), abs=1e-3)


@agrees(order=1)
def test_subclasses_expand(lib, x, y):
    class Shifted(lib.distributions.Normal):
        def __init__(self, loc, shift):
            super().__init__(loc + shift, 1)
            self.shift = shift

    class Expandable(Shifted):
        def expand(self, batch_shape, _instance=None):
            new = self._get_checked_instance(Expandable, _instance)
            new.shift = self.shift.expand(batch_shape)
            return super().expand(batch_shape, new)

    with pytest.raises(NotImplementedError):
        Shifted(x, y).expand((4, 2, 3))
    wider = Expandable(x, y).expand((4, 2, 3))
    return type(wider).__name__, wider.shift, wider.log_prob(y)
