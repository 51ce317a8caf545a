import pytest
import torch
from cases import lines, program
from oracle import carry

import numtorch


def verdict(lib, line):
    function, *inputs = program(f"torch.testing.assert_close({line})")
    try:
        function(lib, *carry(inputs, lib))
    except (AssertionError, TypeError, ValueError) as error:
        return type(error)


@lines("""
    a, a + 1e-6  |  a, a + 1e-4  |  x, x + 1e-6  |  a.half(), a.half() * 1.0005  |  ints, ints  |  ints, ints + 1
    a, a.double()  |  a, a.double(), check_dtype=False  |  a, a[0]  |  xt, xt.contiguous(), check_stride=True
    special, special  |  special, special, equal_nan=True  |  a, b, rtol=0, atol=9  |  a, b, atol=9  |  z, z + 1e-3j
    1, 1.0  |  1.0, 1.0 + 1e-6  |  True, True  |  2 ** 62, 2 ** 62 + 1  |  None, None
    a, None  |  'a', 'a'  |  a, a.numpy()  |  mask, ~mask  |  ints, ints + 1, rtol=0, atol=1
    [a, 1], (a, 1)  |  [a], [a, a]  |  {'k': a}, {'k': b}  |  {'k': a}, {'j': a}  |  a.numpy(), a.numpy()
    point, point.item()  |  torch.nn.Parameter(a), a  |  torch.nn.Parameter(a), a, allow_subclasses=False
    a, a.to('meta')  |  a.to('meta'), b.to('meta')  |  hollow, hollow  |  np.float32(1), 1.0
""")
def test_verdicts(line):
    assert verdict(numtorch, line) is verdict(torch, line)


def test_the_message():
    actual, expected = numtorch.tensor([[1.0, 9], [3, 104]]), numtorch.tensor([[1.0, 8], [3, 100]])
    with pytest.raises(AssertionError) as caught:
        numtorch.testing.assert_close({"k": [actual]}, {"k": [expected]}, msg=lambda text: text + "!")
    for part in ("2 / 4 (50.0%)", "absolute difference: 4.0 at index (1, 1)", "0.125 at index (0, 1)", "['k'][0]!"):
        assert part in str(caught.value)
