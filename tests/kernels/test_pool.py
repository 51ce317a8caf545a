import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import workload
from oracle import carry
from processes import run_python

import numtorch


@pytest.fixture(autouse=True)
def two_threads():
    before = numtorch.get_num_threads()
    numtorch.set_num_threads(2)
    yield
    numtorch.set_num_threads(before)


def parallel_work(value=1.0):
    return (numtorch.full((1_000_000,), value) * 2).sum().item()


def test_results_are_the_same_bits_on_any_number_of_threads():
    def results(threads):
        numtorch.set_num_threads(threads)
        inputs = carry(workload.inputs(length=300), numtorch)
        outputs = workload.block(numtorch, *inputs)
        gradients = numtorch.autograd.grad(outputs[0], inputs)
        return [tensor.detach().numpy().tobytes() for tensor in (*outputs, *gradients)]

    assert results(1) == results(2) == results(3) == results(16)


def _work_in_child(answers):
    answers.put(parallel_work(3.0))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_fork_after_and_during_parallel_work():
    context, stop = multiprocessing.get_context("fork"), threading.Event()

    def keep_busy():
        while not stop.is_set():
            assert parallel_work() == 2e6

    parallel_work()
    with ThreadPoolExecutor() as executor:
        busy = executor.submit(keep_busy)
        try:
            for _ in range(5):
                answers = context.Queue()
                child = context.Process(target=_work_in_child, args=(answers,), daemon=True)
                child.start()
                assert answers.get(timeout=120) == 6e6
                child.join()
        finally:
            stop.set()
        busy.result()


def test_concurrent_callers_share_no_scratch():
    def job(k):
        weight = numtorch.full((128, 64), float(k), requires_grad=True)
        for _ in range(20):
            weight.grad = None
            y = numtorch.relu(numtorch.ones(2048, 128) @ weight)
            y.sum().backward()
            assert [t.item() for t in (y.min(), y.max(), weight.grad.min(), weight.grad.max())] == [128 * k] * 2 + [
                2048
            ] * 2

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(job, range(1, 5)))


def test_a_failure_on_any_thread_is_raised():
    for at in (0, 500_000, 999_999):
        divisor = numtorch.ones(1_000_000, dtype=numtorch.int64)
        divisor[at] = 0
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            divisor // divisor


def test_ctrl_c_is_never_swallowed_and_leaves_the_library_usable():
    weight = numtorch.ones(300, 300, requires_grad=True)

    def train_until(deadline):
        while time.monotonic() < deadline:
            (weight @ weight + weight[0] * 2).sum().backward()

    train_until(time.monotonic() + 0.01)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for delay in np.random.default_rng(0).uniform(0.001, 0.01, 100):
            timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                train_until(time.monotonic() + 30)
            timer.join()
            assert numtorch.is_grad_enabled()
            assert parallel_work() == 2e6
    finally:
        signal.signal(signal.SIGINT, before)


def test_exit_while_another_thread_is_inside_a_kernel():
    program = """
        import threading, numtorch

        x = numtorch.ones(500, 500)
        x @ x

        def forever():
            while True:
                x @ x

        threading.Thread(target=forever, daemon=True).start()
        print((x @ x)[0, 0].item())
    """
    assert run_python(program) == "500.0"


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="reads Linux's table of threads")
def test_workers_start_on_demand_and_then_sleep():
    program = """
        import os, time, numtorch

        def states():
            return [open(f"/proc/self/task/{task}/stat").read().split()[2] for task in os.listdir("/proc/self/task")]

        x = numtorch.ones(10)
        numtorch.set_num_threads(1)
        (numtorch.ones(1_000_000) + 1)
        before = len(states())
        numtorch.set_num_threads(3)
        (numtorch.ones(1_000_000) + 1)
        deadline = time.monotonic() + 60
        while states().count("R") > 1 and time.monotonic() < deadline:
            time.sleep(0.01)
        print(len(states()) - before, states().count("R"))
    """
    assert run_python(program) == "2 1"


def test_the_thread_count_follows_the_environment_and_affinity():
    program = "import numtorch; print(numtorch.get_num_threads())"
    assert run_python(program, OMP_NUM_THREADS="3,1") == "3"
    assert run_python(program, OMP_NUM_THREADS=3, MKL_NUM_THREADS=5) == "5"
    if hasattr(os, "sched_setaffinity"):
        pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
        assert run_python(pin + program, OMP_NUM_THREADS="") == "1"
    with pytest.raises(RuntimeError, match="positive"):
        numtorch.set_num_threads(0)
