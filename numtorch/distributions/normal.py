"""The normal distribution."""

from __future__ import annotations

import math

from numtorch.aten.special.error_functions import special_ndtr, special_ndtri
from numtorch.core import Tensor
from numtorch.distributions._location_scale import LocationScale
from numtorch.distributions.distribution import Shape, forwarded
from numtorch.distributions.exp_family import ExponentialFamily

LOG_TAU = math.log(math.tau)


class Normal(LocationScale, ExponentialFamily):
    """Gaussian, with mean `loc` and standard deviation `scale`."""

    _mean_carrier_measure = 0

    stddev = forwarded("scale")
    variance = property(lambda self: self.scale**2)
    _natural_params = property(lambda self: (self.loc / self.variance, -0.5 / self.variance))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self._unstandardized(self._blank(self.loc, sample_shape).normal_())

    def log_prob(self, value: Tensor) -> Tensor:
        return -0.5 * self._standardized(value) ** 2 - (self.scale.log() + LOG_TAU / 2)

    def cdf(self, value: Tensor) -> Tensor:
        return special_ndtr(self._standardized(value))

    def icdf(self, value: Tensor) -> Tensor:
        return self._unstandardized(special_ndtri(value))

    def entropy(self) -> Tensor:
        return self.scale.log() + (1 + LOG_TAU) / 2

    def _log_normalizer(self, *natural: Tensor) -> Tensor:
        linear, quadratic = natural
        return 0.5 * (-math.pi / quadratic).log() - linear**2 / (4 * quadratic)
