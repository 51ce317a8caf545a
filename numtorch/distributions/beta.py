"""The beta distribution."""

from __future__ import annotations

from numtorch.aten.shape.cat import stack
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions.dirichlet import Dirichlet, _log_beta
from numtorch.distributions.distribution import Shape
from numtorch.distributions.exp_family import ExponentialFamily
from numtorch.distributions.utils import broadcast_all


class Beta(ExponentialFamily):
    """A density on [0, 1], proportional to `x ** (concentration1 - 1) * (1 - x) ** (concentration0 - 1)`."""

    arg_constraints = {"concentration1": constraints.positive, "concentration0": constraints.positive}
    support = constraints.unit_interval
    has_rsample = True
    _batched = ("_dirichlet",)

    def __init__(
        self, concentration1: Tensor | float, concentration0: Tensor | float, validate_args: bool | None = None
    ) -> None:
        self._dirichlet = Dirichlet(stack(broadcast_all(concentration1, concentration0), -1), validate_args=False)
        super().__init__(self._dirichlet.batch_shape, validate_args=validate_args)

    concentration1 = property(lambda self: self._dirichlet.concentration[..., 0])
    concentration0 = property(lambda self: self._dirichlet.concentration[..., 1])
    mean = property(lambda self: self._dirichlet.mean[..., 0])
    mode = property(lambda self: self._dirichlet.mode[..., 0])
    variance = property(lambda self: self._dirichlet.mean.prod(-1) / (self._dirichlet._total[..., 0] + 1))
    _natural_params = property(lambda self: (self.concentration1, self.concentration0))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self._dirichlet.rsample(sample_shape)[..., 0]

    def log_prob(self, value: Tensor) -> Tensor:
        return self._dirichlet.log_prob(stack([self._checked(value), 1 - value], -1))

    def entropy(self) -> Tensor:
        return self._dirichlet.entropy()

    def _log_normalizer(self, *natural: Tensor) -> Tensor:
        return _log_beta(stack(natural, -1))
