"""The Concrete, or Gumbel-softmax, distribution of Maddison, Mnih and Teh, and of Jang, Gu and Poole (2017)."""

from __future__ import annotations

import math

from numtorch.aten.tensor.construction import as_tensor
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions._chances import CategoricalChances
from numtorch.distributions.distribution import Shape, forwarded
from numtorch.distributions.transformed_distribution import TransformedDistribution
from numtorch.distributions.transforms import ExpTransform
from numtorch.distributions.utils import clamp_probs


class ExpRelaxedCategorical(CategoricalChances):
    """The logarithm of a draw from `RelaxedOneHotCategorical`."""

    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self,
        temperature: Tensor,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.temperature = temperature
        super().__init__(probs, logits, validate_args)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        waits = -clamp_probs(self._blank(self._param, sample_shape).uniform_()).log()
        return ((self.logits - waits.log()) / self.temperature).log_softmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        scores, count = self.logits - self._checked(value) * self.temperature, self._num_events
        log_temperature = as_tensor(self.temperature, dtype=scores.dtype, device=scores.device).log()
        return scores.log_softmax(-1).sum(-1) + math.lgamma(count) + (count - 1) * log_temperature


class RelaxedOneHotCategorical(TransformedDistribution):
    """Differentiable draws on the simplex, which tend to one-hot vectors as `temperature` falls to zero."""

    arg_constraints = CategoricalChances.arg_constraints
    support = constraints.simplex
    has_rsample = True

    def __init__(
        self,
        temperature: Tensor,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(
            ExpRelaxedCategorical(temperature, probs, logits, validate_args), ExpTransform(), validate_args
        )

    temperature, probs, logits = (forwarded(f"base_dist.{name}") for name in ("temperature", "probs", "logits"))
