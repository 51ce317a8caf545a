"""The Laplace distribution."""

from __future__ import annotations

import math

from numtorch.core import Tensor
from numtorch.distributions._location_scale import LocationScale
from numtorch.distributions.distribution import Shape
from numtorch.dtypes import finfo


def _quantile(signed: Tensor) -> Tensor:
    """For a probability that is stretched to (-1, 1)."""
    return -signed.sign() * (-signed.abs()).log1p()


class Laplace(LocationScale):
    """A density that falls off from `loc` as `exp(-distance / scale)`."""

    stddev = property(lambda self: math.sqrt(2) * self.scale)
    variance = property(lambda self: 2 * self.scale**2)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        signed = self._blank(self.loc, sample_shape).uniform_(finfo(self.loc.dtype).eps - 1, 1)
        return self._unstandardized(_quantile(signed))

    def log_prob(self, value: Tensor) -> Tensor:
        return -self._standardized(value).abs() - (2 * self.scale).log()

    def cdf(self, value: Tensor) -> Tensor:
        standard = self._standardized(value)
        return 0.5 - 0.5 * standard.sign() * (-standard.abs()).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return self._unstandardized(_quantile(2 * value - 1))

    def entropy(self) -> Tensor:
        return (2 * self.scale).log() + 1
