"""The frequencies of a transform's results, and their order."""

from __future__ import annotations

from numtorch import dtypes
from numtorch.aten.define import FUNCTIONAL, composite
from numtorch.aten.define.factory import factory
from numtorch.aten.factories.ranges import arange
from numtorch.core import Device, Dims, DType, Shape, Tensor


def _in_cycles(op: str, numbers: Tensor, span: float, dtype: DType | None) -> Tensor:
    dtype = dtype or dtypes.get_default_dtype()
    if not (dtype.is_floating_point or dtype.is_complex):
        raise RuntimeError(f"{op}(): expected a floating point or complex dtype, got {dtype}")
    return (numbers.to(dtypes.compute_dtype(dtype)) / span).to(dtype)


@factory(is_composite=True, function=False, out=True)
def fft_fftfreq(n: int, d: float = 1.0, *, dtype: DType | None, device: Device | None) -> Tensor:
    """The frequency of each result of `fft`, for `n` samples that are `d` apart: 0, the positive, the negative."""
    numbers = arange(n, device=device)
    numbers[(n + 1) // 2 :] -= n
    return _in_cycles("fft.fftfreq", numbers, n * d, dtype)


@factory(is_composite=True, function=False, out=True)
def fft_rfftfreq(n: int, d: float = 1.0, *, dtype: DType | None, device: Device | None) -> Tensor:
    """The frequency of each result of `rfft`, for `n` samples that are `d` apart."""
    numbers = arange(n // 2 + 1, device=device)
    return _in_cycles("fft.rfftfreq", numbers, n * d, dtype)


def _rolled_by_half(input: Tensor, dim: Shape | None, sign: int) -> Tensor:
    dims = range(input.ndim) if dim is None else dim
    return input.roll([sign * (input.size(each) // 2) for each in dims], dims)


@composite(**FUNCTIONAL)
def fft_fftshift(input: Tensor, dim: Dims | None = None) -> Tensor:
    """Put the frequencies along `dim`, by default along all dimensions, in rising order."""
    return _rolled_by_half(input, dim, 1)


@composite(**FUNCTIONAL)
def fft_ifftshift(input: Tensor, dim: Dims | None = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _rolled_by_half(input, dim, -1)
