"""Counts of independent events."""

from __future__ import annotations

from numtorch.aten.pointwise.logarithms import xlogy
from numtorch.aten.random.rejection import poisson
from numtorch.autograd import no_grad
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions.distribution import Shape, forwarded
from numtorch.distributions.exp_family import ExponentialFamily
from numtorch.distributions.utils import broadcast_all


class Poisson(ExponentialFamily):
    """The number of events, where `rate` are expected."""

    arg_constraints = {"rate": constraints.nonnegative}
    support = constraints.nonnegative_integer
    rate: Tensor

    def __init__(self, rate: Tensor | float, validate_args: bool | None = None) -> None:
        self._broadcast_parameters(validate_args, rate=rate)

    mean = variance = forwarded("rate")
    mode = property(lambda self: self.rate.floor())
    _natural_params = property(lambda self: (self.rate.log(),))

    @no_grad()
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return poisson(self.rate.expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        rate, value = broadcast_all(self.rate, self._checked(value))
        return xlogy(value, rate) - rate - (value + 1).lgamma()

    def _log_normalizer(self, *natural: Tensor) -> Tensor:
        return natural[0].exp()
