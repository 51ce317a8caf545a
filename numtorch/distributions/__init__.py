"""Probability distributions: sampling, densities, moments, divergences, and transforms between them."""

from numtorch.distributions import _kl_across, _kl_within, transforms
from numtorch.distributions.bernoulli import Bernoulli
from numtorch.distributions.beta import Beta
from numtorch.distributions.binomial import Binomial
from numtorch.distributions.categorical import Categorical
from numtorch.distributions.cauchy import Cauchy
from numtorch.distributions.chi2 import Chi2
from numtorch.distributions.constraint_registry import biject_to, transform_to
from numtorch.distributions.continuous_bernoulli import ContinuousBernoulli
from numtorch.distributions.dirichlet import Dirichlet
from numtorch.distributions.distribution import Distribution
from numtorch.distributions.exp_family import ExponentialFamily
from numtorch.distributions.exponential import Exponential
from numtorch.distributions.fishersnedecor import FisherSnedecor
from numtorch.distributions.gamma import Gamma
from numtorch.distributions.generalized_pareto import GeneralizedPareto
from numtorch.distributions.geometric import Geometric
from numtorch.distributions.gumbel import Gumbel
from numtorch.distributions.half_cauchy import HalfCauchy
from numtorch.distributions.half_normal import HalfNormal
from numtorch.distributions.independent import Independent
from numtorch.distributions.inverse_gamma import InverseGamma
from numtorch.distributions.kl import kl_divergence, register_kl
from numtorch.distributions.kumaraswamy import Kumaraswamy
from numtorch.distributions.laplace import Laplace
from numtorch.distributions.lkj_cholesky import LKJCholesky
from numtorch.distributions.log_normal import LogNormal
from numtorch.distributions.logistic_normal import LogisticNormal
from numtorch.distributions.lowrank_multivariate_normal import LowRankMultivariateNormal
from numtorch.distributions.mixture_same_family import MixtureSameFamily
from numtorch.distributions.multinomial import Multinomial
from numtorch.distributions.multivariate_normal import MultivariateNormal
from numtorch.distributions.negative_binomial import NegativeBinomial
from numtorch.distributions.normal import Normal
from numtorch.distributions.one_hot_categorical import OneHotCategorical, OneHotCategoricalStraightThrough
from numtorch.distributions.pareto import Pareto
from numtorch.distributions.poisson import Poisson
from numtorch.distributions.relaxed_bernoulli import RelaxedBernoulli
from numtorch.distributions.relaxed_categorical import RelaxedOneHotCategorical
from numtorch.distributions.studentT import StudentT
from numtorch.distributions.transformed_distribution import TransformedDistribution
from numtorch.distributions.transforms import *
from numtorch.distributions.uniform import Uniform
from numtorch.distributions.von_mises import VonMises
from numtorch.distributions.weibull import Weibull
from numtorch.distributions.wishart import Wishart

__all__ = [
    "Bernoulli", "Beta", "Binomial", "Categorical", "Cauchy", "Chi2", "ContinuousBernoulli", "Dirichlet",
    "Distribution", "Exponential", "ExponentialFamily", "FisherSnedecor", "Gamma", "GeneralizedPareto", "Geometric",
    "Gumbel", "HalfCauchy", "HalfNormal", "Independent", "InverseGamma", "Kumaraswamy", "LKJCholesky", "Laplace",
    "LogNormal", "LogisticNormal", "LowRankMultivariateNormal", "MixtureSameFamily", "Multinomial",
    "MultivariateNormal", "NegativeBinomial", "Normal", "OneHotCategorical", "OneHotCategoricalStraightThrough",
    "Pareto", "Poisson", "RelaxedBernoulli", "RelaxedOneHotCategorical", "StudentT", "TransformedDistribution",
    "Uniform", "VonMises", "Weibull", "Wishart", "biject_to", "kl_divergence", "register_kl", "transform_to",
]  # fmt: skip
__all__ += transforms.__all__
