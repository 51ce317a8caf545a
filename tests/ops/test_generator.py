import copy
import os
import pickle
import signal
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import assert_same, carry, compare_errors

import numtorch
from numtorch.aten.random.streams import PIECE


@pytest.mark.parametrize("seed", [0, 1, 2**32 + 5, 2**64 - 1, -1, -(2**63)])
def test_seeding(seed):
    got, want = numtorch.Generator().manual_seed(seed), torch.Generator().manual_seed(seed)
    assert got.initial_seed() == want.initial_seed()
    assert_same(got.get_state(), want.get_state())


def test_a_new_generator_is_like_pytorchs():
    assert_same(numtorch.Generator().get_state(), torch.Generator().get_state())
    assert numtorch.Generator("cpu").device == numtorch.device("cpu")


def test_the_default_generator():
    assert numtorch.manual_seed(7.0) is numtorch.default_generator
    assert numtorch.initial_seed() == 7
    assert numtorch.seed() != numtorch.seed() == numtorch.random.initial_seed()


@pytest.mark.parametrize("drawn", [0, 3, 624])
def test_states_pass_to_and_from_pytorch(drawn):
    torch.manual_seed(5)
    torch.randn(drawn)  # 3 leaves a spare normal
    numtorch.set_rng_state(carry(torch.get_rng_state(), numtorch))
    assert_same(numtorch.get_rng_state(), torch.get_rng_state())
    assert_same(numtorch.randn(5), torch.randn(5))
    numtorch.randn(3)
    torch.set_rng_state(torch.from_numpy(numtorch.get_rng_state().numpy()))
    assert_same([numtorch.randn(4), numtorch.rand(700)], [torch.randn(4), torch.rand(700)])


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g)), numtorch.Generator.clone_state]
)
def test_copies_go_on_from_the_same_place(duplicate):
    generator = numtorch.Generator().manual_seed(3)
    numtorch.randn(3, generator=generator)
    twin = duplicate(generator)
    assert twin.initial_seed() == 3
    assert numtorch.randn(9, generator=twin).tolist() == numtorch.randn(9, generator=generator).tolist()


def test_pickles_name_only_the_public_class():
    assert b"numtorch.core" not in pickle.dumps(numtorch.Generator())


def test_fork_rng():
    with numtorch.random.fork_rng():
        inside = numtorch.rand(3).tolist()
    with numtorch.random.fork_rng(enabled=False):
        assert numtorch.rand(3).tolist() == inside
    assert numtorch.rand(3).tolist() != inside


@pytest.mark.parametrize(
    ("left", "seeded", "next_word"),
    [(0, 1, 0), (-5, 1, 0), (625, 1, 0), (1, 0, 0), (1, 1, 625), (624, 1, 2), (2, 1, 2**64 - 1), (2, 1, 2**32)],
)
def test_a_damaged_state_is_refused_and_changes_nothing(left, seeded, next_word):
    generator = numtorch.Generator()
    state = generator.get_state()
    struct.pack_into("<iiQ", state.numpy(), 8, left, seeded, next_word)
    with pytest.raises(RuntimeError, match="damaged"):
        generator.set_state(state)
    assert_same(generator.get_state(), torch.Generator().get_state())


@pytest.mark.parametrize(
    "call",
    [
        lambda lib: lib.manual_seed(2**64),
        lambda lib: lib.Generator().manual_seed(1.5),
        lambda lib: lib.Generator("meta"),
        lambda lib: lib.set_rng_state([1]),
        lambda lib: lib.set_rng_state(lib.get_rng_state().float()),
        lambda lib: lib.set_rng_state(lib.get_rng_state().to("meta")),
        lambda lib: lib.set_rng_state(lib.get_rng_state()[1:]),
        lambda lib: lib.set_rng_state(lib.get_rng_state()[:1].expand(5056)),
    ],
)
def test_errors(call):
    compare_errors(call)


def test_each_thread_gets_an_unbroken_run_of_the_stream():
    def draw(generator):
        return numtorch.randn(3 * PIECE + 5, generator=generator).numpy().tobytes()

    alone, shared = numtorch.Generator(), numtorch.Generator()
    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(draw, [shared] * 24)) == sorted(map(draw, [alone] * 24))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_while_another_thread_draws():
    generator, holding, done = numtorch.Generator(), threading.Event(), threading.Event()
    expected = numtorch.rand(3, generator=generator.clone_state()).tolist()

    def hold():
        with generator._lock:
            holding.set()
            done.wait()

    threading.Thread(target=hold).start()
    holding.wait()
    if not (child := os.fork()):
        signal.alarm(30)
        try:
            os._exit(numtorch.rand(3, generator=generator).tolist() != expected)
        finally:
            os._exit(2)
    done.set()
    assert os.waitpid(child, 0)[1] == 0
