"""A loader's worker processes: what they give, and how they fail and end."""

import gc
import multiprocessing
import os
import random
import signal
import threading
import time

import numpy as np
import pytest
from checkpoints import described
from oracle import compare
from processes import run_python, shared_memory_in_use, start_python

import numtorch
from numtorch.utils.data import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:This DataLoader will create")
fork = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    """With no help from the cycle collector."""
    before = set(multiprocessing.active_children()), shared_memory_in_use()
    gc.disable()
    yield
    gc.enable()
    assert set(multiprocessing.active_children()) <= before[0] and shared_memory_in_use() <= before[1]


class Calls:
    def __init__(self, function, size=8):
        self.function, self.size = function, size

    def __getitem__(self, index):
        return self.function(index)

    def __len__(self):
        return self.size


def loader_of(function, size=8, lib=numtorch, **options):
    options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": fork} | options
    return lib.utils.data.DataLoader(Calls(function, size), **options)


def at(failing, fail):
    return lambda index: fail() if index == failing else index


@pytest.mark.parametrize("persistent_workers", [False, True])
def test_workers_are_seeded_and_take_turns_as_in_pytorch(persistent_workers):
    def run(lib):
        def draw(index):
            info = lib.utils.data.get_worker_info()
            known = info.id, info.num_workers, info.seed, info.dataset.note, lib.get_num_threads()
            return index, known, lib.rand(2), random.random(), np.random.rand()

        def note(number):
            lib.utils.data.get_worker_info().dataset.note = number, lib.initial_seed()

        lib.manual_seed(2)
        loader = loader_of(draw, 7, lib, shuffle=True, worker_init_fn=note, persistent_workers=persistent_workers)
        return list(loader), list(loader), lib.rand(1), lib.utils.data.get_worker_info()

    compare(run)


@pytest.mark.parametrize("drop_last", [False, True])
def test_streams_of_unequal_length_and_an_abandoned_epoch(drop_last):
    def run(lib):
        class Shards(lib.utils.data.IterableDataset):
            def __iter__(self):
                number = lib.utils.data.get_worker_info().id
                return iter(range(100 * number, 100 * number + [9, 1, 4][number]))

        loader = lib.utils.data.DataLoader(Shards(), 2, num_workers=3, drop_last=drop_last, persistent_workers=True)
        return list(loader), next(iter(loader)), list(loader)

    compare(run)


def test_all_kinds_of_value_arrive():
    def run(lib):
        def make(index):
            grid, weight = lib.arange(12.0).view(3, 4) + index, lib.nn.Parameter(lib.ones(1))
            views = [grid.t(), grid[1], grid[:, :0], grid[0, 0].expand(2), grid.bfloat16(), grid[:, 1]]
            return {"views": views, "weight": weight, "text": "x" * 100_000 * index, "array": np.arange(3)}

        batches = list(loader_of(make, 3, lib, collate_fn=lambda sample: sample))
        return described(batches), type(batches[0]["weight"]).__name__

    compare(run, strides=False)


def test_kept_batches_hold_no_shared_memory_and_are_not_overwritten():
    batches = iter(loader_of(lambda index: numtorch.full((3,), index), 50, num_workers=1))
    kept, files = [next(batches)], shared_memory_in_use()
    kept += [next(batches) for _ in range(48)]
    assert shared_memory_in_use() == files
    assert numtorch.stack(kept)[:, 1].tolist() == list(range(49))


def test_prefetching_runs_ahead_and_no_further():
    started = fork.Semaphore(0)
    batches = iter(loader_of(lambda _: started.release(), 100, prefetch_factor=3))
    assert all(started.acquire(timeout=300) for _ in range(6)) and not started.acquire(timeout=0.1)
    next(batches)
    assert started.acquire(timeout=300) and not started.acquire(timeout=0.1)


def test_out_of_order_passes_a_slow_worker():
    go = fork.Event()
    batches = iter(loader_of(at(0, lambda: go.wait(300) and 0), in_order=False))
    early = [next(batches) for _ in range(6)]
    go.set()
    assert (early, list(batches)) == ([1, 3, 4, 5, 6, 7], [0, 2])


def test_kernels_run_in_workers_after_the_pools_threads_have_started():
    matrix = numtorch.ones(300, 300)
    total = (matrix @ matrix).sum().item()
    assert list(loader_of(lambda _: (matrix @ matrix).sum().item(), 2)) == [total] * 2


@pytest.mark.cuda
@pytest.mark.parametrize("num_workers", [0, 1])
def test_pinning(num_workers):
    numtorch.ones(1, device="cuda")
    (batch,) = DataLoader([{"x": numtorch.ones(2), "y": (3, "text")}], num_workers=num_workers, pin_memory=True)
    assert batch["x"].is_pinned() and batch["y"][0].is_pinned() and batch["x"].cuda().tolist() == [[1, 1]]


