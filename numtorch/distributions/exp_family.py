"""Families whose log-density is linear in their natural parameters."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from numtorch.autograd import enable_grad, grad, is_grad_enabled
from numtorch.core import Tensor
from numtorch.distributions.distribution import Distribution
from numtorch.distributions.utils import _sum_rightmost


class ExponentialFamily(Distribution):
    """log p(x) = <t(x), natural> - log_normalizer(natural) + k(x). Entropy and KL follow by differentiation."""

    _natural_params: Any = property(lambda self: self._missing("_natural_params"))
    _mean_carrier_measure: Any = property(lambda self: self._missing("_mean_carrier_measure"), doc="The mean of k.")

    def _log_normalizer(self, *natural_params: Any) -> Tensor:
        return self._missing("_log_normalizer()")

    def _tangent(self, others: Iterable[Tensor | float]) -> Tensor:
        """The plane that touches the log-normaliser at this distribution's natural parameters, at `others`."""
        own = self._natural_params
        is_recorded = is_grad_enabled() and any(each.requires_grad for each in own)
        with enable_grad():
            points = [each.clone() if each.requires_grad else each.clone().requires_grad_() for each in own]
            height = self._log_normalizer(*points)
            slopes = grad(height.sum(), points, create_graph=is_recorded)
        total = height if is_recorded else height.detach()
        for point, slope, other in zip(own, slopes, others, strict=True):
            total = total + _sum_rightmost((other - point) * slope, point.ndim - len(self._batch_shape))
        return total

    def entropy(self) -> Tensor:
        return self._tangent(0.0 for _ in self._natural_params) - self._mean_carrier_measure
