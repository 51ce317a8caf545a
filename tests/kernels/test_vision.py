"""torchvision's operators beside guard pages, against plain loops. `tests/clients` compares them with torchvision's."""

import itertools
import math
import random

import pytest
import torch
from guard_pages import at_the_edge

import numtorch
from numtorch.compat import vision

vision.load_operators()
OPS = numtorch.ops.torchvision


def pixel(image, y, x):
    """A bilinear sample, with zeros around the image."""
    corners = itertools.product((math.floor(y), math.floor(y) + 1), (math.floor(x), math.floor(x) + 1))
    inside = [(i, j) for i, j in corners if 0 <= i < image.shape[1] and 0 <= j < image.shape[2]]
    return sum((image[:, i, j] * (1 - abs(y - i)) * (1 - abs(x - j)) for i, j in inside), image[:, 0, 0] * 0)


def aligned_bin(image, box, bins, place):
    axes = []
    for start, end, count, number, size in zip(box[1::-1], box[:1:-1], bins, place, image.shape[1:], strict=True):
        step = (end - start) / count
        samples = [start - 0.5 + step * (number + (n + 0.5) / math.ceil(step)) for n in range(math.ceil(step))]
        axes.append([min(max(each, 0), size - 1) if -1 <= each <= size else -9 for each in samples])
    points = list(itertools.product(*axes))
    return sum(pixel(image, *each) for each in points) / len(points)


def ours(tensor):
    return at_the_edge(tensor.detach()).to(numtorch.get_default_device())


def assert_close(got, want):
    torch.testing.assert_close(torch.tensor(got.tolist(), dtype=want.dtype), want.detach(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_roi_align_and_its_gradient(seed, device):
    sizes, _ = random.Random(seed), torch.manual_seed(seed)
    shape, bins = (2, sizes.choice([1, 7, 33]), sizes.randint(1, 9), sizes.randint(1, 9)), (sizes.randint(1, 3), 2)
    images, corners = torch.randn(shape, requires_grad=True), torch.rand(4, 2) * 10 - 3
    rois = torch.cat([torch.randint(2, (4, 1)), corners, corners + torch.rand(4, 2) * 8], 1)
    places = list(itertools.product(*map(range, bins)))
    rows = [[aligned_bin(images[int(n)], box, bins, each) for each in places] for n, *box in rois.tolist()]
    want = torch.stack([torch.stack(row, 1) for row in rows]).unflatten(2, bins)
    assert_close(OPS.roi_align(ours(images), ours(rois), 1.0, *bins, -1, True), want)
    want.backward(grad := torch.randn(want.shape))
    assert_close(OPS._roi_align_backward(ours(grad), ours(rois), 1.0, *bins, *shape, -1, True), images.grad)


@pytest.mark.parametrize("value", [math.nan, math.inf, -1e30, 1e30])
def test_wild_coordinates_stay_inside(value, device):
    images = ours(torch.ones(1, 4, 5, 5))
    offsets, empty = ours(torch.full((1, 2, 5, 5), value)), ours(torch.zeros(4))
    result = OPS.deform_conv2d(
        images, ours(torch.ones(4, 4, 1, 1)), offsets, empty, empty, 1, 1, 0, 0, 1, 1, 1, 1, False
    )
    assert result.isnan().all() if math.isnan(value) else not result.any()
    rois = ours(torch.tensor([[0, value, value, value, value]]))
    assert not OPS.roi_align(images, rois, 1.0, 2, 2, 2, False).any()
    assert not OPS.roi_pool(images, rois, 1.0, 2, 2)[0].any()
    with pytest.raises(RuntimeError, match="must name one of the 1 images"):
        OPS.roi_pool(images, rois + 1, 1.0, 2, 2)
    with pytest.raises(RuntimeError, match="too large"):
        OPS.roi_align(images, ours(torch.tensor([[0, 0, 0, 1e9, 1e9]])), 1.0, 2, 2, -1, False)


@pytest.mark.parametrize("count", [0, 3, 256, 700])
def test_suppression(count, device):
    torch.manual_seed(count)
    corners, scores = torch.rand(count, 2).double() * 50, torch.rand(count).double()
    boxes, kept = torch.cat([corners, corners + 10], 1), []
    for number in scores.argsort(descending=True).tolist():
        shared = (10 - (corners[kept] - corners[number]).abs()).clamp(min=0).prod(1)
        kept += [] if (shared / (200 - shared) > 0.4).any() else [number]
    assert OPS.nms(ours(boxes), ours(scores), 0.4).tolist() == kept
