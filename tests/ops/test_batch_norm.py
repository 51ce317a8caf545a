"""The fused batch norm and its composite, against PyTorch."""

import pytest
import torch
from oracle import assert_same, carry, compare, sample

import numtorch

SHAPES = [(5, 3), (300, 70), (4, 37, 3, 3), (3, 5, 16, 17), (2, 3, 2100), (130, 9, 2, 1), (1100, 37)]


def check(shape, training, dtype="float32", memory_format=torch.contiguous_format, is_affine=True, order=1):
    x = sample(*shape, dtype=dtype).contiguous(memory_format=memory_format).requires_grad_()
    kind = "float32" if dtype == "bfloat16" else dtype
    mean, var, *affine = (sample(shape[1], dtype=kind, low=0.5, seed=n, grad=n > 1) for n in range(2 + 2 * is_affine))

    def run(lib, x, mean, var, *affine):
        return lib.nn.functional.batch_norm(x, mean, var, *affine, training=training, momentum=0.3)

    compare(run, x, mean, var, *affine, slack=10, order=order)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(shape, training):
    check(shape, training)


@pytest.mark.parametrize(
    "options",
    [
        {"memory_format": torch.channels_last},
        {"is_affine": False},
        {"dtype": "bfloat16"},
        {"dtype": "float64", "order": 2},
    ],
    ids=str,
)
def test_variants(options):
    check((4, 37, 3, 3), True, **options)


@pytest.mark.parametrize("training", [True, False])
def test_the_composite_agrees(training, use_tuned_kernels):
    use_tuned_kernels(False)
    check((4, 5, 3, 3), training)


@pytest.mark.parametrize("shape", [(200_000, 2), (20, 2, 10_000)])
def test_a_large_mean_and_a_long_sum(shape):
    x = sample(*shape) + 1000
    want = torch.nn.functional.batch_norm(x.double(), None, None, training=True).float()
    assert_same(numtorch.nn.functional.batch_norm(carry(x, numtorch), None, None, training=True), want, slack=5)
