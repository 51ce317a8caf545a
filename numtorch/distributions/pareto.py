"""The Pareto distribution."""

from __future__ import annotations

from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions.distribution import forwarded
from numtorch.distributions.exponential import Exponential
from numtorch.distributions.transformed_distribution import TransformedDistribution
from numtorch.distributions.transforms import AffineTransform, ExpTransform
from numtorch.distributions.utils import _moment_above, broadcast_all


class Pareto(TransformedDistribution):
    """From `scale` upwards, with the tail `(scale / x) ** alpha`."""

    arg_constraints = {"alpha": constraints.positive, "scale": constraints.positive}

    def __init__(self, scale: Tensor | float, alpha: Tensor | float, validate_args: bool | None = None) -> None:
        self.scale, self.alpha = broadcast_all(scale, alpha)
        steps = [ExpTransform(), AffineTransform(0, self.scale)]
        super().__init__(Exponential(self.alpha, validate_args), steps, validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.greater_than_eq(self.scale)

    mean = property(lambda self: _moment_above(1, self.alpha, lambda a: self.scale * a / (a - 1)))
    mode = forwarded("scale")
    variance = property(lambda self: _moment_above(2, self.alpha, lambda a: (self.scale / (a - 1)) ** 2 * a / (a - 2)))

    def entropy(self) -> Tensor:
        return 1 + 1 / self.alpha + (self.scale / self.alpha).log()
