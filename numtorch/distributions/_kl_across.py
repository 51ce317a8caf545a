"""Divergences as cross entropy less entropy. The mean of q's log-density needs only a few of p's moments."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from numtorch.aten.memory.views import broadcast_shapes
from numtorch.aten.pointwise.logarithms import xlogy
from numtorch.core import Tensor
from numtorch.distributions.bernoulli import Bernoulli
from numtorch.distributions.beta import Beta
from numtorch.distributions.binomial import Binomial
from numtorch.distributions.continuous_bernoulli import ContinuousBernoulli
from numtorch.distributions.dirichlet import _log_beta
from numtorch.distributions.distribution import Distribution
from numtorch.distributions.exponential import Exponential
from numtorch.distributions.gamma import Gamma
from numtorch.distributions.gumbel import Gumbel
from numtorch.distributions.kl import Rule, register_kl
from numtorch.distributions.laplace import Laplace
from numtorch.distributions.normal import LOG_TAU, Normal
from numtorch.distributions.pareto import Pareto
from numtorch.distributions.poisson import Poisson
from numtorch.distributions.uniform import Uniform
from numtorch.distributions.utils import euler_constant


def _uniform_mean_log(low: Tensor, high: Tensor) -> Tensor:
    return (xlogy(high, high) - xlogy(low, low)) / (high - low) - 1


def _normal_mean_distance(p: Normal, point: Tensor) -> Tensor:
    z = (p.loc - point) / p.scale
    return p.scale * (math.sqrt(2 / math.pi) * (-0.5 * z**2).exp() + z * (z * math.sqrt(0.5)).erf())


def _moment(table: dict[type, Callable[..., Tensor]]) -> Callable[..., Tensor]:
    return lambda p, *arguments: next(table[kind] for kind in type(p).__mro__ if kind in table)(p, *arguments)


# The means of log(x), of |x - point|, and the logarithm of the mean of exp(-t x).
_mean_log = _moment(
    {
        Beta: lambda p: p._dirichlet._mean_log[..., 0],
        Exponential: lambda p: -euler_constant - p.rate.log(),
        Pareto: lambda p: p.scale.log() + 1 / p.alpha,
        Uniform: lambda p: _uniform_mean_log(p.low, p.high),
    }
)
_mean_distance = _moment(
    {
        Laplace: lambda p, point: (gap := (p.loc - point).abs()) + p.scale * (-gap / p.scale).exp(),
        Normal: _normal_mean_distance,
    }
)
_log_mean_decay = _moment(
    {
        Exponential: lambda p, t: -(t / p.rate).log1p(),
        Gamma: lambda p, t: -p.concentration * (t / p.rate).log1p(),
        Gumbel: lambda p, t: (1 + t * p.scale).lgamma() - t * p.loc,
        Normal: lambda p, t: t * (t * p.variance / 2 - p.loc),
        Uniform: lambda p, t: (-(-t * p._width).expm1() / (t * p._width)).log() - t * p.low,
    }
)


def _against_beta(p: Uniform, q: Beta) -> Tensor:
    ones, zeros = _mean_log(p), _uniform_mean_log(1 - p.high, 1 - p.low)
    return _log_beta(q._dirichlet.concentration) - (q.concentration1 - 1) * ones - (q.concentration0 - 1) * zeros


def _against_gumbel(p: Distribution, q: Gumbel) -> Tensor:
    return q.scale.log() + (p.mean - q.loc) / q.scale + (_log_mean_decay(p, 1 / q.scale) + q.loc / q.scale).exp()


def _against_normal(p: Distribution, q: Normal) -> Tensor:
    return q.scale.log() + (LOG_TAU + (p.variance + (p.mean - q.loc) ** 2) / q.variance) / 2


# For each family of q: the cross entropy, and the families of p whose moments are known.
_CROSS_ENTROPIES: dict[type, tuple[Rule, tuple[type, ...]]] = {
    Beta: (_against_beta, (Uniform,)),
    ContinuousBernoulli: (
        lambda p, q: q._log_normalizer(q.logits) - q.logits * p.mean,
        (Beta, ContinuousBernoulli, Uniform),
    ),
    Exponential: (lambda p, q: q.rate * p.mean - q.rate.log(), (Beta, ContinuousBernoulli, Gamma, Pareto, Uniform)),
    Gamma: (
        lambda p, q: q._log_area() + q.rate * p.mean - (q.concentration - 1) * _mean_log(p),
        (Beta, Exponential, Pareto, Uniform),
    ),
    Gumbel: (_against_gumbel, (Exponential, Gamma, Gumbel, Normal, Uniform)),
    Laplace: (lambda p, q: (2 * q.scale).log() + _mean_distance(p, q.loc) / q.scale, (Laplace, Normal)),
    Normal: (_against_normal, (Beta, ContinuousBernoulli, Exponential, Gamma, Gumbel, Laplace, Pareto, Uniform)),
    Pareto: (lambda p, q: (q.alpha + 1) * _mean_log(p) - q.alpha * q.scale.log() - q.alpha.log(), (Pareto, Uniform)),
    Poisson: (lambda p, q: q.rate - xlogy(p.probs, q.rate), (Bernoulli,)),
    Uniform: (lambda p, q: q.entropy(), (Beta, ContinuousBernoulli, Uniform)),
}
# For each family of p, those of q that never cover its support.
_BOUNDED = (Beta, ContinuousBernoulli, Uniform)
_UNCOVERED: dict[type, tuple[type, ...]] = {
    **dict.fromkeys((Gumbel, Laplace, Normal), (*_BOUNDED, Exponential, Gamma, Pareto)),
    **dict.fromkeys((Exponential, Gamma), (*_BOUNDED, Pareto)),
    **dict.fromkeys((Beta, ContinuousBernoulli), (Pareto,)),
    Pareto: _BOUNDED,
    Poisson: (Bernoulli, Binomial),
}


def _divergence(cross_entropy: Rule, p: Distribution, q: Distribution) -> Tensor:
    result = cross_entropy(p, q) - p.entropy()
    for end, reaches_past in (("lower_bound", operator.lt), ("upper_bound", operator.gt)):
        if hasattr(p.support, end) and hasattr(q.support, end):
            is_past = reaches_past(getattr(p.support, end), getattr(q.support, end))
            result = result.masked_fill(is_past, math.inf) if isinstance(is_past, Tensor) else result
    return result


def _infinite(p: Distribution, q: Distribution) -> Tensor:
    return p.mean.new_full(broadcast_shapes(p.batch_shape, q.batch_shape), math.inf)


for _q, (_cross_entropy, _families) in _CROSS_ENTROPIES.items():
    for _p in _families:
        register_kl(_p, _q)(functools.partial(_divergence, _cross_entropy))
for _p, _families in _UNCOVERED.items():
    for _q in _families:
        register_kl(_p, _q)(_infinite)
