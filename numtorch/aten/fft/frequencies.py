"""The frequencies of a transform's results, and their order."""

from __future__ import annotations

from numtorch import dtypes
from numtorch.aten.define.decorators import composite
from numtorch.aten.factories.options import as_leaf
from numtorch.aten.factories.ranges import arange
from numtorch.core.device import Device
from numtorch.core.formats import Layout
from numtorch.core.schema import Dims
from numtorch.core.shapes import Shape
from numtorch.core.tensor import Tensor
from numtorch.dtypes import DType


def _in_cycles(op: str, numbers: Tensor, span: float, dtype: DType | None) -> Tensor:
    dtype = dtype or dtypes.get_default_dtype()
    if not (dtype.is_floating_point or dtype.is_complex):
        raise RuntimeError(f"{op}(): expected a floating point or complex dtype, got {dtype}")
    return (numbers.to(dtypes.compute_dtype(dtype)) / span).to(dtype)


@composite(function=False, out=True)
def fft_fftfreq(
    n: int,
    d: float = 1.0,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """The frequency of each result of `fft`, for `n` samples that are `d` apart: 0, the positive, the negative."""
    numbers = arange(n, layout=layout, device=device)
    numbers[(n + 1) // 2 :] -= n
    return as_leaf(_in_cycles("fft.fftfreq", numbers, n * d, dtype), requires_grad)


@composite(function=False, out=True)
def fft_rfftfreq(
    n: int,
    d: float = 1.0,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """The frequency of each result of `rfft`, for `n` samples that are `d` apart."""
    numbers = arange(n // 2 + 1, layout=layout, device=device)
    return as_leaf(_in_cycles("fft.rfftfreq", numbers, n * d, dtype), requires_grad)


def _rolled_by_half(input: Tensor, dim: Shape | None, sign: int) -> Tensor:
    dims = range(input.ndim) if dim is None else dim
    return input.roll([sign * (input.size(each) // 2) for each in dims], dims)


@composite(function=False, method=False)
def fft_fftshift(input: Tensor, dim: Dims | None = None) -> Tensor:
    """Put the frequencies along `dim`, by default along all dimensions, in rising order."""
    return _rolled_by_half(input, dim, 1)


@composite(function=False, method=False)
def fft_ifftshift(input: Tensor, dim: Dims | None = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _rolled_by_half(input, dim, -1)
