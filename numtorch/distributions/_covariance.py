"""Covariance matrices, held as lower Cholesky factors that keep the batch shape that they were given in."""

from __future__ import annotations

import math
from typing import Any

from numtorch.aten.factories.ranges import eye
from numtorch.aten.linalg.triangular import cholesky_inverse, linalg_cholesky, linalg_solve_triangular
from numtorch.aten.memory.views import broadcast_shapes
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions.distribution import Distribution
from numtorch.distributions.utils import lazy_property


def half_log_det(factor: Tensor) -> Tensor:
    return factor.diagonal(0, -2, -1).log().sum(-1)


def whitened_square(factor: Tensor, columns: Tensor) -> Tensor:
    """The trace of `columns.mT @ inverse(covariance) @ columns`."""
    return linalg_solve_triangular(factor, columns, upper=False).square().sum((-2, -1))


def _batch_mahalanobis(factor: Tensor, vectors: Tensor) -> Tensor:
    """Vectors that share a factor become the columns of one system, so no factor is copied."""
    batch, size = broadcast_shapes(factor.shape[:-2], vectors.shape[:-1]), vectors.shape[-1]
    own = (1,) * (len(batch) + 2 - factor.ndim) + factor.shape[:-2]
    shared, kept = ([dim for dim in range(len(batch)) if (own[dim] == 1) == is_shared] for is_shared in (True, False))
    last = tuple(range(-len(shared), 0))
    columns = vectors.expand(*batch, size).movedim(shared, last)
    systems = math.prod(batch[dim] for dim in kept)
    solved = linalg_solve_triangular(
        factor.reshape(systems, size, size),
        columns.reshape(systems, size, math.prod(batch[dim] for dim in shared)),
        upper=False,
    )
    return solved.square().sum(1).view([batch[dim] for dim in kept + shared]).movedim(last, shared)


class Covariance(Distribution):
    """The three forms of a covariance. Those that were not given are computed on first use."""

    arg_constraints: Any = {
        "covariance_matrix": constraints.positive_definite,
        "precision_matrix": constraints.positive_definite,
        "scale_tril": constraints.lower_cholesky,
    }
    _unbroadcasted_scale_tril: Tensor

    def _given_matrix(self, *forms: Tensor | None) -> tuple[str, Tensor]:
        name, matrix = self._one_of(**dict(zip(Covariance.arg_constraints, forms, strict=True)))
        if matrix.ndim < 2:
            raise ValueError(f"{type(self).__name__}(): expected {name} to have at least 2 dimensions")
        return name, matrix

    def _factorize(self, name: str, matrix: Tensor) -> None:
        if name == "precision_matrix":  # reversed, its factor is upper triangular, so that the inverse is what we need
            transposed = linalg_cholesky(matrix.flip(-2, -1)).flip(-2, -1).mT
            identity = eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
            matrix = linalg_solve_triangular(transposed, identity, upper=False)
        self._unbroadcasted_scale_tril = linalg_cholesky(matrix) if name == "covariance_matrix" else matrix

    def _over_batch(self, matrix: Tensor) -> Tensor:
        return matrix.expand(*self._batch_shape, -1, -1)

    @lazy_property
    def scale_tril(self) -> Tensor:
        return self._over_batch(self._unbroadcasted_scale_tril)

    @lazy_property
    def covariance_matrix(self) -> Tensor:
        return self._over_batch(self._unbroadcasted_scale_tril @ self._unbroadcasted_scale_tril.mT)

    @lazy_property
    def precision_matrix(self) -> Tensor:
        return self._over_batch(cholesky_inverse(self._unbroadcasted_scale_tril))
