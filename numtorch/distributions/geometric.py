"""Failures before a success."""

from __future__ import annotations

from numtorch.aten.factories.constants import zeros_like
from numtorch.aten.nn.elementwise_losses import binary_cross_entropy_with_logits
from numtorch.autograd import no_grad
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions._chances import BinaryChances
from numtorch.distributions.distribution import Shape
from numtorch.distributions.utils import broadcast_all
from numtorch.dtypes import finfo


class Geometric(BinaryChances):
    """The number of failures before the first success."""

    support = constraints.nonnegative_integer

    mean = property(lambda self: 1 / self.probs - 1)
    mode = property(lambda self: zeros_like(self.probs))
    variance = property(lambda self: self.mean / self.probs)

    def _validate_parameters(self) -> None:
        super()._validate_parameters()
        if self._given == "probs":
            self._require(constraints.positive, self.probs, "parameter probs")

    @no_grad()
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        uniform = self._blank(self.probs, sample_shape).uniform_(finfo(self.probs.dtype).tiny, 1)
        return (uniform.log() / (-self.probs).log1p()).floor()

    def log_prob(self, value: Tensor) -> Tensor:
        value, probs = broadcast_all(self._checked(value), self.probs)
        return value * (-probs.masked_fill(value == 0, 0)).log1p() + probs.log()  # finite for a certain success

    def entropy(self) -> Tensor:
        return binary_cross_entropy_with_logits(self.logits, self.probs, reduction="none") / self.probs
