"""The two ops of examples/custom_kernels.py, against what a PyTorch user with no C++ compiler would write."""

import runpy
from pathlib import Path

import pytest
from harness import random_array

import numtorch


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / "custom_kernels.py"))


def bench_step(bench, name, custom, plain, arrays, *numbers):
    def build(lib):
        inputs = [lib.from_numpy(array).clone().requires_grad_() for array in arrays]
        seed = lib.from_numpy(random_array(*arrays[0].shape, seed=9)).clone()
        if lib is numtorch:
            return lambda: lib.autograd.grad(custom(*inputs, *numbers), inputs, seed)
        return lambda: lib.autograd.grad(plain(lib, *inputs, *numbers), inputs, seed)

    bench(f"{name}, forward and backward", build, family="Users' kernels", tolerance=1e-3)


def test_pointwise(bench, example):
    def snake(lib, x, alpha):
        return x + lib.sin(alpha * x) ** 2 / alpha

    arrays = random_array(1024, 1024), abs(random_array(1024)) + 0.5
    bench_step(bench, "user's snake 1M", example["fused_snake"], snake, arrays)


def test_array_op(bench, example):
    def stepwise(lib, rewards, discount):
        totals = [lib.zeros(len(rewards))]
        for column in reversed(rewards.unbind(1)):
            totals.append(column + discount * totals[-1])
        return lib.stack(totals[:0:-1], 1)

    bench_step(bench, "user's returns 64x1000", example["discounted_returns"], stepwise, [random_array(64, 1000)], 0.99)
