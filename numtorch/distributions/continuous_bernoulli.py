"""The continuous Bernoulli distribution of Loaiza-Ganem and Cunningham (2019)."""

from __future__ import annotations

from collections.abc import Callable

from numtorch.aten.pointwise.arithmetic import where
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions._chances import BinaryChances
from numtorch.distributions.distribution import Shape
from numtorch.distributions.exp_family import ExponentialFamily
from numtorch.distributions.utils import clamp_probs, lazy_property


class ContinuousBernoulli(BinaryChances, ExponentialFamily):
    """A density on [0, 1], proportional to `exp(logits * x)`.

    The closed forms are 0/0 at `probs` of one half. Within `lims`, series replace them, and draws are uniform.
    """

    support = constraints.unit_interval
    has_rsample = True
    _mean_carrier_measure = 0

    def __init__(
        self,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        lims: tuple[float, float] = (0.499, 0.501),
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(probs, logits, validate_args)
        self._lims = lims
        if probs is not None:
            vars(self)["probs"] = clamp_probs(self.probs)

    @lazy_property
    def probs(self) -> Tensor:
        return clamp_probs(self.logits.sigmoid())

    _natural_params = property(lambda self: (self.logits,))

    def _piecewise(self, logits: Tensor, near: Tensor | float, far: Callable[[Tensor], Tensor]) -> Tensor:
        """`far` is never given a value near zero, whose gradient would spoil the other branch's."""
        probs = logits.detach().sigmoid()
        is_near = (probs > self._lims[0]) & (probs <= self._lims[1])
        return where(is_near, near, far(logits.masked_fill(is_near, 1)))

    def _log_normalizer(self, *natural: Tensor) -> Tensor:
        (t,) = natural
        near = t / 2 + t * t * (1 / 24 - t * t / 2880)
        return self._piecewise(t, near, lambda t: t.relu() + (-(-t.abs()).expm1() / t.abs()).log())

    def _mean(self, t: Tensor) -> Tensor:
        return self._piecewise(t, 0.5 + t * (1 / 12 - t * t / 720), lambda t: 0.5 + 0.5 / (t / 2).tanh() - 1 / t)

    mean = property(lambda self: self._mean(self.logits))

    @property
    def variance(self) -> Tensor:
        t = self.logits
        return self._piecewise(t, 1 / 12 - t * t / 240, lambda t: t**-2 - (-t.abs()).exp() / (-t.abs()).expm1() ** 2)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.icdf(self._blank(self._param, sample_shape).uniform_())

    def log_prob(self, value: Tensor) -> Tensor:
        # Mirrored to a negative logit, whose normaliser is small. Otherwise two huge terms would cancel.
        value, is_positive = self._checked(value), self.logits > 0
        logits = where(is_positive, -self.logits, self.logits)
        return where(is_positive, 1 - value, value) * logits - self._log_normalizer(logits)

    def cdf(self, value: Tensor) -> Tensor:
        value = self._checked(value).clamp(0, 1)
        return self._piecewise(self.probs.logit(), value, lambda t: (t * value).expm1() / t.expm1())

    def icdf(self, value: Tensor) -> Tensor:
        return self._piecewise(self.probs.logit(), value, lambda t: (value * t.expm1()).log1p() / t)

    def entropy(self) -> Tensor:
        logits = where(self.logits > 0, -self.logits, self.logits)  # as in `log_prob`
        return self._log_normalizer(logits) - self._mean(logits) * logits
