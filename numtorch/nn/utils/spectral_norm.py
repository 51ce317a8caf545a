"""Spectral normalisation by a hook. `parametrizations.spectral_norm` is its successor."""

from __future__ import annotations

from typing import Any

from numtorch.core import Tensor
from numtorch.nn.utils import _power_iteration as power
from numtorch.nn.utils._weight_hook import WeightHook

__all__ = [
    "SpectralNorm", "SpectralNormLoadStateDictPreHook", "SpectralNormStateDictHook", "spectral_norm",
    "remove_spectral_norm",
]  # fmt: skip


class SpectralNorm(WeightHook):
    _suffixes = ("_orig", "_u", "_v")

    def __init__(self, name: str = "weight", n_power_iterations: int = 1, dim: int = 0, eps: float = 1e-12) -> None:
        self.name, self.dim, self.eps = name, dim, eps
        self.n_power_iterations = power.checked_count(n_power_iterations)

    def compute_weight(self, module: Any, do_power_iteration: bool = False) -> Tensor:
        weight, left, right = (getattr(module, self.name + suffix) for suffix in self._suffixes)
        matrix = power.as_matrix(weight, self.dim)
        if do_power_iteration:
            power.iterate(matrix.mH, right, left, self.n_power_iterations, self.eps)
        return weight / power.singular_value(matrix, left, right)

    def __call__(self, module: Any, inputs: Any) -> None:
        setattr(module, self.name, self.compute_weight(module, module.training))

    def remove(self, module: Any) -> None:
        super().remove(module)
        for table in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
            for key, hook in list(table.items()):
                if getattr(getattr(hook, "hook", hook), "fn", None) is self:
                    del table[key]

    @staticmethod
    def apply(module: Any, name: str, n_power_iterations: int, dim: int, eps: float) -> SpectralNorm:
        hook, weight = SpectralNorm(name, n_power_iterations, dim, eps), SpectralNorm._checked_weight(module, name)
        left, right = power.first_guesses(power.as_matrix(weight, dim), eps)
        module.register_parameter(f"{name}_orig", weight)
        module.register_buffer(f"{name}_u", left)
        module.register_buffer(f"{name}_v", right)
        delattr(module, name)
        setattr(module, name, weight.data)  # so that initialising `module.weight` still reaches the parameter
        module.register_forward_pre_hook(hook)
        module._register_state_dict_hook(SpectralNormStateDictHook(hook))
        module._register_load_state_dict_pre_hook(SpectralNormLoadStateDictPreHook(hook))
        return hook


class SpectralNormStateDictHook:
    """Notes the version of the saved form, which PyTorch looks for."""

    def __init__(self, fn: SpectralNorm) -> None:
        self.fn = fn

    def __call__(self, module: Any, state_dict: Any, prefix: str, local_metadata: dict[str, Any]) -> None:
        local_metadata.setdefault("spectral_norm", {})[f"{self.fn.name}.version"] = 1


class SpectralNormLoadStateDictPreHook:
    """Before PyTorch 1.0, the normalised weight was saved, and no right vector. This finds one that gives it."""

    def __init__(self, fn: SpectralNorm) -> None:
        self.fn = fn

    def __call__(self, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
        key = prefix + self.fn.name
        if f"{key}_v" not in state_dict and {key, f"{key}_orig", f"{key}_u"} <= state_dict.keys():
            matrix, left = power.as_matrix(state_dict[f"{key}_orig"].detach(), self.fn.dim), state_dict[f"{key}_u"]
            right, wanted = matrix.pinverse() @ left, matrix.norm() / state_dict.pop(key).detach().norm()
            state_dict[f"{key}_v"] = right * (wanted / power.singular_value(matrix, left, right))


def spectral_norm(
    module: Any, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Any:
    """Divide a parameter by its greatest singular value, whose estimate each call in training mode improves.

    `dim` counts the outputs. By default it is 1 for a transposed convolution, and else 0.
    """
    SpectralNorm.apply(module, name, n_power_iterations, power.output_dim(module, dim), eps)
    return module


def remove_spectral_norm(module: Any, name: str = "weight") -> Any:
    """Undo `spectral_norm`, keeping the weight's value."""
    return SpectralNorm._remove_from(module, name)
