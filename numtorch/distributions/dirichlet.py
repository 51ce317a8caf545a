"""The Dirichlet distribution."""

from __future__ import annotations

from numtorch.aten.factories.ranges import eye
from numtorch.aten.pointwise.arithmetic import where
from numtorch.aten.pointwise.logarithms import xlogy
from numtorch.aten.random.gamma import _sample_dirichlet
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions.distribution import Shape
from numtorch.distributions.exp_family import ExponentialFamily


def _log_beta(concentration: Tensor) -> Tensor:
    return concentration.lgamma().sum(-1) - concentration.sum(-1).lgamma()


class Dirichlet(ExponentialFamily):
    """Vectors of probabilities, with a density proportional to the product of `x ** (concentration - 1)`."""

    arg_constraints = {"concentration": constraints.independent(constraints.positive, 1)}
    support = constraints.simplex
    has_rsample = True

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        if not concentration.ndim:
            raise ValueError("Dirichlet(): expected concentration to have at least 1 dimension")
        self.concentration = concentration
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)

    _total = property(lambda self: self.concentration.sum(-1, True))
    _mean_log = property(lambda self: self.concentration.digamma() - self._total.digamma())
    mean = property(lambda self: self.concentration / self._total)
    variance = property(lambda self: self.mean * (1 - self.mean) / (self._total + 1))
    _natural_params = property(lambda self: (self.concentration,))

    @property
    def mode(self) -> Tensor:
        """Where every corner has an infinite density, the first corner."""
        excess = (self.concentration - 1).clamp(min=0)
        corner = eye(1, self._event_shape[0], dtype=excess.dtype, device=excess.device)[0]
        weights = where((self.concentration < 1).all(-1, True), corner, excess)
        return weights / weights.sum(-1, True)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return _sample_dirichlet(self.concentration.expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        return xlogy(self.concentration - 1, self._checked(value)).sum(-1) - _log_beta(self.concentration)

    def entropy(self) -> Tensor:
        return _log_beta(self.concentration) - ((self.concentration - 1) * self._mean_log).sum(-1)

    def _log_normalizer(self, *natural: Tensor) -> Tensor:
        return _log_beta(natural[0])
