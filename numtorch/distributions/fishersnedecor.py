"""The F-distribution."""

from __future__ import annotations

import math

from numtorch.aten.random.gamma import _standard_gamma, kept_inside
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions.distribution import Distribution, Shape
from numtorch.distributions.utils import _moment_above


class FisherSnedecor(Distribution):
    """The ratio of two chi-squared draws, each over its degrees of freedom."""

    arg_constraints = {"df1": constraints.positive, "df2": constraints.positive}
    support = constraints.positive
    has_rsample = True
    df1: Tensor
    df2: Tensor

    def __init__(self, df1: Tensor | float, df2: Tensor | float, validate_args: bool | None = None) -> None:
        self._broadcast_parameters(validate_args, df1=df1, df2=df2)

    mean = property(lambda self: _moment_above(2, self.df2, lambda n: n / (n - 2), math.nan))
    mode = property(lambda self: ((1 - 2 / self.df1) * self.df2 / (self.df2 + 2)).masked_fill(self.df1 <= 2, math.nan))

    @property
    def variance(self) -> Tensor:
        m = self.df1
        return _moment_above(4, self.df2, lambda n: 2 * (n / (n - 2)) ** 2 * (m + n - 2) / (m * (n - 4)), math.nan)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        above, below = (_standard_gamma((df / 2).expand(shape)) for df in (self.df1, self.df2))
        return kept_inside(above / below * (self.df2 / self.df1))

    def log_prob(self, value: Tensor) -> Tensor:
        a, b, ratio = self.df1 / 2, self.df2 / 2, self.df1 / self.df2
        log_area = a.lgamma() + b.lgamma() - (a + b).lgamma() - a * ratio.log()
        return (a - 1) * self._checked(value).log() - (a + b) * (ratio * value).log1p() - log_area
