"""Estimating a weight's greatest singular value, for spectral normalisation (Miyato and others, 2018)."""

from __future__ import annotations

from typing import Any

from numtorch.autograd import no_grad
from numtorch.core import Tensor
from numtorch.nn.functional import normalize
from numtorch.nn.modules.conv import _ConvTransposeNd


def output_dim(module: Any, dim: int | None) -> int:
    return int(isinstance(module, _ConvTransposeNd)) if dim is None else dim


def checked_count(count: int) -> int:
    if count < 1:
        raise ValueError(f"spectral_norm(): expected n_power_iterations of at least 1, got {count}")
    return count


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    return weight.movedim(dim, 0).reshape(weight.size(dim), -1)


def first_guesses(matrix: Tensor, eps: float) -> list[Tensor]:
    """For the left and the right singular vector."""
    return [normalize(matrix.new_empty(size).normal_(), dim=0, eps=eps) for size in matrix.shape]


@no_grad()
def iterate(matrix: Tensor, left: Tensor, right: Tensor, count: int, eps: float) -> None:
    """Improve both vectors in place, `left` first."""
    for _ in range(count):
        left.copy_(normalize(matrix @ right, dim=0, eps=eps))
        right.copy_(normalize(matrix.mH @ left, dim=0, eps=eps))


def singular_value(matrix: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """From copies of the vectors: a second call may improve them before the first one's backward pass."""
    return left.clone().vdot(matrix @ right.clone())
