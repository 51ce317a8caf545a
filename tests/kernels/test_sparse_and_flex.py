"""The sparse products and the kernel of `flex_attention`, at random sizes beside guard pages."""

import numpy as np
import pytest
import torch
from guard_pages import on_threads
from oracle import sample

from numtorch.aten.indexing import csr
from numtorch.nn.attention import flex_attention as flex


@pytest.mark.parametrize("seed", range(12))
def test_sparse_products(seed):
    random = np.random.default_rng(seed)
    rows, count, width = (int(2 ** random.uniform(0, most)) for most in (10, 10, 7.5))
    starts = torch.tensor([0, *random.integers(30, size=rows)]).cumsum(0) + 1
    columns = torch.tensor(random.integers(count, size=int(starts[-1]) + seed % 2))  # some are in no row
    values, right, left = sample(len(columns)), sample(count, width), sample(rows, width, seed=1)

    def products(lib, starts, columns, values, right, left):
        transposed = csr.transposed_csr_matmul(starts, columns, values, left, count)
        sampled = csr.sampled_matmul(starts, columns, left, right)
        return csr.csr_matmul(starts, columns, values, right), transposed, sampled[1 : int(starts[-1])]

    at = torch.arange(rows).repeat_interleave(starts.diff()), columns[1 : starts[-1]]
    whole = torch.zeros(rows, count).index_put_(at, values[1 : starts[-1]], accumulate=True)
    wanted = whole @ right, whole.T @ left, (left @ right.T)[at]
    torch.testing.assert_close(on_threads(products, starts, columns, values, right, left), wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(8))
def test_flex_attention(seed):
    queries, keys, features, width, reach = (int(x) for x in 2 ** np.random.default_rng(seed).uniform(1, 7.6, 5))
    query, key, value = sample(2, 3, queries, features), sample(2, 3, keys, features), sample(2, 3, keys, width)
    bias = sample(queries, keys, seed=1)

    def attend(lib, query, key, value, bias):
        mask = flex.create_block_mask(lambda b, h, q, k: k - q < reach, None, None, queries, keys, "cpu", 32)
        return flex.flex_attention(query, key, value, lambda s, b, h, q, k: s + bias[q, k], mask)

    hidden = bias.masked_fill(torch.ones_like(bias, dtype=bool).triu(reach), -torch.inf)
    want = torch.nn.functional.scaled_dot_product_attention(query, key, value, hidden)
    torch.testing.assert_close(on_threads(attend, query, key, value, bias)[0], want, atol=1e-4, rtol=0)
