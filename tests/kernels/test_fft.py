"""The Fourier kernel and the algorithms around it, beside guard pages, against PyTorch in float64."""

import random

import pytest
import torch
from guard_pages import on_threads

# Each radix, primes on both sides of the largest direct one, and lengths past the kernel's buffers.
LENGTHS = [1, 2, 3, 4, 6, 7, 15, 16, 30, 34, 97, 128, 210, 509, 521, 1042, 1155, 2310, 4096, 4099, 6000, 20_001, 2**15]


def check(function, signal):
    (got,) = on_threads(function, signal)
    want = function(torch, signal.to(torch.promote_types(signal.dtype, torch.float64)))
    assert (got.shape, got.dtype.to_real()) == (want.shape, signal.dtype.to_real())
    assert (got - want).abs().max() <= 12 * torch.finfo(signal.dtype).eps * want.abs().max()


def drawn(choose, shape, is_complex):
    dtype, order = choose.choice([torch.float32, torch.float64]), choose.sample(range(len(shape)), len(shape))
    torch.manual_seed(0)
    return torch.empty_permuted(shape, order, dtype=dtype.to_complex() if is_complex else dtype).normal_()


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_one_dimension(name, length):
    choose = random.Random(f"{name} {length}")
    for _ in range(3):
        shape = [choose.choice([1, 3, 19]) for _ in range(choose.randrange(3 - (length > 3000)))]
        shape.insert(dim := choose.randint(0, len(shape)), length)
        signal = drawn(choose, shape, name not in ("rfft", "ihfft") and choose.random() < 0.7)
        norm = choose.choice([None, "ortho", "forward"])
        check(lambda lib, x, dim=dim, norm=norm: getattr(lib.fft, name)(x, length, dim, norm), signal)


@pytest.mark.parametrize("seed", range(24))
def test_several_dimensions(seed):
    choose, name = random.Random(seed), ["fftn", "ifftn", "rfftn", "irfftn"][seed % 4]
    signal = drawn(choose, [choose.randint(2, 40) for _ in range(3)], name != "rfftn" and seed % 3 > 0)
    dims = choose.sample(range(3), choose.randint(2, 3))
    check(lambda lib, x: getattr(lib.fft, name)(x, dim=dims), signal)


def test_a_signal_is_untouched_by_its_neighbours():
    signals = torch.ones(5, 12)
    signals[2] = torch.nan
    (spectra,) = on_threads(lambda lib, x: lib.fft.rfft(x), signals)
    assert spectra[[0, 1, 3, 4]].tolist() == [[12] + [0] * 6] * 4
