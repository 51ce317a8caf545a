"""The half-normal distribution."""

from __future__ import annotations

import math

from numtorch.distributions._folded import Folded
from numtorch.distributions.normal import Normal


class HalfNormal(Folded):
    """The magnitude of a draw from `Normal(0, scale)`."""

    _whole = Normal

    mean = property(lambda self: self.scale * math.sqrt(2 / math.pi))
    variance = property(lambda self: self.scale**2 * (1 - 2 / math.pi))
