"""The CPU's tuned kernels at random, ragged shapes.

Each case runs on inputs that end where readable memory does, must give the same bits on one thread and on three, and
must agree with PyTorch in float64: its result and all its gradients.
"""

import math
import random

import numpy as np
import pytest
import torch
from guard_pages import at_the_edge, check, functional, on_threads
from oracle import sample

import numtorch


def images(chance, *shape):
    return sample(*shape).contiguous(memory_format=chance.choice([torch.contiguous_format, torch.channels_last]))


def pytest_generate_tests(metafunc):
    if "chance" in metafunc.fixturenames:
        metafunc.parametrize("chance", range(80 if metafunc.config.getoption("--all") else 8), indirect=True)


@pytest.fixture
def chance(request):
    return random.Random(request.param)


def window(chance, most_taps):
    kernel, stride, dilation = ([chance.randint(1, most) for _ in "yx"] for most in (most_taps, 3, 2))
    sizes = [(taps - 1) * gap + chance.choice([1, 2, 7, 30, 61]) for taps, gap in zip(kernel, dilation, strict=True)]
    if chance.random() < 0.2:
        sizes = [sizes[0] % 3 + (kernel[0] - 1) * dilation[0] + 1, 1500]
    return sizes, kernel, stride, [chance.randint(0, taps // 2) for taps in kernel], dilation


def test_depthwise_convolution(chance):
    (sizes, kernel, stride, _, dilation), channels = window(chance, 5), chance.choice([9, 16, 37])
    padding, name = [chance.randint(0, 4), chance.randint(0, 4)], chance.choice(["conv2d", "conv_transpose2d"])
    options = {
        "stride": stride,
        "padding": padding if name == "conv2d" else 0,
        "dilation": dilation,
        "groups": channels,
    }
    check(
        functional(name, **options), images(chance, 3, channels, *sizes), sample(channels, 1, *kernel), sample(channels)
    )


def test_strided_convolution(chance):
    (sizes, kernel, stride, padding, dilation), taken = window(chance, 4), chance.choice([3, 13, 40])
    x, weight = (
        images(chance, 2, taken, sizes[0], min(sizes[1], 70)),
        sample(chance.choice([7, 40, 100]), taken, *kernel),
    )
    check(functional("conv2d", None, stride, padding, dilation), x, weight)


def test_max_pooling(chance):
    sizes, *options = window(chance, 4)
    x = images(chance, 2, chance.choice([5, 21]), *sizes).round()  # with ties
    x[x == -2], x[0, 0, 0, 0] = -math.inf, math.nan
    options = *options[:3], options[3] if min(sizes) > 7 else 1, chance.random() < 0.5
    check(functional("max_pool2d", *options, return_indices=True), x)
    assert np.array_equal(numtorch.max_pool2d(at_the_edge(x), *options), torch.max_pool2d(x, *options), equal_nan=True)


def test_average_pooling(chance):
    sizes, *options, _ = window(chance, 4)
    flags = chance.random() < 0.5, chance.random() < 0.5
    check(functional("avg_pool2d", *options, *flags), images(chance, 2, chance.choice([5, 21]), *sizes))


def test_resizing(chance):
    mode = chance.choice(["nearest", "bilinear", "bicubic"])
    sizes, new_sizes = ([chance.choice([1, 4, 16, 64]) for _ in "yx"] for _ in "ab")  # places that float32 has exactly
    x = images(chance, chance.choice([1, 3]), chance.choice([1, 3, 19]), *sizes)
    is_filtered = mode != "nearest" and chance.random() < 0.5 and new_sizes[1] > 1  # else PyTorch repeats one row
    check(functional("interpolate", new_sizes, mode=mode, antialias=is_filtered), x)
    check(functional("adaptive_avg_pool2d", (3, 37)), x)


def test_channel_norms(chance):
    groups, members = chance.choice([1, 3, 35]), chance.choice([1, 2, 5])
    x = images(chance, 3, groups * members, chance.choice([2, 9, 40]), 19) + 30
    affine = sample(x.shape[1]), sample(x.shape[1], seed=1)
    check(lambda lib, x, *affine: lib.nn.functional.group_norm(x, groups, *affine), x, *affine, tolerance=1e-4)
    check(
        lambda lib, x, *affine: lib.nn.functional.batch_norm(x, None, None, *affine, True), x, *affine, tolerance=1e-4
    )


def test_batch_norm_by_running_statistics(chance):
    channels = chance.choice([1, 5, 70])
    x = images(chance, chance.choice([1, 3]), channels, chance.choice([1, 3, 20]), 19)
    mean, variance = sample(channels, seed=2).tolist(), sample(channels, seed=3).abs().tolist()

    def norm(lib, x, *affine):
        return lib.nn.functional.batch_norm(x, x.new_tensor(mean), x.new_tensor(variance), *affine)

    check(norm, x, sample(channels), sample(channels, seed=1))


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags(chance, mode):
    rows, count, has_end = chance.choice([1, 50]), chance.choice([1, 7, 3000]), chance.random() < 0.5
    indices = torch.tensor(chance.choices(range(rows), k=count))
    offsets = torch.tensor([0, *sorted(chance.choices(range(count + 1), k=40)), *[count] * has_end])

    def pool(lib, weight, indices, offsets, *scales):
        options = {"mode": mode, "include_last_offset": has_end, "per_sample_weights": scales[0] if scales else None}
        return lib.nn.functional.embedding_bag(indices, weight, offsets, **options)

    check(pool, sample(rows, chance.choice([1, 16, 45])), indices, offsets, *[sample(count)] * (mode == "sum"))


def test_grid_sampling(chance):
    x, grid = images(chance, 2, chance.choice([1, 3, 37]), 9, 12), sample(2, chance.choice([1, 40]), 30, 2)
    check(
        functional("grid_sample", chance.choice(["bilinear", "bicubic"]), align_corners=True), x, grid, tolerance=1e-4
    )


@pytest.mark.parametrize("bad", [-1, 4, 2**40])
def test_kernels_that_follow_indices_refuse_a_bad_one(bad):
    x, index = numtorch.ones(1, 1, 2, 2), numtorch.tensor([bad])
    with pytest.raises(RuntimeError, match="out of bounds"):
        numtorch.nn.functional.embedding_bag(index, x.view(4, 1), numtorch.tensor([0]))
    with pytest.raises(RuntimeError, match="out of bounds"):
        numtorch.ops.aten.max_pool2d_with_indices_backward(
            x[..., :1, :1], x, [2, 2], [2, 2], [0, 0], [1, 1], False, index.view(1, 1, 1, 1)
        )


def test_scatters_that_threads_share(chance):
    shape, dim = [chance.choice([3, 70]), 40, chance.choice([1, 90])], chance.randrange(3)
    index = torch.randint(shape[dim], shape, generator=torch.Generator().manual_seed(0))
    check(lambda lib, x, index, y: x.scatter_add(dim, index, y), sample(*shape), index, sample(*shape, seed=1))


def test_complex_products(chance):
    rows, depth, columns = (chance.choice([1, 3, 20, 131]) for _ in "mkn")
    a, b = sample(2, rows, depth, dtype="complex64"), sample(columns, depth, dtype="complex64")
    for product in (lambda lib, a, b: a @ b.mH, lambda lib, a, b: lib.nn.functional.linear(a.conj(), b, b[:, 0] + 0)):
        (got,) = on_threads(product, a, b)
        torch.testing.assert_close(got, product(torch, a.cdouble(), b.cdouble()).cfloat(), rtol=1e-5, atol=1e-4)


def test_thirty_two_threads_get_the_same_gradient_of_a_convolution():
    x, weight, before = numtorch.randn(32, 48, 16, 16), numtorch.randn(40, 48, 3, 3), numtorch.get_num_threads()
    seed, found = numtorch.randn(32, 40, 16, 16), []
    try:
        for threads in (1, 32):
            numtorch.set_num_threads(threads)
            found.append(numtorch.nn.grad.conv2d_weight(x, weight.shape, seed, padding=1))
    finally:
        numtorch.set_num_threads(before)
    assert numtorch.equal(*found)


def test_rows_and_columns(chance):
    x = sample(chance.choice([1, 3]), chance.choice([2, 21, 300]), chance.choice([4, 33, 600]))
    for function in (
        functional("softmax", 1),
        functional("log_softmax", 1),
        lambda lib, x: lib.nn.functional.rms_norm(x, x.shape[2:], x[0, 0].detach(), 1e-5),
        lambda lib, x: x.cumsum(2),
        lambda lib, x: x.sum(1),
        lambda lib, x: x.transpose(1, 2).contiguous(),
        lambda lib, x: lib.cat([x, x[:, :0], x[:, :1].contiguous(), x], 1),
    ):
        check(function, x)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64])
