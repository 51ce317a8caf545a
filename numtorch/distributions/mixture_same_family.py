"""Mixtures of the members of one family."""

from __future__ import annotations

from typing import Any, Self

from numtorch.aten.memory.views import broadcast_shapes
from numtorch.autograd import no_grad
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions.categorical import Categorical
from numtorch.distributions.distribution import Distribution, Shape, forwarded


class MixtureSameFamily(Distribution):
    """`mixture_distribution` picks a component along the last batch dimension of `component_distribution`."""

    arg_constraints: Any = {}

    def __init__(
        self, mixture_distribution: Categorical, component_distribution: Distribution, validate_args: bool | None = None
    ) -> None:
        if not isinstance(mixture_distribution, Categorical) or not isinstance(component_distribution, Distribution):
            found = f"{type(mixture_distribution).__name__} and {type(component_distribution).__name__}"
            raise ValueError(f"MixtureSameFamily(): expected a Categorical and a Distribution, got {found}")
        weights, components = mixture_distribution.logits.shape, component_distribution.batch_shape
        pairs = zip(reversed(weights), reversed(components), strict=False)
        if weights[-1:] != components[-1:] or any(a != b and 1 not in (a, b) for a, b in pairs):
            raise ValueError(f"MixtureSameFamily(): weights {list(weights)} do not fit components {list(components)}")
        self._mixture_distribution, self._component_distribution = mixture_distribution, component_distribution
        self._component_dim = -1 - len(component_distribution.event_shape)
        super().__init__(components[:-1], component_distribution.event_shape, validate_args)

    mixture_distribution = forwarded("_mixture_distribution")
    component_distribution = forwarded("_component_distribution")
    mean = property(lambda self: self._average(self._component_distribution.mean))

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        new = super().expand(batch_shape, _instance)
        new._mixture_distribution = self._mixture_distribution.expand(batch_shape)
        new._component_distribution = self._expand_part(self._component_distribution, new.batch_shape)
        return new

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return constraints.MixtureSameFamilyConstraint(self._component_distribution.support)

    def _over_events(self, weights: Tensor) -> Tensor:
        return weights.view(*weights.shape, *[1] * len(self._event_shape))

    def _average(self, values: Tensor) -> Tensor:
        return (self._over_events(self._mixture_distribution.probs) * values).sum(self._component_dim)

    @property
    def variance(self) -> Tensor:
        offsets = self._component_distribution.mean - self.mean.unsqueeze(self._component_dim)
        return self._average(self._component_distribution.variance + offsets**2)

    @no_grad()
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """Each of the batch makes its own choice, even where they share their weights."""
        batch = broadcast_shapes(self._batch_shape, self._mixture_distribution.batch_shape)
        if batch != self._batch_shape:
            return self.expand(batch).sample(sample_shape)
        chosen = self._over_events(self._mixture_distribution.expand(batch).sample(sample_shape).unsqueeze(-1))
        draws, dim = self._component_distribution.sample(sample_shape), self._component_dim
        return draws.gather(dim, chosen.expand(*sample_shape, *batch, 1, *self._event_shape)).squeeze(dim)

    def log_prob(self, value: Tensor) -> Tensor:
        each = self._component_distribution.log_prob(self._checked(value).unsqueeze(self._component_dim))
        return (each + self._mixture_distribution.logits.log_softmax(-1)).logsumexp(-1)

    def cdf(self, value: Tensor) -> Tensor:
        each = self._component_distribution.cdf(value.unsqueeze(self._component_dim))
        return (each * self._mixture_distribution.probs).sum(-1)

    def __repr__(self) -> str:
        return f"MixtureSameFamily(\n  {self._mixture_distribution},\n  {self._component_distribution})"
