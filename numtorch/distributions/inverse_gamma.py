"""The inverse gamma distribution."""

from __future__ import annotations

from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions.distribution import forwarded
from numtorch.distributions.gamma import Gamma
from numtorch.distributions.transformed_distribution import TransformedDistribution
from numtorch.distributions.transforms import PowerTransform
from numtorch.distributions.utils import _moment_above


class InverseGamma(TransformedDistribution):
    """The reciprocal of a draw from `Gamma(concentration, rate)`."""

    arg_constraints = Gamma.arg_constraints
    support = constraints.positive
    has_rsample = True

    def __init__(self, concentration: Tensor | float, rate: Tensor | float, validate_args: bool | None = None) -> None:
        gamma = Gamma(concentration, rate, validate_args)
        super().__init__(gamma, PowerTransform(gamma.rate.new_full((), -1)), validate_args)

    concentration, rate = forwarded("base_dist.concentration"), forwarded("base_dist.rate")
    mean = property(lambda self: _moment_above(1, self.concentration, lambda a: self.rate / (a - 1)))
    mode = property(lambda self: self.rate / (self.concentration + 1))
    variance = property(
        lambda self: _moment_above(2, self.concentration, lambda a: (self.rate / (a - 1)) ** 2 / (a - 2))
    )

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() + 2 * (self.rate.log() - self.concentration.digamma())
