"""The logistic-normal distribution."""

from __future__ import annotations

from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions.distribution import forwarded
from numtorch.distributions.normal import Normal
from numtorch.distributions.transformed_distribution import TransformedDistribution
from numtorch.distributions.transforms import StickBreakingTransform


class LogisticNormal(TransformedDistribution):
    """Vectors of n + 1 probabilities, from n draws from `Normal(loc, scale)` by stick breaking."""

    arg_constraints = Normal.arg_constraints
    support = constraints.simplex
    has_rsample = True

    def __init__(self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None) -> None:
        normal = Normal(loc, scale, validate_args)
        super().__init__(normal.expand(normal.batch_shape or (1,)), StickBreakingTransform(), validate_args)

    loc, scale = forwarded("base_dist.base_dist.loc"), forwarded("base_dist.base_dist.scale")
