"""The Gumbel distribution."""

from __future__ import annotations

import math

from numtorch.aten.factories.constants import full_like
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions.distribution import forwarded
from numtorch.distributions.transformed_distribution import TransformedDistribution
from numtorch.distributions.transforms import AffineTransform, ExpTransform
from numtorch.distributions.uniform import Uniform
from numtorch.distributions.utils import broadcast_all, euler_constant
from numtorch.dtypes import finfo


class Gumbel(TransformedDistribution):
    """The limit of the greatest of many draws, with mode `loc`."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    support = constraints.real

    def __init__(self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        limits, log = finfo(self.loc.dtype), ExpTransform().inv
        uniform = Uniform(full_like(self.loc, limits.tiny), 1 - limits.eps, validate_args=False)
        steps = [log, AffineTransform(0, -1), log, AffineTransform(self.loc, -self.scale)]
        super().__init__(uniform, steps, validate_args)

    mean = property(lambda self: self.loc + euler_constant * self.scale)
    mode = forwarded("loc")
    stddev = property(lambda self: self.scale * (math.pi / math.sqrt(6)))
    variance = property(lambda self: self.stddev**2)

    def log_prob(self, value: Tensor) -> Tensor:
        shortfall = (self.loc - self._checked(value)) / self.scale
        return shortfall - shortfall.exp() - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        return (-((self.loc - self._checked(value)) / self.scale).exp()).exp()

    def entropy(self) -> Tensor:
        return self.scale.log() + (1 + euler_constant)
