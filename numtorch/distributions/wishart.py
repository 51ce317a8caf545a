"""The Wishart distribution."""

from __future__ import annotations

import math
import warnings

from numtorch.aten.factories.ranges import arange
from numtorch.aten.memory.views import broadcast_shapes
from numtorch.aten.pointwise.arithmetic import where
from numtorch.aten.random.gamma import _standard_gamma
from numtorch.aten.shape.grids import tril_indices
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions._covariance import Covariance, half_log_det
from numtorch.distributions.distribution import Shape
from numtorch.distributions.exp_family import ExponentialFamily

_LOG_2 = math.log(2)


class Wishart(Covariance, ExponentialFamily):
    """The sum of the outer products of `df` centred normal vectors with this covariance."""

    support = constraints.positive_definite
    has_rsample = True
    _mean_carrier_measure = 0

    def __init__(
        self,
        df: Tensor | float,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, matrix = self._given_matrix(covariance_matrix, precision_matrix, scale_tril)
        df, size = df if isinstance(df, Tensor) else matrix.new_tensor(df), matrix.shape[-1]
        if not (~(df <= size - 1))._is_all_true():
            raise ValueError(f"Wishart(): expected df above {size - 1}, got {df}")
        if not (~(df < size))._is_all_true():
            warnings.warn(f"Wishart(): with df below {size}, samples are often singular after rounding", stacklevel=2)
        batch = broadcast_shapes(df.shape, matrix.shape[:-2])
        self.df, vars(self)[name] = df.expand(batch), matrix.expand(*batch, -1, -1)
        super().__init__(batch, matrix.shape[-2:], validate_args)
        self._factorize(name, matrix)

    _size = property(lambda self: self._event_shape[-1])
    arg_constraints = property(
        lambda self: {**Covariance.arg_constraints, "df": constraints.greater_than(self._size - 1)}
    )
    mean = property(lambda self: self.df[..., None, None] * self.covariance_matrix)
    _natural_params = property(lambda self: (-self.precision_matrix / 2, (self.df - self._size - 1) / 2))

    @property
    def mode(self) -> Tensor:
        excess = self.df - self._size - 1
        return excess.masked_fill(excess <= 0, math.nan)[..., None, None] * self.covariance_matrix

    @property
    def variance(self) -> Tensor:
        diagonal = self.covariance_matrix.diagonal(0, -2, -1)
        return self.df[..., None, None] * (self.covariance_matrix**2 + diagonal.unsqueeze(-1) * diagonal.unsqueeze(-2))

    def _halves(self) -> Tensor:
        """(df - i) / 2, for each row i."""
        return (self.df.unsqueeze(-1) - arange(self._size, device=self.df.device)) / 2

    def _bartlett_sampling(self, sample_shape: Shape = ()) -> Tensor:
        like, size = self._unbroadcasted_scale_tril, self._size
        shape = self._extended_shape(sample_shape)
        squares = 2 * _standard_gamma(self._halves().to(like.dtype).expand(shape[:-1]))
        below, (rows, columns) = like.new_zeros(shape), tril_indices(size, size, -1, device=like.device)
        below[..., rows, columns] = like.new_empty((*shape[:-2], len(rows))).normal_()
        factor = self._unbroadcasted_scale_tril @ (below + squares.sqrt().diag_embed())
        return factor @ factor.mT

    def rsample(self, sample_shape: Shape = (), max_try_correction: int | None = None) -> Tensor:
        """Samples that rounding makes singular are drawn again, up to `max_try_correction` times (by default, 10)."""
        sample = self._bartlett_sampling(sample_shape)
        for _ in range(10 if max_try_correction is None else max_try_correction):
            if (is_valid := self.support.check(sample)).all():
                break
            sample = where(is_valid[..., None, None], sample, self._bartlett_sampling(sample_shape))
        return sample

    def _log_area(self) -> Tensor:
        per_degree = half_log_det(self._unbroadcasted_scale_tril) + self._size * _LOG_2 / 2
        return self.df * per_degree + (self.df / 2).mvlgamma(self._size)

    def log_prob(self, value: Tensor) -> Tensor:
        trace = (self.precision_matrix * self._checked(value).mT).sum((-2, -1))
        return ((self.df - self._size - 1) * value.slogdet()[1] - trace) / 2 - self._log_area()

    def entropy(self) -> Tensor:
        mean_log_det = self._halves().digamma().sum(-1) + self._size * _LOG_2 + 2 * half_log_det(self.scale_tril)
        return self._log_area() + (self.df * self._size - (self.df - self._size - 1) * mean_log_det) / 2

    def _log_normalizer(self, *natural: Tensor) -> Tensor:
        half_df = natural[1] + (self._size + 1) / 2
        return half_df.mvlgamma(self._size) - half_df * (-natural[0]).slogdet()[1]