class Demanding(Exception):
    def __init__(self, first, second):
        super().__init__(first + second)


def raise_demanding():
    raise Demanding("two ", "parts")


@pytest.mark.parametrize(
    ("fail", "kind", "text"),
    [
        (lambda: open("/no/such/sample"), FileNotFoundError, r"(?s)worker process 1.*in __getitem__"),  # noqa: SIM115
        (raise_demanding, RuntimeError, "Demanding: two parts"),
        (threading.Lock, TypeError, "cannot pickle"),
        (lambda: numtorch.ones(1, requires_grad=True) * 2, RuntimeError, "detach"),
    ],
)
def test_an_error_takes_its_batchs_place(fail, kind, text):
    batches = iter(loader_of(at(3, fail)))
    assert [next(batches) for _ in range(3)] == [0, 1, 2]
    with pytest.raises(kind, match=text):
        next(batches)
    assert next(batches) == 4


def test_an_error_in_worker_init_fn():
    with pytest.raises(ZeroDivisionError):
        list(loader_of(abs, worker_init_fn=lambda number: 1 / number))


@pytest.mark.parametrize(
    ("fail", "timeout", "text"),
    [
        (lambda: signal.raise_signal(signal.SIGKILL), 0, "worker 1 .* signal SIGKILL"),
        (lambda: os._exit(0), 0, "worker 1 .* exit code 0"),
        (lambda: time.sleep(600), 0.2, "timed out after 0.2 seconds"),
    ],
)
def test_a_death_or_a_timeout_stops_all_workers_at_once(fail, timeout, text):
    before = shared_memory_in_use()
    batches = iter(loader_of(lambda index: fail() if index == 1 else time.sleep(600), timeout=timeout))
    with pytest.raises(RuntimeError, match=text):
        next(batches)
    assert not multiprocessing.active_children() and shared_memory_in_use() <= before
    with pytest.raises(RuntimeError, match="stopped"):
        next(batches)


def test_persistent_workers_last_and_are_replaced_after_a_death():
    loader = loader_of(lambda _: os.getpid(), 2, persistent_workers=True)
    first = list(loader)
    assert list(loader) == first
    os.kill(first[0], signal.SIGKILL)
    with pytest.raises(RuntimeError, match=f"pid {first[0]}"):
        list(loader)
    assert len({*first, *loader}) == 4


def test_a_worker_outlives_the_thread_that_started_it():
    loader = loader_of(abs, 2, persistent_workers=True)
    (thread := threading.Thread(target=list, args=(loader,))).start()
    thread.join()
    assert list(loader) == [0, 1]


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "os.killpg(0, 2); time.sleep(600)", "pass"])
def test_workers_end_with_the_main_process(ending):
    process = start_python(f"""
        import os, signal, time, numtorch
        os.setpgrp()
        signal.signal(2, signal.default_int_handler)
        batches = iter(numtorch.utils.data.DataLoader(range(99), None, num_workers=2, persistent_workers=True))
        print(next(batches), next(batches), flush=True)
        {ending}
    """)
    output, errors = process.communicate(timeout=600)  # the workers hold these pipes for as long as they live
    assert (output, errors.count("Traceback")) == ("0 1\n", int("killpg" in ending))


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_in_fresh_interpreters(method, request):
    if method == "forkserver" and not request.config.getoption("--all"):
        pytest.skip("needs --all")
    source = f"""
        import numtorch
        data, x = numtorch.utils.data, numtorch.arange(6)
        options = dict(num_workers=2, multiprocessing_context={method!r}, persistent_workers=True)
        loader = data.DataLoader(data.TensorDataset(x[:5], x[1:]), 2, **options)
        print([y.tolist() for _, y in loader], x.neg_().is_shared(), next(iter(loader))[1].tolist())
    """
    assert run_python(source) == "[[1, 2], [3, 4], [5]] True [-1, -2]"


def test_tensors_of_a_batch_that_overlap_still_do():
    def collate(rows):
        tokens, table = numtorch.tensor(rows), numtorch.arange(200).view(2, 100)
        return tokens[1:], tokens[:-1], tokens[:0], table[:, 0], table[:, 1], (tokens * 1j).conj()

    loader = numtorch.utils.data.DataLoader(range(4), 4, num_workers=1, collate_fn=collate)
    ((targets, inputs, nothing, first, second, conjugate),) = loader
    inputs[1] = 9
    assert (targets.tolist(), nothing.tolist(), first.tolist(), second.tolist()) == ([9, 2, 3], [], [0, 100], [1, 101])
    assert conjugate.tolist() == [0, -1j, -2j, -3j]
