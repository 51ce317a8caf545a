"""The cost of Python, the dispatcher and autograd: ops on 16 elements. Rerun after touching any of them."""

import pytest
from harness import random_array

OPS = {
    "a + b": lambda a, b: lambda: a + b,
    "a * b": lambda a, b: lambda: a * b,
    "a * 2.0": lambda a, b: lambda: a * 2.0,
    "a.exp()": lambda a, b: lambda: a.exp(),
    "a.sum()": lambda a, b: lambda: a.sum(),
    "a.view(4, 4)": lambda a, b: lambda: a.view(4, 4),
    "a[3]": lambda a, b: lambda: a[3],
}


def operands(lib, requires_grad):
    return [lib.from_numpy(random_array(16, seed=seed)).clone().requires_grad_(requires_grad) for seed in (0, 1)]


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", OPS)
def test_one_op(bench, name, requires_grad):
    bench(name + ", recorded" * requires_grad, lambda lib: OPS[name](*operands(lib, requires_grad)), limit=2.0)


def test_backward_through_a_chain(bench):
    def build(lib):
        a, b = operands(lib, True)

        def step():
            a.grad = b.grad = None
            x = a
            for _ in range(50):
                x = (x * b).tanh()
            x.sum().backward()
            return a.grad, b.grad

        return step

    bench("100 ops, forward and backward", build, limit=2.0, tolerance=1e-3)
