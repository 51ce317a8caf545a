"""The short-time Fourier transform and its inverse."""

from __future__ import annotations

from numtorch.aten.define import composite
from numtorch.aten.factories.ranges import arange
from numtorch.aten.fft.transforms import fft, ifft, irfft, rfft
from numtorch.aten.memory.checks import expect
from numtorch.aten.memory.views import view_as_real
from numtorch.aten.shape.padding import pad
from numtorch.core import Tensor
from numtorch.core.spec import check_same_device
from numtorch.core.warning import warn


def _framing(
    op: str, input: Tensor, n_fft: int, hop_length: int | None, win_length: int | None, window: Tensor | None
) -> tuple[int, Tensor]:
    """The hop, and the window in the middle of `n_fft` points."""
    hop, width = n_fft // 4 if hop_length is None else hop_length, n_fft if win_length is None else win_length
    if hop <= 0 or not 0 < width <= n_fft:
        raise RuntimeError(f"{op}(): expected hop_length > 0 and 0 < win_length <= {n_fft}, got {hop} and {width}")
    if window is None:
        window = input.new_ones(width, dtype=input.dtype.to_real())
    if window.shape != (width,):
        raise RuntimeError(f"{op}(): expected a window of shape [{width}], got {list(window.shape)}")
    check_same_device(op, input._spec, window._spec)
    if op == "istft" and hop > width:
        raise RuntimeError(f"istft(): windows of {width} points that are {hop} apart leave gaps")
    before = (n_fft - width) // 2
    return hop, pad(window, (before, n_fft - width - before)) if width < n_fft else window


@composite()
def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """The transforms of windowed frames of `n_fft` points, as (batch, frequency, frame).

    With `center`, the signal is padded so that frame t has its middle at t * hop_length.
    """
    if input.ndim not in (1, 2) or not input._spec.is_differentiable:
        raise RuntimeError(f"stft(): expected a floating point or complex signal or batch of them, got {input._spec}")
    if center and align_to_window is not None:
        raise RuntimeError("stft(): 'align_to_window' needs center=False")
    hop, window = _framing("stft", input, n_fft, hop_length, win_length, window)
    is_complex = input.is_complex() or window.is_complex()
    if return_complex is None and not is_complex:
        raise RuntimeError("stft(): 'return_complex' must be given for real input")
    if onesided and is_complex:
        raise RuntimeError("stft(): the transform of a complex signal or window cannot be onesided")
    if center:
        input = pad(input[None], (n_fft // 2,) * 2, pad_mode)[0]
    elif align_to_window:
        input = pad(input, ((n_fft - (win_length or n_fft)) // 2,) * 2)
    if n_fft > input.shape[-1]:
        raise RuntimeError(f"stft(): n_fft={n_fft} exceeds the signal's length, {input.shape[-1]}")
    transform = fft if is_complex or onesided is False else rfft
    spectra = transform(input.unfold(-1, n_fft, hop) * window, norm="ortho" if normalized else None).mT
    return view_as_real(spectra) if return_complex is False else spectra


def _overlapped(frames: Tensor, hop: int) -> Tensor:
    count, width = frames.shape[-2:]
    length = width + hop * (count - 1)
    places = arange(length, device=frames.device).unfold(0, width, hop).flatten()
    return frames.new_zeros((*frames.shape[:-2], length)).index_add_(-1, places, frames.flatten(-2))


@composite()
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """The signal whose `stft` is closest to the input. It is cut, or padded with zeros, to `length`."""
    if input.ndim not in (2, 3) or not input.is_complex() or not input.numel():
        raise RuntimeError(f"istft(): expected complex (batch, frequency, frame) with some elements, got {input._spec}")
    hop, window = _framing("istft", input, n_fft, hop_length, win_length, window)
    onesided = input.shape[-2] != n_fft if onesided is None else onesided
    if input.shape[-2] != (wanted := n_fft // 2 + 1 if onesided else n_fft):
        raise RuntimeError(f"istft(): expected {wanted} frequencies for n_fft={n_fft}, got shape {list(input.shape)}")
    if onesided if return_complex else window.is_complex():
        raise RuntimeError("istft(): a complex window needs return_complex=True, and that needs onesided=False")
    frames = (ifft if return_complex else irfft)(input.mT, n_fft, norm="ortho" if normalized else None) * window
    start = n_fft // 2 if center else 0
    kept = slice(start, (-start or None) if length is None else start + length)
    weights = _overlapped((window * window).expand(frames.shape[-2:]), hop)[kept]
    expect(weights.abs() >= 1e-11, "istft(): the windows overlap and add up to zero somewhere, so nothing inverts them")
    signal = _overlapped(frames, hop)[..., kept] / weights
    if length is None or length <= signal.shape[-1]:
        return signal
    warn(f"istft(): the frames hold less than length={length}, so zeros were added", stacklevel=3)
    return pad(signal, (0, length - signal.shape[-1]))
