"""Convolution, pooling and resizing: what the op database leaves out."""

import math
import pickle

import pytest
import torch
from cases import check, check_error, lines
from oracle import compare, sample

import numtorch
from numtorch.aten.nn import convolution_im2col

pytestmark = pytest.mark.usefixtures("device")


def real(*shape, seed=0):
    return sample(*shape, dtype="float64", grad=True, seed=seed)


INPUTS = {
    "pics": real(3, 4, 7, 6),
    "filters": real(4, 2, 3, 2, seed=1),
    "shift": real(4, seed=2),
    "maps": real(3, 4, 3, 5, seed=3),
    "volume": real(2, 2, 3, 4, 5),
    "theta": real(2, 2, 3),
    "places": sample(2, 3, 4, 2, dtype="float64", grad=True, low=-2.5, high=2.5),
    "bytes": torch.arange(120, dtype=torch.uint8).view(2, 3, 4, 5) * 37,
}


def run(line, **options):
    check("F = torch.nn.functional; " + line, **options, **INPUTS)


@pytest.mark.cpu_only
@pytest.mark.parametrize("tile", [1, 300, 2000])
@lines("""
F.conv2d(pics, filters, shift, (2, 1), (1, 2), (1, 2), 2)
F.conv_transpose2d(pics, filters, shift, (2, 3), (1, 0), (1, 2), 2, (2, 1))
""")
def test_convolution_in_tiles(line, tile, monkeypatch, use_tuned_kernels):
    use_tuned_kernels(False)
    monkeypatch.setattr(convolution_im2col, "CPU_TILE", tile)
    run(line)


@lines("F.max_pool2d(F.conv2d(pics, filters, shift, padding='same', groups=2), 3, 2, 1)")
def test_a_small_network(line):
    run(line)


@pytest.mark.cpu_only
@lines("""
torch.convolution(pics, filters, None, [2], [0], [1], False, [0], 2)
F.conv2d(pics[:0], filters, shift, groups=2)  |  F.conv_transpose2d(pics[:0], filters, shift, groups=2)
torch.nn.grad.conv2d_input(pics.shape, filters, maps, (2, 1), groups=2)
torch.nn.grad.conv2d_weight(pics, filters.shape, maps, (2, 1), groups=2)
torch.conv_tbc(cube, filters[0].new_ones(2, 4, 4) * x[0], shift, 1)
F.fold(F.unfold(pics, (3, 2), 2, 1, (2, 1)), (7, 6), (3, 2), 2, 1, (2, 1))
F.fold(F.unfold(pics[0], 2, stride=2), (7, 6), 2, stride=2)
F.max_pool2d(pics, 5, 1, 2, return_indices=True)  |  F.avg_pool2d(pics, 5, 2, 2, True, False)
F.adaptive_avg_pool2d(pics, (None, 2))  |  F.adaptive_avg_pool2d(image, (9, 2))
F.adaptive_max_pool2d(image, (3, 7), True)  |  torch.adaptive_max_pool1d(cube, 3)
F.lp_pool1d(cube, 2, 2)  |  F.lp_pool2d(pics, 4.0, (2, 3), 2, True)  |  F.lp_pool3d(volume, inf, 2)
F.lp_pool2d(pics, -inf, 2)
F.interpolate(pics, (3, 11), mode='bilinear', antialias=True)
F.interpolate(pics, scale_factor=(0.3, 1.4), mode='bicubic', antialias=True)
F.interpolate(image, (2, 9), mode='lanczos', antialias=True)
F.interpolate(bytes, (7, 3))  |  F.interpolate(image.detach(), scale_factor=1.1, mode='bicubic')
F.affine_grid(theta, (2, 3, 4, 1), False)  |  F.affine_grid(cube, (2, 1, 2, 3, 4), True)
F.pad(pics, (3, -1, -2, 4), 'circular')  |  F.pad(pics, (3, -1, -2, 4), 'reflect')
F.pad(pics, (9, -1, -2, 4), 'replicate')
""")
def test_against_pytorch(line):
    run(line)


