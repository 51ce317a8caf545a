"""The binary Concrete distribution of Maddison, Mnih and Teh (2017)."""

from __future__ import annotations

from numtorch.aten.pointwise.activations import log_sigmoid
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions._chances import BinaryChances
from numtorch.distributions.distribution import Shape, forwarded
from numtorch.distributions.transformed_distribution import TransformedDistribution
from numtorch.distributions.transforms import SigmoidTransform
from numtorch.distributions.utils import broadcast_all, probs_to_logits


class LogitRelaxedBernoulli(BinaryChances):
    """The logit of a draw from `RelaxedBernoulli`."""

    support = constraints.real

    def __init__(
        self,
        temperature: Tensor,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.temperature = temperature
        super().__init__(probs, logits, validate_args)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = probs_to_logits(self._blank(self._param, sample_shape).uniform_(), is_binary=True)
        return (noise + probs_to_logits(self.probs, is_binary=True)) / self.temperature

    def log_prob(self, value: Tensor) -> Tensor:
        noise = self._checked(value) * self.temperature - self.logits
        return broadcast_all(self.temperature, noise)[0].log() + log_sigmoid(noise) + log_sigmoid(-noise)


class RelaxedBernoulli(TransformedDistribution):
    """Differentiable draws in (0, 1), which tend to Bernoulli's as `temperature` falls to zero."""

    arg_constraints = BinaryChances.arg_constraints
    support = constraints.unit_interval
    has_rsample = True

    def __init__(
        self,
        temperature: Tensor,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(
            LogitRelaxedBernoulli(temperature, probs, logits, validate_args), SigmoidTransform(), validate_args
        )

    temperature, probs, logits = (forwarded(f"base_dist.{name}") for name in ("temperature", "probs", "logits"))
