"""Transforms of vectors and matrices."""

from __future__ import annotations

import math
from typing import ClassVar

from numtorch.aten.factories.ranges import arange, eye
from numtorch.aten.linalg.triangular import linalg_cholesky
from numtorch.aten.pointwise.activations import log_sigmoid
from numtorch.aten.shape.padding import constant_pad_nd
from numtorch.core import Size, Tensor
from numtorch.distributions import constraints
from numtorch.distributions.distribution import Shape
from numtorch.distributions.transforms._base import ComparedByValue, Transform
from numtorch.distributions.transforms._elementwise import TanhTransform, _clipped_sigmoid
from numtorch.distributions.utils import tril_matrix_to_vec, vec_to_tril_matrix
from numtorch.dtypes import finfo


def _split(transform: Transform, shape: Shape, event_dim: int) -> tuple[Size, Size]:
    if len(shape) < event_dim:
        raise ValueError(f"{type(transform).__name__}: expected at least {event_dim} dimensions, got {list(shape)}")
    return Size(shape[: len(shape) - event_dim]), Size(shape[len(shape) - event_dim :])


def _before(running: Tensor, start: float) -> Tensor:
    """A running sum or product that leaves out each place's own element."""
    return constant_pad_nd(running[..., :-1], (1, 0), start)


class ReshapeTransform(Transform):
    """Events of `in_shape` become events of `out_shape`."""

    bijective = True

    def __init__(self, in_shape: Shape, out_shape: Shape, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.in_shape, self.out_shape = Size(in_shape), Size(out_shape)
        if self.in_shape.numel() != self.out_shape.numel():
            raise ValueError(f"ReshapeTransform(): {list(in_shape)} and {list(out_shape)} differ in size")
        self.domain, self.codomain = (constraints.independent(constraints.real, len(s)) for s in (in_shape, out_shape))

    def _batch(self, shape: Shape, expected: Size) -> Size:
        batch, event = _split(self, shape, len(expected))
        if event != expected:
            raise ValueError(f"ReshapeTransform: expected a shape that ends in {list(expected)}, got {list(shape)}")
        return batch

    def forward_shape(self, shape: Shape) -> Shape:
        return self._batch(shape, self.in_shape) + self.out_shape

    def inverse_shape(self, shape: Shape) -> Shape:
        return self._batch(shape, self.out_shape) + self.in_shape

    def _call(self, x: Tensor) -> Tensor:
        return x.reshape(self.forward_shape(x.shape))

    def _inverse(self, y: Tensor) -> Tensor:
        return y.reshape(self.inverse_shape(y.shape))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(self._batch(x.shape, self.in_shape))


class _ToSimplex(ComparedByValue):
    domain, codomain = constraints.real_vector, constraints.simplex
    _growth: ClassVar[int]

    def forward_shape(self, shape: Shape) -> Shape:
        batch, (size,) = _split(self, shape, 1)
        return Size((*batch, size + self._growth))

    def inverse_shape(self, shape: Shape) -> Shape:
        batch, (size,) = _split(self, shape, 1)
        return Size((*batch, size - self._growth))


class SoftmaxTransform(_ToSimplex):
    """y = softmax(x). It is not one to one, but suits optimisers."""

    _growth = 0

    def _call(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()


class StickBreakingTransform(_ToSimplex):
    """Each of n numbers takes a share of what the earlier ones left. Zeros give n + 1 equal probabilities."""

    bijective, _growth = True, 1

    @staticmethod
    def _offsets(x: Tensor) -> Tensor:
        return arange(x.shape[-1], 0, -1, dtype=x.dtype, device=x.device).log()

    def _call(self, x: Tensor) -> Tensor:
        shares = _clipped_sigmoid(x - self._offsets(x))
        return constant_pad_nd(shares, (0, 1), 1) * constant_pad_nd((1 - shares).cumprod(-1), (1, 0), 1)

    def _inverse(self, y: Tensor) -> Tensor:
        taken = y[..., :-1]
        left = (1 - taken.cumsum(-1)).clamp(min=finfo(y.dtype).tiny)
        return taken.log() - left.log() + self._offsets(taken)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (log_sigmoid(self._offsets(x) - x) + y[..., :-1].log()).sum(-1)


class LowerCholeskyTransform(ComparedByValue):
    """The lower triangle, with the exponential of the diagonal."""

    domain, codomain = constraints.independent(constraints.real, 2), constraints.lower_cholesky

    def _call(self, x: Tensor) -> Tensor:
        return x.tril(-1) + x.diagonal(0, -2, -1).exp().diag_embed()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.tril(-1) + y.diagonal(0, -2, -1).log().diag_embed()


class PositiveDefiniteTransform(ComparedByValue):
    """The matrix whose Cholesky factor `LowerCholeskyTransform` gives."""

    domain, codomain = LowerCholeskyTransform.domain, constraints.positive_definite

    def _call(self, x: Tensor) -> Tensor:
        factor = LowerCholeskyTransform()(x)
        return factor @ factor.mT

    def _inverse(self, y: Tensor) -> Tensor:
        return LowerCholeskyTransform().inv(linalg_cholesky(y))


class CorrCholeskyTransform(Transform):
    """From n (n - 1) / 2 numbers to the Cholesky factor of a correlation matrix.

    The tanh of each is the signed share that its element takes of what is left of the row's unit length.
    """

    domain, codomain = constraints.real_vector, constraints.corr_cholesky
    bijective = True

    def _call(self, x: Tensor) -> Tensor:
        margin = finfo(x.dtype).eps
        shares = vec_to_tril_matrix(x.tanh().clamp(margin - 1, 1 - margin), -1)
        identity = eye(shares.shape[-1], dtype=x.dtype, device=x.device)
        return (shares + identity) * _before((1 - shares**2).sqrt().cumprod(-1), 1)

    @staticmethod
    def _squares_left(y: Tensor) -> Tensor:
        return tril_matrix_to_vec(1 - _before(y.square().cumsum(-1), 0), -1)

    def _inverse(self, y: Tensor) -> Tensor:
        return (tril_matrix_to_vec(y, -1) * self._squares_left(y).rsqrt()).atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (0.5 * self._squares_left(y).log() + TanhTransform().log_abs_det_jacobian(x, y)).sum(-1)

    def forward_shape(self, shape: Shape) -> Shape:
        batch, (count,) = _split(self, shape, 1)
        size = math.isqrt(2 * count) + 1
        if size * (size - 1) != 2 * count:
            raise ValueError(f"CorrCholeskyTransform: {count} elements do not fill a triangle")
        return Size((*batch, size, size))

    def inverse_shape(self, shape: Shape) -> Shape:
        batch, (rows, columns) = _split(self, shape, 2)
        if rows != columns:
            raise ValueError(f"CorrCholeskyTransform: expected square matrices, got {list(shape)}")
        return Size((*batch, rows * (rows - 1) // 2))
