"""Counts of repeated choices."""

from __future__ import annotations

import math

from numtorch.aten.factories.constants import ones_like
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions._chances import CategoricalChances
from numtorch.distributions.binomial import Binomial
from numtorch.distributions.distribution import Shape
from numtorch.distributions.utils import broadcast_all


class Multinomial(CategoricalChances):
    """How often each category is chosen in `total_count` draws. `log_prob` takes each value's own total."""

    def __init__(
        self,
        total_count: int = 1,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(total_count, int):
            raise NotImplementedError(
                f"Multinomial(): expected an int for total_count, got {type(total_count).__name__}"
            )
        self.total_count = total_count
        super().__init__(probs, logits, validate_args)

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> constraints.Constraint:
        return constraints.multinomial(self.total_count)

    mean = property(lambda self: self.total_count * self.probs)
    variance = property(lambda self: self.mean * (1 - self.probs))

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        chosen = self._draw_indices((self.total_count, *sample_shape)).movedim(0, -1)
        counts = chosen.new_zeros(self._extended_shape(sample_shape))
        return counts.scatter_add_(-1, chosen, ones_like(chosen)).to(self.probs.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        logits, value = broadcast_all(self.logits, self._checked(value))
        logits = logits.masked_fill((value == 0) & (logits == -math.inf), 0)
        return (value.sum(-1) + 1).lgamma() + (value * logits - (value + 1).lgamma()).sum(-1)

    def entropy(self) -> Tensor:
        marginals = Binomial(self.total_count, self.probs, validate_args=False)
        counts = marginals.enumerate_support(False)
        log_factorials = (marginals.log_prob(counts).exp() * (counts + 1).lgamma()).sum((0, -1))
        return self.total_count * self._choice_entropy() - math.lgamma(self.total_count + 1) + log_factorials
