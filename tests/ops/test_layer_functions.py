"""Norms, embeddings, losses, distances and random layers: what the op database leaves out."""

import inspect

import numpy as np
import pytest
import torch
from cases import check, check_error, lines
from oracle import sample

import numtorch
from numtorch.nn import functional as F

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.cpu_only]

INPUTS = {
    "gain": sample(3, dtype="float64", grad=True),
    "stats": sample(2, 3, dtype="float64", low=0.5, high=2.0),
    "logits": sample(6, 3, 4, dtype="float64", grad=True),
    "labels": torch.tensor([[1, 1, 2], [3, 1, 0], [2, 2, 2]]),
    "matrix": sample(12, 4, dtype="float64", grad=True, seed=4),
}


def run(line, **options):
    check("F = torch.nn.functional; " + line, **options, **INPUTS)


@lines("""
F.batch_norm(image, *stats, gain, gain, True, 0.3).relu_()  |  F.instance_norm(image, *stats, gain)
F.batch_norm(cube, *stats) + F.batch_norm(cube, None, None, training=True)
F.group_norm(image, 1, gain).relu_()  |  torch.batch_norm_update_stats(cube.detach(), *stats, 0.2)
F.embedding(grid, x, 1, scale_grad_by_freq=True)
torch.kl_div(x, positive, 2)  |  torch.binary_cross_entropy_with_logits(x, positive, None, row.detach(), 0)
F.huber_loss(x, y, weight=positive)  |  F.mse_loss(x, y, weight=positive)  |  F.l1_loss(x, y, weight=positive)
F.triplet_margin_with_distance_loss(x, y, positive, swap=True)
F.triplet_margin_with_distance_loss(x, y, positive, distance_function=F.cosine_similarity, reduction='none')
F.cosine_similarity(x * 1e-9, column)  |  torch.rrelu_(x.clone())  |  torch.threshold_(x.clone(), 0.1, 2)
torch.celu_(x.clone(), 0.5)  |  torch.selu_(x.clone())  |  x.hardshrink()
""")
def test_against_pytorch(line):
    run(line)


@lines("""
F.embedding_bag(grid, x)  |  F.embedding_bag(grid, x, mode='max', padding_idx=0)
F.embedding_bag(grid[0], x, torch.tensor([0, 0, 3, 4], device=x.device), mode='sum', per_sample_weights=row)
F.multilabel_margin_loss(cube.flatten(0, 1), grid.repeat(3, 1) - 1, reduction='none')
F.multilabel_margin_loss(ties.repeat(2, 1), grid.flip(1).repeat(3, 1) - 1)
F.ctc_loss(logits.log_softmax(2), labels, (6, 4, 5), (3, 2, 0), reduction='none')
F.ctc_loss(logits.log_softmax(2), labels, (6, 0, 4), (3, 0, 3), zero_infinity=True)
F.ctc_loss(logits.log_softmax(2), labels, (6, 4, 4), (3, 2, 3), reduction='none')
F.ctc_loss(logits[:, 0].log_softmax(1), labels[1, :2], (5,), (2,), 2)
torch.cdist(x, matrix, 3)  |  torch.cdist(x, matrix, compute_mode='use_mm_for_euclid_dist')  |  F.pdist(matrix, 1.5)
""")
def test_first_derivatives(line):
    run(line, order=1)


@pytest.mark.parametrize("options", ["batch_chunk_size=4", "chunking_method='aspect_ratio:2'"])
def test_chunks_change_no_cross_entropy(options):
    """PyTorch's chunked path has neither smoothing nor second derivatives, so it is given no options."""
    run(
        f"options = None if torch.__name__ == 'torch' else torch.nn.LinearCrossEntropyOptions({options}); "
        "F.linear_cross_entropy(matrix, x, grid.repeat(2, 1).flatten()[:12], linear_bias=gain, weight=stats[0], "
        "ignore_index=1, label_smoothing=0.2, options=options)"
    )


