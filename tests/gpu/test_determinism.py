"""Under `use_deterministic_algorithms`, writes that meet happen in the CPU's order."""

import pytest
from oracle import carry, sample

import numtorch

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def deterministic():
    numtorch.use_deterministic_algorithms(True)
    yield
    numtorch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("dtype", "adds"), [("float32", True), ("float16", True), ("float32", False)])
def test_repeated_indices_give_the_cpus_bits(dtype, adds):
    values = carry(sample(400, 3, dtype=dtype, low=-100, high=100), numtorch)
    index = numtorch.arange(400) ** 2 % 7
    want, got = (
        values.new_ones(7, 3).to(device).index_put_([index.to(device)], values.to(device), adds)
        for device in ("cpu", "cuda")
    )
    assert got.tolist() == want.tolist()


def test_a_bad_index_is_still_skipped_and_reported():
    target = numtorch.ones(7, 3, device="cuda")
    target.index_put_([numtorch.tensor([9, 1, 9, 1], device="cuda")], numtorch.ones(4, 3, device="cuda"), True)
    with pytest.raises(IndexError, match="index 9 is out of bounds"):
        numtorch.cuda.synchronize()
    assert [row[0] for row in target.tolist()] == [1, 3, 1, 1, 1, 1, 1]
