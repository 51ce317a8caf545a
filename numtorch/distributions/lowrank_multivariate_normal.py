"""Normal vectors whose covariance is a diagonal plus a matrix of low rank."""

from __future__ import annotations

from numtorch.aten.factories.ranges import eye
from numtorch.aten.linalg.triangular import linalg_cholesky, linalg_solve_triangular
from numtorch.aten.memory.views import broadcast_shapes
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions._covariance import _batch_mahalanobis, half_log_det
from numtorch.distributions.distribution import Shape
from numtorch.distributions.multivariate_normal import Gaussian, _batch_mv
from numtorch.distributions.utils import lazy_property


def _plus_identity(matrices: Tensor) -> Tensor:
    return matrices + eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)


class LowRankMultivariateNormal(Gaussian):
    """The covariance is `cov_factor @ cov_factor.mT + diag(cov_diag)`. By Woodbury's identity, it is never formed."""

    arg_constraints = {
        "loc": constraints.real_vector,
        "cov_factor": constraints.independent(constraints.real, 2),
        "cov_diag": constraints.independent(constraints.positive, 1),
    }

    def __init__(self, loc: Tensor, cov_factor: Tensor, cov_diag: Tensor, validate_args: bool | None = None) -> None:
        found = f"LowRankMultivariateNormal(): shapes {[list(each.shape) for each in (loc, cov_factor, cov_diag)]}"
        if not loc.ndim or not loc.shape[-1:] == cov_factor.shape[-2:-1] == cov_diag.shape[-1:]:
            raise ValueError(f"{found} are not [..., n], [..., n, rank] and [..., n]")
        try:
            shape = broadcast_shapes(loc.shape, cov_factor.shape[:-1], cov_diag.shape)
        except RuntimeError:
            raise ValueError(f"{found} do not broadcast") from None
        self.loc, self.cov_diag = loc.expand(shape), cov_diag.expand(shape)
        self.cov_factor = cov_factor.expand(*shape, -1)
        super().__init__(shape[:-1], shape[-1:], validate_args)
        self._factor, self._diagonal, self._scaled = cov_factor, cov_diag, cov_factor.mT / cov_diag.unsqueeze(-2)
        self._capacitance_tril = linalg_cholesky(_plus_identity(self._scaled @ cov_factor))

    _half_log_det = property(lambda self: half_log_det(self._capacitance_tril) + 0.5 * self._diagonal.log().sum(-1))
    variance = property(lambda self: (self._factor.square().sum(-1) + self._diagonal).expand(self.loc.shape))

    def _correction(self) -> Tensor:
        """The precision is `diag(1 / cov_diag) - correction.mT @ correction`."""
        return linalg_solve_triangular(self._capacitance_tril, self._scaled, upper=False)

    def _mahalanobis(self, vectors: Tensor) -> Tensor:
        projected = _batch_mahalanobis(self._capacitance_tril, _batch_mv(self._scaled, vectors))
        return (vectors.square() / self._diagonal).sum(-1) - projected

    @lazy_property
    def scale_tril(self) -> Tensor:
        deviations = self._diagonal.sqrt().unsqueeze(-1)
        whitened = self._factor / deviations  # so that no eigenvalue is below 1
        return (deviations * linalg_cholesky(_plus_identity(whitened @ whitened.mT))).expand(*self.loc.shape, -1)

    @lazy_property
    def covariance_matrix(self) -> Tensor:
        return (self._factor @ self._factor.mT + self._diagonal.diag_embed()).expand(*self.loc.shape, -1)

    @lazy_property
    def precision_matrix(self) -> Tensor:
        correction = self._correction()
        return ((1 / self._diagonal).diag_embed() - correction.mT @ correction).expand(*self.loc.shape, -1)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        shared = self.loc.new_empty(*sample_shape, *self._batch_shape, self._factor.shape[-1]).normal_()
        own = self._blank(self.loc, sample_shape).normal_()
        return self.loc + _batch_mv(self._factor, shared) + self._diagonal.sqrt() * own
