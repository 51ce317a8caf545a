"""complex32 and the float8 formats."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from guard_pages import at_the_edge
from oracle import carry, compare, compare_errors, sample

import numtorch

FLOAT8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]
NARROW = [*FLOAT8, "complex32"]


def narrow(name, *shape):
    return sample(*shape, dtype="complex64" if name == "complex32" else "float32").to(getattr(torch, name))


@pytest.mark.parametrize("name", FLOAT8)
def test_casts_have_pytorchs_bits(name):
    """Every upper half of a float32 has all ties and limits; the lower halves lie on and beside them."""
    words = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | np.array([0, 1, 0xFFFF], np.uint32)).view(np.float32)
    compare(lambda lib, x: x.to(getattr(lib, name)).view(lib.uint8), torch.from_numpy(words[~np.isnan(words)]))
    compare(lambda lib, x: x.to(getattr(lib, name)).view(lib.uint8), torch.tensor([np.nan, -np.nan]))
    codes = torch.arange(256).byte().view(getattr(torch, name))
    compare(lambda lib, x: (x.float().view(lib.int32), x.isnan(), x.bool()), codes)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2fnuz", "complex32"])
def test_casts_with_other_dtypes(name, device):
    others = [torch.int64, torch.bfloat16, torch.float64, torch.complex64, torch.float8_e5m2]
    compare(lambda lib, x, others: [(x.to(each), x.to(each).to(x.dtype)) for each in others], narrow(name, 37), others)


@pytest.mark.parametrize("name", NARROW)
def test_numbers_limits_and_printing(name):
    def read(lib, x):
        made = lib.tensor([0.3, -7, 200], dtype=x.dtype), lib.full((2,), 1.7, dtype=x.dtype), lib.zeros_like(x)
        return made, x.tolist(), x[1, 1].item(), repr(x), x.type(), lib.finfo(x.dtype), x.dtype.is_signed

    compare(read, narrow(name, 2, 3))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "complex32"])
def test_moving_elements(name, device):
    def move(lib, x, index):
        written = x.clone()
        written[index], written[0, 1] = x[:2], 3
        joined = lib.cat([x, x.T]), lib.stack([x, x]), lib.where(x != x.T, x, written)
        return x.T.contiguous(), x[index], x.index_select(1, index), written, joined, x.abs(), x * x.T, x == x.T

    compare(move, narrow(name, 3, 3), torch.tensor([2, 1]))


@pytest.mark.parametrize(
    "call",
    ["x + x", "x * 2", "-x", "x / x", "x < x", "x.sum()", "x.exp()", "x.max()", "x + x.float()", "x.numpy()",
     "x.softmax(0)", "x.cumsum(0)", "lib.rand(2, dtype=x.dtype)", "lib.randn(2, dtype=x.dtype)"],
)  # fmt: skip
def test_float8_has_no_arithmetic(call):
    compare_errors(lambda lib, x: eval(call), narrow("float8_e4m3fn", 4))


def test_complex32_is_the_counterpart_of_float16():
    def make(lib, h, z):
        promoted = [lib.promote_types(z.dtype, each) for each in (lib.int8, lib.half, lib.bfloat16, lib.double)]
        return h * 1j, lib.complex(h, h), lib.view_as_complex(h), z.real, lib.view_as_real(z), z + h, z.conj(), promoted

    compare(make, sample(3, 2, dtype="float16"), narrow("complex32", 3, 2))


@pytest.mark.parametrize("name", ["float8_e5m2", "complex32"])
def test_gradients_pass_through_a_cast(name):
    compare(
        lambda lib, x: x.to(getattr(lib, name)).to(x.dtype),
        sample(5, dtype="complex64" if "x" in name else "float32", grad=True),
    )


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize(("writer", "reader"), [(numtorch, torch), (torch, numtorch)])
def test_exchange_both_ways(name, writer, reader):
    source = carry(narrow(name, 5)[1:], writer)
    writer.save(source, file := io.BytesIO())
    for got in (reader.load(io.BytesIO(file.getvalue())), reader.from_dlpack(source)):
        assert (repr(got.dtype), got.tolist()) == (repr(source.dtype), source.tolist())


@pytest.mark.parametrize("name", NARROW)
def test_copies(name):
    x = carry(narrow(name, 4), numtorch)
    for again in (copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert (again.dtype, again.tolist()) == (x.dtype, x.tolist())


def test_float8_is_compared_for_closeness():
    compare(lambda lib, x: lib.isclose(x, x.T, 0, 0), narrow("float8_e5m2", 3, 3))
    compare(lambda lib, x: lib.testing.assert_close(x, x.clone()), narrow("float8_e5m2", 3))
    compare_errors(lambda lib, x: lib.testing.assert_close(x, x.T), narrow("float8_e5m2", 3, 3))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "complex32"])
def test_casts_stay_inside_their_memory(name):
    for size in np.random.default_rng(0).integers(1, 300, 20).tolist():
        want = narrow(name, size)
        wide = want.cfloat() if want.is_complex() else want.float()
        bytes_ = at_the_edge(torch.zeros_like(want).view(torch.uint8))
        stored = bytes_.view(getattr(numtorch, name)).copy_(at_the_edge(wide))
        assert bytes_.tolist() == want.view(torch.uint8).tolist()
        assert at_the_edge(torch.zeros_like(wide)).copy_(stored).tolist() == wide.tolist()
