"""Distributions of functions of draws."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, Self

from numtorch.autograd import no_grad
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions.distribution import Distribution, Shape, forwarded
from numtorch.distributions.independent import Independent
from numtorch.distributions.transforms import ComposeTransform, Transform
from numtorch.distributions.transforms._base import _over
from numtorch.distributions.utils import _sum_rightmost


class TransformedDistribution(Distribution):
    """Draws from `base_distribution`, passed through `transforms` in order."""

    arg_constraints: Any = {}

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | Sequence[Transform],
        validate_args: bool | None = None,
    ) -> None:
        self.transforms: Any = [transforms] if isinstance(transforms, Transform) else transforms
        if not isinstance(self.transforms, list) or not all(isinstance(each, Transform) for each in self.transforms):
            raise ValueError(f"TransformedDistribution(): expected a Transform or a list of them, got {transforms!r}")
        whole, base = ComposeTransform(self.transforms), base_distribution
        needed, event_dim, base_shape = whole.domain.event_dim, len(base.event_shape), base._extended_shape()
        if len(base_shape) < needed:
            raise ValueError(
                f"TransformedDistribution(): the transforms need {needed} dimensions, got {list(base_shape)}"
            )
        shape = whole.forward_shape(base_shape)
        if (broadcast := whole.inverse_shape(shape)) != base_shape:
            base = base.expand(broadcast[: len(broadcast) - event_dim])
        self.base_dist: Any = Independent(base, needed - event_dim) if needed > event_dim else base
        cut = len(shape) - whole.codomain.event_dim - max(event_dim - needed, 0)
        super().__init__(shape[:cut], shape[cut:], validate_args)

    has_rsample = forwarded("base_dist.has_rsample")

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        new = super().expand(batch_shape, _instance)
        base_shape = ComposeTransform(self.transforms).inverse_shape(new._extended_shape())
        new.base_dist = self.base_dist.expand(base_shape[: len(base_shape) - len(self.base_dist.event_shape)])
        return new

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> constraints.Constraint:
        return (
            _over(self.transforms[-1].codomain, len(self._event_shape)) if self.transforms else self.base_dist.support
        )

    def _forward(self, value: Tensor) -> Tensor:
        return functools.reduce(lambda x, transform: transform(x), self.transforms, value)

    def _flipped(self, probability: Tensor) -> Tensor:
        """A decreasing transform swaps the tails."""
        sign: Any = math.prod(transform.sign for transform in self.transforms)
        return probability if isinstance(sign, int) and sign == 1 else sign * (probability - 0.5) + 0.5

    @no_grad()
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self._forward(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self._forward(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        y, event_dim, stretch = self._checked(value), len(self._event_shape), []
        for transform in reversed(self.transforms):
            x, beyond = transform.inv(y), event_dim - transform.codomain.event_dim
            stretch.append(_sum_rightmost(transform.log_abs_det_jacobian(x, y), beyond))
            y, event_dim = x, beyond + transform.domain.event_dim
        base = _sum_rightmost(self.base_dist.log_prob(y), event_dim - len(self.base_dist.event_shape))
        return functools.reduce(operator.sub, stretch, base)

    def cdf(self, value: Tensor) -> Tensor:
        x = functools.reduce(lambda y, transform: transform.inv(y), reversed(self.transforms), value)
        if self._validate_args:
            self.base_dist._validate_sample(x)
        return self._flipped(self.base_dist.cdf(x))

    def icdf(self, value: Tensor) -> Tensor:
        return self._forward(self.base_dist.icdf(self._flipped(value)))
