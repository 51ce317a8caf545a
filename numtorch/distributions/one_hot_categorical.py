"""One choice among several, as a vector."""

from __future__ import annotations

from numtorch.aten.factories.ranges import eye
from numtorch.aten.nn.cross_entropy import one_hot
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions._chances import CategoricalChances
from numtorch.distributions.distribution import Shape, forwarded


class OneHotCategorical(CategoricalChances):
    """A vector of zeros, with a 1 for the chosen category."""

    support = constraints.one_hot
    has_enumerate_support = True

    mean = forwarded("probs")
    mode = property(lambda self: one_hot(self.probs.argmax(-1), self._num_events).to(self.probs.dtype))
    variance = property(lambda self: self.probs * (1 - self.probs))

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return one_hot(self._draw_indices(sample_shape), self._num_events).to(self.probs.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_mass(self._checked(value).max(-1)[1])

    def entropy(self) -> Tensor:
        return self._choice_entropy()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(eye(self._num_events, dtype=self._param.dtype, device=self._param.device), expand)


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """The same draws, which `rsample` gives the gradient of `probs` (Bengio and others, 2013)."""

    has_rsample = True

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.sample(sample_shape) + (self.probs - self.probs.detach())
