"""After `manual_seed`, each op must give PyTorch's numbers and leave PyTorch's state."""

import struct

import numpy as np
import pytest
import torch
from oracle import DTYPES, assert_same, carry, compare, compare_errors, sample, to_array

import numtorch
from numtorch.aten.random.streams import PIECE

FLOATS = ["float16", "bfloat16", "float32", "float64"]
INEXACT = [*FLOATS, "complex64", "complex128"]
REAL = [dtype for dtype in DTYPES if "complex" not in dtype]
SIZES = [0, 1, 2, 7, 15, 16, 17, 31, 623, 624, 625, 1000, 2 * PIECE + 21]
SPARE_NORMAL = slice(5024, 5032)
LAYOUTS = {
    "transposed": lambda x: x[:35].view(5, 7).t(),
    "permuted": lambda x: x[:60].view(3, 4, 5).permute(1, 2, 0),
    "gaps": lambda x: x[:90].view(9, 10)[::2, 1:8],
    "0-dim": lambda x: x[3],
    "long rows with gaps": lambda x: x.view(2, -1)[:, 3:],
    "many odd rows with gaps": lambda x: x.view(-1, 10)[:, :7].t(),
}


def compare_draws(function, *arguments, exact=True, seed=11):
    """Twice in a row, so that the second call starts in the middle of the stream."""
    seen = []
    for lib in (torch, numtorch):
        lib.manual_seed(seed)
        results = [function(lib, *carry(arguments, lib)) for _ in range(2)]
        state = bytearray(lib.get_rng_state().numpy())
        (spare,), state[SPARE_NORMAL] = struct.unpack("d", state[SPARE_NORMAL]), bytes(8)
        seen.append((results, state, spare))
    (want, want_state, want_spare), (got, got_state, got_spare) = seen
    assert_same(got, want)
    assert got_state == want_state
    assert got_spare == pytest.approx(want_spare, abs=1e-14)
    if exact:
        for pair in zip(got, want, strict=True):
            np.testing.assert_array_equal(*map(to_array, pair))


@pytest.mark.parametrize("dtype", INEXACT)
def test_rand_and_randn(dtype):
    for size in SIZES:
        compare_draws(lambda lib, n: lib.rand(n, dtype=getattr(lib, dtype)), size)
        compare_draws(lambda lib, n: lib.randn(n, dtype=getattr(lib, dtype)), size, exact=False)


@pytest.mark.parametrize("dtype", FLOATS)
def test_parameters(dtype):
    for size in (5, 5003):
        x = sample(size, dtype=dtype)
        compare_draws(lambda lib, x: x.uniform_(-0.3, 0.9), x, exact=False)
        compare_draws(lambda lib, x: x.uniform_(2, 2), x)
        compare_draws(lambda lib, x: x.normal_(3, 0.2), x, exact=False)
        compare_draws(lambda lib, x: x.normal_(std=0), x)
        compare_draws(lambda lib, x: x.exponential_(2.5), x, exact=False)


@pytest.mark.parametrize("dtype", FLOATS)
def test_uniform_never_reaches_its_end(dtype):
    eps = numtorch.finfo(getattr(numtorch, dtype)).eps
    values = numtorch.empty(1000, dtype=getattr(numtorch, dtype)).uniform_(1, 1 + 2 * eps)
    assert set(values.tolist()) == {1, 1 + eps}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fill", ["uniform_", "normal_", "exponential_", "random_", "bernoulli_"])
def test_strided_targets(layout, fill):
    def run(lib, memory):
        getattr(LAYOUTS[layout](memory), fill)()
        return memory

    compare_draws(run, sample(150_010), exact=fill not in ("normal_", "exponential_"))


@pytest.mark.parametrize("dtype", REAL)
def test_whole_numbers(dtype):
    x = sample(700, dtype=dtype)
    for bounds in [(), (2,), (1, 2), (0, None), (1, None)]:
        compare_draws(lambda lib, x, bounds: x.random_(*bounds), x, bounds)
    compare_draws(lambda lib, x: x.bernoulli_(0.3), x)


