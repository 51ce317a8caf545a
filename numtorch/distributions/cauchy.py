"""The Cauchy distribution."""

from __future__ import annotations

import math

from numtorch.aten.factories.constants import full_like
from numtorch.core import Tensor
from numtorch.distributions._location_scale import LocationScale
from numtorch.distributions.distribution import Shape


class Cauchy(LocationScale):
    """Half of the mass lies within `scale` of the median `loc`. There is no mean."""

    mean = property(lambda self: full_like(self.loc, math.nan))
    variance = property(lambda self: full_like(self.loc, math.inf))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self._unstandardized(self._blank(self.loc, sample_shape).cauchy_())

    def log_prob(self, value: Tensor) -> Tensor:
        return -(self._standardized(value) ** 2).log1p() - (math.pi * self.scale).log()

    def cdf(self, value: Tensor) -> Tensor:
        return self._standardized(value).atan() / math.pi + 0.5

    def icdf(self, value: Tensor) -> Tensor:
        return self._unstandardized((math.pi * (value - 0.5)).tan())

    def entropy(self) -> Tensor:
        return (4 * math.pi * self.scale).log()
