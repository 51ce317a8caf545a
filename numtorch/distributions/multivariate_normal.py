"""The normal distribution of vectors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numtorch.aten.memory.views import broadcast_shapes
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions._covariance import Covariance, _batch_mahalanobis, half_log_det
from numtorch.distributions.distribution import Distribution, Shape, forwarded
from numtorch.distributions.normal import LOG_TAU


def _batch_mv(matrices: Tensor, vectors: Tensor) -> Tensor:
    return vectors @ matrices.mT if matrices.ndim == 2 else (matrices @ vectors.unsqueeze(-1)).squeeze(-1)


class Gaussian(Distribution):
    """A subclass says how to multiply by its inverse covariance."""

    support = constraints.real_vector
    has_rsample = True
    loc: Tensor
    _half_log_det: Any
    _mahalanobis: Callable[..., Tensor]

    mean = mode = forwarded("loc")

    def log_prob(self, value: Tensor) -> Tensor:
        distance = self._mahalanobis(self._checked(value) - self.loc)
        return -0.5 * (distance + self._event_shape[0] * LOG_TAU) - self._half_log_det

    def entropy(self) -> Tensor:
        return (self._half_log_det + self._event_shape[0] * (1 + LOG_TAU) / 2).expand(self._batch_shape)


class MultivariateNormal(Covariance, Gaussian):
    """Gaussian vectors. `scale_tril`, the covariance's Cholesky factor, is the cheapest of the three forms."""

    arg_constraints = {"loc": constraints.real_vector, **Covariance.arg_constraints}

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, matrix = self._given_matrix(covariance_matrix, precision_matrix, scale_tril)
        if not loc.ndim or loc.shape[-1] not in (1, matrix.shape[-1]):
            raise ValueError(f"MultivariateNormal(): loc {list(loc.shape)} does not fit {name} {list(matrix.shape)}")
        batch = broadcast_shapes(loc.shape[:-1], matrix.shape[:-2])
        self.loc, vars(self)[name] = loc.expand(*batch, matrix.shape[-1]), matrix.expand(*batch, -1, -1)
        super().__init__(batch, matrix.shape[-1:], validate_args)
        self._factorize(name, matrix)

    variance = property(lambda self: self._unbroadcasted_scale_tril.square().sum(-1).expand(self.loc.shape))
    _half_log_det = property(lambda self: half_log_det(self._unbroadcasted_scale_tril))

    def _mahalanobis(self, vectors: Tensor) -> Tensor:
        return _batch_mahalanobis(self._unbroadcasted_scale_tril, vectors)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.loc + _batch_mv(self._unbroadcasted_scale_tril, self._blank(self.loc, sample_shape).normal_())
