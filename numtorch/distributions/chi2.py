"""The chi-squared distribution."""

from __future__ import annotations

from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions.gamma import Gamma


class Chi2(Gamma):
    """The sum of the squares of `df` standard normal draws."""

    arg_constraints = {"df": constraints.positive}
    _batched = ("concentration", "rate")

    def __init__(self, df: Tensor | float, validate_args: bool | None = None) -> None:
        super().__init__(0.5 * df, 0.5, validate_args)

    df = property(lambda self: 2 * self.concentration)
