"""The von Mises distribution."""

from __future__ import annotations

import math

from numtorch.aten.pointwise.arithmetic import where
from numtorch.aten.special.bessel import special_i0e, special_i1e
from numtorch.autograd import no_grad
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions.distribution import Distribution, Shape, forwarded


class VonMises(Distribution):
    """Angles, with a density proportional to `exp(concentration * cos(x - loc))`. The variance is the circular one."""

    arg_constraints = {"loc": constraints.real, "concentration": constraints.positive}
    support = constraints.real
    loc: Tensor
    concentration: Tensor

    def __init__(self, loc: Tensor | float, concentration: Tensor | float, validate_args: bool | None = None) -> None:
        self._broadcast_parameters(validate_args, loc=loc, concentration=concentration)

    mean = mode = forwarded("loc")
    variance = property(lambda self: 1 - special_i1e(self.concentration) / special_i0e(self.concentration))

    @no_grad()
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """In [-pi, pi), by Best and Fisher's rejection (1979) from a wrapped Cauchy distribution, in float64."""
        shape, kappa = self._extended_shape(sample_shape), self.concentration.double()
        tau = 1 + (1 + 4 * kappa**2).sqrt()
        rho = 2 * kappa / (tau + (2 * tau).sqrt())
        r = (1 + rho**2) / (2 * rho)
        # The limits, at which no proposal would ever be accepted.
        angle = kappa.new_zeros(shape).masked_fill(~(kappa > 0), math.nan)
        is_done = (~(r.isfinite() & (kappa > 0))).expand(shape)
        while not is_done.is_meta and not is_done.all():
            turn, height, side = kappa.new_empty(3, *shape).uniform_()
            z = (math.pi * turn).cos()
            cosine = (1 + r * z) / (r + z)
            c = kappa * (r - cosine)
            is_accepted = (c * (2 - c) > height) | ((c / height).log() + 1 >= c) | (c == 0)
            angle = where(is_accepted, (side - 0.5).sign() * cosine.acos(), angle)
            is_done = is_done | is_accepted
        return ((angle + math.pi + self.loc) % math.tau - math.pi).to(self.loc.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        drop = 2 * ((self._checked(value) - self.loc) / 2).sin() ** 2
        return -self.concentration * drop - (math.tau * special_i0e(self.concentration)).log()
