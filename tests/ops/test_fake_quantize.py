"""Simulated quantisation, and the copies of a sparse tensor's parts."""

import pytest
import torch

import numtorch

CASES = {
    "per tensor": lambda t, x: t.fake_quantize_per_tensor_affine(x, 0.25, 3, 0, 15),
    "by tensors": lambda t, x: t.fake_quantize_per_tensor_affine(x, t.tensor([0.5]), t.tensor([1]).int(), -4, 3),
    "per channel": lambda t, x: t.fake_quantize_per_channel_affine(
        x, t.tensor([0.5, 2]), t.tensor([0, 2]).int(), 0, 0, 7
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_against_pytorch(case):
    def observed(lib):
        x = (lib.arange(-20, 20) / 8).view(2, 20).requires_grad_()
        return (y := case(lib, x)).tolist(), lib.autograd.grad(y.sum(), x)[0].to_dense().tolist()

    assert observed(numtorch) == observed(torch)


def test_copies_of_a_sparse_tensors_parts():
    matrix = numtorch.eye(2).to_sparse_csr()
    assert numtorch.values_copy(matrix).add_(1).tolist() == [2, 2] and matrix.values().tolist() == [1, 1]
    assert numtorch.crow_indices_copy(matrix).tolist() == [0, 1, 2]
