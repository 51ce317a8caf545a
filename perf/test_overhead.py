"""The cost of Python, the dispatcher and autograd: ops on 16 elements. Rerun after touching any of them."""

import itertools
import random

import pytest
from harness import random_array

TINY = {"family": "Tiny ops", "sets": ["Tiny ops"]}
OPS = {
    "a + b": lambda a, b: lambda: a + b,
    "a * b": lambda a, b: lambda: a * b,
    "a * 2.0": lambda a, b: lambda: a * 2.0,
    "a.exp()": lambda a, b: lambda: a.exp(),
    "a.sum()": lambda a, b: lambda: a.sum(),
    "a.view(4, 4)": lambda a, b: lambda: a.view(4, 4),
    "a[3]": lambda a, b: lambda: a[3],
    "a[2:9]": lambda a, b: lambda: a[2:9],
    "a.unsqueeze(0)": lambda a, b: lambda: a.unsqueeze(0),
    "a.reshape(2, 8).t()": lambda a, b: lambda: a.reshape(2, 8).t(),
    "a.expand(3, 16)": lambda a, b: lambda: a.expand(3, 16),
    "a.detach()": lambda a, b: lambda: a.detach(),
    "a @ b": lambda a, b: lambda: a @ b,
    "a.clamp(0, 1)": lambda a, b: lambda: a.clamp(0, 1),
    "a.mean()": lambda a, b: lambda: a.mean(),
}


def operands(lib, requires_grad):
    return [lib.from_numpy(random_array(16, seed=seed)).clone().requires_grad_(requires_grad) for seed in (0, 1)]


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", OPS)
def test_one_op(bench, name, requires_grad):
    bench(name + ", recorded" * requires_grad, lambda lib: OPS[name](*operands(lib, requires_grad)), **TINY)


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

    bench("100 ops, forward and backward", build, tolerance=1e-3, **TINY)


def test_backward_alone(bench):
    def build(lib):
        a, b = operands(lib, True)
        x = a
        for _ in range(50):
            x = (x * b).tanh()
        loss = x.sum()
        return lambda: lib.autograd.grad(loss, (a, b), retain_graph=True)

    bench("backward through 100 nodes", build, tolerance=1e-3, **TINY)


def test_module_call(bench):
    def build(lib):
        lib.manual_seed(0)
        layer, x = lib.nn.Linear(16, 16), lib.ones(4, 16)
        return lambda: layer(x)

    bench("nn.Linear(16, 16) on 4 rows, recorded", build, **TINY)


NEW_SIZES = {
    "four small ops": lambda lib, x, table: (x * 2 + 1).relu().sum(),
    "filtering boxes": lambda lib, x, table: x[x[:, 0] > 0][:, 1:3].clamp(min=-9).prod(1).argsort(),
    "a linear layer and a softmax": lambda lib, x, table: (x @ table).softmax(-1),
    "a growing cache": lambda lib, x, table: (lib.cat([x, table[:1]]) @ table[0]).softmax(0),
}


@pytest.mark.parametrize("name", NEW_SIZES)
def test_sizes_that_never_repeat(bench, name):
    """There are more sizes than any cache of plans holds. Each call includes the slice that makes its input."""

    def build(lib):
        data, table = lib.from_numpy(random_array(2000, 8)), lib.from_numpy(random_array(8, 8, seed=1))
        if name == "four small ops":
            data = data.flatten()
        counts = itertools.cycle(random.Random(0).sample(range(2, 2000), 1998))

        def call():
            return NEW_SIZES[name](lib, data[: next(counts)], table)

        for _ in range(2000):  # templates are made during the first hundreds of calls
            call()
        return call

    bench(name, build, family="New sizes", sets=["New sizes"] * (name == "four small ops"))
