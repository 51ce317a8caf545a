"""Successes in a fixed number of trials."""

from __future__ import annotations

from numtorch.aten.factories.ranges import arange
from numtorch.aten.pointwise.activations import log_sigmoid
from numtorch.aten.random.rejection import binomial
from numtorch.autograd import no_grad
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions._chances import BinaryChances, CountedChances
from numtorch.distributions.distribution import Shape


class Binomial(CountedChances):
    """The number of successes in `total_count` trials."""

    arg_constraints = {"total_count": constraints.nonnegative_integer, **BinaryChances.arg_constraints}
    has_enumerate_support = True

    def __init__(
        self,
        total_count: Tensor | float = 1,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(total_count, probs, logits, validate_args)

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.total_count)

    mean = property(lambda self: self.total_count * self.probs)
    mode = property(lambda self: ((self.total_count + 1) * self.probs).floor().clamp(max=self.total_count))
    variance = property(lambda self: self.mean * (1 - self.probs))

    @no_grad()
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return binomial(self.total_count.expand(self._extended_shape(sample_shape)), self.probs)

    def log_prob(self, value: Tensor) -> Tensor:
        failures = self.total_count - self._checked(value)
        log_ways = (self.total_count + 1).lgamma() - (value + 1).lgamma() - (failures + 1).lgamma()
        return log_ways + value * log_sigmoid(self.logits) + failures * log_sigmoid(-self.logits)

    def entropy(self) -> Tensor:
        log_masses = self.log_prob(self.enumerate_support(False))
        return -(log_masses.exp() * log_masses).sum(0)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        least, most = map(int, self.total_count.detach().aminmax())
        if least != most:
            raise NotImplementedError(f"enumerate_support(): expected one total_count, got {least} to {most}")
        return self._enumerated(arange(most + 1, dtype=self._param.dtype, device=self._param.device), expand)
