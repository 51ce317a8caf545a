"""Ready-made parametrizations: orthogonal matrices, weight norm and spectral norm."""

from __future__ import annotations

import functools
from typing import Any

from numtorch.aten.factories.ranges import eye
from numtorch.aten.linalg.qr import linalg_householder_product
from numtorch.aten.linalg.solving import linalg_solve
from numtorch.aten.nn.layer_norm import _weight_norm, norm_except_dim
from numtorch.aten.shape.cat import cat
from numtorch.aten.shape.padding import constant_pad_nd
from numtorch.core import Tensor
from numtorch.nn.functional import normalize
from numtorch.nn.init import _orthonormalized
from numtorch.nn.modules.module import Module
from numtorch.nn.utils import _power_iteration as power
from numtorch.nn.utils.parametrize import register_parametrization

__all__ = ["orthogonal", "spectral_norm", "weight_norm"]

_FIRST_ITERATIONS = 15


def _weight(op: str, module: Module, name: str) -> Tensor:
    if not isinstance(weight := getattr(module, name, None), Tensor):
        raise ValueError(f"{op}(): {type(module).__name__} has no parameter or buffer {name!r}")
    return weight


def _skew(tall: Tensor) -> Tensor:
    lower = constant_pad_nd(tall.tril(), (0, tall.shape[-2] - tall.shape[-1]))
    return lower - lower.mH


def _cayley(tall: Tensor) -> Tensor:
    half, identity = _skew(tall) / 2, eye(tall.shape[-2], dtype=tall.dtype, device=tall.device)
    return linalg_solve(identity - half, identity + half)


def _householder(tall: Tensor) -> Tensor:
    """The reflectors lie below the diagonal. On it are the columns' signs, which are not trained."""
    reflectors, signs = tall.tril(-1), tall.diagonal(0, -2, -1).int()
    return linalg_householder_product(reflectors, 2 / (1 + reflectors.square().sum(-2))) * signs.unsqueeze(-2)


# From any tall matrix to one whose columns are orthonormal. Minus the identity becomes the identity.
_MAPS = {"matrix_exp": lambda tall: _skew(tall).matrix_exp(), "cayley": _cayley, "householder": _householder}


class _Orthogonal(Module):
    def __init__(self, weight: Tensor, orthogonal_map: str, *, use_trivialization: bool = True) -> None:
        super().__init__()
        self.shape, self.orthogonal_map = weight.shape, orthogonal_map
        if use_trivialization:
            self.register_buffer("base", None)

    def _turned(self, matrix: Tensor) -> Tensor:
        """A wide weight is handled as its transpose."""
        return matrix.mT if self.shape[-2] < self.shape[-1] else matrix

    def forward(self, X: Tensor) -> Tensor:
        columns = _MAPS[self.orthogonal_map](self._turned(X))[..., : min(self.shape[-2:])]
        return self._turned(self.base @ columns if hasattr(self, "base") else columns)

    def right_inverse(self, Q: Tensor) -> Tensor:
        if Q.shape != self.shape:
            raise ValueError(f"orthogonal(): expected shape {list(self.shape)}, got {list(Q.shape)}")
        tall = self._turned(Q.detach())
        if hasattr(self, "base"):
            filler = tall.new_empty(*tall.shape[:-1], tall.shape[-2] - tall.shape[-1]).normal_()
            self.base = _orthonormalized(cat([tall, filler], -1))
            start = Q.new_zeros(Q.shape)
            start.diagonal(0, -2, -1).fill_(-1)
            return start
        if self.orthogonal_map != "householder":
            raise NotImplementedError(f"orthogonal(): assigning through {self.orthogonal_map} needs use_trivialization")
        reflectors, scales = tall.geqrf()
        diagonal = reflectors.diagonal(0, -2, -1)
        diagonal.copy_(diagonal.sign().where(scales != 0, -diagonal.sign()))  # where LAPACK reflects nothing, we do
        return self._turned(reflectors)


def orthogonal(
    module: Any, name: str = "weight", orthogonal_map: str | None = None, *, use_trivialization: bool = True
) -> Any:
    """Keep the columns of a matrix orthonormal, or the rows of a wide one.

    `orthogonal_map` is "matrix_exp" (the default if it is square or complex), "cayley" or "householder". With
    `use_trivialization`, the map turns a square buffer `base`, which starts as the weight made orthonormal.
    """
    weight = _weight("orthogonal", module, name)
    if weight.ndim < 2:
        raise ValueError(f"orthogonal(): expected at least 2 dimensions, got shape {list(weight.shape)}")
    if orthogonal_map is None:
        orthogonal_map = "matrix_exp" if weight.shape[-2] == weight.shape[-1] or weight.is_complex() else "householder"
    if orthogonal_map not in _MAPS or (orthogonal_map == "householder" and weight.is_complex()):
        raise ValueError(f"orthogonal(): there is no map {orthogonal_map!r} for {weight.dtype}")
    parametrization = _Orthogonal(weight, orthogonal_map, use_trivialization=use_trivialization)
    return register_parametrization(module, name, parametrization, unsafe=True)


class _WeightNorm(Module):
    def __init__(self, dim: int | None = 0) -> None:
        super().__init__()
        self.dim = -1 if dim is None else dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return _weight_norm(weight_v, weight_g, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return norm_except_dim(weight, 2, self.dim), weight


def _rename_older_keys(name: str, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    keys = [f"{prefix}{name}_g", f"{prefix}{name}_v"]
    for number, key in enumerate(keys if state_dict.keys() >= set(keys) else ()):
        state_dict[f"{prefix}parametrizations.{name}.original{number}"] = state_dict.pop(key)


def weight_norm(module: Any, name: str = "weight", dim: int | None = 0) -> Any:
    """Train a weight as lengths, one along `dim`, and directions. It also loads what `nn.utils.weight_norm` saved."""
    register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module._register_load_state_dict_pre_hook(functools.partial(_rename_older_keys, name))
    return module


class _SpectralNorm(Module):
    def __init__(self, weight: Tensor, n_power_iterations: int = 1, dim: int = 0, eps: float = 1e-12) -> None:
        super().__init__()
        matrix = power.as_matrix(weight, dim)
        self.n_power_iterations, self.dim, self.eps = power.checked_count(n_power_iterations), dim % weight.ndim, eps
        if weight.ndim > 1:
            for name, guess in zip(("_u", "_v"), power.first_guesses(matrix, eps), strict=True):
                self.register_buffer(name, guess)
            power.iterate(matrix, self._u, self._v, _FIRST_ITERATIONS, eps)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return normalize(weight, dim=0, eps=self.eps)
        matrix = power.as_matrix(weight, self.dim)
        if self.training:
            power.iterate(matrix, self._u, self._v, self.n_power_iterations, self.eps)
        return weight / power.singular_value(matrix, self._u, self._v)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: Any, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Any:
    """Divide a weight by its greatest singular value, whose estimate each read in training mode improves.

    `dim` counts the outputs. By default it is 1 for a transposed convolution, and else 0.
    """
    weight = _weight("spectral_norm", module, name)
    parametrization = _SpectralNorm(weight, n_power_iterations, power.output_dim(module, dim), eps)
    return register_parametrization(module, name, parametrization)
