"""Student's t-distribution."""

from __future__ import annotations

import math

from numtorch.aten.random.gamma import _standard_gamma
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions._location_scale import LocationScale
from numtorch.distributions.distribution import Shape
from numtorch.distributions.utils import _moment_above


class StudentT(LocationScale):
    """With `df` degrees of freedom, stretched by `scale` and moved to `loc`."""

    arg_constraints = {"df": constraints.positive, **LocationScale.arg_constraints}
    df: Tensor

    def __init__(
        self,
        df: Tensor | float,
        loc: Tensor | float = 0.0,
        scale: Tensor | float = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        self._broadcast_parameters(validate_args, df=df, loc=loc, scale=scale)

    mean = property(lambda self: self.loc.masked_fill(self.df <= 1, math.nan))

    @property
    def variance(self) -> Tensor:
        return _moment_above(2, self.df, lambda n: self.scale**2 * n / (n - 2)).masked_fill(self.df <= 1, math.nan)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        normal, half = self._blank(self.df, sample_shape).normal_(), self.df / 2
        return self._unstandardized(normal * half.sqrt() * _standard_gamma(half.expand(normal.shape)).rsqrt())

    def _log_area(self) -> Tensor:
        half = self.df / 2
        return self.scale.log() + 0.5 * (math.pi * self.df).log() + half.lgamma() - (half + 0.5).lgamma()

    def log_prob(self, value: Tensor) -> Tensor:
        return -0.5 * (self.df + 1) * (self._standardized(value) ** 2 / self.df).log1p() - self._log_area()

    def entropy(self) -> Tensor:
        half = self.df / 2
        return self._log_area() + (half + 0.5) * ((half + 0.5).digamma() - half.digamma())
