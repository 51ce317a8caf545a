"""Philox on a GPU. Its numbers are not PyTorch's, so distributions are tested, with fixed seeds."""

import math
import pickle

import numpy as np
import pytest
from gpus import need_two_gpus

import numtorch
from numtorch import cuda
from numtorch.aten.random.philox import philox
from numtorch.core.iterator import TensorIterator

pytestmark = pytest.mark.cuda
N = 100_000


@pytest.fixture(autouse=True)
def on_a_seeded_gpu():
    numtorch.manual_seed(0)
    with numtorch.device("cuda"):
        yield


@pytest.mark.parametrize(
    ("counter_and_key", "want"),
    [
        ("0 0 0 0 0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 6, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        ("243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
    ],
)
def test_the_known_answers_of_random123(counter_and_key, want):
    words, spec = numtorch.empty(4, 1, dtype=numtorch.int32), numtorch.empty(1, dtype=numtorch.int32)._spec

    def body(*given):
        given = [word.to(numtorch.int32) for word in given]
        return philox(given[:4], given[4:])

    launch = TensorIterator("philox", *[int] * 6).plan_map(body, *[spec] * 4)
    launch(*[row.data_ptr() for row in words], *[int(word, 16) for word in counter_and_key.split()])
    assert " ".join(f"{word % 2**32:08x}" for (word,) in words.tolist()) == want


def normal_cdf(x):
    return np.vectorize(lambda value: (1 + math.erf(value / math.sqrt(2))) / 2)(x)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize(
    ("fill", "cdf"),
    [
        (lambda x: x.uniform_(-1, 3), lambda x: (x + 1) / 4),
        (lambda x: x.normal_(0.5, 2), lambda x: normal_cdf((x - 0.5) / 2)),
        (lambda x: numtorch.normal(x.zero_(), x + 2), lambda x: normal_cdf(x / 2)),
        (lambda x: x.exponential_(2), lambda x: -np.expm1(-2 * x)),
    ],
    ids=["uniform", "normal", "normal of tensors", "exponential"],
)
def test_continuous_distributions(fill, cdf, dtype):
    kind = getattr(numtorch, dtype)
    shares = cdf(fill(numtorch.empty(N, dtype=kind)).double().cpu().numpy())
    # Kolmogorov and Smirnov's bound at a level of 1e-5, and the steps between a half's values.
    assert np.abs(np.sort(shares) - np.arange(N) / N).max() < 2.5 / math.sqrt(N) + numtorch.finfo(kind).eps / 2
    for distance in (1, 2, 4):
        assert abs(np.corrcoef(shares[distance:], shares[:-distance])[0, 1]) < 5 / math.sqrt(N)


@pytest.mark.parametrize(
    ("draw", "chances"),
    [
        (lambda: numtorch.randint(-2, 3, (N,)) + 2, [0.2] * 5),
        (lambda: numtorch.randint(1 << 62, (N,)) >> 60, [0.25] * 4),
        (lambda: numtorch.empty(N, dtype=numtorch.uint8).random_() >> 6, [0.25] * 4),
        (lambda: numtorch.empty(N, dtype=numtorch.bool).bernoulli_(0.1), [0.9, 0.1]),
        (lambda: numtorch.bernoulli(numtorch.full((N,), 0.3)), [0.7, 0.3]),
        (lambda: numtorch.tensor([1.0, 0, 3, 4]).multinomial(N, True), [0.125, 0, 0.375, 0.5]),
        (lambda: numtorch.tensor([1.0, 0, 3]).expand(N, 3).multinomial(1), [0.25, 0, 0.75]),
        (lambda: numtorch.tensor([1.0, 1, 2]).half().expand(N, 3).multinomial(2)[:, 1], [1 / 3] * 3),
        (lambda: numtorch.randperm(N)[: N // 9] % 2, [0.5] * 2),
    ],
)
def test_discrete_distributions(draw, chances):
    values = draw().long().flatten().cpu().numpy()
    want = len(values) * np.array(chances)
    assert (np.abs(np.bincount(values) - want) <= 5 * np.sqrt(want)).all()


def test_randperm_is_a_permutation():
    first, second = numtorch.randperm(3000), numtorch.randperm(3000, dtype=numtorch.int16)
    assert sorted(first.tolist()) == sorted(second.tolist()) == list(range(3000)) != first.tolist() != second.tolist()


def test_complex_normals_have_unit_variance():
    assert numtorch.randn(N, dtype=numtorch.complex64).var().item() == pytest.approx(1, abs=0.02)


def test_numbers_depend_on_the_seed_and_the_place_alone():
    def draw(target):
        numtorch.manual_seed(5)
        return target.uniform_().tolist(), target.normal_().tolist()

    want = draw(numtorch.empty(8, 12))
    assert draw(numtorch.empty(12, 8).t()) == draw(numtorch.empty(9, 25)[1:, 1::2]) == want
    assert numtorch.rand(8, 12).tolist() != want[0]


def test_seeding_saving_and_restoring():
    cpu_state = numtorch.get_rng_state().tolist()
    cuda.manual_seed(7)
    state, first = cuda.get_rng_state(), numtorch.rand(3).tolist()
    assert (cuda.initial_seed(), state.is_cpu, numtorch.get_rng_state().tolist()) == (7, True, cpu_state)
    cuda.set_rng_state(state)
    with numtorch.random.fork_rng():
        assert numtorch.rand(3).tolist() == first
    assert numtorch.rand(3).tolist() == first
    own = numtorch.Generator("cuda").manual_seed(7)
    twin = pickle.loads(pickle.dumps(own))
    assert numtorch.rand(3, generator=own).tolist() == numtorch.rand(3, generator=twin).tolist() == first


def test_each_gpu_has_its_own_generator():
    need_two_gpus()
    assert numtorch.rand(3, device=0).tolist() == numtorch.rand(3, device=1).tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: numtorch.rand(1, generator=numtorch.Generator()), "cpu.*cuda:0"),
        (lambda: numtorch.rand(1, device="cpu", generator=numtorch.Generator("cuda")), "cuda.*cpu"),
        (lambda: cuda.set_rng_state(numtorch.get_rng_state()), "16"),
        (lambda: numtorch.tensor([1, -1.0]).multinomial(1), "multinomial"),
        (lambda: numtorch.zeros(2, 2).multinomial(2, True), "multinomial"),
        (lambda: numtorch.bernoulli(numtorch.tensor([1.5])), "bernoulli"),
        (lambda: numtorch.normal(0, -numtorch.ones(1)), "normal"),
    ],
)
def test_errors(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()
        cuda.synchronize()
