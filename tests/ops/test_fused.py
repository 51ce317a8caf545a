"""Softmax, layer norm, cross entropy and attention: the tuned kernel and the composite must each match PyTorch."""

import math

import numpy as np
import pytest
import torch
from oracle import assert_same, carry, compare, compare_errors, sample
from torch.nn.attention import SDPBackend, sdpa_kernel

import numtorch

pytestmark = pytest.mark.usefixtures("path", "device")


@pytest.fixture(params=["kernel", "composite"])
def path(request, use_tuned_kernels):
    use_tuned_kernels(request.param == "kernel")


def functional(name, *settings, **options):
    return lambda lib, *tensors: getattr(lib.nn.functional, name)(*tensors, *settings, **options)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
class TestSoftmax:
    @pytest.mark.parametrize("shape", [(1,), (3, 7), (2, 3, 64), (300, 131), (2, 5000), (0, 4), (4, 0), ()])
    def test_row_lengths(self, name, shape):
        compare(functional(name, -1), sample(*shape, low=-20, high=20, grad=True), slack=4)

    @pytest.mark.parametrize("dim", [0, 1, 2])
    def test_dimensions_and_second_derivatives(self, name, dim):
        compare(functional(name, dim), sample(4, 19, 5, dtype="float64").transpose(1, 2).requires_grad_(), order=2)

    def test_dtypes(self, name):
        compare(functional(name, 1), sample(3, 40, dtype="bfloat16"))
        compare(lambda lib, x: getattr(x, name)(1, dtype=lib.float32), sample(3, 40, dtype="int64"))
        compare_errors(functional(name, 1), sample(3, 40, dtype="int64"))
        compare_errors(functional(name, 2), sample(3, 40))

    def test_infinities_and_nan(self, name):
        rows = [[-math.inf] * 3, [7, -math.inf, 7], [-3e38] * 3, [math.inf, 0, 0], [0, math.nan, 0], [-3e38, 0, 3e37]]
        compare(functional(name, 1), torch.tensor(rows))

    def test_a_million_equal_elements(self, name):
        x = torch.cat([torch.ones(1), torch.zeros(1_000_000)])
        got = getattr(carry(x, numtorch), name)(0).double().cpu().numpy()
        np.testing.assert_allclose(got, getattr(x.double(), name)(0).numpy(), rtol=1e-5)


class TestLayerNorm:
    @pytest.mark.parametrize(
        ("shape", "rank"), [((5,), 1), ((3, 7), 1), ((2, 200, 131), 1), ((3, 4, 5), 2), ((2, 5000), 1), ((0, 4), 1)]
    )
    @pytest.mark.parametrize(("has_weight", "has_bias"), [(True, True), (True, False), (False, True), (False, False)])
    def test_values_and_gradients(self, shape, rank, has_weight, has_bias):
        weight, bias = (
            sample(*shape[-rank:], seed=i, grad=True) if has else None
            for i, has in enumerate((has_weight, has_bias), 1)
        )
        compare(
            lambda lib, x, w, b: lib.nn.functional.layer_norm(x, shape[-rank:], w, b),
            sample(*shape, grad=True),
            weight,
            bias,
            slack=10,
        )

    def test_second_derivatives_of_a_transposed_input(self):
        tensors = [sample(*shape, dtype="float64", seed=i) for i, shape in enumerate([(19, 4), (19,), (19,)])]
        compare(
            lambda lib, x, w, b: lib.nn.functional.layer_norm(x.t(), (19,), w, b, 0.1),
            *(t.requires_grad_() for t in tensors),
            order=2,
        )

    def test_large_mean(self):
        x = sample(4, 768) + 10_000
        got = numtorch.nn.functional.layer_norm(carry(x, numtorch), (768,))
        assert_same(got, torch.nn.functional.layer_norm(x.double(), (768,)).float(), slack=100)

    def test_halves_and_rms_norm(self):
        compare(
            lambda lib, x, w: lib.nn.functional.layer_norm(x, (40,), w), sample(3, 40, dtype="bfloat16"), sample(40)
        )
        compare(
            lambda lib, x, w: lib.nn.functional.rms_norm(x, (40,), w), sample(3, 40, grad=True), sample(40, grad=True)
        )

    @pytest.mark.parametrize(
        ("shape", "weight"), [((5,), None), ((), None), ((4,), sample(5)), ((4,), sample(4, dtype="float64"))]
    )
    def test_errors(self, shape, weight):
        compare_errors(
            lambda lib, x, w: lib.nn.functional.layer_norm(x, shape, w), sample(3, 4), weight, match="layer_norm"
        )


