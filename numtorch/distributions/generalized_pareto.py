"""The generalised Pareto distribution, of excesses over a threshold."""

from __future__ import annotations

import math
from collections.abc import Callable

from numtorch.aten.pointwise.arithmetic import where
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions._location_scale import LocationScale
from numtorch.distributions.distribution import Shape


class GeneralizedPareto(LocationScale):
    """Starts at `loc`. The tail is heavy for a positive `concentration`, exponential for 0, and else bounded."""

    arg_constraints = {**LocationScale.arg_constraints, "concentration": constraints.real}
    concentration: Tensor

    def __init__(
        self,
        loc: Tensor | float,
        scale: Tensor | float,
        concentration: Tensor | float,
        validate_args: bool | None = None,
    ) -> None:
        self._broadcast_parameters(validate_args, loc=loc, scale=scale, concentration=concentration)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        end = self.loc - self.scale / self.concentration
        return constraints.interval(self.loc, end.masked_fill(self.concentration >= 0, math.inf))

    @property
    def mean(self) -> Tensor:
        is_undefined = self.concentration >= 1
        value = self.loc + self.scale / (1 - self.concentration.masked_fill(is_undefined, 0))
        return value.masked_fill(is_undefined, math.nan)

    @property
    def variance(self) -> Tensor:
        is_undefined = self.concentration >= 0.5
        shape = self.concentration.masked_fill(is_undefined, 0)
        return ((self.scale / (1 - shape)) ** 2 / (1 - 2 * shape)).masked_fill(is_undefined, math.nan)

    def _bent(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """function(concentration x) / concentration, which tends to x."""
        is_flat = self.concentration.abs() <= 1e-8
        shape = self.concentration.masked_fill(is_flat, 1)
        return where(is_flat, x, function(shape * x.masked_fill(is_flat, 0)) / shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.icdf(self._blank(self.loc, sample_shape).uniform_())

    def log_survival_function(self, value: Tensor) -> Tensor:
        """log(1 - cdf(value))."""
        return -self._bent(Tensor.log1p, self._standardized(value))  # type: ignore[attr-defined]

    def log_prob(self, value: Tensor) -> Tensor:
        return (1 + self.concentration) * self.log_survival_function(value) - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        return -self.log_survival_function(value).expm1()

    def log_cdf(self, value: Tensor) -> Tensor:
        return (-self.log_survival_function(value).exp()).log1p()

    def icdf(self, value: Tensor) -> Tensor:
        return self._unstandardized(self._bent(Tensor.expm1, -(-value).log1p()))  # type: ignore[attr-defined]

    def entropy(self) -> Tensor:
        return self.scale.log() + self.concentration + 1
