"""The ops whose definitions would save for backward what PyTorch's do not.

A program that PyTorch accepts may then write to that tensor, or cross the op a second time.
"""

from __future__ import annotations

from typing import Any

from numtorch.autograd.saving_rules import AutogradWrapper, keep_constants, save_copies
from numtorch.core.dispatch_keys import DispatchKey
from numtorch.core.dispatcher import OPERATORS, Kernel
from numtorch.core.entry_points import NUMBERS
from numtorch.core.tensor import Tensor

_COPIED = {
    "embedding_bag": ["offsets"],
    "instance_norm": ["weight"],
    "kron": ["input", "other"],
    "margin_ranking_loss": ["target"],
    "polar": ["abs", "angle"],
    "special_ndtr": ["input"],
}
_LINEAR = """
affine_grid_generator as_strided_scatter diagonal_scatter gradient select_scatter slice_scatter
fft_fft2 fft_fftn fft_ifft2 fft_ifftn
"""


def _copying_divisors_of_numbers(below: Kernel) -> Kernel:
    """PyTorch's `1 / z` saves a reciprocal, which only it holds."""
    return lambda input, other: below(input, other.clone() if type(input) in NUMBERS and other.requires_grad else other)


def install() -> None:
    """Once all ops are defined."""
    for name, arguments in _COPIED.items():
        save_copies(OPERATORS[name], arguments)
    AutogradWrapper(OPERATORS["true_divide"], _copying_divisors_of_numbers)
    for name in _LINEAR.split():
        keep_constants(OPERATORS[name])
    keep_constants(OPERATORS["lerp"], lambda input, end, weight: not isinstance(weight, Tensor))
    for name in ("trapezoid", "cumulative_trapezoid"):
        keep_constants(OPERATORS[name], lambda y, x, dx, dim: x is None)
    linear: Any = OPERATORS["_linear"].handler(DispatchKey.Autograd)[1]
    linear.keeps_old_data = ("weight",)  # PyTorch saves its transpose, which `weight.data = ...` does not reach
