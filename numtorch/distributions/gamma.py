"""The gamma distribution."""

from __future__ import annotations

from numtorch.aten.pointwise.logarithms import xlogy
from numtorch.aten.random.gamma import _standard_gamma, kept_inside
from numtorch.aten.tensor.construction import as_tensor
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions.distribution import Shape
from numtorch.distributions.exp_family import ExponentialFamily


class Gamma(ExponentialFamily):
    """A density proportional to `x ** (concentration - 1) * exp(-rate * x)`."""

    arg_constraints = {"concentration": constraints.positive, "rate": constraints.positive}
    support = constraints.nonnegative
    has_rsample = True
    _mean_carrier_measure = 0
    concentration: Tensor
    rate: Tensor

    def __init__(self, concentration: Tensor | float, rate: Tensor | float, validate_args: bool | None = None) -> None:
        self._broadcast_parameters(validate_args, concentration=concentration, rate=rate)

    mean = property(lambda self: self.concentration / self.rate)
    mode = property(lambda self: ((self.concentration - 1) / self.rate).clamp(min=0))
    variance = property(lambda self: self.mean / self.rate)
    _natural_params = property(lambda self: (self.concentration - 1, -self.rate))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return kept_inside(_standard_gamma(self.concentration.expand(self._extended_shape(sample_shape))) / self.rate)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._checked(as_tensor(value, dtype=self.rate.dtype, device=self.rate.device))
        return xlogy(self.concentration - 1, value) - self.rate * value - self._log_area()

    def cdf(self, value: Tensor) -> Tensor:
        return self.concentration.igamma(self.rate * self._checked(value))

    def entropy(self) -> Tensor:
        shape = self.concentration
        return shape + shape.lgamma() + (1 - shape) * shape.digamma() - self.rate.log()

    def _log_area(self) -> Tensor:
        return self.concentration.lgamma() - self.concentration * self.rate.log()

    def _log_normalizer(self, *natural: Tensor) -> Tensor:
        shape = natural[0] + 1
        return shape.lgamma() - shape * (-natural[1]).log()
