"""The Weibull distribution."""

from __future__ import annotations

from numtorch.aten.factories.constants import ones_like
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions.exponential import Exponential
from numtorch.distributions.transformed_distribution import TransformedDistribution
from numtorch.distributions.transforms import AffineTransform, PowerTransform
from numtorch.distributions.utils import broadcast_all, euler_constant


class Weibull(TransformedDistribution):
    """Positive, with the tail `exp(-(x / scale) ** concentration)`."""

    arg_constraints = {"scale": constraints.positive, "concentration": constraints.positive}
    support = constraints.positive
    _batched = ("concentration_reciprocal",)

    def __init__(self, scale: Tensor | float, concentration: Tensor | float, validate_args: bool | None = None) -> None:
        self.scale, self.concentration = broadcast_all(scale, concentration)
        self.concentration_reciprocal = 1 / self.concentration
        steps = [PowerTransform(self.concentration_reciprocal), AffineTransform(0, self.scale)]
        super().__init__(Exponential(ones_like(self.scale), validate_args), steps, validate_args)

    mean = property(lambda self: self._moment(1))
    variance = property(lambda self: self._moment(2) - self.mean**2)

    def _moment(self, order: int) -> Tensor:
        return self.scale**order * (1 + order * self.concentration_reciprocal).lgamma().exp()

    @property
    def mode(self) -> Tensor:
        return self.scale * (1 - self.concentration_reciprocal).clamp(min=0) ** self.concentration_reciprocal

    def entropy(self) -> Tensor:
        return 1 + euler_constant * (1 - self.concentration_reciprocal) + (self.scale / self.concentration).log()
