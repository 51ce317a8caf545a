"""Covariance and correlation matrices."""

from __future__ import annotations

from typing import Any

from numtorch import dtypes
from numtorch.aten.define import composite, widened
from numtorch.aten.memory.checks import expect
from numtorch.aten.pointwise.arithmetic import conj
from numtorch.aten.pointwise.complex import complex
from numtorch.aten.reductions.scaling import units_of
from numtorch.core import Tensor
from numtorch.core.warning import warn
from numtorch.dtypes import Category


def _checked(name: str, weights: Tensor | None, count: int, category: Category) -> Tensor | None:
    if weights is None:
        return None
    if weights.ndim > 1 or weights.numel() != count or weights.dtype._category is not category:
        raise RuntimeError(
            f"cov(): {name} must be {count} {category.name.lower()} values in a row, got {weights._spec}"
        )
    expect(weights >= 0, f"cov(): {name} must not be negative", weights)
    return weights.reshape(-1)


@composite()
def cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    """The covariances of variables in rows. A column is observed `fweights` times, and has importance `aweights`."""
    if input.ndim > 2 or input.dtype is dtypes.bool:
        raise RuntimeError(f"cov(): expected numbers in at most 2 dimensions, got {input._spec}")
    rows = input if input.ndim == 2 else input.reshape(1, input.numel())
    count = rows.shape[1]
    fweights = _checked("fweights", fweights, count, Category.INTEGER)
    aweights = _checked("aweights", aweights, count, Category.FLOATING)
    given = rows.dtype if rows._spec.is_differentiable or aweights is not None else dtypes.get_default_dtype()
    dtype = given if aweights is None else dtypes.promote_types(given, aweights.dtype)
    rows, aweights = rows.to(dtypes.compute_dtype(dtype)), widened(aweights)
    units = units_of(rows, 1).clamp(min=1)  # the square of a small unit would flush the gradient to zero
    rows = rows / units
    if aweights is not None and aweights.requires_grad:  # their gradient is a difference of nearly equal terms
        aweights = aweights.to(aweights._spec.accumulator(aweights.dtype))
    weights = fweights if aweights is None else aweights if fweights is None else fweights * aweights
    if weights is None:
        centred = weighted = rows - rows.mean(1, True)
        freedom: Any = max(count - correction, 0)
        if not freedom:
            warn("cov(): there are no degrees of freedom, so the result is not finite", stacklevel=3)
    else:
        total = weights.sum()
        if count:
            expect(total != 0, "cov(): the weights sum to zero")
        centred = rows - (rows * weights).sum(1, True) / total
        weighted = centred * weights
        lost = correction if aweights is None or not correction else correction * (weights * aweights).sum() / total
        freedom = (total - lost).clamp(0)
    return (centred @ conj(weighted).t() / freedom * units * units.t()).squeeze().to(dtype)


@composite()
def corrcoef(input: Tensor) -> Tensor:
    """Pearson's correlation coefficients of variables in rows."""
    if input.dtype in dtypes.HALVES:
        return corrcoef(input.float()).to(input.dtype)
    covariances = cov(input / units_of(input, -1) if input._spec.is_differentiable else input)
    if not covariances.ndim:
        return covariances / covariances
    deviations = covariances.diagonal().real.sqrt()
    result = covariances / deviations.unsqueeze(1) / deviations
    return complex(result.real.clamp(-1, 1), result.imag.clamp(-1, 1)) if result.is_complex() else result.clamp(-1, 1)
