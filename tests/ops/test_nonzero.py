import pytest
import torch
from oracle import DTYPES, compare, compare_errors, sample

import numtorch

pytestmark = pytest.mark.usefixtures("device")


def both_forms(lib, x):
    return x.nonzero(), lib.nonzero(x, as_tuple=True), lib.argwhere(x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(dtype):
    compare(both_forms, sample(7, 30, dtype=dtype) * sample(7, 30, dtype="bool", seed=1))


@pytest.mark.parametrize(
    "shape",
    [
        (),
        (0,),
        (2, 0, 3),
        (1,),
        (64,),
        (65,),
        (3, 1, 4, 5),
        (100_003,),
        pytest.param((3001, 1000), marks=pytest.mark.cpu_only),
    ],
)
@pytest.mark.parametrize("share", [0, 0.01, 0.6, 1])
def test_shapes(shape, share):
    compare(both_forms, sample(*shape, low=0, high=1) < share)


def test_strides_and_special_values():
    x = torch.tensor([[0.0, -0.0, torch.nan], [1e-45, torch.inf, 0.0]], requires_grad=True)
    compare(both_forms, x)
    compare(lambda lib, x: both_forms(lib, x.t()), x.detach() != 0)
    compare(lambda lib, x: both_forms(lib, x[:1].expand(4, 3)), x.detach() != 0)
    compare(both_forms, torch.tensor([0, 1j, 1, 0]))
    compare(lambda lib, x: lib.nonzero(x, out=lib.empty(0, dtype=lib.int64)), x.detach(), strides=False)


def test_mask_indexing():
    compare(lambda lib, x: x[x > 0], sample(5, 6, grad=True))


def test_errors():
    compare_errors(lambda lib: lib.ones(2, device="meta").nonzero())
    with pytest.raises(TypeError, match="returns a tuple"):
        numtorch.nonzero(numtorch.ones(2), out=numtorch.ones(2), as_tuple=True)
