"""The parameters of families that are one shape, moved and stretched."""

from __future__ import annotations

from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions.distribution import Distribution, forwarded


class LocationScale(Distribution):
    """A subclass gives the standard member, whose `loc` is 0 and whose `scale` is 1."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    support = constraints.real
    has_rsample = True
    loc: Tensor
    scale: Tensor

    def __init__(self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None) -> None:
        self._broadcast_parameters(validate_args, loc=loc, scale=scale)

    mean = mode = forwarded("loc")

    def _standardized(self, value: Tensor) -> Tensor:
        return (self._checked(value) - self.loc) / self.scale

    def _unstandardized(self, standard: Tensor) -> Tensor:
        return self.loc + standard * self.scale
