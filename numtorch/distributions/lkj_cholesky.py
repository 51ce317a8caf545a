"""The distribution of Lewandowski, Kurowicka and Joe (2009)."""

from __future__ import annotations

import math

from numtorch.aten.factories.ranges import arange
from numtorch.aten.memory.views import broadcast_tensors
from numtorch.aten.random.gamma import _sample_dirichlet
from numtorch.aten.shape.cat import stack
from numtorch.aten.shape.padding import constant_pad_nd
from numtorch.autograd import no_grad
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions.distribution import Distribution, Shape
from numtorch.distributions.utils import broadcast_all


class LKJCholesky(Distribution):
    """Cholesky factors of `dim` by `dim` correlation matrices, whose density is `det ** (concentration - 1)`."""

    arg_constraints = {"concentration": constraints.positive}
    support = constraints.corr_cholesky

    def __init__(self, dim: int, concentration: Tensor | float = 1.0, validate_args: bool | None = None) -> None:
        if dim < 2:
            raise ValueError(f"LKJCholesky(): expected dim of at least 2, got {dim}")
        self.dim, (self.concentration,) = dim, broadcast_all(concentration)
        super().__init__(self.concentration.shape, (dim, dim), validate_args)

    def _rows(self) -> tuple[Tensor, Tensor]:
        """For each row but the first, the parameters of the beta distribution of 1 less its diagonal's square."""
        half = arange(1, self.dim, dtype=self.concentration.dtype, device=self.concentration.device) / 2
        return half, self.concentration.unsqueeze(-1) + (self.dim - 1) / 2 - half

    @no_grad()
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """By the onion method: a length and a uniform direction for the part of each row below the diagonal."""
        shares = stack(broadcast_tensors(*self._rows()), -1)
        off, on = _sample_dirichlet(shares.expand(*sample_shape, *shares.shape)).sqrt().unbind(-1)
        directions = self._blank(self.concentration, sample_shape).normal_().tril(-1)[..., 1:, :]
        below = directions * (off / directions.norm(dim=-1)).unsqueeze(-1)
        return constant_pad_nd(below, (0, 0, 1, 0)) + constant_pad_nd(on, (1, 0), 1).diag_embed()

    def log_prob(self, value: Tensor) -> Tensor:
        a, b = self._rows()
        log_area = a * math.log(math.pi) + b.lgamma() - (a + b).lgamma()
        log_diagonal = self._checked(value).diagonal(0, -2, -1)[..., 1:].log()
        return (2 * (b - 1) * log_diagonal - log_area).sum(-1)