def test_runs_of_every_length_are_copied_exactly(dtype):
    picks = torch.tensor([4, 0, 2])
    for length in [*range(1, 131), 255, 256, 257]:
        x = (torch.arange(5 * length) % 251).to(dtype).view(5, length)
        mine, rows = at_the_edge(x), at_the_edge(picks)
        assert numtorch.cat([mine, mine], 1).tolist() == torch.cat([x, x], 1).tolist()
        assert mine[rows].tolist() == x[picks].tolist()
        mine[rows] = at_the_edge(x[:3])
        assert mine.tolist() == x.index_put((picks,), x[:3]).tolist()


def test_joining_in_blocks_that_cut_through_rows(chance):
    rows = chance.choice([1, 3, 70, 1500])
    pieces = [sample(rows, chance.randint(1, 150_000 // rows), seed=seed) for seed in range(chance.randint(2, 5))]
    check(lambda lib, *pieces: lib.cat(pieces, 1), *pieces, tolerance=0)


def test_gather_and_scatter(chance):
    x, dim = sample(*chance.sample([3, 40, 700], 3)), chance.randrange(3)
    index = torch.randint(x.shape[dim], x.shape, generator=torch.Generator().manual_seed(0))
    check(lambda lib, x, index: x.gather(dim, index), x, index)
    check(lambda lib, x, index: x[(slice(None),) * dim + (index,)], x, index.flatten()[:50] - x.shape[dim])


@pytest.mark.parametrize("spread", [1, 3, 10**6])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_top_k_keeps_the_first_of_equals(dtype, spread):
    least = torch.iinfo(dtype).min
    for length, k in ((17, 5), (64, 16), (250, 250), (3000, 1), (3000, 40), (3000, 900)):
        x = torch.randint(spread, (3, length), dtype=dtype, generator=torch.Generator().manual_seed(k)) + least
        x[0] = x[0].sort(descending=True)[0]  # each element beats all before it
        for largest in (False, True):
            want = x.argsort(dim=1, descending=largest, stable=True)[:, :k]
            assert at_the_edge(x).topk(k, largest=largest)[1].tolist() == want.tolist()


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 70, 45), (45, 70, 1), (1, 9000, 70), (1, 300_001, 1), (13, 5003, 47), (7, 33, 100), (600, 531, 290)],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_products(rows, depth, columns, dtype):
    shapes = (rows, depth), (columns, depth), (columns,)
    a, b, bias = (sample(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes))
    for layout in (lambda x: x, lambda x: x.t().contiguous().t()):
        check(functional("linear"), layout(a), layout(b), bias, tolerance=3e-5 if dtype == "float32" else 5e-3)


def test_powers_of_float32():
    special = [0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 10, 1e-40, -1e30, 2**24 + 2, math.inf, -math.inf, math.nan]
    values = np.float32([*special, *np.random.default_rng(0).uniform(-30, 30, 40)])
    with np.errstate(all="ignore"):
        want = (np.float64(values)[:, None] ** np.float64(values)).astype(np.float32)
    got = (numtorch.from_numpy(values)[:, None] ** numtorch.from_numpy(values)).numpy()
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got)[want == 0], np.signbit(want)[want == 0])


