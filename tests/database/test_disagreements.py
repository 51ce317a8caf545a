"""Where numtorch's answer is not PyTorch's, it is checked against something better."""

import mpmath
import numpy as np
import pytest

import numtorch


def test_as_strided_scatter_passes_gradcheck():
    whole, part = (numtorch.randn(n, dtype=numtorch.float64, requires_grad=True) for n in (6, 2))
    assert numtorch.autograd.gradcheck(lambda a, b: a.as_strided_scatter(b, (2,), (2,), 1), (whole, part))


@pytest.mark.parametrize("name", ["j0", "j1", "y0", "y1"])
def test_bessel_functions_in_double_precision(name):
    x = np.linspace(0.1, 30, 40)
    exact = [float(getattr(mpmath, "bessel" + name[0])(int(name[1]), each)) for each in x]
    np.testing.assert_allclose(getattr(numtorch.special, "bessel_" + name)(numtorch.from_numpy(x)), exact, 1e-14, 1e-15)


@pytest.mark.parametrize(("dtype", "error"), [(numtorch.float32, 5e-6), (numtorch.float64, 1e-14)], ids=str)
def test_airys_function_on_both_sides_of_each_seam(dtype, error):
    x = numtorch.linspace(-12, 12, 193, dtype=dtype)
    exact = np.array([float(mpmath.airyai(each)) for each in x.tolist()])
    scale = np.where(x.numpy() > 0, exact, 0.5)
    assert np.abs((numtorch.special.airy_ai(x).numpy() - exact) / scale).max() < error


@pytest.mark.parametrize("dtype", [numtorch.bool, numtorch.bfloat16, numtorch.float16], ids=str)
def test_ties_keep_their_order_though_stable_was_not_asked_for(dtype):
    keys = np.random.default_rng(0).integers(0, 2, 8000)
    assert numtorch.from_numpy(keys).to(dtype).argsort().tolist() == np.argsort(keys, kind="stable").tolist()


@pytest.mark.parametrize("dtype", [numtorch.bfloat16, numtorch.float16], ids=str)
def test_matrix_exp_of_a_batch_of_halves_is_the_rounded_exact_result(dtype):
    matrices = numtorch.linspace(-1, 1, 18).view(2, 3, 3).to(dtype)
    numtorch.testing.assert_close(matrices.matrix_exp(), matrices.double().matrix_exp().to(dtype))
