"""Each way to compute a convolution, against PyTorch in float64: results, both gradients and the bias's."""

import random

import pytest
import torch
from oracle import carry, compare, sample

import numtorch


def check(images, weight, options, transposed=False, has_bias=True, dtype="float64", layout=lambda x: x):
    groups, name = options.get("groups", 1), f"conv{'_transpose' * transposed}{len(weight) - 2}d"
    operands = [layout(sample(*shape, dtype=dtype)).requires_grad_() for shape in (images, weight)]
    operands += [sample(weight[1] * groups if transposed else weight[0], dtype=dtype, grad=True)] * has_bias
    compare(lambda lib, *given: getattr(lib, name)(*given, **options), *operands, strides=False, slack=30)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def with_gaps(x):
    return x.repeat_interleave(2, -1)[..., ::2]


@pytest.mark.parametrize("seed", range(120))
def test_random_shapes(seed):
    chance = random.Random(seed)
    rank, groups, transposed = chance.choice([1, 2, 2, 3]), chance.choice([1, 1, 3]), seed % 3 == 0
    taken, made = chance.choice([2, 5, 17]), chance.choice([3, 9, 40])
    if seed >= 80:
        taken, made, groups = 1, 1, chance.choice([1, 3, 33])

    def each(*choices):
        return [chance.choice(choices) for _ in range(rank)]

    kernel, stride, dilation, padding = each(1, 2, 3, 4), each(1, 1, 2, 3), each(1, 1, 2), each(0, 0, 1, 4)
    spans = [(taps - 1) * gap + 1 - 2 * margin for taps, gap, margin in zip(kernel, dilation, padding, strict=True)]
    sizes = [max(2 - span if transposed else span, 1) + chance.choice([0, 1, 20 // rank]) for span in spans]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        options["output_padding"] = [chance.randrange(step) for step in stride]
    weight = (groups * taken, made, *kernel) if transposed else (groups * made, taken, *kernel)
    layout = chance.choice([lambda x: x, channels_last, with_gaps])
    check((chance.choice([1, 3]), groups * taken, *sizes), weight, options, transposed, seed % 2, layout=layout)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("images", "weight", "options"),
    [
        ((6, 35, 21, 20), (70, 35, 3, 3), {"padding": 1}),  # many blocks and slices, and a batch in parts
        ((3, 40, 1, 1), (300, 40, 3, 3), {"padding": 1}),  # one tap of nine
        ((2, 6, 12, 12), (8, 3, 1, 1), {"groups": 2}),  # a plain matrix product
        ((2, 20, 8, 8), (20, 20, 1, 1), {"stride": 2}),
    ],
)
def test_large_shapes(images, weight, options, dtype):
    check(images, weight, options, dtype=dtype)


@pytest.mark.parametrize(
    ("images", "weight", "options", "transposed"),
    [
        ((2, 33, 5, 6), (33, 1, 3, 3), {"padding": 1, "groups": 33}, False),
        ((2, 3, 40), (6, 1, 10), {"padding": 4, "groups": 3}, False),
        ((1, 3, 4, 4), (3, 1, 2, 2), {"stride": 3, "groups": 3}, True),
    ],
)
def test_depthwise(images, weight, options, transposed, device):
    check(images, weight, options, transposed, transposed)


def test_windows_that_cover_only_padding():
    check((1, 2, 1), (3, 2, 1), {"padding": 1, "stride": 2})


def test_the_composite_agrees(use_tuned_kernels):
    use_tuned_kernels(False)
    check((2, 4, 7, 6), (6, 2, 3, 2), {"stride": 2, "padding": 1, "groups": 2})


def test_the_same_bits_at_any_thread_count():
    def run(threads):
        numtorch.set_num_threads(threads)
        x, w = carry([sample(6, 35, 21, 20, grad=True), sample(70, 35, 3, 3, grad=True)], numtorch)
        y = numtorch.conv2d(x, w)
        return [y, *numtorch.autograd.grad(y, [x, w], y)]

    before = numtorch.get_num_threads()
    try:
        assert all(map(numtorch.equal, run(1), run(5)))
    finally:
        numtorch.set_num_threads(before)


def test_an_expanded_gradient():
    def run(lib, x, w):
        return lib.autograd.grad(lib.conv2d(x, w).sum(), [x, w])

    compare(run, sample(2, 3, 9, 9, grad=True), sample(20, 3, 3, 3, grad=True), order=0, slack=10, strides=False)


def test_channels_last_is_kept():
    x = sample(2, 40, 5, 5).contiguous(memory_format=torch.channels_last)
    compare(
        lambda lib, x, w: (lib.conv2d(x, w, groups=40), lib.conv2d(x.contiguous(), w, groups=40)),
        x,
        sample(40, 1, 3, 3),
    )
