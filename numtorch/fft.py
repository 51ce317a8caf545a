"""Discrete Fourier transforms."""

from numtorch.aten.define.signatures import publish as _publish
from numtorch.aten.fft.frequencies import fft_fftfreq as fftfreq
from numtorch.aten.fft.frequencies import fft_fftshift as fftshift
from numtorch.aten.fft.frequencies import fft_ifftshift as ifftshift
from numtorch.aten.fft.frequencies import fft_rfftfreq as rfftfreq
from numtorch.aten.fft.transforms import (
    fft,
    fft2,
    fftn,
    hfft,
    hfft2,
    hfftn,
    ifft,
    ifft2,
    ifftn,
    ihfft,
    ihfft2,
    ihfftn,
    irfft,
    irfft2,
    irfftn,
    rfft,
    rfft2,
    rfftn,
)

__all__ = [
    "fft", "fft2", "fftn", "ifft", "ifft2", "ifftn", "rfft", "rfft2", "rfftn", "irfft", "irfft2", "irfftn", "hfft",
    "hfft2", "hfftn", "ihfft", "ihfft2", "ihfftn", "fftfreq", "rfftfreq", "fftshift", "ifftshift",
]  # fmt: skip
_publish(__name__, globals())
