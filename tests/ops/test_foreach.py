import pytest
import torch
from oracle import compare, compare_errors, sample

import numtorch

LISTS = [[sample(3, seed=seed, low=0.5), sample(2, 2, seed=seed, low=0.5)] for seed in range(3)]
CALLS = """
add(a, b, alpha=2) | add_(a, 1.5) | mul_(a, [2.0, 3.0]) | div(a, b[0][0]) | sqrt_(a) | neg(a) | zero_(a) | copy_(a, b)
addcmul_(a, b, c, value=0.5) | addcdiv_(a, b, c, [0.5, 2.0]) | addcmul(a, b, c, lib.tensor([0.5, 2.0], device="cpu"))
lerp_(a, b, 0.25) | maximum_(a, b) | minimum(a, 1.0) | norm(a) | norm(a, 1) | max(a) | pow(a, 2) | pow(2.0, a)
"""


@pytest.mark.parametrize("call", [call.strip() for call in CALLS.strip().replace("\n", "|").split("|")])
def test_agrees_with_pytorch(call):
    compare(eval(f"lambda lib, a, b, c: lib._foreach_{call}"), *LISTS)


def test_lists_must_match_and_not_be_empty():
    compare_errors(lambda lib, a, b: lib._foreach_add(a, b[:1]), *LISTS[:2], match="same length")
    compare_errors(lambda lib: lib._foreach_neg([]), match="empty")


def test_each_function_is_pytorchs():
    assert [name for name in dir(numtorch) if name.startswith("_foreach") and not hasattr(torch, name)] == []
