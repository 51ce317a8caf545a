"""The legacy layers against their definitions, written as loops over PyTorch's tensors, which gives gradients too."""

import itertools

import pytest
import torch
from oracle import compare, sample

import numtorch
from numtorch.nn import legacy

TABLE = [[0, 0], [2, 0], [1, 3], [2, 1], [2, 0]]  # one pair comes twice, and nothing reaches plane 2


def places(*shape):
    return itertools.product(*map(range, shape))


def windows(image):
    """Of 3 rows by 2 columns, 2 and 1 apart."""
    for y, x in places((image.shape[1] - 3) // 2 + 1, image.shape[2] - 1):
        yield y, x, image[:, 2 * y : 2 * y + 3, x : x + 2]


def mapped(image, weight, bias):
    result = bias.view(4, 1, 1).repeat(1, 2, 3)
    for (kernel, (source, target)), (y, x, window) in itertools.product(
        zip(weight, TABLE, strict=True), windows(image)
    ):
        result[target, y, x] += (window[source] * kernel).sum()
    return result


def fully_mapped(image, weight, bias):
    result = bias.view(4, 1, 1).repeat(1, 13, 5)
    for (kernel, (source, target)), (y, x) in itertools.product(zip(weight, TABLE, strict=True), places(6, 4)):
        result[target, 2 * y : 2 * y + 3, x : x + 2] += image[source, y, x] * kernel
    return result


def local(image, weight, bias):
    padded, result = image.new_zeros(3, 10, 6), bias.clone()
    padded[:, 2:-2, 1:-1] = image
    for y, x, window in windows(padded):
        result[:, y, x] += (weight[y, x] * window).sum((1, 2, 3))
    return result


def subsampled(image, weight, bias):
    return torch.stack([window.sum((1, 2)) * weight + bias for *_, window in windows(image)], 1).view(3, 2, 3)


def over_time(frames, combine):
    return torch.stack([combine(frames[start : start + 3]) for start in (0, 2, 4)])


def by_rows(frames, weight, bias):
    return over_time(frames, lambda window: (window * weight[:, 0].T).sum(0) + bias)


IMAGE, FRAMES = (3, 6, 4), (8, 5)
LAYERS = {
    "SpatialConvolutionMap(TABLE, 2, 3, 1, 2)": (IMAGE, mapped),
    "SpatialFullConvolutionMap(numtorch.Tensor(TABLE), 2, 3, 1, 2)": (IMAGE, fully_mapped),
    "SpatialConvolutionLocal(3, 2, 4, 6, 2, 3, 1, 2, 1, 2)": (IMAGE, local),
    "SpatialSubSampling(3, 2, 3, 1, 2)": (IMAGE, subsampled),
    "TemporalRowConvolution(5, 3, 2)": (FRAMES, by_rows),
    "TemporalRowConvolution(5, 3, 2, True)": ((5, 8), lambda rows, *rest: by_rows(rows.T, *rest).T),
    "TemporalSubSampling(5, 3, 2)": (FRAMES, lambda frames, w, b: over_time(frames, lambda x: x.sum(0) * w + b)),
    "FeatureLPPooling(3, 2, 2, is_batch)": (FRAMES, lambda features: over_time(features, lambda x: x.norm(2, 0))),
}


def make(line, **names):
    return eval(line, vars(legacy) | globals() | names)


def real(*shape, **options):
    return sample(*shape, dtype="float64", grad=True, **options)


@pytest.mark.parametrize("is_batch", [False, True])
@pytest.mark.parametrize("line", LAYERS)
def test_layer(line, is_batch):
    (shape, reference), layer = LAYERS[line], make(line, is_batch=is_batch)

    def run(lib, input, *parameters):
        if lib is numtorch:
            layer._parameters.update(zip(list(layer._parameters), parameters, strict=True))
            return layer(input)
        return (
            torch.stack([reference(each, *parameters) for each in input]) if is_batch else reference(input, *parameters)
        )

    parameters = [real(*parameter.shape, seed=seed) for seed, parameter in enumerate(layer.parameters(), 1)]
    compare(run, real(*[2] * is_batch, *shape), *parameters, strides=False)


def test_starting_values_shrink_with_the_number_of_connections():
    numtorch.manual_seed(0)
    layer = legacy.SpatialConvolutionMap([[0, 0], [1, 0], [2, 0], [3, 0], [0, 1]], 20, 20)
    assert layer.weight.abs().amax((1, 2)).tolist() == pytest.approx([1 / 40] * 4 + [1 / 20], rel=0.02)
    assert legacy.SpatialConvolutionMap(TABLE, 2, 2, device="meta").connTable.is_meta


def test_pooled_zeros_have_no_gradient():
    features = numtorch.tensor([0.0, 0, 3, 4], requires_grad=True)
    pooled = legacy.FeatureLPPooling(2, 2, 2, False)(features)
    pooled.sum().backward()
    assert pooled.tolist() + features.grad.tolist() == pytest.approx([0, 5, 0, 0, 0.6, 0.8])


@pytest.mark.parametrize(
    ("line", "loss", "gradient"),
    [
        ("MarginCriterion()(scores, signs)", (0 + 0.5 + 0.75 + 4) / 4, [0, -0.25, 0.25, -0.25]),
        ("MarginCriterion(0.4, False)(scores, signs[:, None])", 0 + 0 + 0.15 + 3.4, [0, 0, 1, -1]),
        ("L1Cost()(scores)", 5.75, [1, 1, -1, -1]),
    ],
)
def test_loss(line, loss, gradient):
    scores = numtorch.tensor([2, 0.5, -0.25, -3], requires_grad=True)
    result = make(line, scores=scores, signs=numtorch.tensor([1.0, 1, -1, 1]))
    result.backward()
    assert [result.item(), *scores.grad.tolist()] == pytest.approx([loss, *gradient])


@pytest.mark.parametrize(
    ("line", "error", "cause"),
    [
        ("SpatialConvolutionMap([[0, -1]], 2, 2)", ValueError, "rows of"),
        ("SpatialConvolutionMap([[0, 0.5]], 2, 2)", ValueError, "rows of"),
        ("SpatialFullConvolutionMap([0, 1], 2, 2)", ValueError, "rows of"),
        ("SpatialConvolutionMap(TABLE, 2, 2)(ones(4, 5, 5))", RuntimeError, r"\[3, any, any\]"),
        ("SpatialConvolutionLocal(1, 1, 2, 2, 3, 3)", ValueError, "larger"),
        ("SpatialConvolutionLocal(1, 1, 4, 5, 3, 3)(ones(1, 4, 5))", RuntimeError, r"\[1, 5, 4\]"),
        ("SpatialSubSampling(2, 2, 2, 0)", ValueError, "dW"),
        ("TemporalSubSampling(4, 2)(ones(5, 1))", RuntimeError, r"\[any, 4\]"),
        ("TemporalRowConvolution(4, 2)(ones(4))", RuntimeError, r"\[any, 4\]"),
        ("FeatureLPPooling(2, 1, 0, True)", ValueError, "power"),
        ("FeatureLPPooling(2, 1, 2, True)(ones(4))", RuntimeError, "no dimension 1"),
        ("MarginCriterion()(ones(4), ones(1))", RuntimeError, "differ"),
        ("L1Cost()(ones(4), ones(4))", ValueError, "no target"),
    ],
)
def test_refusals(line, error, cause):
    with pytest.raises(error, match=cause):
        make(line, ones=numtorch.ones)
