"""Maps, reductions and fused kernels on a million float32 elements."""

import pytest
from harness import random_array

X, Y, ROW = random_array(1024, 1024), random_array(1024, 1024, seed=1), random_array(1024)

# name: (function of the library and the three tensors, tensors' worth of memory read and written, limit)
CASES = {
    "exp": (lambda lib, x, y, row: x.exp(), 2, 1.0),
    "tanh": (lambda lib, x, y, row: x.tanh(), 2, 1.0),
    "gelu": (lambda lib, x, y, row: lib.nn.functional.gelu(x), 2, 1.0),
    "softmax": (lambda lib, x, y, row: x.softmax(1), 2, 1.0),
    "layer norm": (lambda lib, x, y, row: lib.nn.functional.layer_norm(x, (1024,), row, row), 2, 1.0),
    "log": (lambda lib, x, y, row: y.log(), 2, None),
    "erf": (lambda lib, x, y, row: x.erf(), 2, None),
    "sigmoid": (lambda lib, x, y, row: x.sigmoid(), 2, None),
    "sin": (lambda lib, x, y, row: x.sin(), 2, None),
    "add": (lambda lib, x, y, row: x + y, 3, None),
    "add a row": (lambda lib, x, y, row: x + row, 2, None),
    "transposing copy": (lambda lib, x, y, row: x.t().contiguous(), 2, None),
    "sum": (lambda lib, x, y, row: y.sum(), 1, None),
    "sum of rows": (lambda lib, x, y, row: x.sum(1), 1, None),
    "sum of columns": (lambda lib, x, y, row: x.sum(0), 1, None),
    "argmax of rows": (lambda lib, x, y, row: x.argmax(1), 1, None),
}


@pytest.mark.parametrize("name", CASES)
def test_kernel(bench, name):
    function, passes, limit = CASES[name]

    def build(lib):
        x, y, row = (lib.from_numpy(array).clone() for array in (X, abs(Y) + 0.5, ROW))
        return lambda: function(lib, x, y, row)

    bench(f"{name}, 1M", build, limit=limit, moved_bytes=passes * X.nbytes)


def bench_with_gradients(bench, name, function, *arrays, **amounts):
    def build(lib):
        inputs = [lib.from_numpy(array).clone().requires_grad_() for array in arrays]
        seed = lib.from_numpy(random_array(*function(lib, *inputs).shape, seed=9)).clone()
        return lambda: lib.autograd.grad(function(lib, *inputs), inputs, seed)

    bench(f"{name}, forward and backward", build, tolerance=1e-3, **amounts)


def test_gelu_gradient(bench):
    bench_with_gradients(bench, "gelu 1M", lambda lib, x: lib.nn.functional.gelu(x), X, moved_bytes=5 * X.nbytes)


def test_layer_norm_gradient(bench):
    def layer_norm(lib, x, weight, bias):
        return lib.nn.functional.layer_norm(x, (1024,), weight, bias)

    bench_with_gradients(bench, "layer norm 1M", layer_norm, X, ROW, ROW, moved_bytes=5 * X.nbytes)


def test_cross_entropy_gradient(bench):
    def cross_entropy(lib, x):
        return lib.nn.functional.cross_entropy(x, lib.arange(1024))

    bench_with_gradients(bench, "cross entropy 1M", cross_entropy, X, moved_bytes=3 * X.nbytes)


@pytest.mark.parametrize("shape", [(16, 4, 128, 32), (1, 8, 1024, 64)])
def test_attention_gradient(bench, shape):
    def attention(lib, *heads):
        return lib.nn.functional.scaled_dot_product_attention(*heads, is_causal=True)

    arrays = [random_array(*shape, seed=seed) for seed in range(3)]
    name = "causal attention " + "x".join(map(str, shape))
    bench_with_gradients(bench, name, attention, *arrays, flops=7 * arrays[0].size * shape[2])


def test_adamw(bench):
    def build(lib):
        parameter = lib.from_numpy(X).clone().requires_grad_()
        parameter.grad = lib.from_numpy(Y).clone()
        optimizer = lib.optim.AdamW([parameter], fused=True)
        return lambda: optimizer.step() or parameter

    bench("AdamW step (fused in both), 1M", build, moved_bytes=7 * X.nbytes)
