"""The half-Cauchy distribution."""

from __future__ import annotations

from numtorch.distributions._folded import Folded
from numtorch.distributions.cauchy import Cauchy
from numtorch.distributions.distribution import forwarded


class HalfCauchy(Folded):
    """The magnitude of a draw from `Cauchy(0, scale)`."""

    _whole = Cauchy

    mean = variance = forwarded("base_dist.variance")  # both infinite
