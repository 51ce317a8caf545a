"""Successes before a fixed number of failures."""

from __future__ import annotations

from numtorch.aten.pointwise.activations import log_sigmoid
from numtorch.aten.random.gamma import _standard_gamma
from numtorch.aten.random.rejection import poisson
from numtorch.autograd import no_grad
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions._chances import CountedChances
from numtorch.distributions.distribution import Shape


class NegativeBinomial(CountedChances):
    """The number of successes before `total_count` failures, which need not be whole."""

    arg_constraints = {
        "total_count": constraints.greater_than_eq(0),
        "probs": constraints.half_open_interval(0.0, 1.0),
        "logits": constraints.real,
    }
    support = constraints.nonnegative_integer

    mean = property(lambda self: self.total_count * self.logits.exp())
    mode = property(lambda self: ((self.total_count - 1) * self.logits.exp()).floor().clamp(min=0))
    variance = property(lambda self: self.mean / (-self.logits).sigmoid())

    @no_grad()
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return poisson(_standard_gamma(self.total_count.expand(self._extended_shape(sample_shape))) * self.logits.exp())

    def log_prob(self, value: Tensor) -> Tensor:
        trials = self.total_count + self._checked(value)
        log_ways = (trials.lgamma() - (value + 1).lgamma() - self.total_count.lgamma()).masked_fill(trials == 0, 0)
        return log_ways + value * log_sigmoid(self.logits) + self.total_count * log_sigmoid(-self.logits)
