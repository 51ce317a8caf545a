"""Special functions: their accuracy against 100-bit arithmetic, and their edges against PyTorch."""

import math

import mpmath
import numpy as np
import pytest
import torch
from cases import check, check_error, lines
from oracle import compare

import numtorch

mpmath.mp.prec = 100
RNG = np.random.default_rng(0)


def spread(low, high, count=120):
    """Evenly, and over every scale."""
    sizes = np.exp(RNG.uniform(math.log(1e-12), math.log(max(-low, high)), count)) * RNG.choice([-1, 1], count)
    return np.concatenate([RNG.uniform(low, high, count), sizes[(sizes > low) & (sizes < high)]])


def _ndtri(p):
    return mpmath.findroot(
        lambda z: mpmath.log(mpmath.ncdf(z) / p),
        torch.special.ndtri(torch.tensor(float(p), dtype=torch.float64)).item(),
    )


EXACT = {
    "erfc": (mpmath.erfc, spread(-5, 9)),
    "erfcx": (lambda x: mpmath.erfc(x) * mpmath.exp(x * x), np.append(spread(-9, 30), [1e4, 1e9])),
    "erfinv": (mpmath.erfinv, np.append(spread(-1, 1), 1 - np.logspace(-7, -1, 40))),
    "ndtr": (mpmath.ncdf, spread(-12, 6)),
    "log_ndtr": (lambda x: mpmath.log1p(-mpmath.ncdf(-x)) if x > 0 else mpmath.log(mpmath.ncdf(x)), spread(-90, 12)),
    "ndtri": (_ndtri, np.append(spread(0, 1), [1e-20, 1e-36])),
    "digamma": (mpmath.digamma, np.concatenate([spread(0, 1), spread(2, 1e6), [-0.9, -3.01, -100.3]])),
    "i0": (lambda x: mpmath.besseli(0, x), spread(-90, 90)),
    "i1": (lambda x: mpmath.besseli(1, x), spread(-12, 90)),
    "i0e": (lambda x: mpmath.besseli(0, x) / mpmath.exp(abs(x)), np.append(spread(-20, 20), 1e8)),
    "i1e": (lambda x: mpmath.besseli(1, x) / mpmath.exp(abs(x)), np.append(spread(-20, 20), 1e8)),
    "modified_bessel_k0": (lambda x: mpmath.besselk(0, x), spread(0, 6, 40)),
    "scaled_modified_bessel_k1": (lambda x: mpmath.besselk(1, x) * mpmath.exp(x), spread(0, 6, 40)),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", EXACT)
def test_within_sixteen_ulp(name, dtype):
    exact, x = EXACT[name][0], EXACT[name][1].astype(dtype)
    got = getattr(numtorch.special, name)(numtorch.from_numpy(x)).numpy()
    np.testing.assert_allclose(got, [float(exact(mpmath.mpf(float(each)))) for each in x], 16 * np.finfo(dtype).eps)


def test_the_far_tails_in_double_precision():
    for name, x in {"erfc": 26.0, "ndtr": -37.0, "ndtri": 1e-300, "erfinv": 1 - 2**-53, "i0": 713.0}.items():
        got = getattr(numtorch.special, name)(numtorch.tensor(x, dtype=numtorch.float64)).item()
        assert got == pytest.approx(float(EXACT[name][0](mpmath.mpf(x))), rel=4e-15, abs=0), name


@pytest.mark.parametrize("is_upper", [False, True])
def test_incomplete_gamma_keeps_its_digits_in_both_tails(is_upper):
    shapes = [1e-3, 0.1, 0.9, 1, 2.5, 5.9, 6.5, 9.9, 10, 31, 400, 2e4]
    pairs = [(a, x) for a in shapes for x in (1e-4, 0.3, 0.99, 1, 3, 5.9, 6, 12, 80)]
    pairs += [(a, a + k * math.sqrt(a)) for a in shapes for k in (-8, -2, -0.1, 0, 0.1, 2, 8) if k > -math.sqrt(a)]
    got = (numtorch.igammac if is_upper else numtorch.igamma)(*numtorch.tensor(pairs, dtype=numtorch.float64).t())
    ends = [(a, x, mpmath.inf) if is_upper else (a, 0, x) for a, x in pairs]
    np.testing.assert_allclose(got.numpy(), [float(mpmath.gammainc(*each, regularized=True)) for each in ends], 1e-12)


def test_zeta_and_polygamma():
    pairs = [(s, q) for s in (1.01, 2, 3, 7.5, 30) for q in (1e-3, 0.5, 1, 9, 1e4)] + [(2, -0.3), (3, -40.2)]
    got = numtorch.special.zeta(*numtorch.tensor(pairs, dtype=numtorch.float64).t())
    np.testing.assert_allclose(got.numpy(), [float(mpmath.zeta(s, q).real) for s, q in pairs], 1e-12)
    x = [0.01, 1.0, 7.3, 500.0, -0.3, -12.7]
    for n in (1, 2, 9):
        got = numtorch.polygamma(n, numtorch.tensor(x, dtype=numtorch.float64))
        np.testing.assert_allclose(got.numpy(), [float(mpmath.polygamma(n, each)) for each in x], 1e-13)


EDGES = torch.tensor([0.0, -0.0, 1, -1, -2, -0.5, 2, 0.5, math.inf, -math.inf, math.nan], dtype=torch.float64)


@pytest.mark.parametrize("name", [*EXACT, "gammaln", "spherical_bessel_j0", "modified_bessel_k1"])
def test_edges(name, device):
    compare(lambda lib, x: getattr(lib.special, name)(x), EDGES, order=0)


@lines("""
torch.igamma(edges[:-1, None], edges[:-1])  |  torch.igammac(edges[:-1, None], edges[:-1])
torch.special.zeta(edges.new_tensor([1, 0.5, 2, 3, 2.5])[:, None], edges[:8])
torch.special.bessel_j1(edges[:8] * 0.7)  |  torch.special.airy_ai(edges[:8])
torch.special.chebyshev_polynomial_u(edges[:8], edges.new_tensor([-1, -0.5, 0, 1, 2.7, 9, 40, nan])[:, None])
torch.special.legendre_polynomial_p(edges[:8], 201)  |  torch.special.hermite_polynomial_he(0.5, ints)
""")
def test_edges_of_the_others(line, device):
    check(line, edges=EDGES, slack=100)


@lines("""
torch.polygamma(-1, x)  |  torch.mvlgamma(x, 0)  |  ints.mvlgamma_(2)  |  ints.erfc_()  |  torch.erfinv(z)
torch.igamma(ints, ints)  |  torch.igamma(positive, a.abs()).sum().backward()  |  torch.special.zeta(2, 3)
torch.hann_window(-1)  |  torch.kaiser_window(4, dtype=torch.int64)  |  torch.poisson(-a.abs())  |  torch.poisson(ints)
""")
def test_refusals(line):
    check_error(line)


@lines("""
torch.hann_window(7)  |  torch.hann_window(0)  |  torch.bartlett_window(1)  |  torch.blackman_window(8, False)
torch.hamming_window(6, True, 0.6, 0.3)  |  torch.kaiser_window(9, True, 3.5, dtype=torch.float64)
torch.signal.windows.exponential(1, center=2.0, sym=False)  |  positive.polygamma(2)  |  (positive * 1).polygamma_(1)
""")
def test_windows_and_method_forms(line):
    check(line, meta=False, slack=10)
