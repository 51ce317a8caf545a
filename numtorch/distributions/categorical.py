"""One choice among several, as an index."""

from __future__ import annotations

import math

from numtorch.aten.factories.ranges import arange
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions._chances import CategoricalChances
from numtorch.distributions.distribution import Shape


class Categorical(CategoricalChances):
    """An index into the last dimension of `probs` or `logits`."""

    has_enumerate_support = True
    _events_are_vectors = False

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self._num_events - 1)

    mean = variance = property(lambda self: self._param.new_full(self._batch_shape, math.nan))
    mode = property(lambda self: self.probs.argmax(-1))

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self._draw_indices(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_mass(self._checked(value))

    def entropy(self) -> Tensor:
        return self._choice_entropy()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(arange(self._num_events, device=self._param.device), expand)
