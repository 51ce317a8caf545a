"""At ten times the size, time and memory must grow no faster than the algorithm needs.

Both sizes are past the caches, or else bound by arithmetic or by Python.
"""

import gc
import math
import tracemalloc

import pytest
from harness import race
from results import Row

import numtorch
from numtorch.kernels.cpu import heap
from numtorch.nn import functional as F

SLACK = {"time": 1.5, "memory": 1.25}  # the heap rounds a block up by as much as a quarter


def on_elements(function):
    def build(count):
        x = numtorch.randn(count)
        return lambda: function(x)

    return build


def with_gradients(function, *shapes):
    inputs = [numtorch.randn(shape, requires_grad=True) for shape in shapes]
    return lambda: numtorch.autograd.grad(function(*inputs).sum(), inputs)


def chain(depth):
    def function(x):
        for _ in range(depth):
            x = (x + 1).tanh()
        return x

    return with_gradients(function, (4,))


def attention(length):
    return with_gradients(
        lambda *heads: F.scaled_dot_product_attention(*heads, is_causal=True), *[(1, 2, length, 64)] * 3
    )


def recurrence(length):
    layer = numtorch.nn.LSTM(64, 64)
    return with_gradients(lambda x: layer(x)[0], (length, 8, 64))


def convolution(height):
    return with_gradients(F.conv2d, (1, 64, height, 128), (64, 64, 3, 3))


def stacking(count):
    return with_gradients(lambda x: numtorch.stack(x.unbind()), (count, 4))


# name: (function of the size, the smaller size, how time must grow)
CASES = {
    "add, elements": (on_elements(lambda x: x + x), 10**7, 10),
    "sum, elements": (on_elements(numtorch.sum), 2 * 10**7, 10),
    "cumsum, elements": (on_elements(lambda x: x.cumsum(0)), 10**7, 10),
    "sort, elements": (on_elements(numtorch.sort), 2 * 10**6, 10 * math.log(2e7) / math.log(2e6)),
    "forward and backward, graph depth": (chain, 20_000, 10),
    "unbind and stack, tensors": (stacking, 1000, 10),
    "convolution, image height": (convolution, 256, 10),
    "LSTM, sequence length": (recurrence, 200, 10),
    "attention, sequence length": (attention, 1000, 100),
}


def memory_of(call):
    """Python's peak, and every block that tensors and kernels took from an empty heap."""
    gc.collect()
    heap.release_idle()
    before = heap.usage().live_bytes
    tracemalloc.start()
    call()
    objects = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return objects + heap.usage().live_bytes + heap.usage().idle_bytes - before


@pytest.fixture(autouse=True)
def fresh_heap():
    """The collector stays on. The objects of other tests would put off its full passes for the smaller size alone."""
    gc.freeze()
    gc.collect()
    yield
    gc.unfreeze()


@pytest.mark.parametrize("name", CASES, ids=lambda name: name.replace(" ", "_"))
def test_ten_times(report, name):
    build, size, needed = CASES[name]
    calls = {"small": build(size), "large": build(10 * size)}
    seconds, memory = race(calls, 3), {which: memory_of(call) for which, call in calls.items()}
    growth = {"time": seconds["large"] / seconds["small"], "memory": memory["large"] / memory["small"]}
    report(Row(f"{name}, from {size:,}", "Scaling", growth | {"needed": needed}, unit="times"))
    assert growth["time"] <= SLACK["time"] * needed
    assert growth["memory"] <= SLACK["memory"] * 10
