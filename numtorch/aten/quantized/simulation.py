"""Rounding as a quantised tensor would, in floats, for training that is aware of it."""

from __future__ import annotations

from typing import Any

from numtorch.aten.define import export, widened
from numtorch.core import Tensor


def _rounded(input: Tensor, scale: Any, zero_point: Any, least: int, most: int) -> Tensor:
    """The gradient passes wherever the level is in range."""
    if least > most:
        raise RuntimeError(f"fake_quantize: quant_min, {least}, is above quant_max, {most}")
    levels = (widened(input.detach()) * (1 / scale)).round() + zero_point
    passed = (input - input.detach()).where((levels >= least) & (levels <= most), 0)
    return ((levels.clamp(least, most) - zero_point) * scale).to(input.dtype) + passed


@export
def fake_quantize_per_tensor_affine(
    input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int
) -> Tensor:
    """(clamp(round(input / scale) + zero_point, quant_min, quant_max) - zero_point) * scale"""
    constants = (each.detach().reshape(()) if isinstance(each, Tensor) else each for each in (scale, zero_point))
    return _rounded(input, next(constants), next(constants), quant_min, quant_max)


@export
def fake_quantize_per_channel_affine(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    """The same, with a scale and a zero point for each slice along `axis`."""
    shape = [input.shape[axis], *[1] * (input.ndim - 1 - axis % input.ndim)]
    return _rounded(input, scale.detach().view(shape), zero_point.detach().view(shape), quant_min, quant_max)
