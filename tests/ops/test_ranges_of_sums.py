"""No sum, variance or norm rounds or overflows on the way. tests/database/test_extremes.py sweeps the other ops."""

import math

import numpy as np
import pytest
import torch
from oracle import to_array

import numtorch
from numtorch.kernels.jit import loader
from numtorch.nn import functional as F

RANDOM = np.random.default_rng(0)


def tensor(values, dtype, device="cpu"):
    return numtorch.from_numpy(np.array(values)).to(getattr(numtorch, dtype)).to(device)


def doubles(x):
    return np.array(to_array(x.detach()), np.complex128 if x.is_complex() else np.float64)


def assert_near(got, want, ulps=2):
    """Within so many last places of the greatest element."""
    want, limits = np.asarray(want), numtorch.finfo(got.dtype.to_real())
    tolerance = ulps * limits.eps * max(np.abs(want).max(), limits.tiny)
    np.testing.assert_allclose(doubles(got), want, rtol=0, atol=tolerance)


def spread(index, like):
    return index[:, None].expand(like.shape)


WRITES = {
    "index_add": lambda table, index, rows: table.index_add_(0, index, rows, alpha=0.3),
    "index_put": lambda table, index, rows: table.index_put_((index - len(table),), rows, accumulate=True),
    "two indices": lambda table, index, rows: table.index_put_((index, index % 3), rows[:, 0], accumulate=True),
    "put": lambda table, index, rows: table.put_(index, rows[:, 0], accumulate=True),
    "scatter_add": lambda table, index, rows: table.scatter_add_(0, spread(index, rows), rows),
    "own indices": lambda table, index, rows: table.scatter_add_(0, (spread(index, rows) + (rows > 1)), rows),
    "one row": lambda table, index, rows: table.scatter_add_(0, index[:1, None].expand(rows.shape), rows),
    "across": lambda table, index, rows: table.t().index_add_(1, index, rows.t()),
    "mean": lambda table, index, rows: table.index_reduce_(0, index, rows * 256, "mean"),
    "prod": lambda table, index, rows: table.index_reduce_(0, index, (rows > 1).to(rows.dtype) / 128 + 1, "prod"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize(("dtype", "height"), [("float16", 5), ("bfloat16", 40_000)])
def test_halves_that_meet_at_an_index_are_rounded_once(name, dtype, height, device):
    count = 1200 if device == "cpu" else 90
    index, rows = RANDOM.integers(0, 2, count) * 3, tensor(RANDOM.uniform(0.5, 1.5, (count, 3)), dtype, device)
    table = tensor(RANDOM.uniform(0.5, 1.5, (height if device == "cpu" else 5, 4)), dtype, device)
    table = table[:, :3] if height > 5 else table[:, :3].contiguous()  # with gaps, it is never copied whole
    want = torch.from_numpy(doubles(table))
    WRITES[name](want, torch.from_numpy(index), torch.from_numpy(doubles(rows)))
    WRITES[name](table, tensor(index, "int64", device), rows)
    np.testing.assert_allclose(doubles(table), want.numpy(), rtol=0.51 * numtorch.finfo(table.dtype).eps)


def test_small_update_of_a_huge_table_touches_only_its_rows():
    table, index = numtorch.empty(1 << 20, 256, dtype=numtorch.bfloat16), numtorch.full((1024,), 7)
    table[7] = 0
    with numtorch.profiler.profile(profile_memory=True) as profile:
        table.index_add_(0, index, table.new_ones(1024, 256))
    assert table[7].tolist() == [1024] * 256
    assert max(event.cpu_memory_usage for event in profile.events()) < table.nbytes // 100


def test_float32_sum_at_an_index_passes_two_to_the_24th():
    count = 2**24 + 64
    index, ones = numtorch.zeros((), dtype=numtorch.int64).expand(count), numtorch.ones(()).expand(count)
    assert numtorch.zeros(2).scatter_add_(0, index, ones).tolist() == [count, 0]


def test_bad_index_leaves_halves_unwritten():
    table = numtorch.zeros(100_000, 2, dtype=numtorch.float16)
    with pytest.raises(IndexError, match="100000"):
        table.index_add_(0, numtorch.tensor([1, 100_000]), table.new_ones(2, 2))
    assert not table.any()


def outcome(lib, function, x):
    x = x.detach().requires_grad_()
    result = function(lib, x)
    weights = np.linspace(0.5, 1.5, result.numel()).reshape(tuple(result.shape))
    result.backward(lib.from_numpy(weights).to(result.dtype).to(result.device))
    return result, x.grad


def check_scaling(function, degree, shape, dtype, exponent, device, ulps):
    """`function(c * x)` is `c ** degree * function(x)`, so PyTorch gives the answer from numbers near 1."""
    values, scale = np.random.default_rng(1).uniform(-1, 1, (2, *shape)), 2.0**exponent
    x = tensor((values[0] + 1j * values[1] if "complex" in dtype else values[0]) * scale, dtype, device)
    want = outcome(torch, function, torch.from_numpy(doubles(x) / scale))
    for got, exact, power in zip(outcome(numtorch, function, x), want, (degree, degree - 1), strict=True):
        assert_near(got, exact.detach().numpy() * scale**power, ulps)


ENDS = [("float16", 12), ("float16", -12), ("float32", 123), ("float32", -100), ("float64", 1019), ("float64", -900)]
SIZES = {
    "std": (1, lambda lib, x: x.std(1)),
    "mean": (1, lambda lib, x: x.abs().mean()),
    "norm": (1, lambda lib, x: x.norm(dim=1)),
    "norm across": (1, lambda lib, x: x.norm(dim=0)),
    "3-norm": (1, lambda lib, x: x.norm(3, dim=1)),
    "negative norm": (1, lambda lib, x: x.norm(-2.5, dim=1)),
    "pdist": (1, lambda lib, x: lib.pdist(x[:3])),
    "cdist": (1, lambda lib, x: lib.cdist(x[:2], x[2:], 3.5)),
    "cdist by product": (1, lambda lib, x: lib.cdist(x[:2], x[2:], compute_mode="use_mm_for_euclid_dist")),
    "normalize": (0, lambda lib, x: lib.nn.functional.normalize(x, eps=0)),
    "cosine": (0, lambda lib, x: lib.cosine_similarity(x[:2], x[2:], eps=0)),
    "corrcoef": (0, lambda lib, x: x.corrcoef()),
}


@pytest.mark.parametrize(("dtype", "exponent"), ENDS)
@pytest.mark.parametrize("name", SIZES)
def test_sizes_scale_with_their_input(name, dtype, exponent):
    check_scaling(SIZES[name][1], SIZES[name][0], (4, 37), dtype, exponent, "cpu", 2 if "16" in dtype else 16)


@pytest.mark.parametrize("exponent", [123, -100])
@pytest.mark.parametrize("name", ["std", "mean", "norm"])
@pytest.mark.cuda
def test_sizes_scale_without_a_wider_accumulator(name, exponent, device):
    check_scaling(SIZES[name][1], SIZES[name][0], (4, 37), "float32", exponent, device, 16)


@pytest.mark.parametrize(("dtype", "exponent"), [("complex64", 100), ("complex128", 900), ("complex128", -900)])
@pytest.mark.parametrize("name", ["std", "norm"])
def test_complex_sizes_scale_with_their_input(name, dtype, exponent):
    check_scaling(SIZES[name][1], 1, (4, 37), dtype, exponent, "cpu", 16)


@pytest.mark.parametrize(
    "values",
    [
        [3e200, 1e-200, 4e200, 1.0],
        [1e-200, 1.0],
        [0.0, 3e-200, 4e-200],
        [5e-324],
        [0.0],
        [math.inf, 1e-200],
        [1e154] * 9,
    ],
)
def test_norm_of_mixed_magnitudes(values):
    assert tensor(values, "float64").norm().item() == pytest.approx(math.hypot(*values), rel=1e-15, abs=0)
    assert tensor([*values, math.nan], "float64").norm().isnan()


def test_norm_of_subnormals_has_a_gradient():
    x = tensor([3 * 2.0**-145, 0, -4 * 2.0**-145], "float32").requires_grad_()
    x.norm().backward()
    assert_near(x.grad, [0.6, 0, -0.8])


def batch(lib, x, eps):
    return lib.nn.functional.batch_norm(x, None, None, gains(lib, x), training=True, eps=eps)


def gains(lib, x):
    return lib.linspace(0, 2, x.shape[1], dtype=x.dtype, device=x.device)


def grouped(lib, x, eps):
    return lib.nn.functional.group_norm(x, 2, gains(lib, x), eps=eps)


LAYERS = {
    "layer": ((3, 37), lambda lib, x, eps: lib.nn.functional.layer_norm(x, [37], gains(lib, x), eps=eps)),
    "rms": ((3, 37), lambda lib, x, eps: lib.nn.functional.rms_norm(x, [37], gains(lib, x), eps)),
    "batch of vectors": ((200, 5), batch),
    "tall batch": ((700, 3), batch),
    "batch of planes": ((2, 3, 300), batch),
    "group": ((2, 4, 150), grouped),
    "group, channels last": ((2, 15, 10, 4), lambda lib, x, eps: grouped(lib, x.permute(0, 3, 1, 2), eps)),
}


def check_layer(name, dtype, exponent, device):
    shape, layer = LAYERS[name]
    eps = 1e-5 if exponent > 0 else 1e-300 if dtype == "float32" else 5e-324  # nothing beside the variance
    check_scaling(
        lambda lib, x: layer(lib, x, eps if lib is numtorch else 1e-300), 0, shape, dtype, exponent, device, 64
    )


@pytest.mark.parametrize(
    ("dtype", "exponent"), [("float32", 67), ("float32", 125), ("float32", -80), ("float64", 1020), ("float64", -490)]
)
@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("name", LAYERS)
def test_norm_layers_ignore_the_scale(name, is_fused, dtype, exponent, use_tuned_kernels):
    use_tuned_kernels(is_fused)
    check_layer(name, dtype, exponent, "cpu")


@pytest.mark.parametrize("exponent", [125, -80])
@pytest.mark.cuda
def test_layer_norm_kernel_of_a_gpu_ignores_the_scale(exponent, device):
    check_layer("layer", "float32", exponent, device)


@pytest.mark.parametrize("shape", [(200, 3), (700, 3), (2, 3, 300)])
def test_one_huge_channel_leaves_running_statistics_and_its_neighbours_right(shape):
    values = RANDOM.uniform(-1, 1, shape)
    values[:, 1] *= 2e19  # the variance is in range, and the sum of squares is not
    ours, theirs = numtorch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3).double()
    x = tensor(values, "float32")
    got, want = ours(x), theirs(torch.from_numpy(doubles(x)))
    got.square().sum().backward(), want.square().sum().backward()
    assert_near(got, want.detach().numpy(), 8)
    np.testing.assert_allclose(doubles(ours.running_var), theirs.running_var.numpy(), rtol=1e-5)
    np.testing.assert_allclose(doubles(ours.running_mean), theirs.running_mean.numpy(), rtol=1e-3)
    np.testing.assert_allclose(doubles(ours.weight.grad), theirs.weight.grad.numpy(), rtol=1e-5)


def test_clipping_halves_whose_norm_overflows():
    weight = numtorch.zeros(100, dtype=numtorch.float16, requires_grad=True)
    weight.grad = numtorch.full_like(weight, 60_000)
    assert numtorch.nn.utils.clip_grad_norm_(weight, 0.01).dtype is numtorch.float16
    assert_near(weight.grad, np.full(100, 0.001))


LONG_SUMS = {
    "nll_loss": lambda lib, x: lib.nn.functional.nll_loss(x, (x[:, 0] > 1).long()),
    "kl_div": lambda lib, x: lib.nn.functional.kl_div(-x, x.detach(), reduction="batchmean"),
    "weighted mse": lambda lib, x: lib.nn.functional.mse_loss(x, -x.detach(), weight=x.detach()),
    "logsumexp": lambda lib, x: (x / 64).logsumexp((0, 1)),
    "cov": lambda lib, x: (x * 8).t().cov(),
    "trapezoid": lambda lib, x: lib.trapezoid(x, dx=2**-6, dim=0),
    "einsum": lambda lib, x: lib.einsum("ij,j->", x, x.new_full((2,), 2**-6)),
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_float16_results_whose_sums_overflow(name):
    x = tensor(RANDOM.uniform(0.5, 1.5, (100_000, 2)), "float16")
    assert_near(LONG_SUMS[name](numtorch, x), LONG_SUMS[name](torch, torch.from_numpy(doubles(x))).numpy(), 1)


def test_histograms_of_wide_ranges_and_many_weights():
    assert tensor([-3e38, -1e38, 1e38, 3e38], "float32").histc(4).tolist() == [1, 1, 1, 1]
    weights = numtorch.full((1_000_000,), 0.1)
    assert_near(numtorch.bincount(numtorch.zeros(len(weights), dtype=numtorch.int64), weights), [1e5], 1)


def test_new_orders_of_distances_compile_nothing(monkeypatch):
    x = numtorch.rand(4, 3, requires_grad=True)
    F.pdist(x, 2.25).sum().backward()
    monkeypatch.setattr(loader, "_load", None)
    for p in (0.3, 2.75, 7):
        outcome(numtorch, lambda lib, x, p=p: lib.pdist(x, p), x)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_the_gradients_of_a_half_that_is_used_many_times_are_rounded_once(dtype, create_graph):
    leaf, weights = tensor([1, 1], dtype).requires_grad_(), tensor(RANDOM.uniform(0.5, 1.5, 3001), dtype)
    first, second = leaf.unbind()  # two results of one node
    (grad,) = numtorch.autograd.grad(
        numtorch.stack([second] + [first] * 3000), leaf, weights, create_graph=create_graph
    )
    assert grad.dtype is leaf.dtype
    assert_near(grad, [doubles(weights)[1:].sum(), doubles(weights)[0]], 0.5)


ENDS = 1e25, 1e-25
TOP = (*ENDS, 2e38)
COMPOSITES = {
    "renorm": (lambda lib, x: x.renorm(2, 0, 100.0), TOP),
    "cov": (lambda lib, x: lib.cov(x), [1e-25]),
    "lp_pool": (lambda lib, x: lib.nn.functional.lp_pool1d(x, 2, 2), ENDS),
    "masked.std": (lambda lib, x: lib.masked.std(x, 1, mask=x > x.min()), TOP),
    "masked.var": (lambda lib, x: lib.masked.var(x, 1, mask=x > x.min()), [1e19, 1e-25]),
    "masked.mean": (lambda lib, x: lib.masked.mean(x, 1, mask=x > x.min()), TOP),
    "masked.norm": (lambda lib, x: lib.masked.norm(x, 2, 1, mask=x > x.min()), ENDS),
    "local_response_norm": (lambda lib, x: lib.nn.functional.local_response_norm(x[None], 3), ENDS),
    "weight_norm": (lambda lib, x: lib._weight_norm(x, x.new_ones(2, 1), 0), TOP),
    "cosine_similarity": (lambda lib, x: lib.cosine_similarity(x[0], x[1], 0), [1e25, 2e38]),
    "cosine_embedding_loss": (lambda lib, x: lib.cosine_embedding_loss(x[0], x[1], x.new_ones(())), [1e25, 2e38]),
    "nll_loss": (lambda lib, x: lib.nn.functional.nll_loss(x.t(), lib.zeros(4, dtype=lib.int64)), TOP),
    "trapezoid": (lambda lib, x: lib.trapezoid(x, dx=0.25), TOP),
    "nanmean": (lambda lib, x: x.nanmean(), TOP),
}


@pytest.mark.parametrize(("name", "scale"), [(name, each) for name in COMPOSITES for each in COMPOSITES[name][1]])
def test_composites_and_their_gradients_at_the_ends_of_float32(name, scale):
    def outcomes(lib, x):
        result = COMPOSITES[name][0](lib, x.requires_grad_())
        return result, *lib.autograd.grad(result.sum(), x)

    x = tensor(np.array([[0.5, 1.5, 1.1, 0.7], [1.4, 0.6, 0.9, 1.3]]) * scale, "float32")
    for got, want in zip(outcomes(numtorch, x), outcomes(torch, torch.from_numpy(doubles(x))), strict=True):
        assert got.dtype is numtorch.float32
        assert_near(got, want.detach().numpy(), 32)
