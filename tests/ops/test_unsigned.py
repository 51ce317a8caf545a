"""uint16, uint32 and uint64. PyTorch has few ops for them, so NumPy is the oracle for arithmetic."""

import io

import numpy as np
import pytest
import torch
from oracle import compare, compare_errors

import numtorch

pytestmark = pytest.mark.parametrize("name", ["uint16", "uint32", "uint64"])


def extremes(name):
    top = np.iinfo(name).max
    return np.array([0, 3, top // 2 + 1, top], name)


def test_conversions_and_printing(name):
    def convert(lib, x):
        there_and_back = x[:3].double().to(x.dtype)
        return x.double(), x.long(), there_and_back, x.tolist(), x[3].item(), repr(x), x.type(), lib.iinfo(x.dtype)

    compare(convert, torch.from_numpy(extremes(name)))


def test_values_above_the_sign_bit_stay_large(name, device):
    values = extremes(name)
    x = numtorch.from_numpy(values).to(device)
    assert ((x > 3).tolist(), (x // 3).tolist()) == ((values > 3).tolist(), (values // 3).tolist())
    assert x.max().item() == values.max() and x.flip(0).sort().values.tolist() == values.tolist()
    assert x.cummax(0).values.tolist() == values.tolist() == x.flip(0).cummin(0).values.tolist()[::-1]
    assert numtorch.searchsorted(x, x).tolist() == [0, 1, 2, 3]


def test_no_common_dtype_with_other_integers(name):
    compare_errors(lambda lib: lib.promote_types(getattr(lib, name), lib.int32))
    compare(lambda lib: lib.promote_types(getattr(lib, name), lib.float16))


@pytest.mark.parametrize(("writer", "reader"), [(numtorch, torch), (torch, numtorch)])
def test_checkpoints_pass_both_ways(name, writer, reader):
    writer.save(writer.from_numpy(extremes(name))[1:], file := io.BytesIO())
    np.testing.assert_array_equal(reader.load(io.BytesIO(file.getvalue())).numpy(), extremes(name)[1:], strict=True)
