"""Windows of `M` samples. With `sym=False` they are periodic, as spectral analysis wants them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, TypedDict, Unpack

from numtorch import dtypes
from numtorch.aten.factories.constants import empty
from numtorch.aten.fft import windows
from numtorch.core import Tensor
from numtorch.core.formats import Layout, strided

__all__ = [
    "bartlett", "blackman", "cosine", "exponential", "gaussian", "general_cosine", "general_hamming", "hamming", "hann",
    "kaiser", "nuttall",
]  # fmt: skip


class _Options(TypedDict, total=False):
    sym: bool
    dtype: dtypes.DType | None
    layout: Layout
    device: Any
    requires_grad: bool


def _window(
    op: str,
    function: windows.WindowFunction,
    length: int,
    *,
    sym: bool = True,
    dtype: dtypes.DType | None = None,
    layout: Layout = strided,
    device: Any = None,
    requires_grad: bool = False,
) -> Tensor:
    if length < 0:
        raise ValueError(f"{op}(): expected M >= 0, got {length}")
    spec = empty(length, dtype=dtype, layout=layout, device=device)._spec
    if spec.dtype not in (dtypes.float32, dtypes.float64):
        raise ValueError(f"{op}(): expected float32 or float64, got {spec.dtype}")
    return windows.sampled(function, spec, not sym).requires_grad_(requires_grad)


def bartlett(M: int, **options: Unpack[_Options]) -> Tensor:
    """A triangle."""
    return _window("bartlett", windows.triangle, M, **options)


def blackman(M: int, **options: Unpack[_Options]) -> Tensor:
    """`general_cosine` with 0.42, 0.5 and 0.08."""
    return _window("blackman", windows.BLACKMAN, M, **options)


def cosine(M: int, **options: Unpack[_Options]) -> Tensor:
    """Half a turn of the sine."""
    return _window("cosine", lambda n, last: ((n + 0.5) * (math.pi / (last + 1))).sin(), M, **options)


def exponential(M: int, *, center: float | None = None, tau: float = 1.0, **options: Unpack[_Options]) -> Tensor:
    """exp(-|n - center| / tau)"""
    if tau <= 0:
        raise ValueError(f"exponential(): expected tau > 0, got {tau}")
    if center is not None and options.get("sym", True):
        raise ValueError("exponential(): a symmetric window has its center in the middle; pass sym=False to move it")

    def function(n: Tensor, last: int) -> Tensor:
        return ((n - (last / 2 if center is None else center)).abs() / -tau).exp()

    window = _window("exponential", function, M, **options)
    if M == 1 and center is not None:  # the one window whose only sample need not be 1
        window.detach().fill_(math.exp(-abs(center) / tau))
    return window


def gaussian(M: int, *, std: float = 1.0, **options: Unpack[_Options]) -> Tensor:
    """A bell curve, whose standard deviation is `std` samples."""
    if std <= 0:
        raise ValueError(f"gaussian(): expected std > 0, got {std}")
    return _window("gaussian", lambda n, last: (((n - last / 2) / std).square() * -0.5).exp(), M, **options)


def general_cosine(M: int, *, a: Iterable[float], **options: Unpack[_Options]) -> Tensor:
    """a[0] - a[1] cos(t) + a[2] cos(2 t) - ..., over one turn."""
    if not (weights := tuple(a)):
        raise ValueError("general_cosine(): expected at least one coefficient")
    return _window("general_cosine", windows.cosines(weights), M, **options)


def general_hamming(M: int, *, alpha: float = 0.54, **options: Unpack[_Options]) -> Tensor:
    """`general_cosine` with `alpha` and 1 - alpha."""
    return _window("general_hamming", windows.cosines((alpha, 1 - alpha)), M, **options)


def hamming(M: int, **options: Unpack[_Options]) -> Tensor:
    """`general_hamming` with 0.54."""
    return _window("hamming", windows.cosines((0.54, 0.46)), M, **options)


def hann(M: int, **options: Unpack[_Options]) -> Tensor:
    """`general_hamming` with 0.5."""
    return _window("hann", windows.HANN, M, **options)


def kaiser(M: int, *, beta: float = 12.0, **options: Unpack[_Options]) -> Tensor:
    """Kaiser's window. A greater `beta` narrows it."""
    if beta < 0:
        raise ValueError(f"kaiser(): expected beta >= 0, got {beta}")
    return _window("kaiser", windows.kaiser(beta), M, **options)


def nuttall(M: int, **options: Unpack[_Options]) -> Tensor:
    """The sum of four cosines that has the lowest side lobes."""
    return _window("nuttall", windows.cosines((0.3635819, 0.4891775, 0.1365995, 0.0106411)), M, **options)
