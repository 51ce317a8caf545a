"""Reductions and normalisations over the elements where `mask` is true. There is no `MaskedTensor`.

`mask` broadcasts to the input's shape, and None selects everything. Where it selects nothing, the result is undefined.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from numtorch import dtypes
from numtorch.aten.linalg.vector_norms import linalg_vector_norm
from numtorch.aten.nn import softmax as softmaxes
from numtorch.aten.pointwise.arithmetic import where
from numtorch.aten.reductions import scans
from numtorch.aten.reductions.scaling import units_of
from numtorch.core import DType, Number, Tensor

__all__ = [
    "amax", "amin", "argmax", "argmin", "cumprod", "cumsum", "log_softmax", "logaddexp", "logsumexp", "mean", "median",
    "norm", "normalize", "prod", "softmax", "softmin", "std", "sum", "var",
]  # fmt: skip

_Dims = int | Sequence[int] | None


def _selection(input: Tensor, mask: Tensor | None) -> Tensor:
    return (input.new_ones((), dtype=dtypes.bool) if mask is None else mask.bool()).expand(input.shape)


def _filled(input: Tensor, mask: Tensor | None, value: Number) -> Tensor:
    return input if mask is None else where(_selection(input, mask), input, input.new_full((), value))


def _least(dtype: DType) -> Number:
    return -math.inf if dtype._category >= dtypes.Category.FLOATING else dtypes.integer_range(dtype)[0]


def _greatest(dtype: DType) -> Number:
    return math.inf if dtype._category >= dtypes.Category.FLOATING else dtypes.integer_range(dtype)[1]


def _dims(input: Tensor, dim: _Dims) -> Any:
    return tuple(range(input.ndim)) if dim is None or dim == () else dim


def _named(function: Any, name: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`{name}` of the elements where `mask` is true."
    return function


def _reduction(name: str, identity: Callable[[DType], Number], reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`reduce` takes the input with its gaps filled, `dim`, `keepdim` and `dtype`."""

    def function(
        input: Tensor,
        dim: _Dims = None,
        *,
        keepdim: bool | None = False,
        dtype: DType | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        return reduce(_filled(input, mask, identity(input.dtype)), dim, bool(keepdim), dtype)

    return _named(function, name)


def _along(name: str, identity: Callable[[DType], Number], apply: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(input: Tensor, dim: int, *, dtype: DType | None = None, mask: Tensor | None = None) -> Tensor:
        return apply(_filled(input, mask, identity(input.dtype)), dim, dtype=dtype or input.dtype)

    return _named(function, name)


sum = _reduction("sum", lambda _: 0, lambda x, dim, keep, dtype: x.sum(dim, keep, dtype=dtype))
prod = _reduction("prod", lambda _: 1, lambda x, dim, keep, dtype: x.prod(dim, keep, dtype=dtype))
amax = _reduction("amax", _least, lambda x, dim, keep, dtype: x.amax(dim, keep).to(dtype or x.dtype))
amin = _reduction("amin", _greatest, lambda x, dim, keep, dtype: x.amin(dim, keep).to(dtype or x.dtype))
argmax = _reduction("argmax", _least, lambda x, dim, keep, dtype: x.argmax(dim, keep).to(dtype or x.dtype))
argmin = _reduction("argmin", _greatest, lambda x, dim, keep, dtype: x.argmin(dim, keep).to(dtype or x.dtype))
logsumexp = _reduction(
    "logsumexp", _least, lambda x, dim, keep, dtype: x.logsumexp(_dims(x, dim), keep).to(dtype or x.dtype)
)
cumsum = _along("cumsum", lambda _: 0, scans.cumsum)
cumprod = _along("cumprod", lambda _: 1, scans.cumprod)
softmax = _along("softmax", _least, softmaxes.softmax)
log_softmax = _along("log_softmax", _least, softmaxes.log_softmax)
softmin = _along("softmin", _greatest, lambda x, dim, dtype: (-x).softmax(dim, dtype))


def mean(
    input: Tensor,
    dim: _Dims = None,
    *,
    keepdim: bool | None = False,
    dtype: DType | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`mean` of the elements where `mask` is true."""
    if (dtype := dtype or input.dtype)._category < dtypes.Category.FLOATING:
        raise ValueError(f"mean(): expected a floating point or complex dtype, got {dtype}")
    total = sum(input, dim, keepdim=keepdim, dtype=input._spec.accumulator(dtype), mask=mask)
    return (total / sum(_selection(input, mask), dim, keepdim=keepdim)).to(dtype)


def median(
    input: Tensor, dim: int = -1, *, keepdim: bool = False, dtype: DType | None = None, mask: Tensor | None = None
) -> Tensor:
    """`median` of the elements where `mask` is true."""
    dtype = dtype or input.dtype
    values = _filled(input if input.is_floating_point() else input.double(), mask, math.nan)
    middle = values.nanmedian(dim, keepdim).values
    if not dtype.is_floating_point and middle.isnan().any():
        raise ValueError(f"median(): the mask leaves a row empty, and {dtype} has no NaN to say so")
    return middle.to(dtype)


def logaddexp(
    input: Tensor,
    other: Tensor,
    *,
    dtype: DType | None = None,
    input_mask: Tensor | None = None,
    other_mask: Tensor | None = None,
) -> Tensor:
    """`logaddexp`, with each operand taken as -inf where its mask is false."""
    total = _filled(input, input_mask, -math.inf).logaddexp(_filled(other, other_mask, -math.inf))
    return total.to(dtype or input.dtype)


def norm(
    input: Tensor,
    ord: float | None = 2.0,
    dim: _Dims = None,
    *,
    keepdim: bool | None = False,
    dtype: DType | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """The vector norm of the elements where `mask` is true."""
    ord = 2.0 if ord is None else ord
    return linalg_vector_norm(_filled(input, mask, math.inf if ord < 0 else 0), ord, dim, bool(keepdim), dtype=dtype)


def normalize(
    input: Tensor, ord: float, dim: int, *, eps: float = 1e-12, dtype: DType | None = None, mask: Tensor | None = None
) -> Tensor:
    """The elements where `mask` is true, over their norm, or over `eps` if that is greater."""
    return _filled(input, mask, 0) / norm(input, ord, dim, keepdim=True, dtype=dtype, mask=mask).clamp(min=eps)


def _spread(name: str, is_root: bool) -> Callable[..., Tensor]:
    def function(
        input: Tensor,
        dim: _Dims = None,
        unbiased: bool | None = None,
        *,
        correction: float | None = None,
        keepdim: bool | None = False,
        dtype: DType | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        if unbiased is not None and correction is not None:
            raise TypeError(f"{name}(): give 'unbiased' or 'correction', not both")
        dtype = dtype or input.dtype
        dtype = dtype if dtype._category >= dtypes.Category.FLOATING else dtypes.float32
        values = _filled(input.to(dtypes.compute_dtype(dtype)), mask, 0)
        units = units_of(values, _dims(input, dim))
        units = units if is_root else units.clamp(min=1)  # the square of a small one would flush the gradient to zero
        values = values / units
        distances = values - mean(values, dim, keepdim=True, mask=mask)
        total = sum((distances * distances.conj()).real, dim, keepdim=keepdim, mask=mask)
        count = sum(_selection(input, mask), dim, keepdim=keepdim, dtype=total.dtype)
        freedom = count - (float(unbiased is not False) if correction is None else correction)
        variance, units = (total / freedom.clamp(min=0)).to(values.dtype), units.reshape(total.shape)
        return (variance.sqrt() * units if is_root else variance * units * units).to(dtype)

    return _named(function, name)


var = _spread("var", False)
std = _spread("std", True)
