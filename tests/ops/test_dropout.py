"""A GPU's masks are not PyTorch's, so statistics are tested. Seeds are fixed, and bounds are five deviations."""

import numpy as np
import pytest
import torch
from oracle import to_array

import numtorch
from numtorch.aten.nn.dropout import _dropout
from numtorch.nn.functional import dropout

pytestmark = pytest.mark.usefixtures("device")

N = 1 << 20


@pytest.fixture(autouse=True)
def seeded():
    numtorch.manual_seed(0)


def signs(tensor):
    """+1 or -1 for each element that p = 0.5 kept or dropped."""
    return tensor.cpu().numpy().astype(np.float64) - 1


@pytest.mark.parametrize("p", [1e-4, 0.1, 0.5, 0.999])
def test_the_share_dropped_is_p(p):
    dropped = (dropout(numtorch.ones(N), p).cpu().numpy() == 0).sum()
    assert abs(dropped - N * p) < 5 * np.sqrt(N * p * (1 - p))


def correlations(a, b):
    """At every cyclic shift, in standard deviations."""
    return np.fft.irfft(np.fft.rfft(a) * np.fft.rfft(b).conj()) / np.sqrt(N)


def test_elements_are_uncorrelated_at_every_distance():
    mask = signs(dropout(numtorch.ones(N)))
    assert np.abs(correlations(mask, mask)[1:]).max() < 6  # the greatest of a million


@pytest.mark.cuda
@pytest.mark.parametrize("other_key", [1, 1 << 32, -1, 0x1234_5678_9ABC_DEF0])
def test_masks_of_different_keys_are_unrelated(other_key):
    a, b = (signs(_dropout(numtorch.ones(N), 0.5, numtorch.tensor(key))) for key in (0, other_key))
    assert np.abs(correlations(a, b)).max() < 6


def test_rows_and_columns_vary_like_coin_tosses():
    mask = signs(dropout(numtorch.ones(1024, 1024)))
    for axis in (0, 1):
        assert abs((mask.sum(axis) ** 2).sum() / 1024 - 1024) < 5 * np.sqrt(2 * 1024)


def test_runs_of_eight_are_evenly_spread():
    counts = np.bincount(np.packbits(dropout(numtorch.ones(N)).cpu().numpy() != 0), minlength=256)
    assert abs(((counts - counts.mean()) ** 2 / counts.mean()).sum() - 255) < 5 * np.sqrt(2 * 255)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_kept_elements_are_scaled(dtype):
    x = (numtorch.rand(1001) + 1).to(getattr(numtorch, dtype))
    y = dropout(x, 0.75)
    assert y.dtype is x.dtype
    assert set(to_array(y) / to_array(x)) == {0, 4}


@pytest.mark.cuda
def test_a_gpus_mask_depends_on_the_seed_and_not_on_strides_or_threads():
    def mask(x):
        numtorch.manual_seed(1)
        return dropout(x).cpu().numpy()

    want, threads = mask(numtorch.ones(300, 401)), numtorch.get_num_threads()
    assert (dropout(numtorch.ones(300, 401)).cpu().numpy() != want).any()
    for x in (numtorch.ones(401, 300).t(), numtorch.ones(300, 802)[:, ::2], numtorch.ones(1).expand(300, 401)):
        np.testing.assert_array_equal(mask(x), want)
    numtorch.set_num_threads(1 if threads > 1 else 2)
    try:
        np.testing.assert_array_equal(mask(numtorch.ones(300, 401)), want)
    finally:
        numtorch.set_num_threads(threads)


@pytest.mark.parametrize("inplace", [False, True])
def test_derivatives_use_the_same_mask(inplace):
    x = numtorch.ones(30, 20, requires_grad=True)
    given = x.t() * 1
    y = dropout(given, 0.5, inplace=inplace)
    assert (y is given) == inplace
    assert y.grad_fn._saved_mask.nbytes <= 76  # a bit for each element
    (slope,) = numtorch.autograd.grad((y * y).sum(), x, create_graph=True)
    (curvature,) = numtorch.autograd.grad(slope.sum(), x)
    assert slope.t().tolist() == curvature.t().tolist() == (y * 4).tolist()


def test_edge_probabilities_and_evaluation():
    x, before = numtorch.ones(100), numtorch.get_rng_state().tolist()
    assert dropout(x, 0) is x
    assert dropout(x, 0.5, training=False) is x
    assert dropout(x.to("meta")).is_meta
    assert numtorch.get_rng_state().tolist() == before
    assert dropout(x, 1).tolist() == [0] * 100
    assert dropout(x * numtorch.nan).isnan().all()
    assert torch.nn.functional.dropout(torch.full((100,), torch.nan)).isnan().all()


def test_errors():
    for p in (-0.1, 1.1, float("nan")):
        with pytest.raises(ValueError, match="probability"):
            dropout(numtorch.ones(2), p, training=False)
    with pytest.raises(RuntimeError, match="int64"):
        dropout(numtorch.ones(2).long())
    with pytest.raises(RuntimeError, match="share one location"):
        dropout(numtorch.ones(1).expand(2), inplace=True)