@pytest.mark.parametrize("need_weights", [False, True])
@lines("""
x, x, x, 4, 2, matrix, matrix[:, 0], None, None, False, 0.0, matrix[:4], row, attn_mask=mask[:, :3].triu(1)
logits, *[logits[:4]] * 2, 4, 2, matrix, None, *cube[:, None, :1], True, 0.0, matrix[:4], None, key_padding_mask=mask
""")
def test_multi_head_attention(line, need_weights):
    run(f"F.multi_head_attention_forward({line}, need_weights={need_weights})", order=1)


@lines("""
F.batch_norm(x[:1], None, None, training=True)  |  F.batch_norm(x, None, None)  |  F.batch_norm(x, *stats)
F.instance_norm(x)  |  F.binary_cross_entropy(x * 9, y * 0)  |  F.celu(x, 0)  |  F.glu(x, 0)
F.ctc_loss(logits, labels, (7, 4, 5), (3, 2, 0))  |  F.ctc_loss(logits, labels, (6, 4, 5), (4, 2, 0))
F.embedding_bag(grid[0], x, index)  |  F.embedding_bag(grid + 1, x)  |  F.embedding_bag(grid, x, index)
F.multi_margin_loss(x, index + 2)  |  F.multilabel_margin_loss(x[:2], grid + 2)  |  F.gaussian_nll_loss(x, y, -1.0)
torch.cdist(x, column)  |  torch.dropout(x, 2.0, True)  |  F.dropout1d(x[0])
""")
def test_bad_arguments(line):
    check_error("F = torch.nn.functional; " + line, **INPUTS)


def test_ctc_loss_refuses_a_second_derivative():
    logits = numtorch.zeros(3, 1, 2, requires_grad=True)
    loss = F.ctc_loss(logits, numtorch.tensor([[1]]), [3], [1])
    with pytest.raises(NotImplementedError, match="second derivative"):
        numtorch.autograd.grad(loss, logits, create_graph=True)[0].sum().backward()


@lines("""
F.dropout2d(image, 0.4)  |  F.dropout1d(x.clone(), 0.4, inplace=True)  |  F.dropout3d(image, 0.4)
F.alpha_dropout(x, 0.3, True)  |  F.feature_alpha_dropout(cube.clone(), 0.3, True, True)
F.gumbel_softmax(x, 0.5)  |  F.gumbel_softmax(x, hard=True, dim=0)
""")
def test_the_same_seed_gives_the_same_layer(line):
    run("torch.manual_seed(3); " + line)


def test_native_dropout_returns_its_mask():
    result, mask = numtorch.native_dropout(numtorch.ones(50, 40).T, 0.75, True)
    assert numtorch.equal(result, mask * 4.0) and 400 < mask.sum() < 600


def test_rrelu_draws_a_uniform_slope_for_each_element():
    numtorch.manual_seed(0)
    input = numtorch.tensor([-2.0, 3.0]).repeat(4000, 1).requires_grad_()
    result = F.rrelu(input, 0.2, 0.6, training=True)
    result.sum().backward()
    assert numtorch.allclose(result, input * input.grad) and (input.grad[:, 1] == 1).all()
    np.testing.assert_allclose(
        np.quantile(input.grad[:, 0].numpy(), [0, 0.25, 0.5, 1]), [0.2, 0.3, 0.4, 0.6], atol=0.01
    )


def test_functions_have_pytorchs_parameters():
    for name, want in vars(torch.nn.functional).items():
        if inspect.isfunction(want) and not name.startswith("_") and hasattr(F, name):
            wanted = list(inspect.signature(want).parameters)
            got = list(inspect.signature(getattr(F, name)).parameters)
            is_the_op_itself = name in ("tanh", "sigmoid")
            assert wanted == ["args", "kwargs"] or got == wanted + ["out"] * is_the_op_itself, name
