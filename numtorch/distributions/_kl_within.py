"""Divergences between members of one family. They are arranged to lose little where the two are close."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

from numtorch.aten.pointwise.activations import log_sigmoid
from numtorch.aten.pointwise.logarithms import xlogy
from numtorch.core import Tensor
from numtorch.distributions._chances import BinaryChances, CategoricalChances
from numtorch.distributions._covariance import whitened_square
from numtorch.distributions.bernoulli import Bernoulli
from numtorch.distributions.beta import Beta
from numtorch.distributions.binomial import Binomial
from numtorch.distributions.categorical import Categorical
from numtorch.distributions.cauchy import Cauchy
from numtorch.distributions.dirichlet import Dirichlet, _log_beta
from numtorch.distributions.distribution import Distribution
from numtorch.distributions.exp_family import ExponentialFamily
from numtorch.distributions.exponential import Exponential
from numtorch.distributions.gamma import Gamma
from numtorch.distributions.geometric import Geometric
from numtorch.distributions.half_normal import HalfNormal
from numtorch.distributions.independent import Independent
from numtorch.distributions.kl import Rule, kl_divergence, register_kl
from numtorch.distributions.lowrank_multivariate_normal import LowRankMultivariateNormal
from numtorch.distributions.multivariate_normal import Gaussian, MultivariateNormal
from numtorch.distributions.normal import Normal
from numtorch.distributions.one_hot_categorical import OneHotCategorical
from numtorch.distributions.poisson import Poisson
from numtorch.distributions.transformed_distribution import TransformedDistribution
from numtorch.distributions.utils import _sum_rightmost


def _rule(family: type) -> Callable[[Rule], Rule]:
    return register_kl(family, family)


def _excess(ratio: Tensor) -> Tensor:
    return ratio - 1 - ratio.log()


def _weighted(weights: Tensor, log_ratio: Tensor, other_weights: Tensor) -> Tensor:
    """An outcome's term: 0 if p rules it out, and else infinite if q does."""
    return (weights * log_ratio).masked_fill(other_weights == 0, math.inf).masked_fill(weights == 0, 0)


def _require_same_events(p: Distribution, q: Distribution, error: type[Exception]) -> None:
    if p.event_shape != q.event_shape:
        raise error(f"kl_divergence(): the event shapes {list(p.event_shape)} and {list(q.event_shape)} differ")


@_rule(Bernoulli)
def _one_trial(p: BinaryChances, q: BinaryChances) -> Tensor:
    success, failure = (log_sigmoid(sign * p.logits) - log_sigmoid(sign * q.logits) for sign in (1, -1))
    return _weighted(p.probs, success, q.probs) + _weighted(1 - p.probs, failure, 1 - q.probs)


@_rule(Binomial)
def _binomial(p: Binomial, q: Binomial) -> Tensor:
    if not (~(p.total_count < q.total_count))._is_all_true():
        raise NotImplementedError("kl_divergence(): no closed form for Binomials where q has the greater total_count")
    each = p.probs * (p.logits - q.logits) + log_sigmoid(-p.logits) - log_sigmoid(-q.logits)
    return (p.total_count * each).masked_fill(p.total_count > q.total_count, math.inf)


@_rule(Categorical)
@_rule(OneHotCategorical)
def _one_choice(p: CategoricalChances, q: CategoricalChances) -> Tensor:
    return _weighted(p.probs, (p.logits - q.logits).masked_fill(p.probs == 0, 0), q.probs).sum(-1)


@_rule(Dirichlet)
def _dirichlet(p: Dirichlet, q: Dirichlet) -> Tensor:
    shift = ((p.concentration - q.concentration) * p._mean_log).sum(-1)
    return _log_beta(q.concentration) - _log_beta(p.concentration) + shift


@_rule(Gamma)
def _gamma(p: Gamma, q: Gamma) -> Tensor:
    a, b, ratio = p.concentration, q.concentration, q.rate / p.rate
    return (a - b) * a.digamma() + b.lgamma() - a.lgamma() + a * (ratio - 1) - b * ratio.log()


@_rule(Normal)
def _normal(p: Normal, q: Normal) -> Tensor:
    return (_excess((p.scale / q.scale) ** 2) + ((p.loc - q.loc) / q.scale) ** 2) / 2


@_rule(Cauchy)
def _cauchy(p: Cauchy, q: Cauchy) -> Tensor:
    return (((p.scale - q.scale) ** 2 + (p.loc - q.loc) ** 2) / (4 * p.scale * q.scale)).log1p()


_rule(Beta)(lambda p, q: _dirichlet(p._dirichlet, q._dirichlet))
_rule(Exponential)(lambda p, q: _excess(q.rate / p.rate))
_rule(Geometric)(lambda p, q: -p.entropy() - (-q.probs).log1p() / p.probs - q.logits)
_rule(HalfNormal)(lambda p, q: _normal(p.base_dist, q.base_dist))
_rule(Poisson)(lambda p, q: xlogy(p.rate, p.rate / q.rate) + q.rate - p.rate)


@_rule(ExponentialFamily)
def _bregman(p: ExponentialFamily, q: ExponentialFamily) -> Tensor:
    if type(p) is not type(q):
        raise NotImplementedError(f"kl_divergence(): no rule for {type(p).__name__} and {type(q).__name__}")
    return q._log_normalizer(*q._natural_params) - p._tangent(q._natural_params)


def _trace(p: Any, q: Any) -> Tensor:
    """Of q's precision times p's covariance. Two covariances of low rank need no square matrix."""
    is_dense = isinstance(p, MultivariateNormal)
    factor = p._unbroadcasted_scale_tril if is_dense else p._factor
    if isinstance(q, MultivariateNormal):
        whole = whitened_square(q._unbroadcasted_scale_tril, factor)
        if is_dense:
            return whole
        return whole + whitened_square(q._unbroadcasted_scale_tril, p._diagonal.sqrt().diag_embed())
    correction = q._correction()
    whole = (p.variance / q._diagonal).sum(-1) - (correction @ factor).square().sum((-2, -1))
    return whole if is_dense else whole - (correction.square().sum(-2) * p._diagonal).sum(-1)


def _gaussian(p: Gaussian, q: Gaussian) -> Tensor:
    _require_same_events(p, q, ValueError)
    spread = _trace(p, q) + q._mahalanobis(q.loc - p.loc) - p.event_shape[0]
    return spread / 2 + q._half_log_det - p._half_log_det


for _pair in itertools.product((MultivariateNormal, LowRankMultivariateNormal), repeat=2):
    register_kl(*_pair)(_gaussian)


@_rule(Independent)
def _independent(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise NotImplementedError("kl_divergence(): the Independents differ in reinterpreted_batch_ndims")
    return _sum_rightmost(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


@_rule(TransformedDistribution)
def _transformed(p: TransformedDistribution, q: TransformedDistribution) -> Tensor:
    _require_same_events(p, q, NotImplementedError)
    if p.transforms != q.transforms:
        raise NotImplementedError(f"kl_divergence(): the transforms {p.transforms} and {q.transforms} differ")
    return kl_divergence(p.base_dist, q.base_dist)
