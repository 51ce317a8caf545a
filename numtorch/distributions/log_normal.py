"""The log-normal distribution."""

from __future__ import annotations

from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions.distribution import forwarded
from numtorch.distributions.normal import Normal
from numtorch.distributions.transformed_distribution import TransformedDistribution
from numtorch.distributions.transforms import ExpTransform


class LogNormal(TransformedDistribution):
    """The exponential of a draw from `Normal(loc, scale)`."""

    arg_constraints = Normal.arg_constraints
    support = constraints.positive
    has_rsample = True

    def __init__(self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None) -> None:
        super().__init__(Normal(loc, scale, validate_args), ExpTransform(), validate_args)

    loc, scale = forwarded("base_dist.loc"), forwarded("base_dist.scale")
    mean = property(lambda self: (self.loc + self.scale**2 / 2).exp())
    mode = property(lambda self: (self.loc - self.scale**2).exp())
    variance = property(lambda self: (self.scale**2).expm1() * self.mean**2)

    def entropy(self) -> Tensor:
        return self.loc + self.base_dist.entropy()