@pytest.mark.parametrize(
    ("low", "high"),
    [
        (-5, 100), (0, 2**28 - 1), (0, 2**28), (-1, 2**32), (3, 10**15 + 7), (0, 2**63 - 1), (-(2**62), 2**62),
        (-(2**62) - 9, 2**62 + 10**18), (-(2**63), 2**63 - 1), (-(2**63), None), (-7, None), (2**63 - 5, 2**63 - 1),
    ],
)  # fmt: skip
def test_integer_ranges(low, high):
    compare_draws(lambda lib: lib.empty(2000, dtype=lib.int64).random_(low, high))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("dtype", FLOATS)
def test_ranges_that_a_float_cannot_hold_exactly(dtype):
    ranges = [(-40001, 60001), (-4099, 4100), (4097, 4300), (-2053, 2052)]
    if dtype != "float16":
        ranges += [(2**40 + 1, 2**41 - 1), (-(2**60) - 3, 2**61 - 3), (-(2**63), None)]
    for bounds in ranges:
        compare_draws(lambda lib, x, bounds: x.random_(*bounds), sample(3000, dtype=dtype), bounds)
    with pytest.warns(UserWarning, match="every whole number"):
        numtorch.empty(1).random_(2**30)


@pytest.mark.parametrize(
    "call",
    [
        lambda lib, x: lib.randint(9, (3, 4)),
        lambda lib, x: lib.randint(9, size=[5]),
        lambda lib, x: lib.randint(-3, 9, (5,), dtype=lib.int8),
        lambda lib, x: lib.randint(high=9, size=(5,)),
        lambda lib, x: lib.randint(low=2, high=9, size=()),
        lambda lib, x: lib.randint(9, (4, 5), out=x),
        lambda lib, x: lib.randint_like(x, 9),
        lambda lib, x: lib.randint_like(x, 2, 9, dtype=lib.int64),
        lambda lib, x: lib.randint_like(x, high=9),
        lambda lib, x: x.random_(to=9),
        lambda lib, x: x.random_(2, to=9),
        lambda lib, x: x.random_(**{"from": 2, "to": 9}),
        lambda lib, x: lib.rand(2, 3, requires_grad=True),
        lambda lib, x: lib.rand(()),
        lambda lib, x: lib.rand(size=(4, 5), out=x),
        lambda lib, x: lib.rand_like(x.t()),
        lambda lib, x: lib.randn_like(x.t()),
        lambda lib, x: lib.randn_like(x.t(), memory_format=lib.contiguous_format, dtype=lib.float32),
        lambda lib, x: lib.randn(3, generator=lib.Generator().manual_seed(4)),
        lambda lib, x: lib.normal(2, 3, (4, 5)),
        lambda lib, x: lib.normal(x, 3),
        lambda lib, x: lib.normal(x.t()),
        lambda lib, x: lib.normal(2, x.t()),
        lambda lib, x: lib.normal(mean=x[:, :1], std=x[0]),
        lambda lib, x: lib.bernoulli(x),
        lambda lib, x: lib.bernoulli(x.float().t()),
        lambda lib, x: x.half().bernoulli(),
        lambda lib, x: x.bernoulli(0.2),
        lambda lib, x: x.bernoulli_(x),
        lambda lib, x: x.long().t().bernoulli_(x.float()[:, 0]),
        lambda lib, x: lib.bernoulli(x.repeat(1, 4000).t()),
    ],
)
def test_call_forms(call):
    compare_draws(call, sample(4, 5, dtype="float64", low=0, high=1), exact=False)


@pytest.mark.parametrize("shape", [(300, 300), (30_000, 5), (3, 70_001), (2, 3, 20_008)])
def test_normals_at_any_shape(shape):
    compare_draws(lambda lib: lib.randn(shape), exact=False)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_dropout_has_pytorchs_masks(layout, dtype):
    def run(lib, memory):
        x = LAYOUTS[layout](memory).detach().requires_grad_()
        result = lib.dropout(x, 0.1, True)
        lib.dropout_(LAYOUTS[layout](memory := memory.clone()), 0.7, True)
        (slope,) = lib.autograd.grad(result, x, x.detach().contiguous())
        return lib.cat([result.flatten(), slope.flatten(), memory])

    compare_draws(run, sample(150_010, dtype=dtype))


def test_dropout_where_the_first_bits_of_a_draw_tie_with_the_probability():
    torch.manual_seed(11)
    draw = torch.rand(40, dtype=torch.float64)[37].item()
    for chance in (draw - 2**-40, draw + 2**-40):
        compare_draws(lambda lib, p: lib.dropout(lib.ones(40, dtype=lib.float64), p, True), 1 - chance)