@pytest.mark.cpu_only
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [False, True])
def test_sampling_far_outside(mode, padding, aligned):
    run(f"F.grid_sample(image, places, {mode!r}, {padding!r}, {aligned})", order=1)


@pytest.mark.cpu_only
@lines("""
F.max_pool1d(special.double().view(1, 1, -1).repeat(1, 1, 2), 3, 2, 1, return_indices=True)
F.max_pool2d(pics.detach().abs() * -inf, 3, 2, 1, 2, return_indices=True)
F.max_pool2d(pics.sign(), 4, 2, 2, ceil_mode=True, return_indices=True)
F.adaptive_max_pool1d(special.double().view(1, 1, -1).repeat(1, 1, 2), 1, True)
F.adaptive_max_pool1d(special.double().view(1, 1, -1).repeat(1, 1, 7), 5, True)
F.adaptive_avg_pool1d(special[:11].double().view(1, -1), 4)
""")
def test_ties_and_values_that_are_not_finite(line):
    run(line)


@pytest.mark.cpu_only
@lines("""
F.conv2d(pics, filters)  |  F.conv2d(pics[..., :1], filters, groups=2)  |  F.conv2d(pics, filters, padding='most')
F.conv_transpose2d(pics, filters, output_padding=1)
torch.nn.grad.conv2d_input(pics.shape, filters, pics, groups=2)
F.fold(cube, (3, 3), 2)  |  F.max_unpool1d(cube, cube.long() * 0 + 8, 2)
F.max_unpool1d(cube, cube.long() * 0, 2, output_size=(20,))
F.interpolate(pics, 3, 2)  |  F.interpolate(pics, 3, mode='linear')  |  F.interpolate(pics, 0)
F.interpolate(pics, 3, align_corners=True)  |  F.interpolate(pics, 3, mode='lanczos')
F.grid_sample(pics, places, align_corners=True)  |  F.affine_grid(cube, (2, 1, 3, 3), True)
F.pad(pics, (6, 0, 0, 0), 'reflect')  |  F.pad(pics, (7, 0, 0, 0), 'circular')  |  F.pad(x[0], (1, 1), 'reflect')
F.pixel_shuffle(image, 2)  |  F.channel_shuffle(image, 2)
""")
def test_bad_arguments(line):
    check_error("F = torch.nn.functional; " + line, **INPUTS)


@pytest.mark.cpu_only
def test_generated_functions_have_their_names():
    for function in (numtorch.nn.functional.max_pool2d, numtorch.nn.grad.conv2d_input):
        assert pickle.loads(pickle.dumps(function)) is function
    pics = numtorch.ones(1, 1, 3, 3, requires_grad=True)
    assert numtorch.conv2d(pics, pics).grad_fn.name() == "ConvolutionBackward0"


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("options", [{}, {"align_corners": True}, {"antialias": True}])
def test_bytes_are_resized_in_pytorchs_fixed_point(mode, options):
    image = torch.randint(256, (1, 3, 37, 150), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    for size in (50, 211), (9, 4), (37, 64):
        compare(lambda lib, x, size: lib.nn.functional.interpolate(x, size, mode=mode, **options), image, size)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "nearest"])
def test_grid_sample_passes_on_a_place_that_is_not_finite(mode):
    grid = torch.tensor([[[[math.nan, 0], [0, math.inf], [0.3, 1e30], [0.1, 0.2]]]])
    compare(lambda lib, *both: lib.nn.functional.grid_sample(*both, mode, "zeros", False), sample(1, 2, 3, 3), grid)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_gradient_penalty_reaches_the_layers_after_max_pooling(rank):
    def penalty_gradient(lib):
        x = lib.arange(2.0 * 4**rank).view(1, 2, *[4] * rank).requires_grad_()
        weight = lib.tensor(3.0, requires_grad=True)
        score = (getattr(lib.nn.functional, f"max_pool{rank}d")(x, 2) * weight).sum()
        (slopes,) = lib.autograd.grad(score, x, create_graph=True)
        (slopes.square().sum() + weight).backward()
        return weight.grad.item()

    assert penalty_gradient(numtorch) == penalty_gradient(torch) == 6 * 2 * 2**rank + 1
