"""Weight normalisation by a hook. `parametrizations.weight_norm` is its successor."""

from __future__ import annotations

import warnings
from typing import Any

from numtorch.aten.nn.layer_norm import _weight_norm, norm_except_dim
from numtorch.core import Tensor
from numtorch.nn.parameter import Parameter
from numtorch.nn.utils._weight_hook import WeightHook

__all__ = ["WeightNorm", "weight_norm", "remove_weight_norm"]


class WeightNorm(WeightHook):
    _suffixes = ("_g", "_v")

    def __init__(self, name: str, dim: int | None) -> None:
        self.name, self.dim = name, -1 if dim is None else dim

    def compute_weight(self, module: Any) -> Tensor:
        return _weight_norm(getattr(module, f"{self.name}_v"), getattr(module, f"{self.name}_g"), self.dim)

    def __call__(self, module: Any, inputs: Any) -> None:
        setattr(module, self.name, self.compute_weight(module))

    @staticmethod
    def apply(module: Any, name: str, dim: int | None) -> WeightNorm:
        hook, direction = WeightNorm(name, dim), WeightNorm._checked_weight(module, name).detach()
        module.register_parameter(f"{name}_g", Parameter(norm_except_dim(direction, 2, hook.dim)))
        module.register_parameter(f"{name}_v", Parameter(direction))
        delattr(module, name)
        hook(module, ())
        module.register_forward_pre_hook(hook)
        return hook


def weight_norm(module: Any, name: str = "weight", dim: int | None = 0) -> Any:
    """Replace a parameter by its directions `name_v` and its lengths `name_g`: one along `dim`, or with None, one."""
    warnings.warn("nn.utils.weight_norm is deprecated: use parametrizations.weight_norm", FutureWarning, stacklevel=2)
    WeightNorm.apply(module, name, dim)
    return module


def remove_weight_norm(module: Any, name: str = "weight") -> Any:
    """Undo `weight_norm`, keeping the weight's value."""
    return WeightNorm._remove_from(module, name)