@pytest.mark.parametrize(
    "call",
    """
    F.alpha_dropout(x, 0.2, True)  |  F.dropout2d(x)  |  F.feature_alpha_dropout(x, 0.3, True)
    lib.native_dropout(x, 0.3, True)  |  F.rrelu(x, training=True)  |  F.rrelu(x * 1, 0.1, 0.9, True, True)
    lib.poisson(x.abs() * 15)  |  lib.binomial((x.abs() * 60).round(), x / 4 + 0.5)  |  lib._standard_gamma(x.abs())
    lib.binomial(lib.full_like(x, 1000), lib.full_like(x, 0.01))  |  lib._sample_dirichlet(x.abs() + 0.1)
    F.scaled_dot_product_attention(x, x, x, dropout_p=0.2, is_causal=True)
    nn.LSTM(5, 4, 3, dropout=0.3, batch_first=True, bidirectional=True)(x[0])[0].contiguous()
    nn.GRU(5, 4, 2, dropout=0.3)(nn.utils.rnn.pack_padded_sequence(x[0], [3, 3, 2, 1]))[0].data
    nn.TransformerEncoderLayer(5, 1, 8, batch_first=True)(x[0])
    lib.distributions.Wishart(lib.tensor(5.0), lib.eye(3)).rsample((2,), max_try_correction=0)
    """.strip().replace("\n    ", "  |  ").split("  |  "),
)  # fmt: skip
def test_what_is_built_on_draws(call):
    x = sample(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    compare_draws(lambda lib, x: eval(call, {"lib": lib, "nn": lib.nn, "F": lib.nn.functional, "x": x}), x, exact=False)


def test_a_compiled_function_draws_the_same():
    def function(lib, x):
        return lib.rrelu(lib.dropout(x * 2, 0.3, True), training=True) + lib.poisson(x.abs()) + lib.randn_like(x)

    compiled = numtorch.compile(function)
    compare_draws(lambda lib, x: (function if lib is torch else compiled)(lib, x), sample(70, 33), exact=False)


def test_randperm():
    for n in (0, 1, 2, 100, 2 * PIECE + 5):
        compare_draws(lambda lib, n: lib.randperm(n), n)
    for dtype in ("uint8", "int32", "float16", "float64"):
        compare_draws(lambda lib, dtype: lib.randperm(200, dtype=getattr(lib, dtype)), dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial(dtype, replacement):
    weights = sample(6, 40, dtype=dtype, low=-1).clamp(min=0)
    for given, count in [(weights, 1), (weights, 3), (weights[0], 4), (weights.t().contiguous().t(), 2)]:
        compare_draws(lambda lib, w, count: lib.multinomial(w, count, replacement), given, count)


def test_multinomial_over_many_categories():
    compare_draws(lambda lib, w: w.multinomial(3000, replacement=True), sample(2, 5000, low=0))
    compare_draws(lambda lib, w: w.multinomial(100), sample(2, 5000, low=0))


@pytest.mark.parametrize("dtype", FLOATS)
def test_multinomial_follows_the_weights(dtype):
    numtorch.manual_seed(0)
    weights = numtorch.tensor([0, 1, 0, 3, 0] * 400, dtype=getattr(numtorch, dtype))
    drawn = weights.multinomial(40_000, True).numpy()
    assert set(drawn % 5) == {1, 3}
    assert np.mean(drawn % 5 == 3) == pytest.approx(0.75, abs=0.01)
    assert np.mean(drawn < 1000) == pytest.approx(0.5, abs=0.01)


def test_gradients_are_zero():
    def run(lib, x, y):
        lib.manual_seed(0)
        return (x * 2).uniform_() + (x * 2).normal_() + lib.normal(x, y) + lib.bernoulli(y) + (x * 2).random_(5)

    compare(run, sample(5, grad=True), sample(5, low=0, high=1, grad=True))


def test_fills_count_as_writes():
    x = numtorch.ones(20, requires_grad=True)
    for fill in ("uniform_", "normal_", "exponential_", "random_", "bernoulli_"):
        y = x.exp()
        getattr(y.detach(), fill)()
        with pytest.raises(RuntimeError, match="place"):
            y.sum().backward()


def test_meta_tensors_draw_nothing():
    before, x = numtorch.get_rng_state(), numtorch.empty(10**6, 10**6, device="meta")
    results = [x.uniform_(), x.normal_(), x.exponential_(), x.random_(5), x.bernoulli_(), x.bernoulli()]
    results += [numtorch.normal(x, x), numtorch.randn_like(x), x.multinomial(10**6)]
    assert all(result.is_meta and result.shape == x.shape for result in results)
    assert numtorch.randperm(10**12, device="meta").shape == (10**12,)
    assert before.tolist() == numtorch.get_rng_state().tolist()


def test_temporary_memory_is_bounded(monkeypatch):
    x, sizes = numtorch.empty(20 * PIECE + 1), []
    allocator = type(x._spec.allocator)
    allocate = allocator.allocate
    monkeypatch.setattr(allocator, "allocate", lambda self, nbytes: sizes.append(nbytes) or allocate(self, nbytes))
    x.uniform_().normal_().random_(2**20)[::2].normal_()
    assert 0 < max(sizes) <= 9 * PIECE


@pytest.mark.parametrize(
    "call",
    [
        lambda lib: lib.rand(2, dtype=lib.int64),
        lambda lib: lib.randn(2, dtype=lib.bool),
        lambda lib: lib.rand(-1),
        lambda lib: lib.rand(2, generator=3),
        lambda lib: lib.randint(3, 3, (2,)),
        lambda lib: lib.randint(3, 4),
        lambda lib: lib.randint(2.0, (2,)),
        lambda lib: lib.randint(1, 2.0, (2,)),
        lambda lib: lib.randint(2**63, (2,)),
        lambda lib: lib.randint(257, (2,), dtype=lib.uint8),
        lambda lib: lib.randint(-1, 2, (2,), dtype=lib.bool),
        lambda lib: lib.randint(10**5, (2,), dtype=lib.float16),
        lambda lib: lib.randint(-65530, 0, (2,), dtype=lib.float16),
        lambda lib: lib.randint(3, (2,), dtype=lib.complex64),
        lambda lib: lib.randint(3, (2,), requires_grad=True),
        lambda lib: lib.randperm(-1),
        lambda lib: lib.randperm(300, dtype=lib.uint8),
        lambda lib: lib.randperm(2050, dtype=lib.float16),
        lambda lib: lib.randperm(2, dtype=lib.bool),
        lambda lib: lib.ones(1).random_(1, 2, 3),
        lambda lib: lib.ones(1).uniform_(2, 1),
        lambda lib: lib.ones(1).uniform_(-3e38, 3e38),
        lambda lib: lib.ones(1).uniform_(0, float("nan")),
        lambda lib: lib.ones(1).expand(3).uniform_(),
        lambda lib: lib.ones(1).expand(30).normal_(),
        lambda lib: lib.ones(1, requires_grad=True).normal_(),
        lambda lib: lib.ones(1).normal_(0, -1),
        lambda lib: lib.normal(0, -lib.ones(1)),
        lambda lib: lib.normal(lib.ones(2), lib.ones(3)),
        lambda lib: lib.normal(0.0, 1.0),
        lambda lib: lib.ones(1).exponential_(0),
        lambda lib: lib.ones(1).long().exponential_(),
        lambda lib: lib.ones(1).bernoulli_(1.5),
        lambda lib: lib.ones(2).bernoulli_(lib.ones(3)),
        lambda lib: lib.bernoulli(lib.tensor([0.5, float("nan")])),
        lambda lib: lib.bernoulli(lib.tensor([1])),
        lambda lib: lib.ones(3).multinomial(0),
        lambda lib: lib.ones(3).multinomial(4),
        lambda lib: lib.ones(0).multinomial(2, True),
        lambda lib: lib.ones(2, 2, 2).multinomial(1),
        lambda lib: lib.ones(3).long().multinomial(1),
        lambda lib: lib.tensor([1, -1.0]).multinomial(1),
        lambda lib: lib.tensor([1, float("nan")]).multinomial(2, True),
        lambda lib: lib.tensor([1, float("inf")]).multinomial(1),
        lambda lib: lib.tensor([[1.0, 1], [0, 0]]).multinomial(2, True),
    ],
)
def test_errors(call):
    compare_errors(call)