def classes(count, *shape):
    return torch.randint(count, shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
class TestLosses:
    @pytest.mark.parametrize(("rows", "count"), [(1, 1), (7, 10), (300, 131), (2, 5000), (0, 3)])
    def test_cross_entropy(self, reduction, rows, count):
        compare(
            functional("cross_entropy", reduction=reduction),
            sample(rows, count, low=-9, high=9, grad=True),
            classes(count, rows),
        )

    @pytest.mark.parametrize("ignored", [-100, 2])
    def test_ignored_targets_and_second_derivatives(self, reduction, ignored):
        loss = functional("cross_entropy", reduction=reduction, ignore_index=ignored)
        compare(loss, sample(4, 5, dtype="float64", grad=True), torch.tensor([0, ignored, 4, ignored]), order=2)
        compare(loss, sample(2, 5, dtype="float64", grad=True), torch.tensor([ignored, ignored]))

    @pytest.mark.parametrize("shape", [(5,), (6, 5), (3, 5, 2, 4)])
    @pytest.mark.parametrize("smoothing", [0.0, 0.2])
    def test_weights_smoothing_and_probabilities(self, reduction, shape, smoothing):
        x, weight, hard = (
            sample(*shape, grad=True),
            sample(5, low=0.5),
            classes(5, *shape[: len(shape) > 1], *shape[2:]),
        )
        loss = functional("cross_entropy", reduction=reduction, label_smoothing=smoothing)
        compare(loss, x, hard, weight)
        compare(loss, x, sample(*shape, low=0, high=1, grad=True), weight)
        compare(functional("nll_loss", reduction=reduction, ignore_index=1), x, hard, weight)

    @pytest.mark.parametrize("name", ["mse_loss", "l1_loss", "binary_cross_entropy_with_logits"])
    def test_pointwise_losses(self, reduction, name):
        x, y = sample(4, 9, low=-60, high=60, grad=True), sample(4, 9, low=0, high=1, seed=1, grad=True)
        compare(functional(name, reduction=reduction), x, y)

    @pytest.mark.parametrize("target", [[0, 5], [0, -1], [0, 2**40], [0], [0.0, 1.0], [[0], [1]]])
    def test_bad_targets(self, reduction, target):
        compare_errors(
            functional("cross_entropy", reduction=reduction), sample(2, 5), torch.tensor(target), match="cross_entropy"
        )


def attention(**options):
    return functional("scaled_dot_product_attention", **options)


def heads(queries, keys, features, value_features=None, dtype="float32", batch=(2, 3)):
    lengths = [(queries, features), (keys, features), (keys, value_features or features)]
    return [sample(*batch, *shape, dtype=dtype, seed=i, grad=True) for i, shape in enumerate(lengths)]


class TestAttention:
    @pytest.mark.parametrize(
        "sizes", [(1, 9, 8), (4, 4, 1), (16, 16, 32), (37, 37, 5), (150, 150, 24), (20, 141, 40, 7), (141, 20, 8, 33)]
    )
    @pytest.mark.parametrize("is_causal", [False, True])
    def test_shapes(self, sizes, is_causal):
        compare(attention(is_causal=is_causal), *heads(*sizes), slack=10, strides=False)

    @pytest.mark.parametrize("shape", [(21, 30), (2, 1, 21, 30), (2, 1, 1, 30), (21, 1)])
    @pytest.mark.parametrize("dtype", ["bool", "float32"])
    def test_masks(self, shape, dtype):
        compare(attention(scale=0.3), *heads(21, 30, 8), sample(*shape, dtype=dtype), slack=10)

    def test_mask_that_requires_grad(self):
        compare(attention(), *heads(6, 7, 4), sample(6, 7, grad=True), slack=10)

    def test_second_derivatives(self):
        with sdpa_kernel(SDPBackend.MATH):
            compare(attention(is_causal=True), *heads(9, 9, 4, dtype="float64"), order=2)

    def test_heads_split_from_one_projection(self):
        def block(lib, projection):
            q, k, v = (part.view(2, 70, 3, 8).transpose(1, 2) for part in projection.split(24, 2))
            return attention(is_causal=True)(lib, q, k, v).transpose(1, 2).reshape(2, 70, 24)

        compare(block, sample(2, 70, 72, grad=True), slack=10)

    def test_shared_and_broadcast_heads(self):
        query = sample(2, 6, 9, 4, grad=True)
        compare(attention(enable_gqa=True), query, *heads(9, 9, 4)[1:], slack=10)
        compare(attention(), query, *heads(9, 9, 4, batch=(1, 1))[1:], slack=10)
        compare(attention(), *heads(9, 9, 4, batch=()), slack=10)
        compare(attention(), *(t.detach() for t in heads(9, 9, 4, dtype="bfloat16")), slack=2)

    def test_dropout_keeps_the_mean(self):
        numtorch.manual_seed(0)
        ones = numtorch.ones(4, 2, 200, 4)
        result = numtorch.nn.functional.scaled_dot_product_attention(ones, ones, ones, dropout_p=0.5)
        assert result.mean().item() == pytest.approx(1, abs=0.02)
        assert result.std().item() == pytest.approx(200**-0.5, rel=0.2)

    @pytest.mark.parametrize(
        "tensors",
        [
            (sample(2, 5, 4), sample(2, 5, 3), sample(2, 5, 4)),
            (sample(2, 5, 4), sample(2, 5, 4), sample(2, 6, 4)),
            (sample(2, 5, 4), sample(2, 5, 4, dtype="float64"), sample(2, 5, 4)),
            (sample(4), sample(4), sample(4)),
            (*heads(5, 5, 4), sample(5, 6)),
            (*heads(5, 5, 4), sample(5, 5, dtype="int64")),
        ],
    )
    def test_errors(self, tensors):
        compare_errors(attention(), *tensors, match="scaled_dot_product_attention")


@pytest.mark.cpu_only
@pytest.mark.parametrize(("dtype", "gap"), [("float32", 90), ("float32", 102), ("float64", 730)])
def test_softmax_keeps_subnormal_probabilities(dtype, gap):
    x = numtorch.tensor([[0, -gap, -1e4, -np.inf]] * 4, dtype=getattr(numtorch, dtype))
    for found in (x.softmax(1)[0], x.T.contiguous().softmax(0)[:, 0]):
        assert found.tolist() == [1, pytest.approx(np.dtype(dtype).type(np.exp(-gap)), rel=1e-5, abs=0), 0, 0]


def test_logits_may_be_edited_after_cross_entropy():
    def run(lib, x, target):
        logits = x * 1
        loss = lib.nn.functional.cross_entropy(logits, target, ignore_index=2)
        with lib.no_grad():
            logits[:, 0] = -np.inf
        return loss

    compare(run, sample(3, 5, dtype="float64", grad=True), torch.tensor([0, 2, 4]), order=3)


@pytest.mark.parametrize("queries", [1, 5])
def test_scores_that_are_all_minus_infinity_give_zeros(queries):
    key = torch.tensor([[[[-math.inf]] * 2, [[1.0], [-math.inf]]]])
    compare(functional("scaled_dot_product_attention"), torch.ones(1, 2, queries, 1), key, sample(1, 2, 2, 1))
