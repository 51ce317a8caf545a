"""`flex_attention`, by its kernel and in ops, against PyTorch's eager one; and the causal biases."""

import importlib

import pytest
import torch
from oracle import to_array

import numtorch
from numtorch.nn.attention import flex_attention as ours

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse")

# `slopes` is by head, `documents` by position, and `table` by distance.
SCORE_MODS = {
    "none": "None",
    "alibi": "lambda s, b, h, q, k: s + slopes[h] * (k - q)",
    "cap": "lambda s, b, h, q, k: 2.5 * t.tanh(s / 2.5) + b",
    "table": "lambda s, b, h, q, k: t.where(q // 7 == k % 5, s * 2, s + table[(q - k).abs()])",
    "no scalar body": "lambda s, b, h, q, k: t.stack([s, s * h]).logsumexp(0)",
}
MASK_MODS = {
    "none": "None",
    "window": "lambda b, h, q, k: (q >= k) & (q - k < 40)",
    "documents": "f.and_masks(lambda b, h, q, k: documents[q] == documents[k], lambda b, h, q, k: (k + b + h) % 3 > 0)",
    "void rows": "f.or_masks(lambda b, h, q, k: (q > 60) & (k > 150 - q))",
}


def attended(lib, score_mod, mask_mod, dtype="float32", sizes=(2, 4, 2, 150, 131, 24, 40), block=32, has_grad=False):
    flex = importlib.import_module(f"{lib.__name__}.nn.attention.flex_attention")
    samples, heads, shared, queries, keys, features, width = sizes
    lib.manual_seed(0)
    shapes = (samples, heads, queries, features), (samples, shared, keys, features), (samples, shared, keys, width)
    tensors = [lib.randn(shape).to(getattr(lib, dtype)).requires_grad_(has_grad) for shape in shapes]
    given = {"t": lib, "f": flex, "slopes": lib.rand(heads) / 8, "table": lib.randn(400)}
    given["documents"] = lib.arange(400) // 45
    score_mod, mask_mod = eval(SCORE_MODS[score_mod], given), eval(MASK_MODS[mask_mod], given)
    mask = mask_mod and flex.create_block_mask(mask_mod, samples, heads, queries, keys, "cpu", block)
    return tensors, mask, *flex.flex_attention(*tensors, score_mod, mask, enable_gqa=True, return_lse=True)


def assert_close(got, want, tolerance=2e-5):
    want = numtorch.from_numpy(to_array(want.detach().double()))
    numtorch.testing.assert_close(got.detach().double(), want, atol=tolerance, rtol=tolerance)


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, kernel = [], ours._flex_attention
    monkeypatch.setattr(ours, "_flex_attention", lambda *given: calls.append(1) or kernel(*given))
    return calls


@pytest.mark.parametrize(("score_mod", "mask_mod"), [*zip(SCORE_MODS, [*MASK_MODS, "window"], strict=True)])
def test_both_ways_give_pytorchs_results(score_mod, mask_mod, kernel_calls):
    *_, their_mask, want, want_sums = attended(torch, score_mod, mask_mod)
    for has_grad in False, True:
        _, mask, got, sums = attended(numtorch, score_mod, mask_mod, has_grad=has_grad)
        assert_close(got, want)
        assert_close(sums, want_sums)
    assert len(kernel_calls) == (score_mod != "no scalar body")
    for name in ("kv_num_blocks", "kv_indices", "full_kv_indices", "q_indices", "full_q_num_blocks") if mask else ():
        assert getattr(mask, name).tolist() == getattr(their_mask, name).tolist()
    assert not mask or (mask.shape, mask.sparsity()) == (their_mask.shape, pytest.approx(their_mask.sparsity()))


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1, 1, 1, 1), (3, 2, 1, 33, 300, 70, 5), (1, 3, 3, 257, 64, 16, 64)])
@pytest.mark.parametrize("block", [(5, 7), 128])
def test_any_sizes(sizes, block, kernel_calls):
    results = [attended(numtorch, "alibi", "window", "float32", sizes, block, each)[2] for each in (False, True)]
    assert_close(*results)
    assert kernel_calls


def test_halves():
    assert_close(
        attended(numtorch, "none", "none", "bfloat16")[2], attended(torch, "none", "none", "bfloat16")[2], 2e-2
    )


def test_gradients_reach_captured_tensors(device):
    tensors = [numtorch.randn(1, 2, 9, 3, dtype=numtorch.float64, requires_grad=True) for _ in range(3)]
    bias = numtorch.randn(9, 9, dtype=numtorch.float64, requires_grad=True)
    mask = ours.create_block_mask(lambda b, h, q, k: q > k, None, None, 9, 9, device, 4)
    got = ours.flex_attention(*tensors, lambda s, b, h, q, k: s + bias[q, k], mask)
    hidden = bias.masked_fill(numtorch.ones(9, 9).triu().bool(), -numtorch.inf)
    want = numtorch.nn.functional.scaled_dot_product_attention(*tensors, hidden)
    pairs = ([each, *numtorch.autograd.grad(each.sin().sum(), [*tensors, bias])] for each in (got, want))
    numtorch.testing.assert_close(*pairs)


def test_blocks_that_are_not_listed_are_hidden():
    x = numtorch.randn(1, 1, 8, 4)
    mask = ours.BlockMask.from_kv_blocks(
        numtorch.ones(1, 1, 2).int(), numtorch.tensor([[[[0, 1], [1, 0]]]]), BLOCK_SIZE=4
    )
    want = numtorch.nn.functional.scaled_dot_product_attention(*[x.view(1, 2, 4, 4)] * 3).view(1, 1, 8, 4)
    for attend in ours.flex_attention, numtorch.compile(ours.flex_attention, fullgraph=True):
        numtorch.testing.assert_close(attend(x, x, x, block_mask=mask), want)
    with pytest.raises(ValueError, match="lengths"):
        ours.flex_attention(x[:, :, :5], x, x, block_mask=mask)
    with pytest.raises(IndexError):
        ours.flex_attention(x, x, x, lambda s, b, h, q, k: s + x[0, 0, 0, k])


@pytest.mark.parametrize("variant", ["causal_upper_left", "causal_lower_right"])
@pytest.mark.parametrize("keys", [5, 8])
def test_causal_biases(variant, keys):
    def results(lib):
        lib.manual_seed(0)
        query, key = lib.randn(2, 2, 5, 4), lib.randn(2, 2, keys, 4)
        bias = getattr(importlib.import_module(f"{lib.__name__}.nn.attention.bias"), variant)(5, keys)
        return lib.nn.functional.scaled_dot_product_attention(query, key, key, attn_mask=bias, scale=0.3)

    assert_close(results(numtorch), results(torch))
