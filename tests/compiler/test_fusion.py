"""What the back end makes one kernel of."""

import math

import pytest
from versus_eager import check, explained, kernel_names, randn

import numtorch
import numtorch.nn.functional as F
from numtorch.compiler._fusion import emit


def softmax(x):
    exponentials = (x - x.amax(-1, keepdim=True)).exp()
    return exponentials / exponentials.sum(-1, keepdim=True)


def layer_norm(x, gain):
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * gain


def updated_in_place(x, y):
    total = x * 2
    total += y
    return total.mul_(y).relu_()


# For each: its arguments' shapes, and how many kernels it is to take.
CASES = {
    "maps": (lambda x, y: 0.5 * x * (1 + (x + y**3).tanh()), [(300, 70), (70,)], 1),
    "maps and a sum": (lambda x, y: (x * y + 1).sin().relu().sum(), [(300, 70), (70,)], 1),
    "maps and a sum of rows": (lambda x, y: (x - y).square().mean(1), [(300, 70), (300, 1)], 1),
    "maps and a maximum of columns": (lambda x, y: (x * y).abs().amax(0), [(300, 70), (300, 70)], 1),
    "maps through views": (lambda x: (x.exp().view(70, 300)[:, :128] + 1).unsqueeze(0) * 2, [(300, 70)], 1),
    "maps through casts": (lambda x: ((x > 0).int() + 2).double() * x.half(), [(300, 70)], 1),
    "two results": (lambda x: (x.sin() + 1, x.sin() * x), [(300, 70)], 1),
    "writes": (updated_in_place, [(300, 70), (300, 70)], 1),
    "what nothing reads": (lambda x: (x.exp().sum(), x + 1)[1], [(300, 70)], 1),
    "constants": (lambda x: x * (numtorch.arange(70) / 7).cos() + numtorch.ones(300, 70), [(300, 70)], 1),
    "a sum of constants": (lambda x: numtorch.ones_like(x).sum(0), [(300, 70)], 1),
    "only views": (lambda x: x.t()[1:], [(300, 70)], 0),
    "a product's epilogue": (lambda x, w, b: F.gelu(F.linear(x, w, b)) * 2 + x, [(300, 64), (64, 64), (64,)], 1),
    "a selection and a power": (lambda x, y: numtorch.where(x > 0, x, y**x) + 1, [(300, 70), (70,)], 1),
    "softmax": (softmax, [(512, 256)], 1),
    "layer norm": (layer_norm, [(512, 256), (256,)], 1),
}


@pytest.mark.parametrize("name", CASES)
def test_kernel_count(name):
    function, shapes, count = CASES[name]
    arguments = [randn(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    names = kernel_names(check(function, *arguments), *arguments)
    assert len(names) == count, names


@pytest.mark.parametrize("name", ["maps and a sum", "maps through views", "a product's epilogue", "layer norm"])
def test_gradients(name):
    function, shapes, _ = CASES[name]
    check(function, *[randn(*shape, seed=seed, grad=True) for seed, shape in enumerate(shapes)])


def test_aot_eager_fuses_nothing():
    compiled = check(lambda x: x.sin().cos(), randn(9), backend="aot_eager")
    assert kernel_names(compiled, randn(9)) == ["sin", "cos"]


def test_a_constant_is_computed_once_and_never_returned():
    def function(x):
        table = numtorch.arange(6.0).exp()
        return x * table, table * 2

    compiled = check(function, randn(6))
    compiled(randn(6))[1].zero_()
    check(function, randn(6), compiled=compiled)
    assert not any("exp(" in text for text in explained(compiled, randn(6)).kernels)


def test_half_precision_is_rounded_after_each_op_as_in_eager_mode():
    check(lambda x: (x + 256) - 256, randn(100, dtype=numtorch.bfloat16), tolerance=0)


def test_infinities_and_signed_zeros_survive():
    x = numtorch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 1.0])
    check(lambda x: (1 / (x * 1 + 0), 1 / (x * 0), 1 / (x + -0.0), (x - x).relu()), x, tolerance=0)


def test_an_overlapping_write_is_not_fused_with_its_read():
    def function(x):
        x[1:] = x[:-1] * 2
        x.copy_(x.flip(0) + x)
        return x.t() * 1 + x

    check(function, randn(64, 64))


def test_temporaries_share_memory(monkeypatch):
    def function(x):
        for _ in range(20):
            x = (x @ x).tanh()
        return x

    x, sizes, allocate = randn(256, 256) / 16, [], emit.allocate
    monkeypatch.setattr(emit, "allocate", lambda spec: sizes.append(spec.nbytes) or allocate(spec))
    check(function, x)
    assert sizes == [2 * x.nbytes, x.nbytes]  # all temporaries, and the result


def test_results_do_not_depend_on_the_number_of_threads():
    compiled, x, before = numtorch.compile(layer_norm), randn(512, 256, grad=True), numtorch.get_num_threads()
    gain, results = randn(256, grad=True), []
    try:
        for count in 1, 3:
            numtorch.set_num_threads(count)
            results.append(numtorch.autograd.grad(compiled(x, gain).square().sum(), gain)[0])
    finally:
        numtorch.set_num_threads(before)
    assert results[0].equal(results[1])


def test_a_kernel_can_be_printed():
    (text,) = explained(lambda x, y: (x * y).exp(), randn(4, 8), randn(8)).kernels
    assert text.splitlines()[1:3] == ["for i1 < 4, i0 < 8:", "    v2 = input0[8*i1 + i0] * input1[i0]"]
