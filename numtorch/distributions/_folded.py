"""The magnitudes of draws from a distribution that is symmetric about zero."""

from __future__ import annotations

import math
from typing import ClassVar

from numtorch.aten.factories.constants import zeros_like
from numtorch.aten.tensor.construction import as_tensor
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions._location_scale import LocationScale
from numtorch.distributions.distribution import forwarded
from numtorch.distributions.transformed_distribution import TransformedDistribution
from numtorch.distributions.transforms import AbsTransform


class Folded(TransformedDistribution):
    arg_constraints = {"scale": constraints.positive}
    support = constraints.nonnegative
    has_rsample = True
    _whole: ClassVar[type[LocationScale]]

    def __init__(self, scale: Tensor | float, validate_args: bool | None = None) -> None:
        super().__init__(self._whole(0, scale, validate_args=False), AbsTransform(), validate_args)

    scale = forwarded("base_dist.scale")
    mode = property(lambda self: zeros_like(self.scale))

    def log_prob(self, value: Tensor) -> Tensor:
        value = as_tensor(self._checked(value), dtype=self.scale.dtype, device=self.scale.device)
        return (self.base_dist.log_prob(value) + math.log(2)).masked_fill(value < 0, -math.inf)

    def cdf(self, value: Tensor) -> Tensor:
        return 2 * self.base_dist.cdf(self._checked(value)) - 1

    def icdf(self, value: Tensor) -> Tensor:
        return self.base_dist.icdf((1 + value) / 2)

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() - math.log(2)
