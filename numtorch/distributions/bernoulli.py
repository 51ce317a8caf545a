"""One trial."""

from __future__ import annotations

import math

from numtorch.aten.nn.elementwise_losses import binary_cross_entropy_with_logits
from numtorch.aten.pointwise.activations import log_sigmoid
from numtorch.autograd import no_grad
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions._chances import BinaryChances
from numtorch.distributions.distribution import Shape, forwarded
from numtorch.distributions.exp_family import ExponentialFamily
from numtorch.distributions.utils import broadcast_all


class Bernoulli(BinaryChances, ExponentialFamily):
    """1 with probability `probs`, and else 0."""

    support = constraints.boolean
    has_enumerate_support = True
    _mean_carrier_measure = 0

    mean = forwarded("probs")
    mode = property(lambda self: (self.probs > 0.5).to(self.probs.dtype).masked_fill(self.probs == 0.5, math.nan))
    variance = property(lambda self: self.probs * (1 - self.probs))
    _natural_params = property(lambda self: (self.probs.logit(),))

    @no_grad()
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self.probs.expand(self._extended_shape(sample_shape)).bernoulli()

    def log_prob(self, value: Tensor) -> Tensor:
        return -_cross_entropy(*broadcast_all(self.logits, self._checked(value)))

    def entropy(self) -> Tensor:
        return _cross_entropy(self.logits, self.probs)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(self._param.new_tensor([0, 1]), expand)

    def _log_normalizer(self, *natural: Tensor) -> Tensor:
        return -log_sigmoid(-natural[0])


def _cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return binary_cross_entropy_with_logits(logits, target, reduction="none")