@pytest.mark.parametrize("bad", [-1, 600, 2**62])
def test_a_scatter_with_a_bad_index_writes_nothing(bad):
    target, index = numtorch.zeros(90, 600), numtorch.zeros(90, 600, dtype=numtorch.int64)
    index[-1, -1] = bad
    with pytest.raises(RuntimeError, match=f"index {bad} is out of bounds"):
        target.scatter_add_(1, index, numtorch.ones(90, 600))
    assert not target.any()


def test_of_repeated_indices_the_last_in_row_major_order_wins():
    index, values = numtorch.tensor([[0, 1], [1, 2]]), numtorch.tensor([[0.0, 1], [2, 3]])
    for arguments in ((index.t(), values), (index, values.t().contiguous().t())):
        assert numtorch.zeros(3).index_put_(arguments[:1], arguments[1]).tolist() == [0, 2, 3]


def test_a_masked_convolution_is_exactly_causal():
    x, weight = at_the_edge(sample(3, 70, 13, 18)), at_the_edge(sample(90, 70, 3, 3))
    weight[:, :, 2] = 0
    before = numtorch.conv2d(x, weight, padding=1)
    x[:, :, 6] = 1e9
    assert numtorch.conv2d(x, weight, padding=1)[:, :, :6].equal(before[:, :, :6])


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_repeating_by_powers_of_two(mode, layout):
    check(functional("interpolate", None, (2, 4), mode), sample(2, 19, 5, 7).contiguous(memory_format=layout))


def test_an_infinity_in_a_depthwise_input_reaches_only_the_taps_that_meet_it():
    x = sample(2, 16, 7, 7)
    x[0, 3, 2, 6] = math.inf
    check(functional("conv2d", None, 1, 1, 1, 16), x, sample(16, 1, 3, 3))


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_dropout(dtype):
    for size in (1, 31, 32, 33, 1023, 1025, 70_001):
        x = sample(size, dtype=dtype)
        check(lambda lib, x: lib.manual_seed(1) and lib.dropout(x, 0.5, True), x, tolerance=0)


def test_samplers():
    for size in (1, 17, 700):
        x = sample(size, low=0.1, high=30, dtype="float64")
        for draw in "x * lib.poisson(x.detach())", "x * lib.binomial(x.detach().round(), x.detach() / 30)":
            check(lambda lib, x, draw=draw: lib.manual_seed(0) and eval(draw), x)
        check(lambda lib, x: lib.manual_seed(0) and x * lib._standard_gamma(x.detach()), x)
        check(lambda lib, x: lib.manual_seed(0) and lib.rrelu(x, training=True), x - 15)


@pytest.mark.parametrize("seed", range(9))
def test_maxima_of_uneven_boxes_and_filled_rows(seed):
    choose, rank = random.Random(seed), 1 + seed % 3
    sizes = [choose.randint(1, 19) for _ in range(rank)]
    images = sample(choose.randint(1, 3), choose.choice([1, 5, 21]), *sizes)
    images = images.movedim(1, -1).contiguous().movedim(-1, 1) if seed % 2 else images
    check(functional(f"adaptive_max_pool{rank}d", [choose.randint(2, 9) for _ in sizes], True), images)
    rows = torch.tensor([-1, 0, 0])
    check(lambda lib, x, rows: x.index_fill(0, rows, 2.5), sample(4, choose.randint(1, 300)), rows)
